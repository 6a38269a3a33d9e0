//! The run's changes since its source revision, as a patch.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::fs::{self, File};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;

use crate::folder::remove_trees;
use crate::process::{self, User, within};
use crate::run::{Run, blocking};

const TIME_LIMIT: Duration = Duration::from_secs(600);

/// Writes `file` whole or not at all. Git reads the agents' files as their user, never as ours.
pub async fn write(run: &Run, file: &Path, stop: &CancellationToken) -> anyhow::Result<()> {
    let tmp = run.private_folder(run.tmp.join("patch"), run.user).await?;
    let partial = file.with_extension("partial");
    // A crash may have left one.
    let _ = fs::remove_file(&partial).await;
    let stop = stop.child_token();
    let (outcome, out_of_time) = within(TIME_LIMIT, &stop, generate(run, &tmp, &partial, &stop)).await;
    let outcome = match outcome {
        Ok(()) => fs::rename(&partial, file).await.map_err(Into::into),
        Err(_) if out_of_time => Err(anyhow::anyhow!("Git took more than {TIME_LIMIT:?}")),
        Err(error) => Err(error),
    };
    blocking(move || Ok(remove_trees([tmp, partial])?)).await?;
    outcome
}

async fn generate(run: &Run, tmp: &Path, partial: &Path, stop: &CancellationToken) -> anyhow::Result<()> {
    let mut differ = run.tool("/proc/self/exe", &["diff", &run.brief.source.revision], tmp);
    // It becomes the run's user by itself, since that user need not be able to run this program's file.
    if let Some(User { uid, gid }) = differ.user.take() {
        differ.arguments.extend(["--user".to_owned(), uid.to_string(), gid.to_string()]);
    }
    differ.variables.insert("TMPDIR".to_owned(), tmp.display().to_string());
    differ.variables.insert("LC_ALL".to_owned(), "C".to_owned());
    let output = File::options().write(true).create_new(true).mode(0o600).open(partial).await;
    let output = output.with_context(|| format!("cannot create {}", partial.display()))?;
    let sink = output.try_clone().await?.into_std().await.into();
    let done = process::complete(run, &differ, Some(sink), Duration::MAX, stop).await?;
    ensure!(done.status.success(), "the comparison failed{}", done.complaints.labelled(": "));
    run.note(Level::Warn, &done.complaints.labelled("In the patch: ")).await;
    Ok(output.sync_all().await?)
}
