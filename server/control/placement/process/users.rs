//! The user IDs that keep live runs apart. Each is also the run's group ID.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, bail};
use nix::unistd::{Gid, Group, Uid, User};
use zeroshot_worker::{remove_trees, users_with_processes};

const IDS: Range<u32> = 50_000..60_000;
/// An operator may give these IDs accounts, which programs such as `ssh` and `initdb` want, under this name.
const ACCOUNT_PREFIX: &str = "zeroshot-run";
/// Outside the storage, since every server on the machine draws from the same IDs.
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

/// The sole use of an ID, until this is dropped or the server dies.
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
                remove_leftovers(id);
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
}

/// What an earlier run left in the shared folders would otherwise belong to the next one.
fn remove_leftovers(id: u32) {
    let entries = SHARED_FOLDERS.iter().filter_map(|folder| fs::read_dir(folder).ok()).flatten().flatten();
    let leftovers = entries.filter(|entry| entry.metadata().is_ok_and(|metadata| metadata.uid() == id));
    if let Err(error) = remove_trees(leftovers.map(|entry| entry.path())) {
        tracing::warn!("cannot remove what an earlier run left: {error}");
    }
}
