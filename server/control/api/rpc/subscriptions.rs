//! The three streams: a run's statuses, its log, and one execution's activity. Each is a view of the ledger.

use serde::Serialize;
use zeroshot_protocol::client::{Activity, AttachEvent, Identity, LogEvent, Record, Status, WatchEvent};
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::event::{Event, RunResult, Usage};
use zeroshot_protocol::ids::{Cursor, PartCursor};
use zeroshot_protocol::state::RunState;

use super::message::{Framing, Outbox};
use super::rate_limit::RateLimit;
use crate::api::views;
use crate::store::{Follower, StoredEvent, StoredRun};

/// With a run's metadata and its connections' names, a status of this size still fits in 64 KiB: the most that the
/// client takes over HTTP, and the Python SDK in one event.
pub const STATUS_BYTES: usize = 48 << 10;
const MAX_BATCH_BYTES: usize = 32 << 10;

/// A client stops at a result, so only the last part's result is sent. Its usage includes that of the earlier parts.
pub enum Part {
    Earlier,
    Last { earlier_usage: Option<Usage> },
}

pub struct Subscription<'a> {
    id: &'a str,
    outbox: &'a Outbox,
    rate_limit: RateLimit,
    batch: Vec<String>,
    batch_bytes: usize,
    last_delivered: Option<PartCursor>,
    has_failed: bool,
}

impl<'a> Subscription<'a> {
    pub fn new(id: &'a str, outbox: &'a Outbox) -> Self {
        Self {
            id,
            outbox,
            rate_limit: RateLimit::new(),
            batch: Vec::new(),
            batch_bytes: 0,
            last_delivered: None,
            has_failed: false,
        }
    }

    pub async fn statuses(
        &mut self,
        mut follower: Follower,
        run: &StoredRun,
        dialect: Dialect,
        from: Cursor,
        part: Part,
    ) {
        let label = &views::meta(&run.attempt, dialect);
        let (is_last, usage) = match part {
            Part::Last { earlier_usage } => (true, earlier_usage),
            Part::Earlier => (false, None),
        };
        let mut state = RunState { usage, ..RunState::default() };
        let subscription_id = self.id;
        let is_hosted = self.outbox.framing == Framing::Lines;
        while let Some(page) = self.next_page(&mut follower).await {
            for StoredEvent { cursor, event, .. } in page {
                let has_changed = state.apply(&event);
                let is_news_to_dialect =
                    dialect.has_suspension() || !matches!(event, Event::Held(_) | Event::Intervened(_));
                // A client stops at `suspended` as it does at a result, so it hears only of the one that still holds.
                let is_last_word = match state.suspension().filter(|_| dialect.has_suspension()) {
                    Some(hold) => is_last && (cursor > run.head || run.state.suspension() == Some(hold)),
                    None => is_last || state.result.is_none(),
                };
                if has_changed && is_news_to_dialect && is_last_word && cursor > from {
                    let abridged = match &state.result {
                        _ if is_hosted => Some(state.clone().abridged(STATUS_BYTES)),
                        Some(RunResult::Failed(_)) => Some(state.clone().with_short_causes(STATUS_BYTES)),
                        _ => None,
                    };
                    let status = Status::new(abridged.as_ref().unwrap_or(&state), dialect);
                    let cursor = label.identity.part_cursor(cursor);
                    self.emit(&WatchEvent { subscription_id, label, cursor, status }, Some(cursor)).await;
                }
            }
        }
    }

    pub async fn logs(&mut self, mut follower: Follower, identity: Identity, from: Cursor) {
        let run_id = identity.run_id.to_string();
        let part_id = identity.part_id.map(String::from);
        while let Some(page) = self.next_page(&mut follower).await {
            for StoredEvent { cursor: last, recorded_at: timestamp, event } in page {
                let Event::Log(log) = event else { continue };
                let execution = log.execution.as_ref().map(ToString::to_string);
                let cursors = (last.0 + 1 - log.lines.len() as u64..).map(Cursor);
                for (cursor, line) in cursors.zip(&log.lines).filter(|(cursor, _)| *cursor > from) {
                    let cursor = identity.part_cursor(cursor);
                    let event = LogEvent {
                        subscription_id: self.id,
                        run_id: &run_id,
                        part_id: part_id.as_deref(),
                        cursor,
                        timestamp,
                        execution: execution.as_deref(),
                        record: Record::new(&log, line),
                    };
                    self.emit(&event, Some(cursor)).await;
                }
            }
        }
    }

    pub async fn activity(&mut self, mut follower: Follower, identity: Identity, execution: &str) {
        let subscription_id = self.id;
        let attach_event = |event| AttachEvent { subscription_id, identity, execution, event };
        self.emit(&attach_event(Activity::Working), None).await;
        while let Some(page) = self.next_page(&mut follower).await {
            for stored in page {
                match stored.event {
                    Event::Log(log) => {
                        for line in &log.lines {
                            let text = Record::new(&log, line).message.into_owned();
                            self.emit(&attach_event(Activity::Output { text }), None).await;
                        }
                    }
                    Event::ExecutionEnded { .. }
                    | Event::ExecutionVoided { .. }
                    | Event::ExecutionInterrupted { .. } => {
                        return self.emit(&attach_event(Activity::Settled), None).await;
                    }
                    _ => {}
                }
            }
        }
    }

    /// After a page could not be read, this returns `None` for the later parts too.
    async fn next_page(&mut self, follower: &mut Follower) -> Option<Vec<StoredEvent>> {
        self.flush().await;
        if self.has_failed {
            return None;
        }
        follower.next_page().await.unwrap_or_else(|error| {
            tracing::error!("cannot read a run's history: {error:#}");
            self.has_failed = true;
            None
        })
    }

    async fn emit(&mut self, event: &impl Serialize, cursor: Option<PartCursor>) {
        let message = self.outbox.framing.event(event);
        self.batch_bytes += message.len();
        self.batch.push(message);
        self.last_delivered = cursor;
        if self.batch_bytes >= MAX_BATCH_BYTES {
            self.flush().await;
        }
    }

    async fn flush(&mut self) {
        if std::mem::take(&mut self.batch_bytes) > 0 {
            self.rate_limit.acquire(self.batch.len()).await;
            self.outbox.send(std::mem::take(&mut self.batch)).await;
        }
    }

    pub async fn close(mut self) {
        let reason = if self.has_failed { "SOURCE_UNAVAILABLE" } else { "done" };
        let mut params = serde_json::json!({"subscriptionId": self.id, "reason": reason});
        if let Some(cursor) = self.last_delivered {
            params["lastDeliveredCursor"] = cursor.to_string().into();
        }
        self.batch.push(self.outbox.framing.closed(&params));
        self.outbox.send(self.batch).await;
    }
}
