//! Finds the cache entry for a hook before it runs, and stores the hook's own afterwards.
//!
//! No trouble with a cache fails a run.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use serde::de::DeserializeOwned;
use zeroshot_protocol::event::{Failure, Level, Reason};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::{
    CacheKind, CacheOffer, CacheOutcome, CacheUse, OfferedSpare, RequestError, SourceFacts, WorkerRequest,
};
use zeroshot_protocol::project::Install;

use super::Driver;
use crate::locks::Guard;
use crate::placement::Isolation;
use crate::readable;
use crate::runs::machine::{Input, Interruption};
use crate::store::Owner;
use crate::workspaces::caches::{CacheKey, Entry, HookContext, Lookup, Record};
use crate::workspaces::recording::await_request;

/// The cache of the hook that is running.
pub struct OpenCache {
    key: CacheKey,
    offered: Option<Entry>,
    may_store: bool,
    /// Runs that need the same entry wait for this one's.
    _build_lock: Option<Guard>,
}

impl Driver {
    pub(super) async fn open_cache(
        &mut self,
        kind: CacheKind,
        install: Option<Install>,
    ) -> Result<Input, Interruption> {
        let handle = self.handle.clone();
        let opened = handle.stop.unless_stopped(self.try_to_open_cache(kind, install)).await?;
        fail_if_out_of_space(&opened)?;
        let cache = match opened {
            Ok(cache) => cache,
            Err(error) => {
                let level = if kind == CacheKind::Install { Level::Warn } else { Level::Debug };
                self.log(level, format!("{}: not used: {error:#}", kind.label()));
                CacheUse::default()
            }
        };
        Ok(Input::CacheOpened(cache))
    }

    async fn try_to_open_cache(&mut self, kind: CacheKind, install: Option<Install>) -> anyhow::Result<CacheUse> {
        let services = self.services.clone();
        let caches = &services.workspaces.caches;
        let source: SourceFacts = match kind {
            CacheKind::Setup => SourceFacts::default(),
            _ => self.ask_worker(WorkerRequest::InspectSource { install: install.clone() }).await?,
        };
        let obstacle = self.obstacle_to_storing(kind, &source).await;
        let spec = self.try_spec().await?;
        let image = services.placement.image_of(&services.workspaces.folder_of(&self.attempt)).await?;
        let owner = self.sole_user_of_cache(kind, &source);
        let hook = HookContext { kind, spec: &spec, install: install.as_ref(), image: &image, source, owner };
        let vault = services.vault.get().await?;
        let lookup = Lookup::new(hook, vault)?;

        let mut found = caches.find(&lookup);
        let mut build_lock = None;
        if kind == CacheKind::Install && found.is_err() && obstacle.is_none() {
            let notice = "Waiting for another run's install, whose files this one can use";
            build_lock = caches.builds.claim(&lookup.key, self.log_and_commit(Level::Info, notice)).await;
            found = caches.find(&lookup);
        }

        let offer = match &found {
            Ok(entry) => Some(self.offer(entry).await),
            Err(reason) => {
                // Most hooks download nothing, and need no line about it.
                if kind == CacheKind::Install {
                    self.log(Level::Info, format!("{}: {}", kind.label(), describe_miss(reason, obstacle)));
                }
                None
            }
        };
        let may_store = obstacle.is_none();
        let fingerprint = lookup.fingerprint(vault)?;
        self.cache = Some(OpenCache { key: lookup.key, offered: found.ok(), may_store, _build_lock: build_lock });
        Ok(CacheUse { fingerprint, offer, may_store })
    }

