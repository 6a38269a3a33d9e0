//! Waiting on conditions.

use std::env;
use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Turns a hang into a failure. No passing test comes near it, even on a loaded machine.
///
/// `ZEROSHOT_TEST_TIMEOUT` sets another number of seconds, for a test that is expected to fail.
pub fn wait_timeout() -> Duration {
    let seconds = env::var("ZEROSHOT_TEST_TIMEOUT").ok().filter(|seconds| !seconds.is_empty());
    Duration::from_secs(seconds.map_or(150, |seconds| seconds.parse().expect("ZEROSHOT_TEST_TIMEOUT is in seconds")))
}

/// The first value that `probe` gives, or `None` once `timeout` has run out.
pub fn within<T>(timeout: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match probe() {
            None if start.elapsed() < timeout => {
                sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
            }
            found => return found,
        }
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(found) = within(wait_timeout(), probe) else { panic!("gave up waiting for {what}") };
    found
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// What a fixture's threads have seen, in order. Clones share the list.
#[derive(Clone)]
pub struct Recorder<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Recorder<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Recorder<T> {
    /// Returns the item's position.
    pub fn push(&self, item: T) -> usize {
        let mut items = self.0.lock().unwrap();
        items.push(item);
        items.len() - 1
    }

    pub fn update(&self, position: usize, change: impl FnOnce(&mut T)) {
        change(&mut self.0.lock().unwrap()[position]);
    }

    pub fn all(&self) -> Vec<T> {
        self.0.lock().unwrap().clone()
    }
}
