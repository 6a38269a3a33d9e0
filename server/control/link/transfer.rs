//! Transfers layers and patches to and from a worker in a container or a pod.
//!
//! A setup is root beside its worker, so a worker is trusted with its own chain and no more. It reads only the layers
//! of that chain and its pool, and what control has offered it. It writes only the file of a request that control is
//! waiting for.

use std::io::{self, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::Serialize;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;
use zeroshot_protocol::link::{ConnectionKind, MinFree, MirrorPack, RequestError, WorkerRequest};
use zeroshot_snapshot::{ChunkUnavailable, Layers};
use zeroshot_worker::host::{Stream, file_of_entry, free_bytes};

use super::listener::Incoming;
use super::{Offers, Requester};
use crate::storage::fill_private;

/// Serves one transfer at a time. If a transfer fails, the worker reports that.
pub async fn serve(
    mut incoming: mpsc::Receiver<Incoming>,
    layers: Layers,
    offers: watch::Sender<Offers>,
    requester: Requester,
) {
    while let Some(Incoming { kind, stream }) = incoming.recv().await {
        let _ = match kind {
            ConnectionKind::Fetch { layer } => send_layer(stream, layer, layers.clone()).await,
            ConnectionKind::Catalog { request, chunks } => {
                send_catalog(stream, chunks, requester.awaited(request), layers.clone()).await
            }
            ConnectionKind::MirrorPack { extension } => {
                let mirror_pack = offers
                    .borrow()
                    .mirror_pack
                    .clone()
                    .filter(|_| MirrorPack::EXTENSIONS.contains(&extension.as_str()));
                send(
                    stream,
                    mirror_pack.map(|mirror_pack| mirror_pack.file(&extension)).context("there is none"),
                    "the seed",
                )
                .await
            }
            ConnectionKind::CacheEntry => {
                let folder = offers.borrow().cache_entry.clone().context("there is none");
                send(stream, folder.and_then(|folder| file_of_entry(&folder)), "the cache entry").await
            }
            ConnectionKind::Store { request, bytes } => {
                receive(stream, bytes, requester.awaited(request), layers.clone()).await
            }
            ConnectionKind::Link { .. } | ConnectionKind::PodLink { .. } => Ok(()),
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

async fn send_layer(stream: BufReader<Stream>, name: String, layers: Layers) -> anyhow::Result<()> {
    let what = format!("the layer {name}");
    send(stream, spawn_blocking(move || layers.source_path(&name)).await?, &what).await
}

async fn send_catalog(
    mut stream: BufReader<Stream>,
    chunks: u64,
    request: Option<WorkerRequest>,
    layers: Layers,
) -> anyhow::Result<()> {
    ensure!(matches!(request, Some(WorkerRequest::Save { .. })), "the server is not waiting for a layer");
    let catalog = spawn_blocking(move || layers.catalog(chunks)).await??;
    send_line(&mut stream, Ok::<_, String>(catalog.len())).await?;
    stream.write_all(&catalog).await?;
    Ok(stream.flush().await?)
}

async fn receive(
    stream: BufReader<Stream>,
    length: u64,
    request: Option<WorkerRequest>,
    layers: Layers,
) -> anyhow::Result<()> {
    let mut bytes = SyncIoBridge::new(stream.take(length));
    let storing = spawn_blocking(move || {
        let stored = match request {
            // The worker has not received the answer to its first try.
            Some(WorkerRequest::Save { layer, .. }) if layers.path(&layer).is_ok_and(|file| file.exists()) => Ok(()),
            Some(WorkerRequest::Save { layer, min_free }) => layers.path(&layer).and_then(|file| {
                let upload = Upload::start(&mut bytes, length, &file, min_free)?;
                layers.import(&layer, upload, length)
            }),
            Some(WorkerRequest::Patch { file, min_free } | WorkerRequest::StoreCacheEntry { file, min_free }) => {
                Upload::start(&mut bytes, length, &file, min_free)
                    .and_then(|mut upload| write_complete(&file, &mut upload, length))
            }
            Some(
                WorkerRequest::MirrorPack { .. }
                | WorkerRequest::StoreConversations
                | WorkerRequest::PackCheckout { .. }
                | WorkerRequest::AdoptSpare { .. }
                | WorkerRequest::CheckSetupImage
                | WorkerRequest::LookUp(_)
                | WorkerRequest::InspectSource { .. },
            )
            | None => Err(anyhow::anyhow!("the server is not waiting for it")),
        };
        // The worker reads the answer only after it has sent everything.
        io::copy(&mut bytes, &mut io::sink())?;
        io::Result::Ok((stored, bytes.into_inner().into_inner()))
    });
    let (stored, mut stream) = storing.await??;
    let refusal = |error: anyhow::Error| RequestError { is_transient: error.is::<ChunkUnavailable>(), ..error.into() };
    send_line(&mut stream, stored.map_err(refusal)).await
}

/// Reads a worker's upload, and fails as soon as the rest of it would leave too little free disk space.
struct Upload<'a, R> {
    bytes: R,
    length: u64,
    received: u64,
    next_check: u64,
    /// A folder on the disk that the upload is written to.
    folder: &'a Path,
    min_free: MinFree,
}

impl<'a, R: Read> Upload<'a, R> {
    /// Other uploads and runs use disk space meanwhile, so one check at the start is not enough.
    const CHECK_EVERY_BYTES: u64 = 1 << 20;

    fn start(bytes: R, length: u64, file: &'a Path, min_free: MinFree) -> anyhow::Result<Self> {
        let folder = file.ancestors().find(|folder| folder.is_dir()).unwrap_or(file);
        let mut upload = Self { bytes, length, received: 0, next_check: 0, folder, min_free };
        ensure!(upload.fits(), RequestError::too_little_room());
        Ok(upload)
    }

    fn fits(&mut self) -> bool {
        self.next_check = self.received + Self::CHECK_EVERY_BYTES;
        let free_afterwards = free_bytes(self.folder).saturating_sub(self.length.saturating_sub(self.received));
        !self.min_free.is_violated(self.length, free_afterwards)
    }
}

impl<R: Read> Read for Upload<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.received >= self.next_check && !self.fits() {
            return Err(io::Error::new(io::ErrorKind::StorageFull, RequestError::too_little_room().cause));
        }
        let count = self.bytes.read(buffer)?;
        self.received += count as u64;
        Ok(count)
    }
}

fn write_complete(file: &Path, bytes: &mut impl Read, length: u64) -> anyhow::Result<()> {
    let written = fill_private(file, |output| {
        let copied = io::copy(bytes, output)?;
        if copied == length { Ok(()) } else { Err(io::Error::other("it was cut short")) }
    });
    written.with_context(|| format!("cannot write {}", file.display()))
}

pub async fn send_line(stream: &mut (impl AsyncWrite + Unpin), value: impl Serialize) -> anyhow::Result<()> {
    stream.write_all((serde_json::to_string(&value)? + "\n").as_bytes()).await?;
    Ok(stream.flush().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn what_would_fill_the_disk_is_refused_and_leaves_no_file() {
        let folder = tempfile::tempdir().unwrap();
        let layers = Layers::new(folder.path().join("layers"));
        let file = folder.path().join("changes.patch");
        let min_free = MinFree(512 << 20);
        for request in
            [WorkerRequest::Save { layer: "a".to_owned(), min_free }, WorkerRequest::Patch { file, min_free }]
        {
            let (control, mut worker) = tokio::io::duplex(4096);
            worker.shutdown().await.unwrap();

            receive(BufReader::new(Box::new(control)), u64::MAX, Some(request), layers.clone()).await.unwrap();

            let mut answer = String::new();
            worker.read_to_string(&mut answer).await.unwrap();
            assert!(serde_json::from_str::<Result<(), RequestError>>(&answer).unwrap().unwrap_err().is_out_of_space);
            assert_eq!(folder.path().read_dir().unwrap().count(), 0);
        }
    }
}
