//! Keeps a replay from overrunning the official client.
//!
//! That client reads its socket faster than it prints, so TCP does not hold us back. When about 1,024 events wait
//! inside it, it drops the subscription and starts another, which costs a tenth of a second each time.

use std::time::Duration;

use serde_json::Value;
use tokio::time::Instant;

/// How many events we let wait inside the client.
const BACKLOG: u32 = 512;
/// In events a second. The client prints about 90,000 at best.
const FULL_SPEED: u32 = 80_000;
const SPEED_AFTER_A_STUMBLE: u32 = 20_000;
/// What each event adds to the speed.
const GAIN: u32 = 4;

#[derive(Clone, Copy)]
pub enum Start {
    Beginning,
    /// The client may have been overrun already.
    Midway,
}

pub struct Pace {
    speed: u32,
    /// When the client should have printed all that it has been sent.
    caught_up: Instant,
}

impl Pace {
    /// The official client is known by the one request ID that it uses for subscriptions. Others are not held back.
    pub fn for_request(id: &Value, start: Start) -> Option<Self> {
        let speed = match start {
            Start::Beginning => FULL_SPEED,
            Start::Midway => SPEED_AFTER_A_STUMBLE,
        };
        (id == "watch-1").then(|| Self { speed, caught_up: Instant::now() })
    }

    pub async fn make_room_for(&mut self, events: usize) {
        self.speed = FULL_SPEED.min(self.speed + GAIN * events as u32);
        let (now, per_event) = (Instant::now(), Duration::from_secs(1) / self.speed);
        self.caught_up = self.caught_up.max(now) + per_event * events as u32;
        if let Some(wait) = (self.caught_up - now).checked_sub(per_event * BACKLOG) {
            tokio::time::sleep(wait).await;
        }
    }
}
