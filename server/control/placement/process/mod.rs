//! Each worker is a child process, with a folder in the storage and, under root, a user of its own.

mod confinement;
mod users;

use std::env::consts::ARCH;
use std::io::{self, Write};
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use async_trait::async_trait;
use futures_util::FutureExt;
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{Handshake, Settings, User, WorkerConfig};
use zeroshot_worker::host::{RunFolder, WORKER_ENV, kill_leftovers, locate, may_mount_at, remove_trees};

pub use self::confinement::confinement;
use self::users::Lease;
pub use self::users::{FIRST_RUN_USER, is_run_user};
use super::common::tar_command;
use super::{Isolation, LaunchSpec, Link, Placement, Sizes, Worker};
use crate::body_writer::{ArchiveFormat, BodyWriter};
use crate::storage::Storage;

/// How long a worker may live on after its link has closed.
const EXIT_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Processes {
    settings: Settings,
    storage: Storage,
    is_root: bool,
    /// `None` where runs see their folders at their paths in the storage.
    fixed_path: Option<PathBuf>,
}

impl Processes {
    pub fn new(settings: Settings, storage: Storage, is_root: bool) -> anyhow::Result<Self> {
        if is_root {
            users::prepare()?;
        }
        if locate("git", &settings.path).is_none() {
            tracing::warn!("git is not in {} (--run-path), so a run needs a setup that installs it", settings.path);
        }
        let may_mount = if is_root { may_mount_at(&storage.fixed_path()) } else { settings.confinement.is_some() };
        // A Docker daemon does not see the mount, and runs give it their paths.
        let fixed_path = (may_mount && settings.docker_host.is_none()).then(|| storage.fixed_path());
        Ok(Self { settings, storage, is_root, fixed_path })
    }

    /// For callers that choose each worker's user themselves, through [`Self::start_as`].
    pub fn without_leases(settings: Settings, storage: Storage) -> Self {
        Self { settings, storage, is_root: false, fixed_path: None }
    }

    pub fn start_as(
        &self,
        launch: LaunchSpec,
        user: Option<User>,
        lease: Option<Lease>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Worker> {
        let LaunchSpec { folder, layers, base_layer, spec, .. } = launch;
        let settings = self.settings.clone();
        let fixed_path = self.fixed_path.clone();
        let pool = layers.pool().map(|pool| pool.folder().to_owned());
        let layers = layers.folder().to_owned();
        let config = WorkerConfig {
            folder: folder.path().to_owned(),
            fixed_path,
            layers,
            pool,
            base_layer,
            user,
            spec,
            settings,
        };
        let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        // This path still names our own program after an upgrade has replaced the file.
        let process = Command::new("/proc/self/exe")
            .arg0("zeroshot-worker")
            .arg("work")
            .args(self.fixed_path.iter().flat_map(|path| [Path::new("--mount-at"), path]))
            .env_clear()
            .env(WORKER_ENV, folder.path())
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()
            .context("cannot start the run's worker")?;
        let link =
            Link::open(Box::new(UnixStream::from_std(ours)?), &Handshake::Assign(config.into()), stop.child_token())?;
        let storage = self.storage.clone();
        Ok(Worker::new(link, Box::new(|_| wait_for_exit(process, folder, storage, lease).boxed())))
    }
}

#[async_trait]
impl Placement for Processes {
    fn isolation(&self) -> Isolation {
        if self.is_root {
            Isolation::User
        } else if self.settings.confinement.is_some() {
            Isolation::Sandbox
        } else {
            Isolation::None
        }
    }

    fn sizes(&self) -> &Sizes {
        &Sizes::Host
    }

    async fn start(&self, launch: LaunchSpec, stop: &CancellationToken) -> anyhow::Result<Worker> {
        if !self.is_root {
            return self.start_as(launch, None, None, stop);
        }
        let folder = launch.folder.clone();
        let (lease, owner) =
            spawn_blocking(move || anyhow::Ok((Lease::lowest_free()?, folder.workspace_owner()))).await??;
        // An existing workspace keeps its owner. If another run has that user ID now, the group keeps them apart.
        let user = User { uid: owner.filter(|uid| *uid != 0).unwrap_or(lease.id()), gid: lease.id() };
        self.start_as(launch, Some(user), Some(lease), stop)
    }

    async fn rejoin(&self, _: LaunchSpec, _: u64, _: &CancellationToken) -> anyhow::Result<Worker> {
        bail!("The server ended unexpectedly while the run was unfinished")
    }

