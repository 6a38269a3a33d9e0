//! The result of a run, finished or live: its patch and its workspace.

use std::io;
use std::sync::Arc;

use anyhow::Context;
use futures_util::{Stream, StreamExt, stream};
use tokio::fs::File;
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::bytes::Bytes;
use tracing::{error, warn};
use zeroshot_protocol::event::RunResult;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::{RequestError, WorkerRequest};
use zeroshot_snapshot::Layers;

use super::patches::no_patch;
use super::{Runs, detached};
use crate::body_writer::ArchiveFormat;
use crate::error::ServiceError;
use crate::locks::Guard;
use crate::runs::supervisor::{new_layer, patch_of_layer, patch_of_workspace};
use crate::storage::StoredPatch;
use crate::store::StoredRun;

/// Where a run's latest files are.
enum Files {
    /// In its workspace, where its worker has just done the chore, with this result.
    Live(Result<String, RequestError>),
    /// In a workspace for which there is no room to save it. That is just when someone needs to take it elsewhere.
    Unsaved,
    Stored(Box<StoredRun>),
}

#[derive(PartialEq, Eq, Hash)]
pub(super) enum Download {
    Patch,
    Archive,
}

impl Runs {
    /// Nothing, for a run that never had files to change.
    pub async fn patch(self: &Arc<Self>, id: &str) -> Result<Option<File>, ServiceError> {
        let (runs, run) = (self.clone(), self.find(id).await?);
        if let Some(file) = self.whole_patch(&run).await? {
            return Ok(Some(file));
        }
        let turn = self.turn_to_prepare(run.attempt.id(), Download::Patch).await?;
        detached(async move {
            let _turn = turn;
            runs.make_patch(run).await
        })
        .await
    }

    async fn whole_patch(&self, run: &StoredRun) -> anyhow::Result<Option<File>> {
        if run.state.result.is_none() {
            return Ok(None);
        }
        match self.services.storage.open_patch(run.attempt.id(), run.state.patch.as_ref()).await? {
            StoredPatch::Whole(file) | StoredPatch::Partial(file) => Ok(Some(file.into())),
            StoredPatch::Missing | StoredPatch::Damaged => Ok(None),
        }
    }

    /// The turn covers only the server's own work. How fast a client then reads is of no concern to the others.
    async fn turn_to_prepare(&self, run: RunId, download: Download) -> anyhow::Result<(Guard, OwnedSemaphorePermit)> {
        let lock = self.download_locks.lock((run, download)).await;
        Ok((lock, self.downloads.clone().acquire_owned().await.context("the server is stopping")?))
    }

    async fn make_patch(&self, run: StoredRun) -> Result<Option<File>, ServiceError> {
        let (attempt, mut fresh) = (run.attempt.clone(), self.services.storage.temporary());
        if self.services.storage.free_bytes().await < self.services.min_free_bytes || run.holds_its_workspace() {
            fresh = std::env::temp_dir().join(format!("zs-patch-{}", uuid::Uuid::now_v7()));
        }
        let request = WorkerRequest::Patch { file: fresh.clone(), min_free: self.services.min_free() };
        let made = match self.latest_files(run, request).await? {
            Files::Live(outcome) => outcome.map(drop).map_err(anyhow::Error::from),
            Files::Unsaved => {
                let _chain = self.lock_chain(attempt.chain).await;
                if !self.find(&attempt.id().to_string()).await?.holds_its_workspace() {
                    return Err(ServiceError::Conflict(
                        "the run has just been resumed or discarded; try again".to_owned(),
                    ));
                }
                patch_of_workspace(&attempt, fresh.clone(), &self.services).await
            }
            Files::Stored(run) => match (&run.state.result, attempt.base_layer.clone()) {
                (_, None) if !run.state.graph_started => return Ok(None),
                (None, Some(base)) => patch_of_layer(&attempt, base, fresh.clone(), &self.services).await,
                _ => return Ok(Some(self.stored_patch(&run).await?.into())),
            },
        };
        made.map_err(|error| no_patch(&attempt, error))?;
        let file = File::open(&fresh).await.context("cannot open the patch")?;
        tokio::fs::remove_file(&fresh).await.context("cannot remove the patch")?;
        Ok(Some(file))
    }

