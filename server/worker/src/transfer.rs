//! Moves layers, patches and seeds between control and a worker that shares no file with it.

use std::io;
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use tokio::fs::{self, File};
use tokio::io::{AsyncReadExt, BufReader};
use zeroshot_protocol::link::{ConnectionKind, RequestError};

use crate::dialer::Dialer;
use crate::link::read_line;

const CHUNK_BYTES: usize = 128 << 10;

/// Outlasts a restart of control.
pub async fn fetch_layer(control: &Dialer, layer: &str, file: &Path) -> anyhow::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(file.parent().unwrap_or(file)).await?;
    while !download(control, ConnectionKind::Fetch { layer: layer.to_owned() }, file).await? {
        control.pause().await;
    }
    Ok(())
}

/// Does not try again: a control that has restarted has no seed.
pub async fn fetch_seed(control: &Dialer, extension: &str, file: &Path) -> anyhow::Result<()> {
    ensure!(
        download(control, ConnectionKind::Seed { extension: extension.to_owned() }, file).await?,
        "the server went away"
    );
    Ok(())
}

/// Returns false if control was away, or went.
async fn download(control: &Dialer, purpose: ConnectionKind, file: &Path) -> anyhow::Result<bool> {
    let Ok(stream) = control.dial(purpose).await else { return Ok(false) };
    let mut stream = BufReader::with_capacity(CHUNK_BYTES, stream);
    let Ok(answer) = read_line::<Result<u64, String>>(&mut stream).await else { return Ok(false) };
    let (length, mut file) = (answer.map_err(|cause| anyhow!(cause))?, File::create(file).await?);
    match tokio::io::copy_buf(&mut stream.take(length), &mut file).await {
        Err(error) if is_a_break(&error) => Ok(false),
        copied => Ok(copied? == length),
    }
}

/// Tries until control answers. One that has restarted refuses, and asks for a chore of its own.
pub async fn store(control: &Dialer, chore: u64, path: &Path) -> anyhow::Result<()> {
    loop {
        let file = File::open(path).await?;
        let Ok(mut stream) = control.dial(ConnectionKind::Store { chore, bytes: file.metadata().await?.len() }).await
        else {
            control.pause().await;
            continue;
        };
        match tokio::io::copy_buf(&mut BufReader::with_capacity(CHUNK_BYTES, file), &mut stream).await {
            Err(error) if !is_a_break(&error) => return Err(error).context("cannot send it to the server"),
            _ => match read_line::<Result<(), RequestError>>(&mut BufReader::new(stream)).await {
                Ok(answer) => return Ok(answer?),
                Err(_) => control.pause().await,
            },
        }
    }
}

/// As opposed to trouble with the file.
fn is_a_break(error: &io::Error) -> bool {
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
