//! The run's changes since its source revision, as a patch.

use std::path::Path;

use anyhow::Context;
use tokio::fs::{self, File};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::MinFree;

use super::{differ, disk};
use crate::differ::Action;
use crate::run::Run;

/// Writes `file` whole or not at all. The `action` prints the patch.
pub async fn write(
    run: &Run,
    action: Action,
    file: &Path,
    min_free: MinFree,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    let partial = file.with_extension("partial");
    // A crash may have left a partial file.
    let _ = fs::remove_file(&partial).await;
    let stop = stop.child_token();
    let generating = generate(run, action, &partial, &stop);
    // Git's temporary objects may be on the same disk, so the patch's own size is no bound.
    if let Err(error) = disk::within_limit(file, min_free, disk::Writes::MoreFiles, &stop, generating).await {
        let _ = fs::remove_file(&partial).await;
        return Err(error);
    }
    Ok(fs::rename(&partial, file).await?)
}

async fn generate(run: &Run, action: Action, partial: &Path, stop: &CancellationToken) -> anyhow::Result<()> {
    let output = File::options().write(true).create_new(true).mode(0o600).open(partial).await;
    let output = output.with_context(|| format!("cannot create {}", partial.display()))?;
    let sink = output.try_clone().await?.into_std().await.into();
    let done = differ::call(run, action, Some(sink), stop).await?;
    run.note(Level::Warn, &done.stderr_tail.labelled("In the patch: ")).await;
    Ok(output.sync_all().await?)
}
