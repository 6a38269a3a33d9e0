//! The user IDs that keep live runs apart. Each is also the run's group ID.

use std::fs::{self, DirBuilder, File, Metadata, TryLockError};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, bail};
use nix::unistd::{Gid, Group, Uid, User};
use tokio::task::spawn_blocking;
use zeroshot_protocol::link;
use zeroshot_worker::host::{remove_trees, users_with_processes};

const IDS: Range<u32> = 50_000..60_000;
/// The user that a run gets unless another run has it.
pub const FIRST_RUN_USER: link::User = link::User { uid: IDS.start, gid: IDS.start };
/// An operator may give these IDs accounts whose names start with this. Programs such as `ssh` and `initdb` need one.
const ACCOUNT_PREFIX: &str = "zeroshot-run";
/// The lock files are outside the storage, since every server on the machine uses the same IDs.
const LOCKS: &str = "/run/zeroshot-target";
const SHARED_FOLDERS: [&str; 3] = ["/tmp", "/var/tmp", "/dev/shm"];

pub fn prepare() -> anyhow::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(LOCKS).with_context(|| format!("cannot create {LOCKS}"))
}

/// Whether runs may be given this user ID, on this server or another.
pub fn is_run_user(id: u32) -> bool {
    let is_someone_else =
        || User::from_uid(Uid::from_raw(id)).ok().flatten().is_some_and(|user| !user.name.starts_with(ACCOUNT_PREFIX));
    IDS.contains(&id) && !is_someone_else()
}

fn is_run_group(id: u32) -> bool {
    Group::from_gid(Gid::from_raw(id)).ok().flatten().is_none_or(|group| group.name.starts_with(ACCOUNT_PREFIX))
}

/// Exclusive use of an ID, until the lease is dropped or the server dies.
pub struct Lease {
    id: u32,
    _lock: File,
}

impl Lease {
    pub fn lowest_free() -> anyhow::Result<Self> {
        for id in IDS {
            // Processes are looked for under the lock, when no other server can be starting any.
            if let Some(lease) = Self::take(id)?
                && !users_with_processes().contains(&id)
            {
                // What an earlier run left in the shared folders would otherwise belong to the next one.
                remove_leftovers(in_shared_folders(|entry| entry.uid() == id));
                return Ok(lease);
            }
        }
        bail!("no user ID from {} to {} is free for the run", IDS.start, IDS.end - 1)
    }

    pub fn take(id: u32) -> anyhow::Result<Option<Self>> {
        let path = Path::new(LOCKS).join(format!("user-{id}"));
        let lock = File::create(&path).with_context(|| format!("cannot open {}", path.display()))?;
        match lock.try_lock() {
            Ok(()) => Ok((is_run_user(id) && is_run_group(id)).then_some(Self { id, _lock: lock })),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
        }
    }

    pub fn id(&self) -> u32 {
        self.id
    }

    /// Frees the ID once the run's files in the shared folders are gone, since they may be what fills the disk. The
    /// run's end does not wait for that.
    pub fn release(self) {
        // A resumed run may have another live run's user, but never its group.
        let leftovers = in_shared_folders(|entry| IDS.contains(&entry.uid()) && entry.gid() == self.id);
        if !leftovers.is_empty() {
            spawn_blocking(move || {
                remove_leftovers(leftovers);
                drop(self);
            });
        }
    }
}

fn in_shared_folders(is_wanted: impl Fn(&Metadata) -> bool) -> Vec<PathBuf> {
    let entries = SHARED_FOLDERS.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let wanted = entries.filter(|entry| entry.metadata().is_ok_and(|metadata| is_wanted(&metadata)));
    wanted.map(|entry| entry.path()).collect()
}

fn remove_leftovers(leftovers: Vec<PathBuf>) {
    if let Err(error) = remove_trees(leftovers) {
        tracing::warn!("cannot remove what an earlier run left: {error}");
    }
}
