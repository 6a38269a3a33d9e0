//! A cache entry: a folder with the worker's archive, a record of its key, and perhaps a spare copy of its files.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::CachedCheckout;
use zeroshot_worker::host::{file_of_entry, remove_trees};

use super::CacheKey;
use crate::storage::write_private;

/// Its modification time is that of the entry's last use.
const RECORD: &str = "entry.json";
const SPARE: &str = "spare";

#[derive(Clone, Serialize, Deserialize)]
pub struct Record {
    pub key: CacheKey,
    pub made_by: RunId,
    /// Downloads that are added to keep the time of the first, or what is no longer needed would stay for ever.
    pub made_at: SystemTime,
    pub unpacked_bytes: u64,
    /// For an entry of that kind.
    pub checkout: Option<CachedCheckout>,
}

#[derive(Clone)]
pub struct Entry {
    pub folder: PathBuf,
    pub record: Record,
    pub used_at: SystemTime,
    pub(super) archive_bytes: u64,
    pub(super) spare: Spare,
}

/// An unpacked copy, which the next run takes whole.
#[derive(Clone, Copy, PartialEq)]
pub enum Spare {
    None,
    /// It is being made or taken.
    Busy,
    ReadySince(SystemTime),
}

impl Entry {
    /// For a folder that an earlier server left. Its spare goes, since that was never synced.
    pub(super) fn read(folder: &Path) -> anyhow::Result<Self> {
        remove_trees([spare_in(folder)])?;
        Ok(Self {
            folder: folder.to_owned(),
            record: serde_json::from_slice(&fs::read(folder.join(RECORD))?)?,
            used_at: folder.join(RECORD).metadata()?.modified()?,
            archive_bytes: file_of_entry(folder)?.metadata()?.len(),
            spare: Spare::None,
        })
    }

    /// Moves `archive` into the new `folder`. It is not synced, since its checksums show any damage.
    pub(super) fn publish(archive: &Path, folder: &Path, record: &Record) -> anyhow::Result<Self> {
        let filling = || {
            fs::create_dir(folder)?;
            fs::rename(archive, file_of_entry(folder)?)?;
            write_private(&folder.join(RECORD), &serde_json::to_vec(record)?)?;
            Self::read(folder)
        };
        filling().inspect_err(|_| drop(remove_trees([folder.to_owned()])))
    }

    pub fn id(&self) -> String {
        self.folder.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn age(&self) -> Duration {
        self.record.made_at.elapsed().unwrap_or_default()
    }

    /// The room that it takes, with its spare.
    pub fn bytes(&self) -> u64 {
        let spare_bytes = if self.spare == Spare::None { 0 } else { self.record.unpacked_bytes };
        self.archive_bytes.saturating_add(spare_bytes)
    }

    pub(super) fn store_time_of_use(&self) -> std::io::Result<()> {
        File::open(self.folder.join(RECORD))?.set_modified(self.used_at)
    }
}

pub fn bytes_of(entries: &[Entry]) -> u64 {
    entries.iter().map(Entry::bytes).fold(0, u64::saturating_add)
}

pub fn spare_in(folder: &Path) -> PathBuf {
    folder.join(SPARE)
}
