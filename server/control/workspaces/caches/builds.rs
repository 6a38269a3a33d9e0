//! Lets runs that need the same missing entry build it once.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::CacheKey;
use crate::locks::{Guard, Locks};

const MAX_REFUSED_KEYS: usize = 1000;
const REFUSAL_TIME: Duration = Duration::from_secs(60 * 60);

pub struct Builds {
    locks: Locks<CacheKey>,
    /// The keys whose last result could not be stored, and when. For a while, nobody gets the right to build those.
    refused: Mutex<HashMap<CacheKey, Instant>>,
}

impl Builds {
    pub fn new() -> Self {
        Self { locks: Locks::new(), refused: Mutex::default() }
    }

    /// Returns the right to build the entry, or else waits for the run that has it, after `announce_wait`. If that
    /// one stores nothing, all who have waited build side by side.
    pub async fn claim(&self, key: &CacheKey, announce_wait: impl Future<Output = ()>) -> Option<Guard> {
        if self.refused().get(key).is_some_and(|time| time.elapsed() < REFUSAL_TIME) {
            return None;
        }
        let guard = self.locks.lock(key.clone()).now_or_never();
        if guard.is_none() {
            announce_wait.await;
            drop(self.locks.lock(key.clone()).await);
        }
        guard
    }

    pub fn note_outcome(&self, key: CacheKey, is_stored: bool) {
        let mut refused = self.refused();
        if is_stored {
            refused.remove(&key);
            return;
        }
        if refused.len() == MAX_REFUSED_KEYS {
            refused.clear();
        }
        refused.insert(key, Instant::now());
    }

    fn refused(&self) -> MutexGuard<'_, HashMap<CacheKey, Instant>> {
        self.refused.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
