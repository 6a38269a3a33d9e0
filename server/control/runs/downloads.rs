//! The result of a run, finished or live: its patch and its workspace.

use std::io::{self, BufWriter, Write};
use std::sync::Arc;

use anyhow::Context;
use futures_util::{Stream, StreamExt, stream};
use tokio::fs::File;
use tokio::task::spawn_blocking;
use tokio_util::bytes::Bytes;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use zeroshot_protocol::link::Chore;
use zeroshot_snapshot::Layers;

use super::{Denial, Runs, detached};
use crate::ledger::StoredRun;
use crate::supervisor::{new_layer, patch_of_layer};

const CHUNK_BYTES: usize = 128 << 10;

/// Where a run's latest files are.
enum Files {
    /// In its workspace, where its worker has just done the chore, with this result.
    Live(String),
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
        let storage = &self.facilities.storage;
        let fresh = storage.temporary();
        if let Files::Stored(run) = self.latest_files(run, Chore::Patch { file: fresh.clone() }).await? {
            match File::open(storage.patch(run.attempt.id())).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                stored => return Ok(Some(stored.context("cannot open the patch")?)),
            }
            let Some(layer) = run.attempt.last_layer(&run.state) else { return Ok(None) };
            if run.is_discarded {
                return Err(nothing_kept(&run));
            }
            let making = patch_of_layer(&run.attempt, layer, fresh.clone(), &self.facilities);
            making.await.context("cannot make the patch")?;
        }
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
        let layers = Layers::new(self.facilities.storage.layers(run.attempt.chain));
        let turn = self.downloads.clone().acquire_owned().await.context("the server is stopping")?;
        let layer = match checkpoint {
            Some(checkpoint) => self.find_checkpoint(&run, checkpoint).await?.1.layer,
            None => {
                let (runs, save) = (self.clone(), new_layer(&run.attempt));
                match detached(async move { runs.latest_files(run, save).await }).await? {
                    Files::Live(layer) => layer,
                    Files::Stored(run) => run
                        .attempt
                        .last_layer(&run.state)
                        .filter(|_| !run.is_discarded)
                        .ok_or_else(|| nothing_kept(&run))?,
                }
            }
        };

        let (reader, writer) = tokio::io::duplex(CHUNK_BYTES);
        let mut writer = BufWriter::with_capacity(CHUNK_BYTES, SyncIoBridge::new(writer));
        let exporting = spawn_blocking(move || {
            let _turn = turn;
            zeroshot_snapshot::export(&layers, &layer, &mut writer)?;
            anyhow::Ok(writer.flush()?)
        });
        let failure = stream::once(exporting).filter_map(async |outcome| {
            let error = outcome.map_err(anyhow::Error::from).flatten().err()?;
            tracing::error!("a workspace's download was aborted: {error:#}");
            Some(Err(io::Error::other(error)))
        });
        Ok(ReaderStream::with_capacity(reader, CHUNK_BYTES).chain(failure))
    }

    /// Has the run's worker do `chore` if the files are in its hands.
    async fn latest_files(&self, mut run: StoredRun, chore: Chore) -> Result<Files, Denial> {
        let id = run.attempt.id();
        if let Some(live) = self.find_live(id).await {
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
        run = self.find(&id.to_string()).await?;
        if run.state.has_unsaved_work() {
            let _keeping = self.keeping.lock().await;
            run = self.put_away(run).await?;
        }
        Ok(Files::Stored(Box::new(run)))
    }
}

fn nothing_kept(run: &StoredRun) -> Denial {
    let why = if run.is_discarded {
        "its snapshots were discarded or have expired"
    } else {
        "its graph has not started"
    };
    Denial::NotFound(format!("no files are kept for run {}: {why}", run.attempt.id()))
}
