//! The run's changes since its source revision, as a patch.

use std::os::unix::fs::fchown;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::fs::{self, File};
use tokio::io::AsyncSeekExt;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;

use crate::folder::remove_trees;
use crate::process::{self, Completed, Program, within};
use crate::run::{Run, blocking};

const TIME_LIMIT: Duration = Duration::from_secs(600);
/// The script's status when Git dies of SIGBUS.
const A_FILE_SHRANK: i32 = 135;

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
    let mut program =
        run.tool("/bin/bash", &["-c", include_str!("patch.sh"), "patch", &run.brief.source.revision], tmp);
    program.variables.insert("TMPDIR".to_owned(), tmp.display().to_string());
    let output = File::options().write(true).create_new(true).mode(0o600).open(partial).await;
    let mut output = output.with_context(|| format!("cannot create {}", partial.display()))?;
    let mut done = print_into(run, &program, &mut output, stop).await?;
    if done.status.code() == Some(A_FILE_SHRANK) {
        program.variables.insert("FROM_COPIES".to_owned(), "yes".to_owned());
        done = print_into(run, &program, &mut output, stop).await?;
    }
    ensure!(done.status.success(), "Git failed{}", done.complaints.labelled(": "));
    run.note(Level::Warn, &done.complaints.labelled("In the patch: ")).await;
    // The reaper gave the file to the run's user, whose ID will be another run's.
    fchown(&output, Some(nix::unistd::geteuid().as_raw()), None)?;
    Ok(output.sync_all().await?)
}

async fn print_into(
    run: &Run,
    program: &Program,
    file: &mut File,
    stop: &CancellationToken,
) -> anyhow::Result<Completed> {
    file.set_len(0).await?;
    file.rewind().await?;
    process::complete(run, program, Some(file.try_clone().await?.into_std().await.into()), Duration::MAX, stop).await
}
