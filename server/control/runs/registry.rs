//! The little that the server keeps in memory of each unfinished run. What the run is doing is in the ledger.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::watch;
use zeroshot_protocol::ids::{Cursor, RunId};

use super::stop::Stop;
use crate::store::CommitPosition;

#[derive(Clone, Copy, PartialEq)]
pub enum DriverState {
    /// The run is in the scheduler's hands.
    Absent,
    /// A server that stops waits for it to leave this state.
    Working,
    /// The run has a worker, and the ledger has all that another server would need to take it over.
    Detachable,
    Finished,
}

pub struct RunHandle {
    pub id: RunId,
    pub stop: Stop,
    /// Followers see it close when the run has finished and this handle is dropped.
    pub committed: watch::Sender<CommitPosition>,
    pub driver: watch::Sender<DriverState>,
    /// Whether its inbox may hold an intervention that no driver has read.
    pub has_mail: watch::Sender<bool>,
    /// The execution whose approval or question was last shown to anyone, or 0.
    pub shown_request: AtomicU64,
    /// An earlier worker may have left processes, a container or a folder behind.
    pub may_have_leftovers: AtomicBool,
    /// It has reserved a turn under its forge's rate limit, and has not used that yet.
    pub has_poll_reservation: AtomicBool,
}

impl RunHandle {
    /// The caller has claimed the new handle, so that no driver runs before the caller is ready.
    pub fn new(id: RunId, stop: Stop, head: Cursor, may_have_leftovers: bool) -> Self {
        Self {
            id,
            stop,
            committed: watch::Sender::new(CommitPosition::at(head)),
            driver: watch::Sender::new(DriverState::Working),
            has_mail: watch::Sender::new(false),
            shown_request: AtomicU64::new(0),
            may_have_leftovers: may_have_leftovers.into(),
            has_poll_reservation: false.into(),
        }
    }

    /// Takes the sole right to start a driver for the run. Returns false if someone else has it.
    pub fn claim(&self) -> bool {
        self.driver.send_if_modified(|state| {
            let is_absent = *state == DriverState::Absent;
            if is_absent {
                *state = DriverState::Working;
            }
            is_absent
        })
    }

    pub fn is_claimed(&self) -> bool {
        *self.driver.borrow() != DriverState::Absent
    }

    pub async fn mail(&self) {
        // The sender lives as long as `self`.
        let _ = self.has_mail.subscribe().wait_for(|has_mail| *has_mail).await;
    }

    pub async fn wait_for(&self, condition: impl Fn(DriverState) -> bool) {
        // The sender lives as long as `self`.
        let _ = self.driver.subscribe().wait_for(|state| condition(*state)).await;
    }
}

#[derive(Default)]
pub struct Registry(Mutex<HashMap<RunId, Arc<RunHandle>>>);

impl Registry {
    pub fn add(&self, handle: RunHandle) -> Arc<RunHandle> {
        let handle = Arc::new(handle);
        self.lock().insert(handle.id, handle.clone());
        handle
    }

    pub fn remove(&self, handle: &RunHandle) {
        self.lock().remove(&handle.id);
        handle.driver.send_replace(DriverState::Finished);
    }

    /// A stored run that is not here has finished.
    pub fn get(&self, id: RunId) -> Option<Arc<RunHandle>> {
        self.lock().get(&id).cloned()
    }

    pub fn len(&self) -> usize {
        self.lock().len()
    }

    pub fn claimed(&self) -> Vec<Arc<RunHandle>> {
        self.lock().values().filter(|handle| handle.is_claimed()).cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<RunId, Arc<RunHandle>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
