//! Moves layers, patches, mirror packs and cache entries between control and a worker that shares no file with it.

use std::io;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, BufReader};
use zeroshot_protocol::link::{ConnectionKind, RequestError};

use crate::dialer::Dialer;
use crate::link::read_line;

const CHUNK_BYTES: usize = 128 << 10;

/// Tries until the download is complete, even across a restart of control.
pub async fn fetch_layer(control: &Dialer, layer: &str, file: &Path) -> anyhow::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file)).await?;
    while !download(control, ConnectionKind::Fetch { layer: layer.to_owned() }, file).await? {
        control.pause().await;
    }
    Ok(())
}

/// Is empty if control cannot give it: a layer needs no catalog, and is only larger without one.
pub async fn fetch_catalog(control: &Dialer, request: u64, chunks: u64) -> Vec<u8> {
    let fetching = async {
        let mut stream = BufReader::new(control.dial(ConnectionKind::Catalog { request, chunks }).await.ok()?);
        let length = read_line::<Result<u64, String>>(&mut stream).await.ok()?.ok()?;
        let mut catalog = Vec::new();
        let received = stream.take(length).read_to_end(&mut catalog).await.ok()?;
        (received as u64 == length).then_some(catalog)
    };
    fetching.await.unwrap_or_default()
}

/// Does not try again: a control that has restarted has no mirror pack.
pub async fn fetch_mirror_pack(control: &Dialer, extension: &str, file: &Path) -> anyhow::Result<()> {
    ensure!(
        download(control, ConnectionKind::MirrorPack { extension: extension.to_owned() }, file).await?,
        "the server went away"
    );
    Ok(())
}

/// Does not try again: a control that has restarted has offered no entry.
pub async fn fetch_cache_entry(control: &Dialer, file: &Path) -> anyhow::Result<()> {
    ensure!(download(control, ConnectionKind::CacheEntry, file).await?, "the server went away");
    Ok(())
}

/// Returns false if control could not be reached, or the connection broke.
async fn download(control: &Dialer, purpose: ConnectionKind, file: &Path) -> anyhow::Result<bool> {
    let Ok(stream) = control.dial(purpose).await else { return Ok(false) };
    let mut stream = BufReader::with_capacity(CHUNK_BYTES, stream);
    let Ok(answer) = read_line::<Result<u64, String>>(&mut stream).await else { return Ok(false) };
    let length = answer.map_err(|cause| anyhow!(cause))?;
    let mut file = File::create(file).await?;
    match tokio::io::copy_buf(&mut stream.take(length), &mut file).await {
        Err(error) if is_connection_error(&error) => Ok(false),
        copied => Ok(copied? == length),
    }
}

/// Uploads the file that a request has made, and tries until control answers. A control that has restarted refuses the
/// file, and sends a new request.
pub async fn store(control: &Dialer, request: u64, path: &Path) -> anyhow::Result<()> {
    loop {
        let file = File::open(path).await?;
        let Ok(mut stream) = control.dial(ConnectionKind::Store { request, bytes: file.metadata().await?.len() }).await
        else {
            control.pause().await;
            continue;
        };
        match tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_BYTES, file), &mut stream).await {
            Err(error) if !is_connection_error(&error) => return Err(error).context("cannot send it to the server"),
            _ => match read_line::<Result<(), RequestError>>(&mut BufReader::new(stream)).await {
                Ok(answer) => return Ok(answer?),
                Err(_) => control.pause().await,
            },
        }
    }
}

/// Whether the error is the connection's, and not the file's.
fn is_connection_error(error: &io::Error) -> bool {
    use io::ErrorKind::*;
    matches!(
        error.kind(),
        BrokenPipe
            | ConnectionAborted
            | ConnectionReset
            | HostUnreachable
            | NetworkUnreachable
            | TimedOut
            | UnexpectedEof
    )
}
