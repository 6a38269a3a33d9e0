//! Keeps a checkout of each large repository in the cache, so that a run only writes the files that differ from it.

use std::sync::Arc;
use std::time::SystemTime;

use anyhow::{Context, bail};
use tokio_util::sync::CancellationToken;
use tracing::debug;
use zeroshot_protocol::link::{CachedCheckout, MirrorPack};

use super::Workspaces;
use super::caches::{Entry, Lookup, Record};
use super::mirrors::TempDir;
use crate::placement::Isolation;
use crate::store::Attempt;

/// A repository with a smaller pack is checked out as quickly without the cache.
const MIN_PACK_BYTES: u64 = 512 << 10;

/// A spare that one run has taken. What the run does not move away is deleted when this is dropped.
pub struct SpareCheckout {
    pub folder: TempDir,
    pub unpacked_at: SystemTime,
    pub contents: CachedCheckout,
    entry: Entry,
}

impl Workspaces {
    /// A container's files are not in the storage, so it could not take a spare.
    fn caches_checkouts(&self) -> bool {
        self.caches.options.are_on() && self.mirrors.are_kept() && self.placement.isolation() != Isolation::Container
    }

    pub async fn take_spare_checkout(&self, attempt: &Attempt) -> Option<SpareCheckout> {
        if !self.caches_checkouts() {
            return None;
        }
        let entry = self.caches.find(&Lookup::for_checkout(&attempt.meta.source)).ok()?;
        let contents = entry.record.checkout.clone()?;
        let folder = TempDir::new(&self.storage);
        let unpacked_at = self.caches.take_spare(&entry.folder, &folder.path).await?;
        Some(SpareCheckout { folder, unpacked_at, contents, entry })
    }

    /// Returns whether the next run should find a spare. An entry on which this run's `pack` could not build is removed.
    pub async fn wants_spare_checkout(&self, pack: &MirrorPack, taken: Option<&SpareCheckout>) -> bool {
        if let Some(taken) = taken {
            if !pack.is_incremental {
                self.caches.remove_where(|entry| entry.folder == taken.entry.folder).await;
            }
            return true;
        }
        let size = tokio::fs::metadata(pack.file(MirrorPack::PACK)).await;
        self.caches_checkouts() && size.is_ok_and(|file| file.len() >= MIN_PACK_BYTES)
    }

    /// Makes the repository's entry first, if there is none.
    pub async fn make_spare_checkout(self: Arc<Self>, attempt: Attempt, stop: CancellationToken) {
        let lookup = Lookup::for_checkout(&attempt.meta.source);
        let entry = match self.caches.find(&lookup) {
            Ok(entry) => entry,
            Err(_) => {
                let Some(_lock) = self.caches.builds.claim(&lookup.key, async {}).await else { return };
                if self.caches.find(&lookup).is_ok() || self.caches.is_short_of_room().await {
                    return;
                }
                match self.store_checkout(&attempt, &lookup, &stop).await {
                    Ok(entry) => entry,
                    Err(error) => {
                        return debug!(repository = lookup.key.repository, "no checkout is cached: {error:#}");
                    }
                }
            }
        };
        self.caches.clone().make_spare(entry.folder).await;
    }

    async fn store_checkout(
        &self,
        attempt: &Attempt,
        lookup: &Lookup,
        stop: &CancellationToken,
    ) -> anyhow::Result<Entry> {
        let archive = TempDir::new(&self.storage);
        let packing = self.mirrors.pack_checkout(self.launch_spec(attempt), &archive.path, stop);
        let (checkout, unpacked_bytes) = packing.await.context("cannot make it")?;
        // Without room for its spare, the entry would only push out others. Later runs do not try again.
        if unpacked_bytes > self.caches.options.max_bytes() / 4 {
            self.caches.builds.note_outcome(lookup.key.clone(), false);
            bail!("it would take too much of --cache-mib");
        }
        let record = Record {
            key: lookup.key.clone(),
            made_by: attempt.id(),
            made_at: SystemTime::now(),
            unpacked_bytes,
            checkout: Some(checkout),
        };
        self.caches.publish(&archive.path, record).await
    }
}
