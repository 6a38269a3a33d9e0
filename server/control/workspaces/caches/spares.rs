//! Unpacks an entry before a run asks for it. Taking the copy is one rename, where unpacking takes seconds.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tracing::warn;
use zeroshot_protocol::link::{CacheKind, User};
use zeroshot_protocol::source::Source;
use zeroshot_worker::host::unpack_spare;

use super::Caches;
use super::entry::{Entry, Spare, bytes_of, spare_in};
use crate::storage::TempPath;

/// Files are dated by a clock that lags by up to this. After it, any change to a spare is dated later than its unpacking.
const CLOCK_TICK: Duration = Duration::from_millis(20);
/// An entry that no run has used for this long makes room for a spare.
const IDLE: Duration = Duration::from_secs(24 * 60 * 60);

/// A spare that one run has taken before its step. What the run does not move away is deleted when this is dropped.
pub struct TakenSpare {
    pub entry: Entry,
    pub files: TempPath,
    pub unpacked_at: SystemTime,
}

impl Caches {
    pub async fn take_spare_early(&self, entry: Entry) -> Option<TakenSpare> {
        let files = TempPath::new(&self.storage);
        let unpacked_at = self.take_spare(&entry.folder, files.path()).await?;
        Some(TakenSpare { entry, files, unpacked_at })
    }

    /// The install that the next run on this branch will probably want. Only its checkout can tell.
    pub fn likely_install(&self, source: &Source) -> Option<Entry> {
        let repository = source.url();
        let entries = self.entries();
        let installs = entries
            .iter()
            .filter(|entry| entry.record.key.kind == CacheKind::Install && entry.record.key.repository == repository);
        installs.max_by_key(|entry| (entry.record.key.branch.as_ref() == Some(&source.branch), entry.used_at)).cloned()
    }

    /// Moves the spare of the entry in `folder` to `target`. Returns when it was unpacked, or `None` if there is none.
    pub async fn take_spare(&self, folder: &Path, target: &Path) -> Option<SystemTime> {
        let unpacked_at = {
            let mut entries = self.entries();
            let entry = entries.iter_mut().find(|entry| entry.folder == folder)?;
            let Spare::ReadySince(time) = entry.spare else { return None };
            // No other spare is made until this one has left its place.
            entry.spare = Spare::Busy;
            time
        };
        let moved = tokio::fs::rename(spare_in(folder), target).await;
        if moved.is_err() {
            self.trash(spare_in(folder)).await;
        }
        self.set_spare(folder, Spare::None);
        moved.ok().map(|()| unpacked_at)
    }

    /// Gives the entry in `folder` a spare, if it has none and there is room.
    pub async fn make_spare(self: Arc<Self>, folder: PathBuf, stop: CancellationToken) {
        while let Some(idle) = self.idle_entry_in_the_way_of(&folder) {
            self.remove_where(|entry| entry.folder == idle).await;
        }
        let spare_room = self.free_bytes().await;
        let kind = {
            let mut entries = self.entries();
            let room = spare_room.min(self.options.max_bytes().saturating_sub(bytes_of(&entries)));
            match entries.iter_mut().find(|entry| entry.folder == folder) {
                Some(entry) if entry.spare == Spare::None && entry.record.unpacked_bytes < room => {
                    entry.spare = Spare::Busy;
                    entry.record.key.kind
                }
                _ => return,
            }
        };
        let _turn = self.unpacking.lock().await;
        let draft = self.storage.temporary();
        match unpack(folder.clone(), kind, draft.clone(), self.likely_user, stop.clone()).await {
            Ok(unpacked_at) => self.set_spare(&folder, Spare::ReadySince(unpacked_at)),
            Err(error) => {
                self.trash(draft).await;
                if !stop.is_cancelled() && self.remove_where(|entry| entry.folder == folder).await > 0 {
                    warn!("a cache entry could not be unpacked: {error:#}");
                }
            }
        }
    }

    /// The one that was used longest ago, if the limit leaves no room for a spare of the entry in `folder`.
    fn idle_entry_in_the_way_of(&self, folder: &Path) -> Option<PathBuf> {
        let entries = self.entries();
        let wanted = entries.iter().find(|entry| entry.folder == folder && entry.spare == Spare::None)?;
        let is_full = bytes_of(&entries).saturating_add(wanted.record.unpacked_bytes) >= self.options.max_bytes();
        let oldest = entries.iter().min_by_key(|entry| entry.used_at)?;
        (is_full && oldest.used_at.elapsed().is_ok_and(|time| time >= IDLE)).then(|| oldest.folder.clone())
    }

    /// Returns whether there was one.
    pub(super) async fn remove_oldest_spare(&self) -> bool {
        let has_spare = |entry: &&Entry| matches!(entry.spare, Spare::ReadySince(_));
        let oldest =
            self.entries().iter().filter(has_spare).min_by_key(|entry| entry.used_at).map(|entry| entry.folder.clone());
        let Some(folder) = oldest else { return false };
        let trash = self.storage.temporary();
        self.take_spare(&folder, &trash).await;
        self.trash(trash).await;
        true
    }

    fn set_spare(&self, folder: &Path, spare: Spare) {
        if let Some(entry) = self.entries().iter_mut().find(|entry| entry.folder == folder) {
            entry.spare = spare;
        }
    }
}

async fn unpack(
    folder: PathBuf,
    kind: CacheKind,
    draft: PathBuf,
    owner: Option<User>,
    stop: CancellationToken,
) -> anyhow::Result<SystemTime> {
    spawn_blocking(move || {
        unpack_spare(&folder, kind, &draft, owner, &stop)?;
        let unpacked_at = SystemTime::now();
        std::thread::sleep(CLOCK_TICK);
        std::fs::rename(draft, spare_in(&folder))?;
        Ok(unpacked_at)
    })
    .await?
}
