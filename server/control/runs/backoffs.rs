//! The providers' limits that runs have met, so that all runs on one key back off together.
//!
//! They are kept only in memory. After a restart, one more request finds a limit again.

use std::collections::{BTreeMap, HashSet};
use std::time::Duration;

use tokio::sync::watch;
use zeroshot_protocol::ids::RunId;

use crate::store::now;

pub struct Backoff {
    /// In Unix milliseconds.
    until: i64,
    /// The runs that have been held back by it.
    runs: HashSet<RunId>,
}

/// By the digest that workers make of a key.
pub type ByKey = BTreeMap<String, Backoff>;

#[derive(Default)]
pub struct Backoffs(watch::Sender<ByKey>);

impl Backoffs {
    /// A run is held back with this key. `pause` is given if it has met a limit itself.
    pub fn note(&self, run: RunId, key: &str, pause: Option<Duration>) {
        let now = now();
        let until = pause.map_or(0, |pause| now.saturating_add(pause.as_millis().try_into().unwrap_or(i64::MAX)));
        self.0.send_if_modified(|backoffs| {
            let backoff = backoffs.entry(key.to_owned()).or_insert(Backoff { until: 0, runs: HashSet::new() });
            let is_longer = until > backoff.until;
            backoff.until = backoff.until.max(until);
            backoff.runs.insert(run);
            backoffs.retain(|_, backoff| backoff.until > now);
            is_longer
        });
    }

    /// For a person who has the run try again now, perhaps after raising the limit.
    pub fn end_for(&self, run: RunId) {
        self.0
            .send_if_modified(|backoffs| backoffs.extract_if(.., |_, backoff| backoff.runs.contains(&run)).count() > 0);
    }

    /// When each ends.
    pub fn current(&self) -> BTreeMap<String, i64> {
        let now = now();
        let backoffs = self.0.borrow();
        backoffs.iter().filter(|(_, it)| it.until > now).map(|(key, it)| (key.clone(), it.until)).collect()
    }

    pub fn subscribe(&self) -> watch::Receiver<ByKey> {
        self.0.subscribe()
    }
}
