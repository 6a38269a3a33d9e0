//! Reads a run's history from a cursor to its end. Replay and live are one path, and nothing polls.

use tokio::sync::watch;
use zeroshot_protocol::ids::Cursor;

use super::events::PAGE_ROWS;
use super::{Ledger, RunNumber, Selection, StoredEvent};

/// How far a run's history is committed.
#[derive(Clone, Copy, Default)]
pub struct CommitPosition {
    pub any: Cursor,
    /// The last event that is not a log.
    pub lifecycle: Cursor,
}

impl CommitPosition {
    pub fn at(head: Cursor) -> Self {
        Self { any: head, lifecycle: head }
    }

    fn of(&self, selection: Selection) -> Cursor {
        match selection {
            Selection::Lifecycle | Selection::Checkpoints | Selection::Interventions => self.lifecycle,
            Selection::Logs | Selection::Execution(_) => self.any,
        }
    }
}

pub struct Follower {
    ledger: Ledger,
    run: RunNumber,
    selection: Selection,
    cursor: Cursor,
    /// From the run's journal, unless the run is known to have finished.
    committed: Option<watch::Receiver<CommitPosition>>,
    /// Up to here, the ledger has nothing more for us.
    exhausted: Option<Cursor>,
}

impl Ledger {
    /// Reads what is there, from the beginning, and waits for no more.
    pub fn reader(&self, run: RunNumber, selection: Selection) -> Follower {
        self.follower(run, selection, Cursor(0), None)
    }

    pub fn follower(
        &self,
        run: RunNumber,
        selection: Selection,
        cursor: Cursor,
        committed: Option<watch::Receiver<CommitPosition>>,
    ) -> Follower {
        Follower { ledger: self.clone(), run, selection, cursor, committed, exhausted: None }
    }
}

impl Follower {
    /// Waits for more events. Returns `None` once the run has finished and all have been read.
    pub async fn next_page(&mut self) -> anyhow::Result<Option<Vec<StoredEvent>>> {
        loop {
            let head = self.unread_head().await;
            let page = self.ledger.events(self.run, self.selection, self.cursor).await?;
            if page.len() < PAGE_ROWS {
                self.exhausted = head;
            }
            match page.last() {
                Some(last) => self.cursor = last.cursor,
                None if head.is_none() => return Ok(None),
                None => continue,
            }
            return Ok(Some(page));
        }
    }

    /// Waits until there may be something to read. `None` once the run has finished.
    async fn unread_head(&mut self) -> Option<Cursor> {
        let head_of = |position: &CommitPosition| Some(position.of(self.selection));
        let waiting = self.committed.as_mut()?.wait_for(|position| head_of(position) > self.exhausted);
        let head = waiting.await.ok().and_then(|position| head_of(&position));
        if head.is_none() {
            self.committed = None;
        }
        head
    }
}
