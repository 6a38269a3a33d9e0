//! Keeps a checkout of each large repository in the cache, so that a run only writes the files that differ from it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::ensure;
use tokio_util::sync::CancellationToken;
use tracing::info;
use zeroshot_worker::host::within;

use super::Workspaces;
use super::caches::{Entry, Lookup, Record};
use crate::placement::Isolation;
use crate::storage::TempPath;
use crate::store::Attempt;

/// A repository with a smaller pack is checked out as quickly without the cache.
const MIN_PACK_BYTES: u64 = 512 << 10;
/// A checkout may take one part in so many of the caches' room. Its archive takes up to as much again.
const ROOM_DIVISOR: u64 = 4;
/// Making an entry takes about this many times the size of the pack: for that, the files and the archive.
const ROOM_FOR_EACH_PACKED_BYTE: u64 = 10;
const TIME_LIMIT: Duration = Duration::from_secs(10 * 60);

impl Workspaces {
    /// A container's files are not in the storage, so it could not take a spare.
    fn caches_checkouts(&self) -> bool {
        self.caches.options.are_on() && self.mirrors.are_kept() && self.placement.isolation() != Isolation::Container
    }

    pub fn find_checkout(&self, attempt: &Attempt) -> Option<Entry> {
        self.caches_checkouts().then(|| self.caches.find(&Lookup::for_checkout(&attempt.meta.source)).ok())?
    }

    pub async fn remove_checkout(&self, attempt: &Attempt) {
        let lookup = Lookup::for_checkout(&attempt.meta.source);
        self.caches.remove_where(|entry| lookup.fits(&entry.record.key)).await;
    }

    /// Makes the repository's entry and a spare, if it has none and is worth one. `pack_bytes` is the size of its history.
    pub async fn cache_checkout(self: Arc<Self>, attempt: Attempt, pack_bytes: u64, stop: CancellationToken) {
        let max_bytes = self.caches.options.max_bytes() / ROOM_DIVISOR;
        if !self.caches_checkouts()
            || !(MIN_PACK_BYTES..max_bytes).contains(&pack_bytes)
            || self.caches.free_bytes().await < pack_bytes.saturating_mul(ROOM_FOR_EACH_PACKED_BYTE)
        {
            return;
        }
        let lookup = Lookup::for_checkout(&attempt.meta.source);
        let Some(_lock) = self.caches.builds.claim(&lookup.key, async {}).await else { return };
        if self.caches.find(&lookup).is_ok() {
            return;
        }
        let limited = stop.child_token();
        let (stored, _) =
            within(TIME_LIMIT, &limited, self.store_checkout(&attempt, &lookup, max_bytes, &limited)).await;
        self.caches.builds.note_outcome(lookup.key.clone(), stored.is_ok());
        match stored {
            Ok(entry) => self.caches.clone().make_spare(entry.folder, stop).await,
            Err(error) => info!(repository = lookup.key.repository, "no checkout is cached: {error:#}"),
        }
    }

    async fn store_checkout(
        &self,
        attempt: &Attempt,
        lookup: &Lookup,
        max_bytes: u64,
        stop: &CancellationToken,
    ) -> anyhow::Result<Entry> {
        let archive = TempPath::new(&self.storage);
        let (checkout, unpacked_bytes) =
            self.mirrors.pack_checkout(self.launch_spec(attempt), archive.path(), stop).await?;
        ensure!(unpacked_bytes <= max_bytes, "it would take too much of --cache-mib");
        let record = Record {
            key: lookup.key.clone(),
            made_by: attempt.id(),
            made_at: SystemTime::now(),
            unpacked_bytes,
            checkout: Some(checkout),
        };
        self.caches.publish(archive.path(), record).await
    }
}
