//! Gets a run's work out of its workspace: into checkpoints, and into its patch.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::event::{Checkpoint, Event, Level, Position};
use zeroshot_protocol::link::{CacheUse, Command, Report, RequestError, RunSpec, Step, StepError, WorkerRequest};
use zeroshot_worker::host::RunFolder;

use super::recording::await_request;
use super::{Workspaces, layers_of};
use crate::link::Link;
use crate::placement::{LaunchSpec, Worker};
use crate::store::{Attempt, Journal};

#[derive(Clone, Copy, PartialEq)]
pub enum SaveOutcome {
    Whole,
    /// The workspace went before it was saved.
    PartlyLost,
}

pub const LOSS: &str =
    "The workspace is gone, and with it whatever changed after the last checkpoint. A resume starts from that";

/// How long a patch may hold up a resume, or the end of a run that could not be saved.
const QUICK_PATCH_TIMEOUT: Duration = Duration::from_secs(10);

impl Workspaces {
    pub fn folder_of(&self, attempt: &Attempt) -> RunFolder {
        self.storage.run_folder(attempt.chain)
    }

    /// For a helper: a worker on the run's folder that has no secrets, and runs none of the run's own code.
    pub fn launch_spec(&self, attempt: &Attempt) -> LaunchSpec {
        LaunchSpec {
            run: None,
            size: attempt.meta.size.clone(),
            folder: self.folder_of(attempt),
            layers: layers_of(&self.storage, attempt),
            base_layer: None,
            spec: RunSpec::source_only(attempt.meta.source.clone()),
            image: None,
            delays: Default::default(),
        }
    }

    /// Layers are named after their run, which is how `prune` knows whose they are.
    pub fn save_request(&self, attempt: &Attempt) -> WorkerRequest {
        WorkerRequest::Save { layer: format!("{}.{}", attempt.id(), Uuid::now_v7().simple()), min_free: self.min_free }
    }

    /// Saves the workspace, and records that at the run's position. `None` if the worker has gone.
    pub async fn checkpoint(
        &self,
        attempt: &Attempt,
        link: &mut Link,
        journal: &mut Journal,
    ) -> Option<Result<(), RequestError>> {
        let saved = await_request(link, journal, self.save_request(attempt)).await?;
        Some(saved.map(|layer| record_checkpoint(journal, journal.state().position.clone(), layer, false)))
    }

    /// A checkpoint of a suspended run, whose files are those of its last one.
    pub fn repeat_checkpoint(&self, journal: &mut Journal) {
        if let Some(last) = journal.state().checkpoint.clone() {
            record_checkpoint(journal, journal.state().position.clone(), last.layer, false);
        }
    }

    /// Takes a checkpoint of a workspace whose worker has gone.
    pub async fn checkpoint_with_helper(&self, attempt: &Attempt, journal: &mut Journal) -> anyhow::Result<()> {
        let mut helper = self.start_helper(attempt, journal).await?;
        let saved = self.checkpoint(attempt, &mut helper.link, journal).await;
        end_helper(helper, saved).await
    }

    /// Takes the final checkpoint, and makes the patch. What is not done at `deadline` is left for later. `None` if the
    /// worker has gone.
    pub async fn save_last(
        &self,
        attempt: &Attempt,
        link: &mut Link,
        journal: &mut Journal,
        deadline: impl Future<Output = ()>,
    ) -> Option<Result<(), RequestError>> {
        let mut deadline = pin!(deadline);
        let layer = tokio::select! {
            layer = await_request(link, journal, self.save_request(attempt)) => layer?,
            () = &mut deadline => {
                let cause = "saving it takes longer than a stop may, and goes on after the run has ended".to_owned();
                return Some(Err(RequestError::new(cause)));
            }
        };
        let saved = layer.map(|layer| record_checkpoint(journal, journal.state().position.clone(), layer, true));
        // A patch often fits where a checkpoint does not, and then lets the workspace be discarded. It is needed once.
        if saved.is_err() && journal.state().patch.is_some() {
            return Some(saved);
        }
        let has_finished = journal.state().result.is_some();
        let limit = if saved.is_err() || has_finished { QUICK_PATCH_TIMEOUT } else { Duration::MAX };
        let made = tokio::select! {
            made = timeout(limit, self.store_patch(attempt, link, journal)) => made.ok(),
            () = deadline => None,
        };
        // A missing patch is made when someone asks for it.
        let notice = match made {
            Some(Ok(())) => return Some(saved),
            Some(Err(error)) => format!("The run's patch could not be made: {error:#}"),
            None => "The run's patch is not ready, and is made later".to_owned(),
        };
        if !has_finished {
            let archive = attempt.url_of("workspace.tar.gz");
            journal.push(&Event::log(Level::Warn, format!("{notice}. The archive has all its files: {archive}")));
        }
        Some(saved)
    }

    async fn store_patch(&self, attempt: &Attempt, link: &mut Link, journal: &mut Journal) -> anyhow::Result<()> {
        let request = WorkerRequest::Patch { file: self.storage.patch(attempt.id()), min_free: self.min_free };
        await_request(link, journal, request).await.context("the run's worker has gone")??;
        self.record_patch(attempt, journal).await
    }

