//! The result of a run, finished or live: its patch and its workspace.

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::{Stream, StreamExt, stream};
use tokio::fs::File;
use tokio::io::DuplexStream;
use tokio::task::spawn_blocking;
use tokio_util::bytes::Bytes;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use tracing::{error, warn};
use zeroshot_protocol::link::Chore;
use zeroshot_snapshot::Layers;

use super::{Denial, Runs, detached};
use crate::ledger::StoredRun;
use crate::supervisor::{new_layer, patch_of_layer, patch_of_workspace};

const CHUNK_BYTES: usize = 128 << 10;

/// Where a run's latest files are.
enum Files {
    /// In its workspace, where its worker has just done the chore, with this result.
    Live(String),
    /// In a workspace for which there is no room to save it. That is just when someone needs to take it elsewhere.
    Unsaved,
    Stored(Box<StoredRun>),
}

impl Runs {
    /// Nothing, for a run that never had files to change.
    pub async fn patch(self: &Arc<Self>, id: &str) -> Result<Option<File>, Denial> {
        let (runs, run) = (self.clone(), self.find(id).await?);
        let turn = self.downloads.clone().acquire_owned().await.context("the server is stopping")?;
        detached(async move {
            let _turn = turn;
            runs.open_patch(run).await
        })
        .await
    }

    async fn open_patch(&self, run: StoredRun) -> Result<Option<File>, Denial> {
        let (attempt, storage) = (run.attempt.clone(), &self.facilities.storage);
        let fresh = storage.temporary();
        let made = match self.latest_files(run, Chore::Patch { file: fresh.clone() }).await? {
            Files::Live(_) => Ok(()),
            Files::Unsaved => {
                let _keeping = self.keeping.lock().await;
                if !self.find(&attempt.id().to_string()).await?.holds_its_workspace() {
                    return Err(Denial::Conflict(
                        "the run has just been resumed or discarded; try again".to_owned(),
                    ));
                }
                patch_of_workspace(&attempt, fresh.clone(), &self.facilities).await
            }
            Files::Stored(run) => {
                match (File::open(storage.patch(attempt.id())).await, attempt.last_layer(&run.state)) {
                    (Ok(stored), _) => return Ok(Some(stored)),
                    (Err(error), _) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
                    _ if !run.state.graph_started && attempt.base_layer.is_none() => return Ok(None),
                    (_, Some(layer)) if !run.is_discarded => {
                        patch_of_layer(&attempt, layer, fresh.clone(), &self.facilities).await
                    }
                    _ => return Err(nothing_kept(&run)),
                }
            }
        };
        made.context("cannot make the patch")?;
        let file = File::open(&fresh).await.context("cannot open the patch")?;
        tokio::fs::remove_file(&fresh).await.context("cannot remove the patch")?;
        Ok(Some(file))
    }

    /// The stream ends with an error if the archive is not whole.
    pub async fn archive(
        self: &Arc<Self>,
        id: &str,
        checkpoint: Option<&str>,
    ) -> Result<impl Stream<Item = io::Result<Bytes>> + use<>, Denial> {
        let run = self.find(id).await?;
        let (storage, chain) = (&self.facilities.storage, run.attempt.chain);
        let (layers, workspace) = (Layers::new(storage.layers(chain)), storage.run_folder(chain).workspace());
        let turn = self.downloads.clone().acquire_owned().await.context("the server is stopping")?;
        let (runs, save) = (self.clone(), new_layer(&run.attempt));
        let layer = match checkpoint {
            Some(checkpoint) => Some(self.find_checkpoint(&run, checkpoint).await?.1.layer),
            None => match detached(async move { runs.latest_files(run, save).await }).await? {
                Files::Live(layer) => Some(layer),
                Files::Unsaved => None,
                Files::Stored(run) => {
                    let layer = run.attempt.last_layer(&run.state).filter(|_| !run.is_discarded);
                    Some(layer.ok_or_else(|| nothing_kept(&run))?)
                }
            },
        };

        let (reader, writer) = tokio::io::duplex(CHUNK_BYTES);
        let writing = tokio::spawn(async move {
            let _turn = turn;
            match layer {
                Some(layer) => export_layer(layers, layer, writer).await,
                None => export_folder(workspace, writer).await,
            }
        });
        let failure = stream::once(writing).filter_map(async |outcome| {
            let error = outcome.map_err(anyhow::Error::from).flatten().err()?;
            error!("a workspace's download was aborted: {error:#}");
            Some(Err(io::Error::other(error)))
        });
        Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(failure))
    }

    /// Has the run's worker do `chore` if the files are in its hands.
    async fn latest_files(&self, run: StoredRun, chore: Chore) -> Result<Files, Denial> {
        let id = run.attempt.id().to_string();
        if let Some(live) = self.find_live(run.attempt.id()).await {
            let outcome = match live.handle.chores.get() {
                Some(chores) => chores.ask(chore).await,
                // It is being prepared, and has only the files that it was resumed on.
                None if !run.state.graph_started => return Ok(Files::Stored(Box::new(run))),
                None => None,
            };
            match outcome {
                Some(result) => return Ok(Files::Live(result.map_err(anyhow::Error::from)?)),
                // The run is ending.
                None => live.finished().await,
            }
        }
        let run = self.find(&id).await?;
        if !run.holds_its_workspace() {
            return Ok(Files::Stored(Box::new(run)));
        }
        let _keeping = self.keeping.lock().await;
        Ok(self.put_away(run).await.map_or_else(
            |error| {
                warn!(id, "{error:#}");
                Files::Unsaved
            },
            |run| Files::Stored(Box::new(run)),
        ))
    }
}

async fn export_layer(layers: Layers, layer: String, out: DuplexStream) -> anyhow::Result<()> {
    let mut out = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(out));
    spawn_blocking(move || {
        zeroshot_snapshot::export(&layers, &layer, &mut out)?;
        Ok(out.flush()?)
    })
    .await?
}

/// No process of its run is left to change the folder, so plain `tar` can read it.
async fn export_folder(folder: PathBuf, mut out: DuplexStream) -> anyhow::Result<()> {
    let mut tar = tokio::process::Command::new("tar");
    tar.args(["-cz", "--sparse", "--owner=0", "--group=0", "--mode=u-s,g-s", "-C"]).arg(&folder).arg(".");
    let mut tar = tar.stdout(Stdio::piped()).kill_on_drop(true).spawn().context("cannot start tar")?;
    tokio::io::copy(tar.stdout.as_mut().context("tar has no output")?, &mut out).await?;
    let status = tar.wait().await?;
    ensure!(status.success(), "tar ended with {status}");
    ensure!(tokio::fs::try_exists(&folder).await?, "the workspace was taken away meanwhile");
    Ok(())
}

fn nothing_kept(run: &StoredRun) -> Denial {
    let why = if run.is_discarded {
        "its snapshots were discarded or have expired"
    } else {
        "it has had no checkpoint"
    };
    Denial::NotFound(format!("no files are kept for run {}: {why}", run.attempt.id()))
}
