//! Gets a run's work out of its workspace: into checkpoints, and into its patch.

use std::path::PathBuf;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, bail};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use uuid::Uuid;
use zeroshot_protocol::event::{Checkpoint, Event, Level, Position};
use zeroshot_protocol::link::{Command, MinFree, Report, RequestError, RunSpec, Step, StepError, WorkerRequest};
use zeroshot_worker::host::RunFolder;

use super::Services;
use super::recording::attend;
use crate::link::Link;
use crate::placement::LaunchSpec;
use crate::store::{Attempt, Journal};

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Whole,
    /// The workspace went before it was saved.
    PartlyLost,
}

pub const LOSS: &str =
    "The workspace is gone, and with it whatever changed after the last checkpoint. A resume starts from that";

/// How long a patch may hold up a resume, or the end of a run that could not be saved.
const QUICK_PATCH_TIMEOUT: Duration = Duration::from_secs(10);

impl Services {
    pub fn min_free(&self) -> MinFree {
        MinFree(self.min_free_bytes)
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
}

/// For a worker that runs none of the run's own code.
pub fn order(attempt: &Attempt, base_layer: Option<String>, services: &Services) -> LaunchSpec {
    LaunchSpec {
        run: None,
        size: attempt.meta.size.clone(),
        folder: services.storage.run_folder(attempt.chain),
        layers: services.storage.layers(attempt.chain),
        base_layer,
        spec: RunSpec::source_only(attempt.meta.source.clone()),
        delays: Default::default(),
    }
}

/// Layers are named after their run, which is how `prune` knows whose they are.
pub fn new_layer(attempt: &Attempt, services: &Services) -> WorkerRequest {
    WorkerRequest::Save {
        layer: format!("{}.{}", attempt.id(), Uuid::now_v7().simple()),
        min_free: services.min_free(),
    }
}

/// Saves the workspace and records that at the run's position. Nothing, if the worker has gone.
pub async fn checkpoint(
    attempt: &Attempt,
    link: &mut Link,
    journal: &mut Journal,
    services: &Services,
    is_final: bool,
) -> Option<Result<(), RequestError>> {
    let saved = attend(link, journal, new_layer(attempt, services)).await?;
    Some(saved.map(|layer| record(journal, journal.state().position.clone(), layer, is_final)))
}

/// Takes the final checkpoint, and makes the patch. What is not done at `deadline` is left for later. Nothing, if the
/// worker has gone.
pub async fn save_last(
    attempt: &Attempt,
    link: &mut Link,
    journal: &mut Journal,
    services: &Services,
    deadline: impl Future<Output = ()>,
) -> Option<Result<(), RequestError>> {
    let mut deadline = pin!(deadline);
    let saved = tokio::select! {
        saved = checkpoint(attempt, link, journal, services, true) => saved?,
        () = &mut deadline => {
            let cause = "saving it takes longer than a stop may, and goes on after the run has ended".to_owned();
            return Some(Err(RequestError { cause, is_out_of_space: false }));
        }
    };
    // A patch often fits where a checkpoint does not. It then lets the workspace be discarded.
    if saved.is_err() && journal.state().patch.is_some() {
        return Some(saved);
    }
    let has_finished = journal.state().result.is_some();
    let limit = if saved.is_err() || has_finished { QUICK_PATCH_TIMEOUT } else { Duration::MAX };
    let made = tokio::select! {
        made = timeout(limit, store_patch(attempt, link, journal, services)) => made.ok(),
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

async fn store_patch(
    attempt: &Attempt,
    link: &mut Link,
    journal: &mut Journal,
    services: &Services,
) -> anyhow::Result<()> {
    let request = WorkerRequest::Patch { file: services.storage.patch(attempt.id()), min_free: services.min_free() };
    attend(link, journal, request).await.context("the run's worker has gone")??;
    services.record_patch(attempt, journal).await
}

/// Brings a run that has no worker to the point where a final checkpoint holds its files.
///
/// This one path covers a killed server, a killed worker, a disk that was full, and a backup of a live run.
pub async fn salvage(
    attempt: &Attempt,
    journal: &mut Journal,
    services: &Services,
    deadline: impl Future<Output = ()>,
) -> anyhow::Result<Work> {
    let folder = services.storage.run_folder(attempt.chain);
    // One that has been saved may be half removed, and must not give the patch.
    if journal.state().has_unsaved_work() && services.placement.has_workspace(&folder).await? {
        let order = order(attempt, attempt.last_layer(journal.state()), services);
        let mut worker = services.placement.start(order, &CancellationToken::new()).await?;
        journal.last_report = 0;
        let saved = save_last(attempt, &mut worker.link, journal, services, deadline).await;
        let exit = worker.destroy().await;
        saved.with_context(|| exit.err().map_or("its worker was stuck".to_owned(), |error| format!("{error:#}")))??;
    }
    // With no workspace to save, the run ends on the files that it last saved, or was to start on.
    // The loss is in the same commit as the final checkpoint, so that nothing can take that for the run's last work.
    if journal.state().has_unsaved_work() {
        journal.push(&Event::WorkspaceLost);
    }
    match (journal.state().checkpoint.clone(), attempt.base_layer.clone()) {
        (Some(last), _) if !last.is_final => record(journal, last.position, last.layer, true),
        // One that was lost before it had stored its position has no true place for a checkpoint.
        (None, Some(base)) if journal.state().position != Position::default() => {
            record(journal, journal.state().position.clone(), base, true)
        }
        _ => {}
    }
    Ok(if journal.state().is_workspace_lost { Work::PartlyLost } else { Work::Whole })
}

/// The final checkpoint is on disk before the workspace goes.
pub async fn remove_folder(attempt: &Attempt, journal: &mut Journal, services: &Services) -> anyhow::Result<()> {
    if journal.state().graph_started {
        journal.commit().await;
    }
    services.placement.remove(&services.storage.run_folder(attempt.chain)).await
}

/// Makes the patch of a layer, in a folder of its own: the chain's may be in use.
pub async fn patch_of_layer(
    attempt: &Attempt,
    layer: String,
    file: PathBuf,
    services: &Services,
) -> anyhow::Result<()> {
    let folder = RunFolder::new(services.storage.temporary());
    let order = LaunchSpec { folder: folder.clone(), ..order(attempt, None, services) };
    let outcome = async {
        let mut worker = services.placement.start(order, &CancellationToken::new()).await?;
        let min_free = services.min_free();
        worker.link.send(vec![Command::WatchDisk(min_free)]).await;
        let made = async {
            restore(&mut worker.link, layer).await?;
            worker.link.call(WorkerRequest::Patch { file, min_free }).await.map(drop)
        };
        let made = made.await;
        warn_if_left(worker.destroy().await);
        made
    };
    let outcome = outcome.await;
    warn_if_left(services.placement.remove(&folder).await);
    outcome
}

/// Makes the patch of a workspace that has no worker and could not be saved.
pub async fn patch_of_workspace(attempt: &Attempt, file: PathBuf, services: &Services) -> anyhow::Result<()> {
    let mut worker = services.placement.start(order(attempt, None, services), &CancellationToken::new()).await?;
    let made = worker.link.call(WorkerRequest::Patch { file, min_free: services.min_free() }).await;
    warn_if_left(worker.destroy().await);
    made.map(drop)
}

/// A patch that has been made is whole, however its worker then ends.
fn warn_if_left(cleanup: anyhow::Result<()>) {
    if let Err(error) = cleanup {
        tracing::warn!("cannot clean up after making a patch: {error:#}");
    }
}

async fn restore(link: &mut Link, layer: String) -> anyhow::Result<()> {
    link.send(vec![Command::Prepare { step: Step::Restore { layer }, budget: Duration::MAX }]).await;
    match link.next_beyond_the_log().await? {
        Report::Prepared { outcome: Err(StepError::Failed { cause } | StepError::OutOfMemory { cause }), .. } => {
            bail!(cause)
        }
        _ => Ok(()),
    }
}

fn record(journal: &mut Journal, position: Position, layer: String, is_final: bool) {
    journal.push(&Event::CheckpointSaved(Checkpoint { id: Uuid::now_v7().to_string(), position, layer, is_final }));
}
