//! The files of runs: saving them, downloading them, and removing them when they are no longer needed.

pub mod caches;
mod checkouts;
mod downloads;
mod lookups;
mod mirrors;
mod patches;
pub mod recording;
mod retention;
mod saving;
mod sharing;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::{Semaphore, watch};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::MinFree;

use self::caches::Caches;
use self::downloads::Download;
pub use self::mirrors::{BorrowedPack, Mirrors};
pub use self::patches::{RequiredPatch, attempt_without_patch};
pub use self::retention::{delete_history, delete_snapshots};
pub use self::saving::{LOSS, SaveOutcome};
pub use self::sharing::{collect_pools, layers_of, orphaned_bytes};
use crate::body_writer::BodyWriters;
use crate::error::ServiceError;
use crate::link::Requester;
use crate::locks::{Guard, Locks};
use crate::placement::Placement;
use crate::storage::Storage;
use crate::store::{Ledger, StoredRun};

/// How many downloads may be in preparation, each of which may hold a worker. Others wait.
const MAX_DOWNLOADS: usize = 16;

pub struct Workspaces {
    ledger: Ledger,
    storage: Storage,
    placement: Arc<dyn Placement>,
    pub mirrors: Mirrors,
    pub caches: Arc<Caches>,
    pub min_free: MinFree,
    /// The workers that hold a run's latest files.
    live: watch::Sender<HashMap<RunId, Requester>>,
    download_slots: Arc<Semaphore>,
    /// Taken before one of `download_slots`, so that the requests for one slow file cannot take them all.
    download_locks: Locks<(RunId, Download)>,
    body_writers: BodyWriters,
    lookup_slots: Semaphore,
    /// Held while a finished run's patch is made. Taken before the chain's lock.
    patch_locks: Locks<RunId>,
    chain_locks: Locks<RunId>,
}

impl Workspaces {
    pub fn new(
        ledger: Ledger,
        storage: Storage,
        placement: Arc<dyn Placement>,
        mirrors: Mirrors,
        caches: Caches,
        min_free: MinFree,
    ) -> Self {
        Self {
            ledger,
            storage,
            placement,
            mirrors,
            caches: Arc::new(caches),
            min_free,
            live: watch::Sender::default(),
            download_slots: Arc::new(Semaphore::new(MAX_DOWNLOADS)),
            download_locks: Locks::new(),
            body_writers: BodyWriters::new(),
            lookup_slots: Semaphore::new(lookups::MAX_LOOKUPS),
            patch_locks: Locks::new(),
            chain_locks: Locks::new(),
        }
    }

    /// Sends downloads of the run to its worker, until the result is dropped.
    pub fn serve_from(&self, run: RunId, worker: Requester) -> LiveWorkspace {
        self.live.send_modify(|live| {
            live.insert(run, worker);
        });
        LiveWorkspace { run, live: self.live.clone() }
    }

    /// Held while a finished chain's folder is saved, read by a worker, removed, or passed to a successor.
    pub async fn lock_chain(&self, chain: RunId) -> Guard {
        self.chain_locks.lock(chain).await
    }

    async fn reload(&self, run: RunId) -> Result<StoredRun, ServiceError> {
        self.ledger.run(run).await?.ok_or_else(|| ServiceError::NotFound("run was not found".to_owned()))
    }

    async fn is_short_of_room(&self) -> bool {
        self.storage.free_bytes().await < self.min_free.0
    }
}

pub struct LiveWorkspace {
    run: RunId,
    live: watch::Sender<HashMap<RunId, Requester>>,
}

impl Drop for LiveWorkspace {
    fn drop(&mut self) {
        self.live.send_modify(|live| {
            live.remove(&self.run);
        });
    }
}

/// Runs `work` to its end even if the client hangs up, which could otherwise leave a change half made.
pub async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, ServiceError>> + Send + 'static,
) -> Result<T, ServiceError> {
    tokio::spawn(work).await.map_err(anyhow::Error::from)?
}