    /// The stream ends with an error if the archive is not whole.
    pub async fn archive(
        self: &Arc<Self>,
        id: &str,
        checkpoint: Option<&str>,
        format: ArchiveFormat,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, ServiceError> {
        let run = self.find(id).await?;
        let (storage, chain) = (&self.services.storage, run.attempt.chain);
        let (layers, folder) = (Layers::new(storage.layers(chain)), storage.run_folder(chain));
        let layer = match checkpoint {
            Some(checkpoint) => Some(self.find_checkpoint(&run, checkpoint).await?.1.layer),
            None => self.latest_layer(run).await?,
        };

        let (out, mut receiver, slot) = self.outlets.open().await?;
        let placement = self.services.placement.clone();
        let writing = tokio::spawn(async move {
            let _slot = slot;
            match layer {
                Some(layer) if format == ArchiveFormat::Tar => {
                    out.fill(move |out| zeroshot_snapshot::export_tar(&layers, &layer, out)).await
                }
                Some(layer) => out.fill(move |out| zeroshot_snapshot::export(&layers, &layer, out)).await,
                None => placement
                    .export(&folder, format, out)
                    .await
                    .with_context(|| format!("it is in {}", placement.location(&folder))),
            }
        });
        let failure = stream::once(writing).filter_map(async |outcome| {
            let cause =
                format!("cannot export the workspace: {:#}", outcome.map_err(anyhow::Error::from).flatten().err()?);
            error!("{cause}");
            Some(Err(io::Error::other(cause)))
        });
        let mut chunks = stream::poll_fn(move |context| receiver.poll_recv(context)).map(Ok).chain(failure).boxed();
        // Until the first byte has gone out, a failure can still be told in words.
        let first = chunks.next().await.transpose().map_err(anyhow::Error::from)?;
        Ok(stream::iter(first.map(Ok)).chain(chunks))
    }

    /// Nothing, if the files are in a workspace that could not be saved.
    async fn latest_layer(self: &Arc<Self>, run: StoredRun) -> Result<Option<String>, ServiceError> {
        let turn = self.turn_to_prepare(run.attempt.id(), Download::Archive).await?;
        let save = new_layer(&run.attempt, &self.services);
        let runs = self.clone();
        let files = detached(async move {
            let _turn = turn;
            runs.latest_files(run, save).await
        });
        let run = match files.await? {
            Files::Live(layer) => return Ok(Some(layer.map_err(anyhow::Error::from)?)),
            Files::Unsaved => return Ok(None),
            Files::Stored(run) => run,
        };
        // A run that has failed gives the files that a resume would start on. Those must not pass for a success's.
        if run.state.is_workspace_lost && matches!(run.state.result, Some(RunResult::Succeeded { .. })) {
            return Err(workspace_lost(&run));
        }
        let layer = run.attempt.last_layer(&run.state).filter(|_| !run.is_discarded);
        layer.map(Some).ok_or_else(|| nothing_kept(&run))
    }

    /// Has the run's worker do `request` if the files are in its hands.
    async fn latest_files(&self, run: StoredRun, request: WorkerRequest) -> Result<Files, ServiceError> {
        let id = run.attempt.id().to_string();
        if let Some(live) = self.find_live(run.attempt.id()).await {
            if run.state.graph_started {
                // It may be one that this server is still taking over.
                live.clone().placed_or_finished().await;
            }
            let outcome = match live.handle.requester.get() {
                Some(requester) => requester.ask(request).await,
                // It is being prepared, and has only the files that it was resumed on.
                None if !run.state.graph_started => return Ok(Files::Stored(Box::new(run))),
                None => None,
            };
            match outcome {
                Some(result) => return Ok(Files::Live(result)),
                // The run is ending.
                None => live.finished().await,
            }
        }
        let run = self.find(&id).await?;
        if !run.holds_its_workspace() {
            return Ok(Files::Stored(Box::new(run)));
        }
        let (storage, chain) = (&self.services.storage, run.attempt.chain);
        // Another try at saving would only take the last room from the runs that are live.
        if storage.free_bytes().await < self.services.min_free_bytes
            && self.services.placement.has_workspace(&storage.run_folder(chain)).await?
        {
            return Ok(Files::Unsaved);
        }
        let _chain = self.lock_chain(chain).await;
        Ok(self.finalize_workspace(run).await.map_or_else(
            |error| {
                warn!(id, "{error:#}");
                Files::Unsaved
            },
            |run| Files::Stored(Box::new(run)),
        ))
    }
}

pub(super) fn workspace_lost(run: &StoredRun) -> ServiceError {
    let mut message = format!("the workspace of run {} was lost before its last changes were saved", run.attempt.id());
    if let Some(checkpoint) = run.state.checkpoint.as_ref().filter(|_| !run.is_discarded) {
        message +=
            &format!(". Its earlier files: {}?checkpoint={}", run.attempt.url_of("workspace.tar.gz"), checkpoint.id);
    }
    ServiceError::NotFound(message)
}

pub(super) fn nothing_kept(run: &StoredRun) -> ServiceError {
    let why =
        if run.is_discarded { "its snapshots were discarded or have expired" } else { "it has had no checkpoint" };
    ServiceError::NotFound(format!("no files are kept for run {}: {why}", run.attempt.id()))
}
