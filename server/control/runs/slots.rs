//! How many runs may have a worker at once. A run that only waits gives up its slot when another needs it.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

pub type Slot = OwnedSemaphorePermit;

pub struct Slots {
    free: Arc<Semaphore>,
    /// How many callers of [`Self::acquire`] no idle run has offered its slot yet.
    demand: watch::Sender<usize>,
}

impl Slots {
    pub fn new(count: u16) -> Self {
        Self { free: Arc::new(Semaphore::new(count.into())), demand: watch::Sender::new(0) }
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
        self.demand.send_modify(|demand| *demand += 1);
        let _demand = Demand(self);
        self.free.clone().acquire_owned().await.expect("the semaphore is never closed")
    }

    /// Returns when a slot is needed, in one caller for each. That caller must then give up its own. Safe to cancel.
    pub async fn wanted(&self) {
        let mut demand = self.demand.subscribe();
        while !self.lower_demand() {
            // The sender lives as long as `self`.
            let _ = demand.changed().await;
        }
    }

    fn lower_demand(&self) -> bool {
        self.demand.send_if_modified(|demand| {
            let was_positive = *demand > 0;
            *demand = demand.saturating_sub(1);
            was_positive
        })
    }
}

/// Withdraws a demand that was met in another way, or given up.
struct Demand<'a>(&'a Slots);

impl Drop for Demand<'_> {
    fn drop(&mut self) {
        self.0.lower_demand();
    }
}
