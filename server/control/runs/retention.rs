//! The files of runs that have finished: saving what was left unsaved, discarding, and expiry.

use std::collections::HashSet;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::task::spawn_blocking;
use tracing::{info, warn};
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::{RunFolder, remove_trees};

use super::{Enough, Runs, attempt_without_patch, detached};
use crate::error::ServiceError;
use crate::runs::supervisor::{LOSS, Services, Work, remove_folder, salvage};
use crate::storage::{Storage, chain_of};
use crate::store::{Ledger, StoredRun};
use crate::team::{Caller, audit};

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60 * 60);
/// A pod that is left over takes its share of the cluster, and one with unsaved work may be evicted at any time.
const SWEEP_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// Removes the snapshots of the chain that `last` ends. Returns false if it is not the end, or they were gone.
///
/// Unless the chain's history is to go too, the caller has checked [`attempt_without_patch`].
pub async fn discard(ledger: &Ledger, storage: &Storage, last: &StoredRun) -> anyhow::Result<bool> {
    // Marked first, so that no resume starts on files that are being deleted.
    let is_marked = ledger.discard(last.attempt.id()).await?;
    if is_marked || last.is_discarded {
        remove_files(storage, last.attempt.chain).await?;
    }
    Ok(is_marked)
}

/// Removes the patches and the history of a chain that has been discarded.
pub async fn forget(ledger: &Ledger, storage: &Storage, chain: RunId) -> anyhow::Result<()> {
    let patches = Vec::from_iter(ledger.chain(chain).await?.iter().map(|run| storage.patch(run.attempt.id())));
    spawn_blocking(|| remove_trees(patches)).await??;
    ledger.forget(chain).await
}

async fn remove_files(storage: &Storage, chain: RunId) -> anyhow::Result<()> {
    storage.trash(storage.run_folder(chain).path().to_owned()).await?.await?;
    storage.trash(storage.layers(chain)).await?.await
}

impl Runs {
    /// Returns whether anything was kept.
    pub async fn discard_workspace(self: &Arc<Self>, caller: &Caller, id: &str) -> Result<bool, ServiceError> {
        let (run, caller) = (self.find_to_change(caller, id).await?, caller.clone());
        if !run.is_discardable() {
            return Ok(false);
        }
        let runs = self.clone();
        detached(async move {
            if let Err(refusal) = runs.store_patches(run.attempt.chain, Enough::AlsoPartial).await {
                // A resume may have come first.
                let is_discardable = runs.find(&run.attempt.id().to_string()).await?.is_discardable();
                return if is_discardable { Err(refusal) } else { Ok(false) };
            }
            let _chain = runs.lock_chain(run.attempt.chain).await;
            let was_kept = runs.discard(&run).await?;
            audit(&runs.ledger, &caller, "discarded the workspace of the run", run.attempt.id()).await;
            Ok(was_kept)
        })
        .await
    }

