//! Reads a run's events, a few at a time.

use std::collections::HashMap;

use zeroshot_protocol::event::{Checkpoint, DeliveryState, Event, PriorOutcome};
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::project::ProjectFile;

use super::{Ledger, RunNumber, StoredRun};
use crate::error::ServiceError;

/// Rows in one read. A short read holds no snapshot for long, so a slow follower cannot make the write-ahead log grow.
pub(super) const PAGE_ROWS: usize = 32;

pub struct StoredEvent {
    /// Of its last line, if it is a log.
    pub cursor: Cursor,
    pub recorded_at: i64,
    pub event: Event,
}

#[derive(Clone, Copy)]
pub enum Selection {
    Logs,
    /// Everything but the log.
    Lifecycle,
    Checkpoints,
    /// Holds, interventions, messages and their receipts.
    Interventions,
    Execution(u64),
}

/// The query for a page of the events in `$selection` and `$range`. `$2` is a cursor.
macro_rules! page_of {
    ($selection:expr, $run:expr, $cursor:expr, $range:literal) => {{
        macro_rules! events_where {
            ($condition:literal) => {
                sqlx::query_as::<_, (i64, i64, String)>(concat!(
                    "SELECT last_cursor, recorded_at, body FROM events WHERE run = $1 AND ",
                    $condition,
                    " AND ",
                    $range,
                    " LIMIT $3"
                ))
                .bind($run.0)
                .bind(i64::try_from($cursor.0)?)
                .bind(PAGE_ROWS as i64)
            };
        }
        match $selection {
            Selection::Logs => events_where!("kind = 'log'"),
            Selection::Lifecycle => events_where!("kind <> 'log'"),
            // The first half lets SQLite use the index of milestones.
            Selection::Checkpoints => events_where!("kind <> 'log' AND kind = 'checkpoint'"),
            Selection::Interventions => events_where!("kind <> 'log' AND kind = 'intervention'"),
            Selection::Execution(number) => events_where!("execution = $4").bind(i64::try_from(number).unwrap_or(-1)),
        }
    }};
}

impl Ledger {
    /// Each with the time at which it was recorded. A discarded run has none.
    pub async fn checkpoints(&self, run: &StoredRun) -> anyhow::Result<Vec<(Checkpoint, i64)>> {
        if run.is_discarded {
            return Ok(Vec::new());
        }
        self.gather(run.number, Selection::Checkpoints, |stored| match stored.event {
            Event::CheckpointSaved(checkpoint) => Some((checkpoint, stored.recorded_at)),
            _ => None,
        })
        .await
    }

    /// What the run's interpreter was fed, in order.
    pub async fn outcomes(&self, run: RunNumber) -> anyhow::Result<Vec<PriorOutcome>> {
        let mut nodes = HashMap::new();
        self.gather(run, Selection::Lifecycle, |stored| match stored.event {
            Event::PriorOutcome(prior) => Some(prior),
            Event::ExecutionStarted(started) => {
                nodes.insert(started.number, started.node);
                None
            }
            Event::ExecutionEnded { execution, completion } => {
                Some(PriorOutcome { execution, node: nodes.remove(&execution), outcome: completion.into() })
            }
            _ => None,
        })
        .await
    }

    /// The outcomes that the run took over from earlier attempts.
    pub async fn prior_outcomes(&self, run: RunNumber) -> anyhow::Result<Vec<PriorOutcome>> {
        self.gather(run, Selection::Lifecycle, |stored| match stored.event {
            Event::PriorOutcome(prior) => Some(prior),
            _ => None,
        })
        .await
    }

    /// The events of [`Selection::Interventions`] that `run` had when it was read.
    pub async fn intervention_events(&self, run: &StoredRun) -> anyhow::Result<Vec<StoredEvent>> {
        self.gather(run.number, Selection::Interventions, |stored| (stored.cursor <= run.head).then_some(stored)).await
    }

