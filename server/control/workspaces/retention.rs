//! The files of runs that have finished: saving what was left unsaved, discarding, and expiry.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tracing::{info, warn};
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::{RunFolder, remove_trees};

use super::sharing::{collect_pool, collect_pools, pool_of};
use super::{LOSS, RequiredPatch, SaveOutcome, Workspaces, attempt_without_patch};
use crate::error::ServiceError;
use crate::storage::{Storage, chain_of};
use crate::store::{Ledger, StoredRun};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60 * 60);
/// A pod that is left over takes its share of the cluster, and one with unsaved work may be evicted at any time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// Removes the snapshots of the chain that `last` ends. Returns false if it is not the end, or they were gone.
///
/// Unless the chain's history is to go too, the caller has checked [`attempt_without_patch`]. What the chain has
/// shared takes room until its pool is collected.
pub async fn delete_snapshots(ledger: &Ledger, storage: &Storage, last: &StoredRun) -> anyhow::Result<bool> {
    // Marked first, so that no resume starts on files that are being deleted.
    let is_marked = ledger.discard(last.attempt.id()).await?;
    if is_marked || last.is_discarded {
        remove_files(storage, last.attempt.chain).await?;
    }
    Ok(is_marked)
}

/// Removes the patches and the history of a chain that has been discarded.
pub async fn delete_history(ledger: &Ledger, storage: &Storage, chain: RunId) -> anyhow::Result<()> {
    let patches = Vec::from_iter(ledger.chain(chain).await?.iter().map(|run| storage.patch(run.attempt.id())));
    spawn_blocking(|| remove_trees(patches)).await??;
    ledger.delete_history(chain).await
}

async fn remove_files(storage: &Storage, chain: RunId) -> anyhow::Result<()> {
    storage.trash(storage.run_folder(chain).path().to_owned()).await?.await?;
    storage.trash(storage.layers(chain)).await?.await
}

impl Workspaces {
    /// Deletes the files of the chain that `last` ends, once its patches are stored. Returns whether any were kept.
    pub async fn discard(&self, last: &StoredRun) -> Result<bool, ServiceError> {
        if let Err(refusal) = self.store_patches(last.attempt.chain, RequiredPatch::WholeOrPartial).await {
            // A resume may have come first.
            let is_discardable = self.reload(last.attempt.id()).await?.is_discardable();
            return if is_discardable { Err(refusal) } else { Ok(false) };
        }
        let _chain = self.lock_chain(last.attempt.chain).await;
        Ok(self.delete_files(last).await?)
    }

    /// Deletes all that is stored of the chain that `last` ends.
    pub async fn delete(&self, last: &StoredRun) -> Result<(), ServiceError> {
        let id = last.attempt.id();
        let _chain = self.lock_chain(last.attempt.chain).await;
        let last = self.reload(id).await?;
        if !last.ends_its_chain() {
            let why = if last.successor.is_some() { "it has been resumed" } else { "it has not finished" };
            return Err(ServiceError::Conflict(format!("run {id} cannot be deleted: {why}")));
        }
        self.delete_files(&last).await?;
        Ok(delete_history(&self.ledger, &self.storage, last.attempt.chain).await?)
    }

    /// Also removes a workspace that the placement holds outside the storage. The caller holds the chain's lock.
    async fn delete_files(&self, last: &StoredRun) -> anyhow::Result<bool> {
        let is_marked = delete_snapshots(&self.ledger, &self.storage, last).await?;
        if is_marked && let Err(error) = self.placement.remove(&self.folder_of(&last.attempt)).await {
            warn!("{error:#}");
        }
        if let Err(error) = collect_pool(&self.storage, pool_of(&self.storage, &last.attempt)).await {
            warn!("{error:#}");
        }
        Ok(is_marked)
    }

    /// Saves the workspace of a finished run, if that failed when it ended. The caller holds the chain's lock.
    pub async fn finalize(&self, id: RunId) -> anyhow::Result<StoredRun> {
        let run = self.ledger.run(id).await?.context("the run has just been pruned")?;
        if !run.ends_its_chain() || run.is_discarded {
            return Ok(run);
        }
        let folder = self.folder_of(&run.attempt);
        self.placement.clear(&folder).await?;
        let mut journal = self.ledger.journal(&run, watch::Sender::default());
        let saved = self.salvage(&run.attempt, &mut journal, pending()).await;
        // Even a salvage that has failed may have stored the patch.
        journal.commit().await;
        let saved = saved.with_context(|| {
            format!("the run's workspace must first be saved from {}", self.placement.location(&folder))
        })?;
        if saved == SaveOutcome::PartlyLost {
            warn!(%id, "{LOSS}");
        }
        match self.remove_folder(&run.attempt, &mut journal).await {
            // A pod on a lost node must not hold up a resume. A sweep removes it later.
            Err(error) if saved == SaveOutcome::PartlyLost => warn!("the run's folder stays for now: {error:#}"),
            removed => removed.context("the run's old folder must first be removed")?,
        }
        self.ledger.run(id).await?.context("the run has just been pruned")
    }

    /// Does what a run's end has left out: the final checkpoint and the patch after a force-stop, which does not wait
    /// for them, and the patch of a run that ended while it was suspended.
    pub async fn finish_saving(&self, mut run: StoredRun) -> Result<(), ServiceError> {
        if run.holds_its_workspace() {
            let _chain = self.lock_chain(run.attempt.chain).await;
            run = self.finalize(run.attempt.id()).await?;
        }
        if run.state.graph_started && run.state.patch.is_none() && !run.state.is_workspace_lost {
            self.stored_patch(&run).await?;
        }
        Ok(())
    }

