//! Reads a run's history from a cursor to its end. Replay and live are one path, and nothing polls.

use tokio::sync::watch;
use zeroshot_protocol::ids::Cursor;

use super::{Ledger, RunNumber, Selection, StoredEvent};

pub struct Follower {
    pub ledger: Ledger,
    pub run: RunNumber,
    pub selection: Selection,
    pub cursor: Cursor,
    /// From the run's journal, unless the run had already finished.
    pub committed: Option<watch::Receiver<Cursor>>,
}

impl Follower {
    /// Waits for more events. Returns nothing once the run has finished and all have been read.
    pub async fn next_page(&mut self) -> anyhow::Result<Option<Vec<StoredEvent>>> {
        loop {
            // Marked before the read, so that a commit during the read ends the wait after it.
            self.committed.as_mut().map(watch::Receiver::mark_unchanged);
            let page = self.ledger.events(self.run, self.selection, self.cursor).await?;
            if let Some(last) = page.last() {
                self.cursor = last.cursor;
                return Ok(Some(page));
            }
            let Some(committed) = &mut self.committed else { return Ok(None) };
            if committed.changed().await.is_err() {
                self.committed = None;
            }
        }
    }
}