    async fn obstacle_to_storing(&mut self, kind: CacheKind, source: &SourceFacts) -> Option<&'static str> {
        if self.attempt.base_layer.is_some() || self.attempt.branch.is_some() || self.journal.state().graph_started {
            Some("agents have worked on its files")
        } else if kind != CacheKind::Setup && !source.is_tip {
            Some("its revision is not the tip of its branch")
        } else if self.services.workspaces.caches.is_short_of_room().await {
            Some("the disk is short of room")
        } else {
            None
        }
    }

    /// In a team, the run's owner, if the hook's files may show that user's own choices or secrets.
    pub(super) fn sole_user_of_cache(&self, kind: CacheKind, source: &SourceFacts) -> Option<String> {
        self.services.team.as_ref()?;
        let is_personal = self.loaded.as_ref().is_none_or(|loaded| {
            let submission = &loaded.submission;
            let environment = &submission.environment;
            let has_choices =
                kind == CacheKind::Startup || environment.setup.is_some() || !environment.variables.is_empty();
            let has_personal_login =
                loaded.provenance.has_personal_login_for(&submission.source, &submission.delivery_connections());
            (has_choices && !loaded.has_default_environment)
                || environment.connections.iter().any(|(key, _)| loaded.provenance.is_personal(key))
                || (source.has_submodules && has_personal_login)
        });
        let owner = self.attempt.owner.clone().unwrap_or_else(Owner::organization);
        is_personal.then(|| owner.as_str().to_owned())
    }

    async fn offer(&mut self, entry: &Entry) -> CacheOffer {
        let workspaces = &self.services.workspaces;
        if let Some(worker) = &self.worker {
            worker.link.offers.send_modify(|offers| offers.cache_entry = Some(entry.folder.clone()));
        }
        let target = workspaces.folder_of(&self.attempt).unpacked_cache_entry();
        let spare = match self.likely_install.take_if(|spare| spare.entry.folder == entry.folder) {
            Some(adopted) => {
                tokio::fs::rename(adopted.files.path(), &target).await.ok().map(|()| OfferedSpare::Adopted)
            }
            None => workspaces.caches.take_spare(&entry.folder, &target).await.map(OfferedSpare::UnpackedAt),
        };
        self.used_caches.push(entry.folder.clone());
        CacheOffer { folder: entry.folder.clone(), origin: describe_origin(entry.record.made_by, entry.age()), spare }
    }

    pub(super) async fn close_cache(&mut self) -> Result<(), Interruption> {
        let Some(cache) = self.cache.take() else { return Ok(()) };
        let label = cache.key.kind.label();
        let handle = self.handle.clone();
        let caches = self.services.workspaces.caches.clone();
        let archive = self.services.storage.temporary();
        let stored = handle.stop.unless_stopped(self.store_entry(&cache, &archive)).await;
        if !matches!(stored, Ok(Ok(_))) {
            caches.trash(archive).await;
        }
        let stored = stored?;
        fail_if_out_of_space(&stored)?;
        if cache.key.kind == CacheKind::Install && cache.may_store {
            caches.builds.note_outcome(cache.key.clone(), cache.offered.is_some() || matches!(stored, Ok(Some(_))));
        }
        if let Some(stored) = stored.transpose() {
            self.log_storing(label, stored.as_ref().map(Entry::bytes));
            self.used_caches.extend(stored.ok().map(|entry| entry.folder));
        }
        Ok(())
    }

    /// `stored` is the size of the new entry or image.
    pub(super) fn log_storing(&mut self, label: &str, stored: Result<u64, &anyhow::Error>) {
        match stored {
            Ok(bytes) => self.log(Level::Info, format!("{label}: stored {}", readable::size(bytes))),
            Err(error) => self.log(Level::Warn, format!("{label}: not stored, since {error:#}")),
        }
    }

    async fn store_entry(&mut self, cache: &OpenCache, archive: &Path) -> anyhow::Result<Option<Entry>> {
        let OpenCache { key, offered, may_store, .. } = cache;
        let caches = self.services.workspaces.caches.clone();
        let min_free = self.services.workspaces.min_free;
        let outcome: CacheOutcome =
            self.ask_worker(WorkerRequest::StoreCacheEntry { file: archive.to_owned(), min_free }).await?;
        // A run may remove only an entry that it could have replaced.
        let own = offered.as_ref().filter(|entry| *may_store && entry.record.key == *key);
        if let Some(entry) = own.filter(|_| outcome.is_offer_damaged) {
            caches.remove_where(|other| other.folder == entry.folder).await;
        }
        let Some(unpacked_bytes) = outcome.unpacked_bytes.filter(|_| *may_store) else { return Ok(None) };
        let extended = own.filter(|_| key.kind != CacheKind::Install && !outcome.is_offer_damaged);
        let made_at = extended.map_or_else(SystemTime::now, |entry| entry.record.made_at);
        let record = Record { key: key.clone(), made_by: self.attempt.id(), made_at, unpacked_bytes, checkout: None };
        caches.publish(archive, record).await.map(Some)
    }

    pub(super) async fn ask_worker<T: DeserializeOwned>(&mut self, request: WorkerRequest) -> anyhow::Result<T> {
        let worker = self.worker.as_mut().context("the run has no worker")?;
        let answer = await_request(&mut worker.link, &mut self.journal, request).await;
        Ok(serde_json::from_str(&answer.context("the run's worker has gone")??)?)
    }

    /// Gets the entries that this run has used ready for the next. It is called once the run's own start is over.
    pub(super) fn make_spares(&mut self) {
        self.likely_install = None;
        let stop = &self.services.closing;
        if let Some(pack_bytes) = self.whole_pack_bytes.take() {
            tokio::spawn(self.services.workspaces.clone().cache_checkout(
                self.attempt.clone(),
                pack_bytes,
                stop.clone(),
            ));
        }
        let used = std::mem::take(&mut self.used_caches);
        // A container's files are not in the storage.
        if self.services.placement.isolation() != Isolation::Container {
            for folder in used {
                tokio::spawn(self.services.workspaces.caches.clone().make_spare(folder, stop.clone()));
            }
        }
    }
}

pub(super) fn describe_origin(made_by: RunId, age: Duration) -> String {
    format!("run {made_by}, {} ago", readable::duration(age.as_millis().try_into().unwrap_or(i64::MAX)))
}

pub(super) fn describe_miss(reason: &str, obstacle_to_storing: Option<&str>) -> String {
    match obstacle_to_storing {
        Some(obstacle) => format!("miss, since {reason}. This run stores none, since {obstacle}"),
        None => format!("miss, since {reason}"),
    }
}

/// The worker has stopped a run that was filling the disk, and the report of that came while control awaited an answer.
fn fail_if_out_of_space<T>(outcome: &anyhow::Result<T>) -> Result<(), Failure> {
    match outcome.as_ref().err().and_then(|error| error.downcast_ref::<RequestError>()) {
        Some(error) if error.is_out_of_space => Err(Reason::DiskSpaceExhausted.because(&error.cause)),
        _ => Ok(()),
    }
}
