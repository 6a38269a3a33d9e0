//! The stored patches of finished runs. A chain's files may go only once these hold its changes.

use std::fs::File;

use anyhow::{Context, anyhow};
use tokio::sync::watch;
use tracing::warn;
use zeroshot_protocol::ids::RunId;

use super::Workspaces;
use super::downloads::{nothing_kept, workspace_lost};
use crate::error::ServiceError;
use crate::storage::{Storage, StoredPatch};
use crate::store::{Attempt, Ledger, StoredRun};

/// Which patches are enough for a run's files to go.
#[derive(Clone, Copy, PartialEq)]
pub enum RequiredPatch {
    Whole,
    /// For a person who names the run, and whom its log has told what the patch leaves out.
    WholeOrPartial,
}

/// The first attempt in the chain whose changes are only in its snapshots or its workspace.
pub async fn attempt_without_patch(
    ledger: &Ledger,
    storage: &Storage,
    chain: RunId,
    required: RequiredPatch,
) -> anyhow::Result<Option<RunId>> {
    let mut attempts = ledger.chain(chain).await?;
    // An attempt whose graph never started has only the files of an earlier one.
    attempts.retain(|run| run.state.graph_started && !run.is_discarded);
    for (index, run) in attempts.iter().enumerate() {
        // A lost workspace can never give a patch, and a later attempt has gone on from what was left of it.
        let is_superseded = run.state.is_workspace_lost && index + 1 < attempts.len();
        let is_stored = match storage.open_patch(run.attempt.id(), run.state.patch.as_ref()).await? {
            StoredPatch::Whole(_) => true,
            StoredPatch::Partial(_) => required == RequiredPatch::WholeOrPartial,
            StoredPatch::Missing | StoredPatch::Damaged => false,
        };
        if !is_superseded && !is_stored {
            return Ok(Some(run.attempt.id()));
        }
    }
    Ok(None)
}

/// The archive is the way to a change that has no patch, such as one that is too large.
pub(super) fn no_patch(attempt: &Attempt, cause: anyhow::Error) -> ServiceError {
    cause.context(format!("cannot make the patch, but {} has the files", attempt.url_of("workspace.tar.gz"))).into()
}

impl Workspaces {
    /// Opens a finished run's patch. One that is missing or damaged is first made again from the run's last files.
    pub(super) async fn stored_patch(&self, run: &StoredRun) -> Result<File, ServiceError> {
        let attempt = &run.attempt;
        let path = self.storage.patch(attempt.id());
        let _making = self.patch_locks.lock(attempt.id()).await;
        let chain_lock = self.lock_chain(attempt.chain).await;
        let mut run = self.reload(attempt.id()).await?;
        let folder = self.storage.run_folder(attempt.chain);
        if run.holds_its_workspace() && !self.placement.has_workspace(&folder).await? {
            run = self.finalize(attempt.id()).await?;
        }
        match self.storage.open_patch(attempt.id(), run.state.patch.as_ref()).await? {
            StoredPatch::Whole(file) | StoredPatch::Partial(file) => return Ok(file),
            StoredPatch::Damaged if !run.has_files() || run.state.is_workspace_lost => {
                return Err(anyhow!("{} is damaged, and the files to make it again are gone", path.display()).into());
            }
            StoredPatch::Damaged => warn!("{} is damaged, and is made again", path.display()),
            StoredPatch::Missing if run.state.is_workspace_lost => return Err(workspace_lost(&run)),
            StoredPatch::Missing => {}
        }

        if run.holds_its_workspace() {
            self.placement.clear(&folder).await?;
            self.patch_of_workspace(attempt, path).await.map_err(|error| no_patch(attempt, error))?;
            return self.record_and_open_patch(attempt.id()).await;
        }
        let layer = attempt.last_layer(&run.state).filter(|_| run.has_files()).ok_or_else(|| nothing_kept(&run))?;
        // This can take minutes, and must not hold up a resume.
        drop(chain_lock);
        self.patch_of_layer(attempt, layer, path).await.map_err(|error| no_patch(attempt, error))?;
        let _chain = self.lock_chain(attempt.chain).await;
        self.record_and_open_patch(attempt.id()).await
    }

    /// Stores every patch that the chain lacks. If its files must stay all the same, the error says why.
    pub(super) async fn store_patches(&self, chain: RunId, required: RequiredPatch) -> Result<(), ServiceError> {
        let mut failures = Vec::new();
        for run in self.ledger.chain(chain).await? {
            if run.state.result.is_some()
                && run.has_files()
                && let Err(error) = self.stored_patch(&run).await
            {
                failures.push((run.attempt.id(), error));
            }
        }
        let Some(id) = attempt_without_patch(&self.ledger, &self.storage, chain, required).await? else {
            return Ok(());
        };
        let cause = match failures.iter().find(|(failed, _)| *failed == id) {
            Some((_, error)) => error.to_string(),
            None => "it has not finished, or its patch leaves out files that could not be read".to_owned(),
        };
        Err(ServiceError::Conflict(format!(
            "run {id} has no stored patch, so its files are the last copy of its changes, and go only if the run is \
             deleted: {cause}"
        )))
    }

    /// The caller holds the chain's lock.
    async fn record_and_open_patch(&self, id: RunId) -> Result<File, ServiceError> {
        let path = self.storage.patch(id);
        let Some(run) = self.ledger.run(id).await? else {
            tokio::fs::remove_file(&path).await.context("cannot remove the patch of a deleted run")?;
            return Err(ServiceError::NotFound("the run has just been deleted".to_owned()));
        };
        let mut journal = self.ledger.journal(&run, watch::Sender::default());
        self.record_patch(&run.attempt, &mut journal).await?;
        journal.commit().await;
        Ok(tokio::fs::File::open(path).await.context("cannot open the patch")?.into_std().await)
    }
}