    /// Removes what an earlier server was about to, and from then on the snapshots of successes as they expire.
    pub async fn start_retention(self: &Arc<Self>, keep_succeeded: Duration) -> anyhow::Result<()> {
        // Both are listed now, before this server has any of its own.
        let temporaries = self.storage.temporaries()?;
        let remote_folders = self.placement.list_remote().await?;
        let workspaces = self.clone();
        tokio::spawn(async move {
            workspaces.sweep(remote_folders, true).await;
            if let Err(error) = workspaces.remove_leftovers(temporaries).await {
                warn!("cannot tidy the storage: {error:#}");
            }
            workspaces.keep_expiring(keep_succeeded).await;
        });
        tokio::spawn(self.caches.clone().keep_tidying());
        tokio::spawn(self.caches.clone().keep_tidying_setups());
        tokio::spawn(self.clone().keep_sweeping(SWEEP_INTERVAL.min(keep_succeeded)));
        Ok(())
    }

    async fn keep_expiring(&self, keep_succeeded: Duration) {
        let mut without_patch = HashSet::new();
        loop {
            if let Err(error) = self.expire(keep_succeeded, &mut without_patch).await {
                warn!("cannot remove expired snapshots: {error:#}");
            }
            // This also ends a collection that a kill has interrupted.
            if let Err(error) = collect_pools(&self.storage).await {
                warn!("{error:#}");
            }
            if let Err(error) = self.mirrors.prune().await {
                warn!("cannot prune the mirrors: {error:#}");
            }
            tokio::time::sleep(EXPIRY_INTERVAL.min(keep_succeeded)).await;
        }
    }

    async fn keep_sweeping(self: Arc<Self>, interval: Duration) {
        loop {
            tokio::time::sleep(interval).await;
            match self.placement.list_remote().await {
                Ok(folders) => self.sweep(folders, false).await,
                Err(error) => warn!("cannot tidy up after finished runs: {error:#}"),
            }
        }
    }

    async fn sweep(&self, folders: Vec<RunFolder>, is_at_start: bool) {
        for folder in folders {
            if let Err(error) = self.collect_folder(&folder, is_at_start).await {
                warn!("cannot tidy up {}: {error:#}", self.placement.location(&folder));
            }
        }
    }

    /// Removes the folder, unless its chain is unfinished or it has work that is not saved. At the server's start, any
    /// process in the folder of a finished chain is an earlier server's, and is ended.
    async fn collect_folder(&self, folder: &RunFolder, is_at_start: bool) -> anyhow::Result<()> {
        let placement = &self.placement;
        let Some(chain) = chain_of(folder.path()) else {
            return if is_at_start { placement.remove(folder).await } else { Ok(()) };
        };
        let _chain = self.lock_chain(chain).await;
        match self.ledger.last_attempt(chain).await? {
            Some(last) if last.finished_at.is_none() => Ok(()),
            Some(last) if !last.holds_its_workspace() => {
                placement.remove(folder).await.inspect(|()| info!(%chain, "removed an orphan"))
            }
            Some(_) if is_at_start => placement.clear(folder).await,
            Some(last) if !self.is_short_of_room().await => self.finalize(last.attempt.id()).await.map(drop),
            // As when an older ledger has been put back. This may be all that is left of that run.
            None if is_at_start => {
                warn!("the ledger has no run {chain}, so {} is yours to remove", placement.location(folder));
                placement.clear(folder).await
            }
            _ => Ok(()),
        }
    }

    async fn remove_leftovers(&self, temporaries: Vec<std::path::PathBuf>) -> anyhow::Result<()> {
        let storage = self.storage.clone();
        for path in temporaries {
            let folder = RunFolder::new(path.clone());
            self.placement.clear(&folder).await?;
            self.mirrors.clear(&folder).await?;
            storage.trash(path).await?.await?;
        }
        for chain in spawn_blocking(move || storage.chains_with_files()).await?? {
            match self.ledger.run(chain).await? {
                Some(first) if first.is_discarded => remove_files(&self.storage, chain).await?,
                Some(_) => {}
                None => warn!(
                    "the storage has files of run {chain}, which the ledger does not know: the ledger is from an older \
                     backup, or has lost its write-ahead log"
                ),
            }
        }
        Ok(())
    }

    /// `without_patch` has the runs whose patches this server has tried to make in vain. It does not try again.
    async fn expire(&self, age: Duration, without_patch: &mut HashSet<RunId>) -> anyhow::Result<()> {
        let storage = &self.storage;
        for id in self.ledger.kept_successes_older_than(age).await? {
            // A success that has been followed up leaves its files to its successor.
            let Some(run) = self.ledger.run(id).await?.filter(StoredRun::ends_its_chain) else { continue };
            let chain = run.attempt.chain;
            if !matches!(attempt_without_patch(&self.ledger, storage, chain, RequiredPatch::Whole).await, Ok(None)) {
                if without_patch.contains(&id) {
                    continue;
                }
                if let Err(error) = self.store_patches(chain, RequiredPatch::Whole).await {
                    warn!(%id, "snapshots do not expire: {error}");
                    without_patch.insert(id);
                    continue;
                }
            }
            let _chain = self.lock_chain(chain).await;
            if delete_snapshots(&self.ledger, storage, &run).await? {
                info!(%id, "snapshots expired");
            }
        }
        Ok(())
    }
}
