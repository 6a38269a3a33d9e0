//! The server's files that containers mount: its program, its socket, and the certificates that runs trust.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use bollard::models::Mount;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::self_container::SelfContainer;
use crate::placement::common::TRUSTED_CERTIFICATES;
use crate::storage::write_private;

/// The worker closes this folder to the run's user, and with it the sockets that are mounted there.
pub const WORKER_FOLDER: &str = "/.zeroshot/worker";
pub const DOCKER_SOCKET: &str = "/.zeroshot/worker/docker.sock";
pub const LINK_FOLDER: &str = "/.zeroshot/worker/link";
pub const PROGRAM: &str = "/.zeroshot/worker/link/zeroshot-target";

const PROGRAM_NAME: &str = "zeroshot-target";
const CERTIFICATES_NAME: &str = "trusted.pem";

pub struct WorkerFiles {
    /// The folder of the link's socket, which is the only part of the storage that the daemon must be able to mount.
    folder: PathBuf,
    certificates: Option<PathBuf>,
    mounts: Vec<Mount>,
    copied: OnceCell<()>,
}

impl WorkerFiles {
    pub fn new(server: &SelfContainer, folder: PathBuf, certificates: Option<PathBuf>) -> anyhow::Result<Self> {
        let mut mounts = vec![server.mount_for(&folder, LINK_FOLDER)?];
        if certificates.is_some() {
            mounts.push(server.mount_for(&folder.join(CERTIFICATES_NAME), TRUSTED_CERTIFICATES)?);
        }
        Ok(Self { folder, certificates, mounts, copied: OnceCell::new() })
    }

    /// All are read-only. The files are copied when they are first needed, so that a server starts on a full disk.
    pub async fn mounts(&self) -> anyhow::Result<Vec<Mount>> {
        let folder = self.folder.clone();
        let certificates = self.certificates.clone();
        let copy_all = move || {
            copy_if_changed(Path::new("/proc/self/exe"), &folder.join(PROGRAM_NAME), 0o755)?;
            certificates.map_or(Ok(()), |file| copy_if_changed(&file, &folder.join(CERTIFICATES_NAME), 0o644))
        };
        self.copied.get_or_try_init(async || spawn_blocking(copy_all).await?).await?;
        Ok(self.mounts.clone())
    }
}

/// The copy is a new file, so a live run keeps the one that it started with.
fn copy_if_changed(original: &Path, copy: &Path, mode: u32) -> anyhow::Result<()> {
    let copying = || {
        let contents = fs::read(original)?;
        if !fs::read(copy).is_ok_and(|earlier| earlier == contents) {
            write_private(copy, &contents)?;
        }
        fs::set_permissions(copy, Permissions::from_mode(mode))
    };
    copying().with_context(|| format!("cannot copy {} to {}", original.display(), copy.display()))
}
