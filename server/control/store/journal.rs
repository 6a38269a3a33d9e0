//! The right to add to one run's history. A run has one journal, so its sequence has no gap and needs no lock.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tracing::{error, info};
use zeroshot_protocol::event::Event;
use zeroshot_protocol::ids::Cursor;
use zeroshot_protocol::state::RunState;

use super::writer::{Append, EventRow, Write, Writer};
use super::{CommitPosition, RunNumber, now, to_json};

const MAX_UNCOMMITTED_BYTES: usize = 1 << 20;

pub struct Journal {
    writer: Writer,
    run: RunNumber,
    state: RunState,
    heads: CommitPosition,
    /// The number of the worker's report that was last taken up. It is stored with the events that came of it.
    pub last_report: u64,
    uncommitted: Vec<EventRow>,
    uncommitted_bytes: usize,
    writing: Option<BoxFuture<'static, CommitPosition>>,
    committed: watch::Sender<CommitPosition>,
}

impl Journal {
    pub(super) fn new(writer: Writer, run: RunNumber, head: Cursor, last_report: u64, state: RunState) -> Self {
        let heads = CommitPosition { any: head, milestone: head };
        let (uncommitted, committed) = (Vec::new(), watch::Sender::new(heads));
        Self { writer, run, state, heads, last_report, uncommitted, uncommitted_bytes: 0, writing: None, committed }
    }

    /// Includes the events that are not committed yet.
    pub fn state(&self) -> &RunState {
        &self.state
    }

    /// Tells how far the history is committed, and closes when the journal is dropped.
    pub fn subscribe(&self) -> watch::Receiver<CommitPosition> {
        self.committed.subscribe()
    }

    pub fn push(&mut self, event: &Event) {
        self.state.apply(event);
        self.heads.any.0 += event.length();
        if !matches!(event, Event::Log(_)) {
            self.heads.milestone = self.heads.any;
        }
        let body = to_json(event);
        self.uncommitted_bytes += body.len();
        self.uncommitted.push(EventRow {
            last_cursor: self.heads.any.0 as i64,
            recorded_at: now(),
            kind: match event {
                Event::Log(_) => "log",
                Event::CheckpointSaved(_) => "checkpoint",
                _ => "other",
            },
            execution: event.execution().map(|number| number as i64),
            body,
        });
    }

    pub fn is_full(&self) -> bool {
        self.uncommitted_bytes >= MAX_UNCOMMITTED_BYTES
    }

    /// Returns when everything pushed is on disk. While that fails, as on a full disk, the run waits and loses nothing.
    /// Safe to cancel: the next call takes up the write that was under way.
    pub async fn commit(&mut self) {
        loop {
            if let Some(writing) = &mut self.writing {
                self.committed.send_replace(writing.await);
                self.writing = None;
            }
            if self.uncommitted.is_empty() {
                return;
            }
            let rows = std::mem::take(&mut self.uncommitted);
            self.uncommitted_bytes = 0;
            let state = rows.iter().any(|row| row.kind != "log").then(|| to_json(&self.state));
            let started_at = self.state.stage.map(|_| now());
            let finished_at = self.state.result.as_ref().map(|_| now());
            let (append, heads) = (
                Append { run: self.run, rows, last_report: self.last_report, state, started_at, finished_at },
                self.heads,
            );
            self.writing = Some(write(self.writer.clone(), Arc::new(append)).map(move |()| heads).boxed());
        }
    }
}

async fn write(writer: Writer, append: Arc<Append>) {
    if let Err(error) = writer.write(Write::Append(append.clone())).await {
        error!("the run waits until its history can be stored: {error:#}");
        while writer.write(Write::Append(append.clone())).await.is_err() {
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
        info!("the run's history can be stored again");
    }
}