    /// Records the digest of the patch that has just been stored, if there is one.
    pub async fn record_patch(&self, attempt: &Attempt, journal: &mut Journal) -> anyhow::Result<()> {
        if let Some(digest) = self.storage.digest_patch(attempt.id()).await?
            && journal.state().patch.as_ref() != Some(&digest)
        {
            journal.push(&Event::PatchStored(digest));
        }
        Ok(())
    }

    /// Brings a run that has no worker to the point where a final checkpoint holds its files.
    ///
    /// This one path covers a killed server, a killed worker, a disk that was full, a suspended run, and a backup of a
    /// live run.
    pub async fn salvage(
        &self,
        attempt: &Attempt,
        journal: &mut Journal,
        deadline: impl Future<Output = ()>,
    ) -> anyhow::Result<SaveOutcome> {
        // A workspace that has been saved may be half removed, and must not give the patch.
        if journal.state().has_unsaved_work() && self.placement.has_workspace(&self.folder_of(attempt)).await? {
            let mut helper = self.start_helper(attempt, journal).await?;
            let saved = self.save_last(attempt, &mut helper.link, journal, deadline).await;
            end_helper(helper, saved).await?;
        }
        // With no workspace to save, the run ends on the files that it last saved, or was to start on.
        // The loss is in the same commit as the final checkpoint, so that nothing can take that for the run's last work.
        if journal.state().has_unsaved_work() {
            journal.push(&Event::WorkspaceLost);
        }
        let position = journal.state().position.clone();
        match (journal.state().checkpoint.clone(), attempt.base_layer.clone()) {
            (Some(last), _) if !last.is_final => record_checkpoint(journal, last.position, last.layer, true),
            // A checkpoint needs a position, and a run may be lost before it has recorded any.
            (None, Some(base)) if position != Position::default() => record_checkpoint(journal, position, base, true),
            _ => {}
        }
        Ok(if journal.state().is_workspace_lost { SaveOutcome::PartlyLost } else { SaveOutcome::Whole })
    }

    async fn start_helper(&self, attempt: &Attempt, journal: &mut Journal) -> anyhow::Result<Worker> {
        let launch = LaunchSpec { base_layer: attempt.last_layer(journal.state()), ..self.launch_spec(attempt) };
        let helper = self.placement.start(launch, &CancellationToken::new()).await?;
        journal.last_report = 0;
        Ok(helper)
    }

    /// The checkpoint that holds the workspace is committed before the workspace goes.
    pub async fn remove_folder(&self, attempt: &Attempt, journal: &mut Journal) -> anyhow::Result<()> {
        if journal.state().graph_started {
            journal.commit().await;
        }
        self.placement.remove(&self.folder_of(attempt)).await
    }

    /// Makes the patch of a layer, in a folder of its own: the chain's may be in use.
    pub(super) async fn patch_of_layer(&self, attempt: &Attempt, layer: String, file: PathBuf) -> anyhow::Result<()> {
        let folder = RunFolder::new(self.storage.temporary());
        let launch = LaunchSpec { folder: folder.clone(), ..self.launch_spec(attempt) };
        let outcome = self.make_patch_with_helper(launch, Some(layer), file).await;
        warn_if_left(self.placement.remove(&folder).await);
        outcome
    }

    /// Makes the patch of a workspace that has no worker and could not be saved.
    pub(super) async fn patch_of_workspace(&self, attempt: &Attempt, file: PathBuf) -> anyhow::Result<()> {
        self.make_patch_with_helper(self.launch_spec(attempt), None, file).await
    }

    async fn make_patch_with_helper(
        &self,
        launch: LaunchSpec,
        layer: Option<String>,
        file: PathBuf,
    ) -> anyhow::Result<()> {
        let mut helper = self.placement.start(launch, &CancellationToken::new()).await?;
        let making = async {
            if let Some(layer) = layer {
                helper.link.send(vec![Command::WatchDisk(self.min_free)]).await;
                restore(&mut helper.link, layer).await?;
            }
            helper.link.call(WorkerRequest::Patch { file, min_free: self.min_free }).await?;
            Ok(())
        };
        let made = making.await;
        warn_if_left(helper.destroy().await);
        made
    }
}

/// If the helper gave no answer, the way that it ended is the cause.
async fn end_helper(helper: Worker, saved: Option<Result<(), RequestError>>) -> anyhow::Result<()> {
    let exit = helper.destroy().await;
    match saved {
        Some(saved) => Ok(saved?),
        None => Err(exit.err().unwrap_or_else(|| anyhow::anyhow!("its worker was stuck"))),
    }
}

/// A patch that has been made is whole, however its worker then ends.
fn warn_if_left(cleanup: anyhow::Result<()>) {
    if let Err(error) = cleanup {
        tracing::warn!("cannot clean up after making a patch: {error:#}");
    }
}

async fn restore(link: &mut Link, layer: String) -> anyhow::Result<()> {
    link.send(vec![Command::Prepare {
        step: Step::Restore { layer },
        budget: Duration::MAX,
        cache: CacheUse::default(),
    }])
    .await;
    match link.next_after_logs().await? {
        Report::Prepared { outcome: Err(StepError::Failed { cause } | StepError::OutOfMemory { cause }), .. } => {
            bail!(cause)
        }
        _ => Ok(()),
    }
}

fn record_checkpoint(journal: &mut Journal, position: Position, layer: String, is_final: bool) {
    journal.push(&Event::CheckpointSaved(Checkpoint { id: Uuid::now_v7().to_string(), position, layer, is_final }));
}
