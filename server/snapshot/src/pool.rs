//! The folder through which chains share chunks.
//!
//! It has a hard link to each layer that offers chunks to other chains or uses theirs, named `CHAIN@LAYER`. So removing
//! a chain's folder takes nothing from another chain, and the pool alone tells which chunks are still in use.

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::layers::{layer_in, layers_in};
use crate::report::Meter;

const SEPARATOR: char = '@';
const LOCK_RETRY: Duration = Duration::from_millis(2);

/// Whoever may save into one of a pool's chains may read all that the pool has.
#[derive(Clone, Debug)]
pub struct Pool {
    folder: PathBuf,
}

#[derive(Clone, Copy)]
pub enum Access {
    /// No chunk is removed meanwhile.
    Shared,
    /// No layer is added meanwhile either.
    Exclusive,
}

impl Pool {
    /// The first large save creates the folder. It must be on the file system of its chains.
    pub fn new(folder: PathBuf) -> Self {
        Self { folder }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The chain and the layer that a name in a pool stands for. `None` for any other name.
    pub(crate) fn origin_of(name: &str) -> Option<(&str, &str)> {
        name.split_once(SEPARATOR)
    }

    pub(crate) fn path_for(&self, chain: &str, layer: &str) -> Result<PathBuf> {
        layer_in(&self.folder, &format!("{chain}{SEPARATOR}{layer}"))
    }

    /// Their names and paths.
    pub(crate) fn layers(&self) -> Result<Vec<(String, PathBuf)>> {
        layers_in(&self.folder).with_context(|| format!("cannot list {}", self.folder.display()))
    }

    pub(crate) fn lock(&self, access: Access, meter: &Meter) -> Result<Lock> {
        self.lock_file("lock", access, meter)
    }

    /// Held for a whole collection. It holds up no save.
    pub(crate) fn lock_for_collection(&self) -> Result<Lock> {
        self.lock_file("collection.lock", Access::Exclusive, &Meter::silent())
    }

    /// The wait can be abandoned through the meter.
    fn lock_file(&self, name: &str, access: Access, meter: &Meter) -> Result<Lock> {
        let path = self.folder.join(name);
        let failure = || format!("cannot lock {}", path.display());
        let file = File::options().read(true).append(true).create(true).mode(0o600).open(&path);
        let file = file.with_context(failure)?;
        loop {
            let locked = match access {
                Access::Shared => file.try_lock_shared(),
                Access::Exclusive => file.try_lock(),
            };
            match locked {
                Ok(()) => return Ok(Lock(file)),
                Err(TryLockError::WouldBlock) => meter.report_progress()?,
                Err(TryLockError::Error(error)) => return Err(error).with_context(failure),
            }
            thread::sleep(LOCK_RETRY);
        }
    }
}

pub struct Lock(File);

impl Drop for Lock {
    /// Closing the file would leave the lock with a child process that is being started.
    fn drop(&mut self) {
        let _ = self.0.unlock();
    }
}

/// Copies the file if its file system has no hard links.
pub fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    match fs::hard_link(from, to) {
        Err(error) if matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported) => {
            fs::copy(from, to)?;
            File::open(to)?.sync_all()
        }
        linked => linked,
    }
}
