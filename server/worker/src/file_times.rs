//! Tells from inodes' times whether anything in a folder has changed, which is much faster than asking Git.

use std::collections::HashSet;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use nix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

/// When an inode last changed, in seconds and nanoseconds. Unlike the time of modification, no program can set it.
#[derive(Clone, Copy, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct ChangeTime(i64, i64);

impl ChangeTime {
    pub fn of(file: &Metadata) -> Self {
        Self(file.ctime(), file.ctime_nsec())
    }

    pub fn at(time: SystemTime) -> anyhow::Result<Self> {
        let elapsed = time.duration_since(SystemTime::UNIX_EPOCH)?;
        Ok(Self(elapsed.as_secs().try_into()?, elapsed.subsec_nanos().into()))
    }

    pub fn earlier_by(self, seconds: i64) -> Self {
        Self(self.0 - seconds, self.1)
    }

    /// Every change from now on is later than this. File times come from a clock that ticks every few milliseconds.
    pub fn before_now() -> anyhow::Result<Self> {
        let now = clock_gettime(ClockId::CLOCK_REALTIME_COARSE)?;
        Ok(Self(now.tv_sec(), now.tv_nsec() - 1))
    }
}

/// A folder changes when an entry is added or removed. `.git` does not count, since reading it can write to it.
/// `skipped` has whole paths.
pub fn has_changed_since(path: &Path, since: ChangeTime, skipped: &HashSet<PathBuf>) -> bool {
    if path.metadata().is_ok_and(|root| ChangeTime::of(&root) > since) {
        return true;
    }
    let mut folders = vec![path.to_owned()];
    while let Some(folder) = folders.pop() {
        // What the run's user cannot read is not an agent's work.
        let Ok(entries) = fs::read_dir(folder) else { continue };
        for entry in entries.flatten().filter(|entry| entry.file_name() != ".git") {
            match entry.metadata() {
                Ok(file) if ChangeTime::of(&file) > since && !skipped.contains(&entry.path()) => return true,
                Ok(file) if file.is_dir() && !skipped.contains(&entry.path()) => folders.push(entry.path()),
                _ => {}
            }
        }
    }
    false
}