    /// Removes all that is stored of the chain that `last` ends.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, last: &str) -> Result<(), ServiceError> {
        let (runs, last, caller) =
            (self.clone(), self.find_to_change(caller, last).await?.attempt.id(), caller.clone());
        detached(async move {
            let (ledger, storage, id) = (&runs.ledger, &runs.services.storage, last.to_string());
            let _chain = runs.lock_chain(runs.find(&id).await?.attempt.chain).await;
            let run = runs.find(&id).await?;
            if !run.ends_its_chain() {
                let why = if run.successor.is_some() { "it has been resumed" } else { "it has not finished" };
                return Err(ServiceError::Conflict(format!("run {id} cannot be deleted: {why}")));
            }
            runs.discard(&run).await?;
            forget(ledger, storage, run.attempt.chain).await?;
            info!(id, "deleted");
            audit(ledger, &caller, "deleted the run", format!("{id} ({})", run.attempt.meta.title)).await;
            Ok(())
        })
        .await
    }

    /// Also removes a workspace that the placement holds outside the storage. The caller holds the chain's lock.
    async fn discard(&self, last: &StoredRun) -> anyhow::Result<bool> {
        let Services { storage, placement, .. } = &*self.services;
        let is_marked = discard(&self.ledger, storage, last).await?;
        if is_marked && let Err(error) = placement.remove(&storage.run_folder(last.attempt.chain)).await {
            warn!("{error:#}");
        }
        Ok(is_marked)
    }

    /// Saves the workspace of a finished run, if that failed when it ended. The caller holds the chain's lock.
    pub(super) async fn finalize_workspace(&self, run: StoredRun) -> anyhow::Result<StoredRun> {
        let run = self.ledger.run(run.attempt.id()).await?.context("the run has just been pruned")?;
        if !run.ends_its_chain() || run.is_discarded {
            return Ok(run);
        }
        let folder = self.services.storage.run_folder(run.attempt.chain);
        self.services.placement.clear(&folder).await?;
        let mut journal = self.ledger.journal(&run);
        let work = salvage(&run.attempt, &mut journal, &self.services, pending()).await;
        // Even a salvage that has failed may have stored the patch.
        journal.commit().await;
        let work = work.with_context(|| {
            format!("the run's workspace must first be saved from {}", self.services.placement.location(&folder))
        })?;
        if work == Work::PartlyLost {
            warn!(id = %run.attempt.id(), "{LOSS}");
        }
        match remove_folder(&run.attempt, &mut journal, &self.services).await {
            // A pod on a lost node must not hold up a resume. A sweep removes it later.
            Err(error) if work == Work::PartlyLost => warn!("the run's folder stays for now: {error:#}"),
            removed => removed.context("the run's old folder must first be removed")?,
        }
        self.ledger.run(run.attempt.id()).await?.context("the run has just been pruned")
    }

    /// Does what a force-stop has not waited for: the final checkpoint, and the patch.
    pub(super) async fn finish_saving(&self, id: RunId) -> Result<(), ServiceError> {
        let mut run = self.find(&id.to_string()).await?;
        if run.holds_its_workspace() {
            let _chain = self.lock_chain(run.attempt.chain).await;
            run = self.finalize_workspace(run).await?;
        }
        if run.state.graph_started && run.state.patch.is_none() && !run.state.is_workspace_lost {
            self.stored_patch(&run).await?;
        }
        Ok(())
    }

    /// Removes what an earlier server was about to, and from then on the snapshots of successes as they expire.
    pub async fn start_retention(self: &Arc<Self>, keep_succeeded: Duration) -> anyhow::Result<()> {
        // Listed now, before this server has any of its own.
        let (runs, temporaries) = (self.clone(), self.services.storage.temporaries()?);
        let elsewhere = self.services.placement.list_remote().await?;
        tokio::spawn(async move {
            runs.sweep(elsewhere, true).await;
            if let Err(error) = runs.remove_leftovers(temporaries).await {
                warn!("cannot tidy the storage: {error:#}");
            }
            let mut without_patch = HashSet::new();
            loop {
                if let Err(error) = runs.expire(keep_succeeded, &mut without_patch).await {
                    warn!("cannot remove expired snapshots: {error:#}");
                }
                if let Err(error) = runs.services.mirrors.prune().await {
                    warn!("cannot prune the mirrors: {error:#}");
                }
                tokio::time::sleep(EXPIRY_INTERVAL.min(keep_succeeded)).await;
            }
        });
        let runs = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(SWEEP_INTERVAL.min(keep_succeeded)).await;
                match runs.services.placement.list_remote().await {
                    Ok(folders) => runs.sweep(folders, false).await,
                    Err(error) => warn!("cannot tidy up after finished runs: {error:#}"),
                }
            }
        });
        Ok(())
    }

    async fn sweep(&self, folders: Vec<RunFolder>, is_at_start: bool) {
        for folder in folders {
            if let Err(error) = self.tidy(&folder, is_at_start).await {
                warn!("cannot tidy up {}: {error:#}", self.services.placement.location(&folder));
            }
        }
    }

    /// A folder is needed while its chain is live, or while it has work that is not saved. At the start, whatever is
    /// still going on in any other is an earlier server's.
    async fn tidy(&self, folder: &RunFolder, is_at_start: bool) -> anyhow::Result<()> {
        let Services { placement, storage, min_free_bytes, .. } = &*self.services;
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
            Some(last) if storage.free_bytes().await >= *min_free_bytes => {
                self.finalize_workspace(last).await.map(drop)
            }
            // As when an older ledger has been put back. This may be all that is left of that run.
            None if is_at_start => {
                warn!("the ledger has no run {chain}, so {} is yours to remove", placement.location(folder));
                placement.clear(folder).await
            }
            _ => Ok(()),
        }
    }

    async fn remove_leftovers(&self, temporaries: Vec<std::path::PathBuf>) -> anyhow::Result<()> {
        let storage = self.services.storage.clone();
        for path in temporaries {
            let folder = RunFolder::new(path.clone());
            self.services.placement.clear(&folder).await?;
            self.services.mirrors.clear(&folder).await?;
            storage.trash(path).await?.await?;
        }
        for chain in spawn_blocking(move || storage.chains_with_files()).await?? {
            match self.ledger.run(chain).await? {
                Some(first) if first.is_discarded => remove_files(&self.services.storage, chain).await?,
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
        let storage = &self.services.storage;
        for id in self.ledger.kept_successes_older_than(age).await? {
            let Some(run) = self.ledger.run(id).await? else { continue };
            let chain = run.attempt.chain;
            if !matches!(attempt_without_patch(&self.ledger, storage, chain, Enough::Whole).await, Ok(None)) {
                if without_patch.contains(&id) {
                    continue;
                }
                if let Err(error) = self.store_patches(chain, Enough::Whole).await {
                    warn!(%id, "snapshots do not expire: {error}");
                    without_patch.insert(id);
                    continue;
                }
            }
            let _chain = self.lock_chain(chain).await;
            if discard(&self.ledger, storage, &run).await? {
                info!(%id, "snapshots expired");
            }
        }
        Ok(())
    }
}
