//! The results of setups, as images from which later runs' containers start. The daemon has the only record of them.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tracing::{info, warn};
use zeroshot_protocol::ids::RunId;
use zeroshot_worker::host::RunFolder;

use super::builds::Builds;
use super::{CacheKey, Caches, Lookup};
use crate::config::CacheOptions;
use crate::placement::{SetupImage, SetupImages};
use crate::readable;

const TIDY_INTERVAL: Duration = Duration::from_secs(10);
/// For a server that caches no setups. Runs that it has taken over may still use an image.
const SLOW_TIDY_INTERVAL: Duration = Duration::from_secs(600);
const MAX_IMAGES: usize = 100;

#[derive(Serialize, Deserialize)]
pub struct SetupRecord {
    pub key: CacheKey,
    pub made_by: RunId,
}

pub struct CachedSetup {
    pub image: SetupImage,
    pub record: SetupRecord,
}

pub struct Setups {
    pub images: Arc<SetupImages>,
    /// Zero if setups are not cached. An earlier server's images are then only removed.
    pub max_age: Duration,
    max_bytes: u64,
    pub builds: Builds,
}

impl CachedSetup {
    pub fn id(&self) -> &str {
        self.image.id.trim_start_matches("sha256:")
    }

    pub fn age(&self) -> Duration {
        self.image.made_at.elapsed().unwrap_or_default()
    }

    /// `None` for an image that serves no run.
    fn of(image: SetupImage) -> Option<Self> {
        image.name.as_ref()?;
        Some(Self { record: serde_json::from_str(&image.record).ok()?, image })
    }
}

impl Setups {
    pub fn new(images: Arc<SetupImages>, max_age: Duration, options: CacheOptions) -> Self {
        let max_age = if options.are_on() { max_age } else { Duration::ZERO };
        Self { images, max_age, max_bytes: options.max_bytes(), builds: Builds::new() }
    }

    /// The newest first.
    pub async fn list(&self) -> anyhow::Result<Vec<CachedSetup>> {
        Ok(usable(self.images.list().await?))
    }

    /// The inner error is the reason for a miss.
    pub async fn find(&self, lookup: &Lookup) -> anyhow::Result<Result<CachedSetup, String>> {
        let mut all = self.list().await?;
        if let Some(index) = all.iter().position(|setup| setup.age() < self.max_age && lookup.fits(&setup.record.key)) {
            return Ok(Ok(all.swap_remove(index)));
        }
        Ok(Err(lookup.explain_miss(all.iter().map(|setup| &setup.record.key), self.max_age)))
    }

    /// Makes an image of the folder's container. Returns the room that it takes.
    pub async fn store(&self, folder: &RunFolder, base: &str, record: &SetupRecord) -> anyhow::Result<u64> {
        let id = self.images.commit(folder, base, serde_json::to_string(record)?).await?;
        let new =
            self.list().await?.into_iter().find(|setup| setup.image.id == id).context("it was removed at once")?;
        self.keep_within(self.max_bytes).await;
        let size = readable::size(new.image.bytes);
        ensure!(new.image.bytes <= self.max_bytes, "its {size} are more than the caches may have (--cache-mib)");
        Ok(new.image.bytes)
    }

    /// Also removes the images that serve no run.
    pub async fn remove_where(&self, mut is_unwanted: impl FnMut(&CachedSetup) -> bool) -> anyhow::Result<()> {
        let all = self.images.list().await?;
        let mut kept = usable(all.clone());
        kept.retain(|setup| !is_unwanted(setup));
        for image in all.iter().filter(|image| !kept.iter().any(|setup| setup.image.id == image.id)) {
            if let Some(name) = &image.name {
                info!(image = name, "removing a cached setup");
            }
            self.images.remove(image).await?;
        }
        Ok(())
    }

    /// Keeps the newest image of each key, unless it is too old, and of those the newest that fit.
    async fn keep_within(&self, mut room: u64) {
        let mut keys = HashSet::new();
        let removing = self.remove_where(|setup| {
            let is_kept = setup.age() < self.max_age
                && setup.image.bytes <= room
                && keys.len() < MAX_IMAGES
                && keys.insert(setup.record.key.clone());
            if is_kept {
                room -= setup.image.bytes;
            }
            !is_kept
        });
        if let Err(error) = removing.await {
            warn!("cannot remove old cached setups: {error:#}");
        }
    }
}

impl Caches {
    /// The daemon's files are often on the storage's disk, so images go too when that is short of room.
    pub async fn keep_tidying_setups(self: Arc<Self>) {
        let Some(setups) = &self.setups else { return };
        loop {
            let room = if self.is_short_of_room().await { 0 } else { setups.max_bytes };
            setups.keep_within(room).await;
            tokio::time::sleep(if setups.max_age.is_zero() { SLOW_TIDY_INTERVAL } else { TIDY_INTERVAL }).await;
        }
    }
}

/// The newest first.
fn usable(images: Vec<SetupImage>) -> Vec<CachedSetup> {
    let mut setups = Vec::from_iter(images.into_iter().filter_map(CachedSetup::of));
    // Names are in the order of their making, and times are in whole seconds.
    setups.sort_by_key(|setup| Reverse(setup.image.name.clone()));
    setups
}
