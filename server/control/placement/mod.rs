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
use zeroshot_protocol::link::{Assignment, Brief, Settings, User};
use zeroshot_worker::{KEEPER_MARK, RunFolder};

pub use self::link::{Chores, Link};
use self::users::Lease;
pub use self::users::is_run_user;

/// How long a worker may live on after its link has closed.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Placement {
    pub settings: Settings,
    pub is_root: bool,
}

/// What a worker is to work on.
pub struct Order {
    pub folder: RunFolder,
    pub layers: PathBuf,
    pub base_layer: Option<String>,
    pub brief: Brief,
}

impl Placement {
    pub fn new(settings: Settings, is_root: bool) -> anyhow::Result<Self> {
        if is_root {
            users::prepare()?;
        }
        Ok(Self { settings, is_root })
    }

    /// When `stop` is cancelled the worker stops its processes, even if its supervisor is held up.
    pub async fn start(&self, order: Order, stop: &CancellationToken) -> anyhow::Result<Worker> {
        let Order { folder, layers, base_layer, brief } = order;
        let (mut lease, mut user) = (None, None);
        if self.is_root {
            let folder = folder.clone();
            let (taken, owner) =
                spawn_blocking(move || anyhow::Ok((Lease::lowest_free()?, folder.workspace_owner()))).await??;
            // A workspace that was left keeps its owner. Should another run have that ID now, the group keeps them apart.
            user = Some(User { uid: owner.filter(|uid| *uid != 0).unwrap_or(taken.id()), gid: taken.id() });
            lease = Some(taken);
        }
        let settings = self.settings.clone();
        let assignment = Assignment { folder: folder.path().to_owned(), layers, base_layer, user, brief, settings };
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

    /// Ends whatever an earlier server's worker left in a folder, and removes all but the workspace.
    pub async fn clear(&self, folder: RunFolder) -> anyhow::Result<()> {
        let is_root = self.is_root;
        spawn_blocking(move || {
            if !folder.path().is_dir() {
                return Ok(());
            }
            // If another server has the user by now, then none of its processes is ours.
            let lease = folder.user().filter(|_| is_root).map(Lease::take).transpose()?.flatten();
            vacate(&folder, lease, true)
        })
        .await?
    }
}

pub struct Worker {
    pub link: Link,
    process: Child,
    folder: RunFolder,
    lease: Option<Lease>,
}

impl Worker {
    /// Returns when the worker, all of the run's processes, and all of its files but the workspace are gone.
    pub async fn destroy(mut self) -> anyhow::Result<()> {
        drop(self.link);
        if tokio::time::timeout(EXIT_PATIENCE, self.process.wait()).await.is_err() {
            self.process.start_kill()?;
        }
        let status = self.process.wait().await?;
        spawn_blocking(move || vacate(&self.folder, self.lease, !status.success())).await??;
        ensure!(status.success(), "The run's worker ended with {status}");
        Ok(())
    }
}

/// The user's ID goes to another run as soon as the lease is dropped, so that comes last.
fn vacate(folder: &RunFolder, lease: Option<Lease>, may_have_strays: bool) -> anyhow::Result<()> {
    let all_gone = !may_have_strays || zeroshot_worker::end_strays(folder, lease.as_ref().map(Lease::id));
    folder.close().with_context(|| format!("Cannot clean up {}", folder.path().display()))?;
    ensure!(all_gone, "Some of the run's processes could not be ended");
    Ok(())
}
