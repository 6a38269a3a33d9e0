//! Checkouts, what installs have made and what hooks have downloaded, for later runs.
//!
//! No run can reach an entry. It gets a copy, and control takes a new entry only before the run's first agent. An entry
//! never changes, and may vanish at any time, which costs a run a cold start.

mod builds;
mod entry;
mod key;
mod setups;
mod spares;

use std::cmp::Reverse;
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::bail;
use tokio::task::spawn_blocking;
use tracing::{info, warn};
use uuid::Uuid;
use zeroshot_protocol::link::User;
use zeroshot_worker::host::remove_trees;

use self::builds::Builds;
use self::entry::Spare;
pub use self::entry::{Entry, Record};
pub use self::key::{CacheKey, HookContext, Lookup};
pub use self::setups::{CachedSetup, SetupRecord, Setups};
pub use self::spares::TakenSpare;
use crate::config::CacheOptions;
use crate::readable;
use crate::storage::{Storage, entries};

/// The entries' records are held in memory.
const MAX_ENTRIES: usize = 1000;
const TIDY_INTERVAL: Duration = Duration::from_secs(1);

pub struct Caches {
    storage: Storage,
    pub options: CacheOptions,
    /// `None` outside `--placement docker`.
    pub setups: Option<Setups>,
    /// With less free, caches give way. It is above what runs need, so that none is stopped for a cache's sake.
    min_free_bytes: u64,
    /// Spares are made for this user, since giving one to another takes most of the time of taking it.
    likely_user: Option<User>,
    entries: Mutex<Vec<Entry>>,
    pub builds: Builds,
    /// Held while a spare is unpacked, so that runs keep the other processors.
    unpacking: tokio::sync::Mutex<()>,
    /// Held while room is made, or two callers would each remove something for the same excess.
    evicting: tokio::sync::Mutex<()>,
}

impl Caches {
    /// `min_free_bytes` is what runs need.
    pub fn open(
        storage: Storage,
        options: CacheOptions,
        setups: Option<Setups>,
        min_free_bytes: u64,
        likely_user: Option<User>,
    ) -> anyhow::Result<Self> {
        let mut found = Vec::new();
        for folder in entries(&storage.caches())? {
            match Entry::read(&folder) {
                Ok(entry) => found.push(entry),
                Err(error) => {
                    warn!(folder = %folder.display(), "removing a damaged cache entry: {error:#}");
                    remove_trees([folder])?;
                }
            }
        }
        Ok(Self {
            storage,
            options,
            setups,
            min_free_bytes: min_free_bytes.saturating_mul(2),
            likely_user,
            entries: Mutex::new(found),
            builds: Builds::new(),
            unpacking: tokio::sync::Mutex::default(),
            evicting: tokio::sync::Mutex::default(),
        })
    }

    fn entries(&self) -> MutexGuard<'_, Vec<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The most recently used first.
    pub fn list(&self) -> Vec<Entry> {
        let mut all = self.entries().clone();
        all.sort_by_key(|entry| Reverse(entry.used_at));
        all
    }

    /// The error is the reason for a miss.
    pub fn find(&self, lookup: &Lookup) -> Result<Entry, String> {
        let mut entries = self.entries();
        let usable = entries.iter_mut().filter(|entry| entry.age() < self.options.keep_caches);
        if let Some(entry) = usable.filter(|entry| lookup.fits(&entry.record.key)).max_by_key(|entry| entry.used_at) {
            entry.used_at = SystemTime::now();
            let used = entry.clone();
            spawn_blocking(move || used.store_time_of_use());
            return Ok(entry.clone());
        }
        entries.sort_by_key(|entry| Reverse(entry.used_at));
        Err(lookup.explain_miss(entries.iter().map(|entry| &entry.record.key), self.options.keep_caches))
    }

    pub async fn is_short_of_room(&self) -> bool {
        self.storage.free_bytes().await < self.min_free_bytes
    }

    /// What the caches may still take of the disk.
    pub async fn free_bytes(&self) -> u64 {
        self.storage.free_bytes().await.saturating_sub(self.min_free_bytes)
    }

    /// Makes an entry of the worker's `archive`, in place of any with its key, and makes room for it.
    pub async fn publish(&self, archive: &Path, record: Record) -> anyhow::Result<Entry> {
        let archive = archive.to_owned();
        let root = self.storage.caches();
        let publishing = spawn_blocking(move || {
            // An operator may have deleted the folder.
            DirBuilder::new().recursive(true).mode(0o700).create(&root)?;
            Entry::publish(&archive, &root.join(Uuid::now_v7().simple().to_string()), &record)
        });
        let new = publishing.await??;
        if new.bytes() > self.options.max_bytes() {
            self.trash(new.folder.clone()).await;
            bail!("its {} are more than the caches may have (--cache-mib)", readable::size(new.bytes()));
        }
        let replaced = {
            let mut entries = self.entries();
            let replaced = Vec::from_iter(entries.extract_if(.., |entry| entry.record.key == new.record.key));
            entries.push(new.clone());
            replaced
        };
        for entry in replaced {
            self.trash(entry.folder).await;
        }
        self.keep_within_limits().await;
        Ok(new)
    }

    /// Returns how many entries it has removed.
    pub async fn remove_where(&self, is_unwanted: impl Fn(&Entry) -> bool) -> usize {
        let removed = Vec::from_iter(self.entries().extract_if(.., |entry| is_unwanted(entry)));
        for entry in &removed {
            info!(repository = entry.record.key.repository, id = entry.id(), "removing a cache entry");
            self.trash(entry.folder.clone()).await;
        }
        removed.len()
    }

    pub async fn trash(&self, path: PathBuf) {
        if let Err(error) = async { self.storage.trash(path).await?.await }.await {
            warn!("cannot remove a cache's files: {error:#}");
        }
    }

    /// Removes what is too old, and then what was used longest ago, spares first, until the rest fits.
    pub async fn keep_within_limits(&self) {
        let _turn = self.evicting.lock().await;
        self.remove_where(|entry| !self.options.are_on() || entry.age() >= self.options.keep_caches).await;
        loop {
            let (count, bytes) = {
                // A spare that is being made cannot go yet, and no entry is to go for its sake.
                let entries = self.entries();
                let size_of =
                    |entry: &Entry| if entry.spare == Spare::Busy { entry.archive_bytes } else { entry.bytes() };
                (entries.len(), entries.iter().map(size_of).fold(0, u64::saturating_add))
            };
            let is_too_large = bytes > self.options.max_bytes() || (count > 0 && self.is_short_of_room().await);
            if !is_too_large && count <= MAX_ENTRIES {
                return;
            }
            if is_too_large && self.remove_oldest_spare().await {
                continue;
            }
            let oldest = self.entries().iter().min_by_key(|entry| entry.used_at).map(|entry| entry.folder.clone());
            self.remove_where(|entry| Some(&entry.folder) == oldest.as_ref()).await;
        }
    }

    pub fn bytes(&self) -> u64 {
        entry::bytes_of(&self.entries())
    }

    /// Runs fill the disk at any time, so this looks often.
    pub async fn keep_tidying(self: Arc<Self>) {
        loop {
            self.keep_within_limits().await;
            tokio::time::sleep(TIDY_INTERVAL).await;
        }
    }
}