    /// `None` if the run's source revision has none, or has not been checked out.
    pub async fn project_file(&self, run: RunNumber) -> anyhow::Result<Option<ProjectFile>> {
        let pick = |stored: StoredEvent| if let Event::ProjectRead(file) = stored.event { Some(file) } else { None };
        Ok(self.gather(run, Selection::Lifecycle, pick).await?.pop())
    }

    /// The events that hold a check's result.
    pub async fn check_events(&self, run: RunNumber) -> anyhow::Result<Vec<Event>> {
        let is_result = |event: &Event| matches!(event, Event::Checked(_) | Event::PriorCheck(_));
        self.gather(run, Selection::Lifecycle, |stored| Some(stored.event).filter(is_result)).await
    }

    /// Looks in the run and the attempts before it, and also returns which of them took the checkpoint.
    pub async fn find_checkpoint(&self, run: &StoredRun, id: &str) -> Result<(RunNumber, Checkpoint), ServiceError> {
        for attempt in self.chain(run.attempt.chain).await? {
            let mut checkpoints = self.checkpoints(&attempt).await?.into_iter();
            if let Some((found, _)) = checkpoints.find(|(checkpoint, _)| checkpoint.id == id.trim()) {
                return Ok((attempt.number, found));
            }
            if attempt.attempt.id() == run.attempt.id() {
                break;
            }
        }
        Err(ServiceError::NotFound(format!("run {} has no checkpoint {id}", run.attempt.id())))
    }

    /// The chain's latest delivery state, and the run that recorded it.
    pub async fn delivery_state(&self, chain: RunId) -> anyhow::Result<Option<(RunNumber, DeliveryState)>> {
        for run in self.chain(chain).await?.iter().rev() {
            let pick = |stored: StoredEvent| {
                if let Event::DeliveryStateSaved(state) = stored.event { Some(*state) } else { None }
            };
            if let Some(state) = self.gather(run.number, Selection::Lifecycle, pick).await?.pop() {
                return Ok(Some((run.number, state)));
            }
        }
        Ok(None)
    }

    async fn gather<T>(
        &self,
        run: RunNumber,
        selection: Selection,
        mut pick: impl FnMut(StoredEvent) -> Option<T>,
    ) -> anyhow::Result<Vec<T>> {
        let mut reader = self.reader(run, selection);
        let mut picked = Vec::new();
        while let Some(page) = reader.next_page().await? {
            picked.extend(page.into_iter().filter_map(&mut pick));
        }
        Ok(picked)
    }

    /// The next few events that end after `cursor`. The first may be a log that begins before it.
    pub async fn events(
        &self,
        run: RunNumber,
        selection: Selection,
        cursor: Cursor,
    ) -> anyhow::Result<Vec<StoredEvent>> {
        let query = page_of!(selection, run, cursor, "last_cursor > $2 ORDER BY last_cursor");
        parse(query.fetch_all(&self.readers).await?).await
    }

    /// The last few events that begin by `cursor`, latest first. That one may be a log that ends after it.
    pub async fn events_up_to(
        &self,
        run: RunNumber,
        selection: Selection,
        cursor: Cursor,
    ) -> anyhow::Result<Vec<StoredEvent>> {
        let query = page_of!(
            selection,
            run,
            cursor,
            "last_cursor <= COALESCE((SELECT MIN(last_cursor) FROM events WHERE run = $1 AND last_cursor >= $2), $2)
             ORDER BY last_cursor DESC"
        );
        parse(query.fetch_all(&self.readers).await?).await
    }
}

/// Inputs and answers may be megabytes, which must not hold up the runtime.
pub(super) async fn parse(rows: Vec<(i64, i64, String)>) -> anyhow::Result<Vec<StoredEvent>> {
    let is_large = rows.iter().map(|(.., body)| body.len()).sum::<usize>() > 256 << 10;
    let stored = |(cursor, recorded_at, body): (i64, i64, String)| {
        Ok(StoredEvent { cursor: Cursor(cursor.try_into()?), recorded_at, event: serde_json::from_str(&body)? })
    };
    let parse = move || rows.into_iter().map(stored).collect();
    if is_large { tokio::task::spawn_blocking(parse).await? } else { parse() }
}
