//! Waiting on conditions.

use std::sync::{Arc, Mutex};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// Turns a hang into a failure. No passing test comes near it, even on a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(150);

/// The first value that `probe` gives, or `None` once `patience` has run out.
pub fn within<T>(patience: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let start = Instant::now();
    loop {
        match probe() {
            None if start.elapsed() < patience => {
                sleep((start.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(100)));
            }
            found => return found,
        }
    }
}

#[track_caller]
pub fn wait_for<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    let Some(found) = within(PATIENCE, probe) else { panic!("gave up waiting for {what}") };
    found
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// What a fixture's threads have seen, in order. Clones share the list.
#[derive(Clone)]
pub struct Seen<T>(Arc<Mutex<Vec<T>>>);

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone> Seen<T> {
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
