//! Layers and patches to and from a worker that has dialed.
//!
//! A setup is root beside its worker, so a worker is trusted with its own chain and no more. It reads only that
//! chain's layers and its own seed, and writes only the file of a chore that control is waiting for.

use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::mpsc;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;
use zeroshot_protocol::link::{Chore, ChoreError, Purpose, Seed};
use zeroshot_snapshot::Layers;
use zeroshot_worker::Stream;

use super::Chores;
use super::switchboard::Call;
use crate::storage::fill_private;

/// One at a time. A call that breaks off is the worker's to tell of.
pub async fn serve(mut calls: mpsc::Receiver<Call>, layers: Layers, seed: Arc<OnceLock<Seed>>, chores: Chores) {
    while let Some(Call { purpose, stream }) = calls.recv().await {
        let _ = match purpose {
            Purpose::Fetch { layer } => send(stream, layers.path(&layer), &format!("the layer {layer}")).await,
            Purpose::Seed { extension } => {
                let seed = seed.get().filter(|_| Seed::EXTENSIONS.contains(&extension.as_str()));
                send(stream, seed.map(|seed| seed.file(&extension)).context("there is none"), "the seed").await
            }
            Purpose::Store { chore, bytes } => receive(stream, bytes, chores.awaited(chore), layers.clone()).await,
            Purpose::Link { .. } | Purpose::PodLink { .. } => Ok(()),
        };
    }
}

async fn send(mut stream: BufReader<Stream>, file: anyhow::Result<PathBuf>, what: &str) -> anyhow::Result<()> {
    let opening = async {
        let file = tokio::fs::File::open(file?).await?;
        anyhow::Ok((file.metadata().await?.len(), file))
    };
    let opened = opening.await.map_err(|error| format!("the server cannot read {what}: {error:#}"));
    send_line(&mut stream, opened.as_ref().map(|(length, _)| length)).await?;
    if let Ok((_, file)) = opened {
        tokio::io::copy_buf(&mut BufReader::with_capacity(128 << 10, file), &mut stream).await?;
    }
    Ok(())
}

async fn receive(stream: BufReader<Stream>, length: u64, chore: Option<Chore>, layers: Layers) -> anyhow::Result<()> {
    let mut bytes = SyncIoBridge::new(stream.take(length));
    let storing = spawn_blocking(move || {
        let stored = match chore {
            // The worker has not heard the answer to its first try.
            Some(Chore::Save { layer }) if layers.path(&layer).is_ok_and(|file| file.exists()) => Ok(()),
            Some(Chore::Save { layer }) => layers.import(&layer, &mut bytes, length),
            Some(Chore::Patch { file }) => write_whole(&file, &mut bytes, length),
            Some(Chore::Seed { .. }) | None => Err(anyhow::anyhow!("the server is not waiting for it")),
        };
        // The worker listens only when it has sent all.
        io::copy(&mut bytes, &mut io::sink()).map(|_| (stored, bytes.into_inner().into_inner()))
    });
    let (stored, mut stream) = storing.await??;
    send_line(&mut stream, stored.map_err(ChoreError::from)).await
}

fn write_whole(file: &Path, bytes: &mut impl Read, length: u64) -> anyhow::Result<()> {
    let written = fill_private(file, |output| match io::copy(bytes, output)? == length {
        true => Ok(()),
        false => Err(io::Error::other("it was cut short")),
    });
    written.with_context(|| format!("cannot write {}", file.display()))
}

pub async fn send_line(stream: &mut (impl AsyncWrite + Unpin), value: impl Serialize) -> anyhow::Result<()> {
    stream.write_all((serde_json::to_string(&value)? + "\n").as_bytes()).await?;
    Ok(stream.flush().await?)
}
