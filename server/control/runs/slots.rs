//! How many runs may have a worker at once. A run that only waits gives up its slot when another needs it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub type Slot = OwnedSemaphorePermit;

#[derive(Default)]
struct Demand {
    /// The callers of [`Slots::acquire`] that have found no free slot.
    waiters: usize,
    /// How many slots idle runs are giving up for them.
    offers: usize,
}

pub struct Slots {
    free: Arc<Semaphore>,
    demand: watch::Sender<Demand>,
}

impl Slots {
    pub fn new(count: u16) -> Self {
        Self { free: Arc::new(Semaphore::new(count.into())), demand: watch::Sender::default() }
    }

    pub fn try_acquire(&self) -> Option<Slot> {
        self.free.clone().try_acquire_owned().ok()
    }

    pub fn are_all_taken(&self) -> bool {
        self.free.available_permits() == 0
    }

    pub async fn acquire(&self) -> Slot {
        if let Some(slot) = self.try_acquire() {
            return slot;
        }
        self.demand.send_modify(|demand| demand.waiters += 1);
        let _waiter = Waiter(self);
        self.free.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Returns when a slot is needed, in one caller for each. That caller must then give up its own. Safe to cancel.
    pub async fn wanted(&self) {
        let mut demand = self.demand.subscribe();
        while !self.try_offer() {
            // The sender lives as long as `self`.
            let _ = demand.changed().await;
        }
    }

    fn try_offer(&self) -> bool {
        self.demand.send_if_modified(|demand| {
            let is_needed = demand.offers < demand.waiters;
            demand.offers += usize::from(is_needed);
            is_needed
        })
    }
}

/// Ends a wait for a slot, whether it was met or given up.
struct Waiter<'a>(&'a Slots);

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.0.demand.send_modify(|demand| {
            demand.waiters -= 1;
            demand.offers = demand.offers.saturating_sub(1);
        });
    }
}
