//! The right to add to one run's history. A run has one journal at a time, so its sequence has no gap and needs no lock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tracing::{error, info};
use zeroshot_protocol::event::{Event, Publication};
use zeroshot_protocol::ids::Cursor;
use zeroshot_protocol::state::{RunState, WaitingFor};

use super::run_writes::{Append, EventRow, Summary};
use super::usage::{PullRequestState, UsageRow};
use super::writer::{Write, Writer};
use super::{CommitPosition, Phase, RunNumber, StoredRun, now, to_json};

const MAX_UNCOMMITTED_BYTES: usize = 1 << 20;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// Events that are not stored yet, and the state that holds after them.
#[derive(Default)]
pub struct Batch {
    state: RunState,
    position: CommitPosition,
    rows: Vec<EventRow>,
    usage: Vec<UsageRow>,
    /// For the rows of charges, which a new run has none of.
    repository: String,
    bytes: usize,
}

impl Batch {
    pub fn push(&mut self, event: &Event) {
        self.state.apply(event);
        self.usage.extend(self.usage_row(event));
        self.position.any.0 += event.length();
        if !matches!(event, Event::Log(_)) {
            self.position.lifecycle = self.position.any;
        }
        let body = to_json(event);
        self.bytes += body.len();
        self.rows.push(EventRow {
            last_cursor: self.position.any.0 as i64,
            recorded_at: now(),
            kind: match event {
                Event::Log(_) => "log",
                Event::CheckpointSaved(_) => "checkpoint",
                Event::Held(_) | Event::Intervened(_) | Event::PriorSteer(_) | Event::SteerReceived(_) => {
                    "intervention"
                }
                _ => "other",
            },
            execution: event.execution().map(|number| number as i64),
            body,
        });
    }

    fn usage_row(&self, event: &Event) -> Option<UsageRow> {
        let state = match event {
            Event::Charged(charge) => {
                return Some(UsageRow::Charge { charge: charge.clone(), repository: self.repository.clone() });
            }
            Event::Published(Publication::PullRequest { .. }) => PullRequestState::Open,
            Event::Merged => PullRequestState::Merged,
            _ => return None,
        };
        Some(UsageRow::PullRequest { url: self.state.pull_request()?.1.to_owned(), state })
    }

    pub fn head(&self) -> Cursor {
        self.position.any
    }

    pub(super) fn take(&mut self, last_report: u64, wake_at: i64) -> Append {
        let rows = std::mem::take(&mut self.rows);
        self.bytes = 0;
        let summary = rows.iter().any(|row| row.kind != "log").then(|| Summary {
            state: to_json(&self.state),
            phase: Phase::of(&self.state),
            waiting_for: self.state.waiting_for().map_or("", WaitingFor::kind),
            needs_person_since: self.state.needs_person_since().unwrap_or(0),
            started_at: self.state.stage.map(|_| now()),
            finished_at: self.state.result.as_ref().map(|_| now()),
        });
        Append { rows, usage: std::mem::take(&mut self.usage), last_report, wake_at, summary }
    }
}

pub struct Journal {
    writer: Writer,
    run: RunNumber,
    batch: Batch,
    /// The number of the worker's report that was last taken up. It is stored with the events that came of it.
    pub last_report: u64,
    /// A new time for the scheduler to look at the run, which the next commit stores.
    wake_at: Option<i64>,
    writing: Option<BoxFuture<'static, CommitPosition>>,
    committed: watch::Sender<CommitPosition>,
    charged: Option<watch::Sender<()>>,
}

impl Journal {
    pub(super) fn new(writer: Writer, run: &StoredRun, committed: watch::Sender<CommitPosition>) -> Self {
        let batch = Batch {
            state: run.state.clone(),
            position: CommitPosition::at(run.head),
            repository: run.attempt.meta.source.repository.clone(),
            ..Batch::default()
        };
        Self {
            writer,
            run: run.number,
            batch,
            last_report: run.last_report,
            wake_at: None,
            writing: None,
            committed,
            charged: None,
        }
    }

    /// Has `charged` told of each commit that adds to what the run has spent.
    pub fn tell_of_charges(&mut self, charged: watch::Sender<()>) {
        self.charged = Some(charged);
    }

    /// Includes the events that are not committed yet.
    pub fn state(&self) -> &RunState {
        &self.batch.state
    }

    pub fn run(&self) -> RunNumber {
        self.run
    }

    pub fn push(&mut self, event: &Event) {
        self.batch.push(event);
    }

    /// Has the next commit store when to look at the waiting run again. Any other commit makes the run due at once.
    pub fn wake_at(&mut self, time: i64) {
        self.wake_at = Some(time);
    }

    pub fn is_full(&self) -> bool {
        self.batch.bytes >= MAX_UNCOMMITTED_BYTES
    }

    /// Returns when everything pushed is on disk. While that fails, as on a full disk, the run waits and loses nothing.
    /// Safe to cancel: the next call takes up the write that was under way.
    pub async fn commit(&mut self) {
        loop {
            if let Some(writing) = &mut self.writing {
                self.committed.send_replace(writing.await);
                self.writing = None;
            }
            if self.batch.rows.is_empty() && self.wake_at.is_none() {
                return;
            }
            let append = self.batch.take(self.last_report, self.wake_at.take().unwrap_or(0));
            let position = self.batch.position;
            let charged = self.charged.clone().filter(|_| !append.usage.is_empty());
            let writing = write(self.writer.clone(), self.run, Arc::new(append));
            let telling = writing.map(move |()| {
                if let Some(charged) = charged {
                    charged.send_replace(());
                }
                position
            });
            self.writing = Some(telling.boxed());
        }
    }

    /// Passes the events to the database without waiting for them. The next commit does that.
    pub fn start_commit(&mut self) {
        self.commit().now_or_never();
    }
}

async fn write(writer: Writer, run: RunNumber, append: Arc<Append>) {
    if let Err(error) = writer.write(Write::Append(run, append.clone())).await {
        error!("the run waits until its history can be stored: {error:#}");
        while writer.write(Write::Append(run, append.clone())).await.is_err() {
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        info!("the run's history can be stored again");
    }
}
