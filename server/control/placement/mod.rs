//! Where a run's worker lives: in a child process, with a folder in the storage and, under root, a user of its own.

mod link;
mod users;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::{self as messages, Assignment, Report, Settings};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::Submission;
use zeroshot_worker::{KEEPER_MARK, RunFolder, remove_trees};

use self::link::Link;
use self::users::Lease;
pub use self::users::is_run_user;

/// How long a worker may live on after its link has closed.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Placement {
    runs: PathBuf,
    settings: Settings,
    is_root: bool,
}

impl Placement {
    pub fn new(runs: PathBuf, settings: Settings, is_root: bool) -> anyhow::Result<Self> {
        if is_root {
            users::prepare()?;
        }
        Ok(Self { runs, settings, is_root })
    }

    /// When `stop` is cancelled the worker stops, even if its supervisor is held up.
    pub async fn start(
        &self,
        id: RunId,
        submission: &Submission,
        secrets: Secrets,
        stop: &CancellationToken,
    ) -> anyhow::Result<Worker> {
        let folder = self.folder(id);
        let lease = if self.is_root { Some(spawn_blocking(Lease::lowest_free).await??) } else { None };
        let assignment = Assignment {
            folder: folder.path().to_owned(),
            user: lease.as_ref().map(Lease::id),
            source: submission.source.clone(),
            environment: submission.environment.clone(),
            secrets,
            settings: self.settings.clone(),
        };
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        // This path still names our own program after an upgrade has replaced the file.
        let process = Command::new("/proc/self/exe")
            .arg0("zeroshot-worker")
            .arg("work")
            .env_clear()
            .env(KEEPER_MARK, folder.path())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context("cannot start the run's worker")?;
        Ok(Worker { process, link: Link::open(ours, &assignment, stop.child_token())?, folder, lease })
    }

    /// Ends whatever is left of a run that an earlier server started.
    pub async fn end_strays(&self, id: RunId) -> anyhow::Result<()> {
        let (folder, is_root) = (self.folder(id), self.is_root);
        spawn_blocking(move || {
            if !folder.path().exists() {
                return Ok(());
            }
            // If another server has the user by now, then none of its processes is ours.
            let lease = folder.user().filter(|_| is_root).map(Lease::take).transpose()?.flatten();
            end_strays(&folder, lease)
        })
        .await?
    }

    /// Removes a finished run's files, except for a workspace that is to be kept. Returns where that is.
    pub async fn close(&self, id: RunId, keep_workspace: bool) -> anyhow::Result<Option<PathBuf>> {
        let folder = self.folder(id);
        spawn_blocking(move || {
            let closed = folder.close().and_then(|()| match keep_workspace {
                true => Ok(Some(folder.workspace())),
                false => remove_trees([folder.path().to_owned()]).map(|()| None),
            });
            closed.with_context(|| format!("Cannot clean up {}", folder.path().display()))
        })
        .await?
    }

    fn folder(&self, id: RunId) -> RunFolder {
        RunFolder::new(self.runs.join(id.to_string()))
    }
}

pub struct Worker {
    process: Child,
    link: Link,
    folder: RunFolder,
    lease: Option<Lease>,
}

impl Worker {
    pub async fn send(&self, commands: Vec<messages::Command>) {
        self.link.send(commands).await;
    }

    pub fn has_report(&self) -> bool {
        self.link.has_report()
    }

    /// Nothing, once the worker has gone. Safe to cancel.
    pub async fn next_report(&mut self) -> Option<Report> {
        self.link.next_report().await
    }

    /// Asks the worker to end its processes, send its last reports and exit.
    pub fn stop(&self) {
        self.link.end_commands();
    }

    /// Returns when the worker and all of the run's processes are gone. An error says how the worker failed.
    pub async fn destroy(mut self) -> anyhow::Result<()> {
        drop(self.link);
        if tokio::time::timeout(EXIT_PATIENCE, self.process.wait()).await.is_err() {
            self.process.start_kill()?;
        }
        let status = self.process.wait().await?;
        spawn_blocking(move || match status.success() {
            true => shut_out(&self.folder, self.lease),
            false => end_strays(&self.folder, self.lease),
        })
        .await??;
        ensure!(status.success(), "its worker ended with {status}");
        Ok(())
    }
}

fn end_strays(folder: &RunFolder, lease: Option<Lease>) -> anyhow::Result<()> {
    let all_gone = zeroshot_worker::end_strays(folder, lease.as_ref().map(Lease::id));
    shut_out(folder, lease)?;
    ensure!(all_gone, "some of the run's processes could not be ended");
    Ok(())
}

/// The user's ID goes to another run as soon as the lease is dropped.
fn shut_out(folder: &RunFolder, _lease: Option<Lease>) -> anyhow::Result<()> {
    folder.shut_out().context("cannot make the run's folder private")
}
