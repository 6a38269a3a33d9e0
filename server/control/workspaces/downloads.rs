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

use super::patches::no_patch;
use super::sharing::layers_of;
use super::{Workspaces, detached};
use crate::body_writer::ArchiveFormat;
use crate::error::ServiceError;
use crate::locks::Guard;
use crate::storage::StoredPatch;
use crate::store::StoredRun;

/// Where a run's latest files are.
enum Files {
    /// In its workspace, where its worker has just answered the request, with this result.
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

impl Workspaces {
    /// `None` for a run that never had files to change.
    pub async fn patch(self: &Arc<Self>, run: StoredRun) -> Result<Option<File>, ServiceError> {
        let workspaces = self.clone();
        if let Some(file) = self.whole_patch(&run).await? {
            return Ok(Some(file));
        }
        let slot = self.acquire_download_slot(run.attempt.id(), Download::Patch).await?;
        detached(async move {
            let _slot = slot;
            workspaces.make_patch(run).await
        })
        .await
    }

    async fn whole_patch(&self, run: &StoredRun) -> anyhow::Result<Option<File>> {
        if run.state.result.is_none() {
            return Ok(None);
        }
        match self.storage.open_patch(run.attempt.id(), run.state.patch.as_ref()).await? {
            StoredPatch::Whole(file) | StoredPatch::Partial(file) => Ok(Some(file.into())),
            StoredPatch::Missing | StoredPatch::Damaged => Ok(None),
        }
    }

    /// The slot covers only the server's own work. How fast a client then reads is of no concern to the others.
    async fn acquire_download_slot(
        &self,
        run: RunId,
        download: Download,
    ) -> anyhow::Result<(Guard, OwnedSemaphorePermit)> {
        let lock = self.download_locks.lock((run, download)).await;
        Ok((lock, self.download_slots.clone().acquire_owned().await.context("the server is stopping")?))
    }

    async fn make_patch(&self, run: StoredRun) -> Result<Option<File>, ServiceError> {
        let attempt = run.attempt.clone();
        let mut fresh = self.storage.temporary();
        if self.is_short_of_room().await || run.holds_its_workspace() {
            fresh = std::env::temp_dir().join(format!("zs-patch-{}", uuid::Uuid::now_v7()));
        }
        let request = WorkerRequest::Patch { file: fresh.clone(), min_free: self.min_free };
        let made = match self.latest_files(run.attempt.id(), request).await? {
            Files::Live(outcome) => outcome.map(drop).map_err(anyhow::Error::from),
            Files::Unsaved => {
                let _chain = self.lock_chain(attempt.chain).await;
                if !self.reload(attempt.id()).await?.holds_its_workspace() {
                    return Err(ServiceError::Conflict(
                        "the run has just been resumed or discarded; try again".to_owned(),
                    ));
                }
                self.patch_of_workspace(&attempt, fresh.clone()).await
            }
            Files::Stored(run) => match (&run.state.result, attempt.last_layer(&run.state)) {
                (_, None) if !run.state.graph_started => return Ok(None),
                (None, Some(layer)) => self.patch_of_layer(&attempt, layer, fresh.clone()).await,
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
        run: StoredRun,
        checkpoint: Option<&str>,
        format: ArchiveFormat,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, ServiceError> {
        let layers = layers_of(&self.storage, &run.attempt);
        let folder = self.folder_of(&run.attempt);
        let layer = match checkpoint {
            Some(checkpoint) => Some(self.ledger.find_checkpoint(&run, checkpoint).await?.1.layer),
            None => self.latest_layer(run).await?,
        };

        let (out, mut receiver, slot) = self.body_writers.open().await?;
        let placement = self.placement.clone();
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

    /// `None` if the files are in a workspace that could not be saved.
    async fn latest_layer(self: &Arc<Self>, run: StoredRun) -> Result<Option<String>, ServiceError> {
        let slot = self.acquire_download_slot(run.attempt.id(), Download::Archive).await?;
        let save = self.save_request(&run.attempt);
        let workspaces = self.clone();
        let files = detached(async move {
            let _slot = slot;
            workspaces.latest_files(run.attempt.id(), save).await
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

    /// Sends `request` to the run's worker, if that has the files.
    async fn latest_files(&self, run: RunId, request: WorkerRequest) -> Result<Files, ServiceError> {
        let mut workers = self.live.subscribe();
        let mut commits = self.ledger.changes();
        let run = loop {
            let worker = workers.borrow_and_update().get(&run).cloned();
            if let Some(worker) = worker
                && let Some(result) = worker.ask(request.clone()).await
            {
                return Ok(Files::Live(result));
            }
            let run = self.reload(run).await?;
            if run.state.result.is_some() || !run.state.graph_started || run.state.is_suspended {
                break run;
            }
            // The run is being taken over, suspended or ended.
            tokio::select! {
                _ = workers.changed() => {}
                _ = commits.changed() => {}
            }
        };
        if !run.holds_its_workspace() {
            return Ok(Files::Stored(Box::new(run)));
        }
        // Another try at saving would only take the last room from the runs that are live.
        if self.is_short_of_room().await && self.placement.has_workspace(&self.folder_of(&run.attempt)).await? {
            return Ok(Files::Unsaved);
        }
        let id = run.attempt.id();
        let _chain = self.lock_chain(run.attempt.chain).await;
        match self.finalize(id).await {
            Ok(run) => Ok(Files::Stored(Box::new(run))),
            Err(error) => {
                warn!(%id, "{error:#}");
                Ok(Files::Unsaved)
            }
        }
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
