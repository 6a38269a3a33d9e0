//! Gets a pack from the repository's mirror for the run's checkout, and meanwhile has the worker adopt its spares.

use std::time::{Duration, Instant};

use anyhow::Context;
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::{BaseUse, CacheKind, MirrorPack, WorkerRequest};
use zeroshot_worker::host::within;

use super::Driver;
use crate::runs::machine::{Input, Interruption};
use crate::runs::registry::DriverState;
use crate::workspaces::BorrowedPack;
use crate::workspaces::caches::{Entry, TakenSpare};

type Fetched = anyhow::Result<Option<BorrowedPack>>;

/// A fetch that is under way.
pub struct MirrorFetch {
    task: JoinHandle<Fetched>,
    stop: DropGuard,
    spare: Option<TakenSpare>,
    began: Instant,
}

/// A checkout's use of its mirror. The pack's files go when this is dropped.
pub struct MirrorUse {
    pack: Fetched,
    _spare: Option<TakenSpare>,
    began: Instant,
}

impl Driver {
    pub(super) async fn start_mirror_fetch(&mut self) -> Result<(), Interruption> {
        let workspaces = self.services.workspaces.clone();
        let spare = self.take_spare_early(workspaces.find_checkout(&self.attempt)).await;
        self.likely_install = self.take_spare_early(workspaces.caches.likely_install(&self.attempt.meta.source)).await;
        self.start_fetch_for(spare).await
    }

    async fn start_fetch_for(&mut self, spare: Option<TakenSpare>) -> Result<(), Interruption> {
        let spec = self.spec().await?.for_fetching();
        let workspaces = self.services.workspaces.clone();
        let launch = workspaces.launch_spec(&self.attempt);
        let token = self.handle.stop.token().child_token();
        let stop = token.clone().drop_guard();
        let base = spare.as_ref().and_then(|spare| spare.entry.record.checkout.clone());
        let task = tokio::spawn(async move { workspaces.mirrors.pack_for(launch, spec, base, &token).await });
        self.mirror_fetch = Some(MirrorFetch { task, stop, spare, began: Instant::now() });
        Ok(())
    }

    async fn take_spare_early(&mut self, entry: Option<Entry>) -> Option<TakenSpare> {
        let entry = entry?;
        self.used_caches.push(entry.folder.clone());
        self.services.workspaces.caches.take_spare_early(entry).await
    }

    /// Has the worker get the spares ready while the fetch goes on.
    async fn have_spares_adopted(&mut self) -> Result<(), Interruption> {
        let checkout = self.mirror_fetch.as_ref().and_then(|fetch| fetch.spare.as_ref());
        if let Some(request) = checkout.map(request_to_adopt)
            && !self.is_adopted(CacheKind::Checkout, request).await?
        {
            // The run needs a whole pack after all.
            self.cancel_mirror_fetch().await;
            self.start_fetch_for(None).await?;
        }
        if let Some(request) = self.likely_install.as_ref().map(request_to_adopt)
            && !self.is_adopted(CacheKind::Install, request).await?
        {
            self.likely_install = None;
        }
        Ok(())
    }

    async fn is_adopted(&mut self, kind: CacheKind, request: WorkerRequest) -> Result<bool, Interruption> {
        let handle = self.handle.clone();
        let Err(error) = handle.stop.unless_stopped(self.ask_worker::<()>(request)).await? else { return Ok(true) };
        self.log(Level::Debug, format!("{} has no usable copy: {error:#}", kind.label()));
        Ok(false)
    }

    pub(super) async fn await_mirror_fetch(&mut self, budget: Duration) -> Result<Input, Interruption> {
        self.have_spares_adopted().await?;
        let Some(MirrorFetch { task, stop, spare, began }) = self.mirror_fetch.take() else {
            return Ok(Input::MirrorFetched(None));
        };
        let recording = async {
            self.journal.commit().await;
            self.handle.driver.send_replace(DriverState::Detachable);
        };
        let ((fetched, _), ()) = tokio::join!(within(budget, stop.token(), task), recording);
        let pack = fetched.context("the fetch has broken off").flatten();

        let offered = pack.as_ref().ok().and_then(Option::as_ref).map(|pack| pack.mirror_pack.clone());
        if let (Some(worker), Some(offered)) = (&self.worker, &offered) {
            worker.link.offers.send_modify(|offers| offers.mirror_pack = Some(offered.clone()));
        }
        self.mirror = Some(MirrorUse { pack, _spare: spare, began });
        Ok(Input::MirrorFetched(offered))
    }

    /// For a run that does not get as far as its checkout. Returns when the fetch's processes are gone.
    pub(super) async fn cancel_mirror_fetch(&mut self) {
        if let Some(MirrorFetch { task, stop, .. }) = self.mirror_fetch.take() {
            drop(stop);
            let _ = task.await;
        }
    }

    /// After a checkout that has succeeded. If the mirror had failed, that points to the mirror, not to the remote.
    pub(super) async fn release_mirror(&mut self) {
        let Some(MirrorUse { pack, began, .. }) = self.mirror.take() else { return };
        let error = match pack {
            Ok(None) => return,
            Ok(Some(pack)) => return self.note_use_of_cached_checkout(&pack.mirror_pack).await,
            Err(error) => error,
        };
        self.log(Level::Debug, format!("The mirror was of no use: {error:#}"));
        let mirrors = &self.services.workspaces.mirrors;
        if let Err(error) = mirrors.drop_if_at_fault(&self.attempt.meta.source, &error, began).await {
            tracing::warn!("cannot remove a mirror: {error:#}");
        }
    }

    async fn note_use_of_cached_checkout(&mut self, pack: &MirrorPack) {
        if pack.base == BaseUse::Outdated {
            self.services.workspaces.remove_checkout(&self.attempt).await;
        }
        if pack.base != BaseUse::Extended {
            self.whole_pack_bytes = tokio::fs::metadata(pack.file(MirrorPack::PACK)).await.ok().map(|file| file.len());
        }
    }
}

fn request_to_adopt(spare: &TakenSpare) -> WorkerRequest {
    let folder = spare.files.path().to_owned();
    WorkerRequest::AdoptSpare { kind: spare.entry.record.key.kind, folder, unpacked_at: spare.unpacked_at }
}
