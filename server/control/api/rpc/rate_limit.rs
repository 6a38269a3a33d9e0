//! Limits the rate at which a subscription sends events.
//!
//! The official client reads its socket faster than it prints, so TCP gives no backpressure. When about 1,024 events
//! are queued inside the client, it drops the subscription and starts another, which is slower than a steady rate.

use std::time::Duration;

use tokio::time::Instant;

/// The client prints about 90,000 at best.
const EVENTS_PER_SECOND: u32 = 70_000;
/// How many events may be sent ahead of the rate. It is half of the client's queue.
const BURST: u32 = 512;

pub struct RateLimit {
    /// When a client that reads at the fixed rate will have read all events so far.
    caught_up_at: Instant,
}

impl RateLimit {
    pub fn new() -> Self {
        Self { caught_up_at: Instant::now() }
    }

    /// Waits until this many more events may be sent.
    pub async fn acquire(&mut self, events: usize) {
        let now = Instant::now();
        let per_event = Duration::from_secs(1) / EVENTS_PER_SECOND;
        self.caught_up_at = self.caught_up_at.max(now) + per_event * events as u32;
        if let Some(delay) = (self.caught_up_at - now).checked_sub(per_event * BURST) {
            tokio::time::sleep(delay).await;
        }
    }
}
