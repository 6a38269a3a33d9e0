//! Keeps a replay from overrunning the official client.
//!
//! That client reads its socket faster than it prints, so TCP does not hold us back. When about 1,024 events wait
//! inside it, it drops the subscription and starts another, which costs a tenth of a second each time.

use std::time::Duration;

use serde_json::Value;
use tokio::sync::watch;
use tokio::time::Instant;
use zeroshot_protocol::ids::Cursor;

/// How many events we let wait inside the client.
const BACKLOG: u32 = 768;
/// The client prints about 65,000 events a second at best. Only a short replay can go near that without a stumble.
const SPRINT_EVENTS_A_SECOND: u32 = 60_000;
const SPRINT_EVENTS: u32 = 16_384;

pub enum Start {
    /// With the run's commits, if it is live. Until they end, it may be taking the processor from the client.
    Beginning(Option<watch::Receiver<Cursor>>),
    /// The client may have been overrun already.
    Midway,
}

pub struct Pace {
    events_a_second: u32,
    sprint_left: u32,
    commits: Option<watch::Receiver<Cursor>>,
    /// When the client should have printed all that it has been sent.
    caught_up: Instant,
}

impl Pace {
    /// The official client is known by the one request ID that it uses for subscriptions. Others are not held back.
    pub fn for_request(id: &Value, start: Start) -> Option<Self> {
        let (events_a_second, sprint_left, commits) = match start {
            Start::Beginning(commits) => (40_000, SPRINT_EVENTS, commits),
            Start::Midway => (20_000, 0, None),
        };
        (id == "watch-1").then(|| Self { events_a_second, sprint_left, commits, caught_up: Instant::now() })
    }

    pub async fn make_room_for(&mut self, events: usize) {
        self.sprint_left = self.sprint_left.saturating_sub(events as u32);
        let is_live = self.commits.as_ref().is_some_and(|commits| commits.has_changed().is_ok());
        let rate = if self.sprint_left > 0 && !is_live { SPRINT_EVENTS_A_SECOND } else { self.events_a_second };
        let (now, per_event) = (Instant::now(), Duration::from_secs(1) / rate);
        self.caught_up = self.caught_up.max(now) + per_event * events as u32;
        if let Some(wait) = (self.caught_up - now).checked_sub(per_event * BACKLOG) {
            tokio::time::sleep(wait).await;
        }
    }
}