    async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        let folder = folder.clone();
        let is_root = self.is_root;
        spawn_blocking(move || {
            if !folder.path().is_dir() {
                return Ok(());
            }
            // If another server has the user by now, then none of its processes is ours.
            let lease = match folder.user() {
                Some(id) if is_root => Lease::take(id)?,
                _ => None,
            };
            clean_up(&folder, lease)
        })
        .await?
    }

    async fn has_workspace(&self, folder: &RunFolder) -> anyhow::Result<bool> {
        Ok(tokio::fs::try_exists(folder.workspace()).await?)
    }

    async fn image_of(&self, _: &RunFolder) -> anyhow::Result<String> {
        let release = tokio::fs::read_to_string("/etc/os-release").await.unwrap_or_default();
        Ok(format!("{release} {ARCH} {} {:?}", self.settings.path, self.fixed_path))
    }

    async fn export(&self, folder: &RunFolder, format: ArchiveFormat, out: BodyWriter) -> anyhow::Result<()> {
        let workspace = folder.workspace();
        out.fill(move |out| export_folder(&workspace, format, out)).await
    }

    fn location(&self, folder: &RunFolder) -> String {
        folder.workspace().display().to_string()
    }

    async fn remove(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.storage.delete_later(self.storage.trash(folder.path().to_owned()).await?);
        Ok(())
    }

    async fn list_remote(&self) -> anyhow::Result<Vec<RunFolder>> {
        Ok(Vec::new())
    }

    async fn agents(&self) -> anyhow::Result<Vec<(&'static str, Option<PathBuf>)>> {
        let path = self.settings.path.clone();
        Ok(spawn_blocking(move || zeroshot_agents::programs().map(|name| (name, locate(name, &path))).collect())
            .await?)
    }

    fn has_address(&self, _: IpAddr) -> bool {
        false
    }

    async fn close(&self) {}
}

async fn wait_for_exit(
    mut process: Child,
    folder: RunFolder,
    storage: Storage,
    lease: Option<Lease>,
) -> anyhow::Result<()> {
    if tokio::time::timeout(EXIT_TIMEOUT, process.wait()).await.is_err() {
        process.start_kill()?;
    }
    let status = process.wait().await?;
    if !status.success() {
        spawn_blocking(move || clean_up(&folder, lease)).await??;
        bail!("The run's worker ended with {status}");
    }
    if !storage.has_ample_room().await {
        return spawn_blocking(move || release(folder.close(), &folder, lease)).await?;
    }
    // The run's result does not wait for the deletion, which takes long with large tools and caches.
    spawn_blocking(move || {
        let trash = RunFolder::new(storage.temporary());
        let closed = folder.close_into(&trash).or_else(|_| folder.close());
        storage.delete_later(async {
            Ok(spawn_blocking(move || trash.close().and_then(|()| remove_trees([trash.path().to_owned()]))).await??)
        });
        release(closed, &folder, lease)
    })
    .await?
}

/// For a worker that may have left processes.
fn clean_up(folder: &RunFolder, lease: Option<Lease>) -> anyhow::Result<()> {
    let all_gone = kill_leftovers(folder, lease.as_ref().map(Lease::id));
    let closed = folder.close();
    ensure!(all_gone, "Some of the run's processes could not be ended");
    release(closed, folder, lease)
}

/// The user's ID goes to another run as soon as the lease is dropped, so that comes last.
fn release(closed: io::Result<()>, folder: &RunFolder, lease: Option<Lease>) -> anyhow::Result<()> {
    closed.with_context(|| format!("Cannot clean up {}", folder.path().display()))?;
    if let Some(lease) = lease {
        lease.release();
    }
    Ok(())
}

fn export_folder(folder: &Path, format: ArchiveFormat, out: &mut impl Write) -> anyhow::Result<()> {
    let opened = std::fs::File::open(folder)?;
    let command = tar_command(folder, format);
    let mut tar = std::process::Command::new(&command[0])
        .args(&command[1..])
        .stdout(Stdio::piped())
        .spawn()
        .context("cannot start tar")?;
    let copied = io::copy(&mut tar.stdout.take().context("tar has no output")?, out);
    let status = tar.wait()?;
    copied?;
    ensure!(status.success(), "tar ended with {status}");
    ensure!(folder.metadata()?.ino() == opened.metadata()?.ino(), "the workspace was taken away meanwhile");
    Ok(())
}
