//! Keeps a replay from overrunning the official client.
//!
//! That client reads its socket faster than it prints, so TCP does not hold us back. When about 1,024 events wait
//! inside it, it drops the subscription and starts another, which costs a tenth of a second each time.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

/// How many events we let wait inside the client.
const BACKLOG: u32 = 768;

pub struct Pace {
    per_event: Duration,
    /// When the client should have printed all that it has been sent.
    caught_up: Instant,
}

impl Pace {
    /// The official client is known by the one request ID that it uses for subscriptions. Others are not held back.
    pub fn for_request(id: &Value, is_resumed: bool) -> Option<Self> {
        // One that comes back with a cursor may have been overrun even so.
        let events_a_second = if is_resumed { 30_000 } else { 60_000 };
        (id == "watch-1")
            .then(|| Self { per_event: Duration::from_secs(1) / events_a_second, caught_up: Instant::now() })
    }

    pub async fn make_room_for(&mut self, events: usize) {
        let now = Instant::now();
        self.caught_up = self.caught_up.max(now) + self.per_event * events as u32;
        if let Some(wait) = (self.caught_up - now).checked_sub(self.per_event * BACKLOG) {
            tokio::time::sleep(wait).await;
        }
    }
}
