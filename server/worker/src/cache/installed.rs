//! Keeps a workspace and a cached install in step. None of the run's processes may be running.

use std::fs;
use std::io::Write;
use std::os::unix::fs::fchown;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use super::source::read_in_git_folder;
use super::walk::look_up;
use crate::folder::remove_trees;
use crate::git::Git;
use crate::process::Input;
use crate::run::{Run, blocking};
use crate::tool;

/// In the Git folder, so that checkpoints have it.
const FILE: &str = "zeroshot-install";
/// An entry may come from another machine.
const CLOCK_MARGIN: Duration = Duration::from_secs(2);

/// The install whose files a workspace has.
#[derive(Default, Serialize, Deserialize)]
pub struct Installed {
    pub fingerprint: String,
    /// Whether it has left nothing but downloads outside the workspace, so that a checkpoint has all that it made.
    pub is_self_contained: bool,
}

pub async fn installed_in_workspace(run: &Run) -> anyhow::Result<Installed> {
    let workspace = run.folder.workspace();
    let line = blocking(move || Ok(read_in_git_folder(&workspace, FILE))).await?;
    Ok(line.and_then(|line| serde_json::from_str(&line).ok()).unwrap_or_default())
}

pub async fn record_installed(run: &Run, installed: &Installed) -> anyhow::Result<()> {
    let workspace = run.folder.workspace();
    let user = run.user;
    let line = serde_json::to_string(installed)? + "\n";
    let writing = blocking(move || {
        // An agent may have removed the Git folder, or put a link in its place.
        if !look_up(&workspace, Path::new(".git"))?.is_some_and(|found| found.is_dir()) {
            return Ok(());
        }
        let path = workspace.join(".git").join(FILE);
        remove_trees([path.clone()])?;
        let mut file = fs::File::create_new(path)?;
        fchown(&file, user.map(|user| user.uid), user.map(|user| user.gid))?;
        Ok(file.write_all(line.as_bytes())?)
    });
    writing.await.context("cannot record which install the workspace has")
}

/// Makes the tracked files newer than an entry from `made_at`. A build tool would otherwise take what was built from
/// another revision for up to date. `checked_out_at` is `None` for a restored workspace.
pub async fn date_sources_after(
    run: &Run,
    made_at: SystemTime,
    checked_out_at: Option<SystemTime>,
    stop: &CancellationToken,
) -> anyhow::Result<()> {
    if checked_out_at.is_some_and(|time| made_at + CLOCK_MARGIN < time) {
        return Ok(());
    }
    let workspace = run.folder.workspace();
    let git = Git::new(run, run.user, &run.tmp, stop);
    let tracked = git.local(&workspace, &["ls-files", "--recurse-submodules", "-z"]).await?;
    let root = workspace.clone();
    let older: String = blocking(move || {
        let modified_at = |name: &str| root.join(name).symlink_metadata().and_then(|file| file.modified());
        let names = tracked.split_terminator('\0').filter(|name| modified_at(name).is_ok_and(|time| time <= made_at));
        Ok(names.flat_map(|name| [name, "\0"]).collect())
    })
    .await?;
    if older.is_empty() {
        return Ok(());
    }
    let mut touch = run.tool("xargs", &["-0", "touch", "--no-create", "--no-dereference", "--"], &run.tmp);
    touch.input = Input::Text(older);
    let done = tool::complete(run, &touch, None, Duration::MAX, stop).await?;
    ensure!(done.status.success(), "cannot date the source's files{}", done.stderr_tail.labelled(": "));
    // Without this, each later Git command would read those files. It fails only if some have been edited.
    let _ = git.local(&workspace, &["update-index", "-q", "--refresh"]).await;
    Ok(())
}
