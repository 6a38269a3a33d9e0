//! Gets a pack from the repository's mirror for the run's checkout.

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
use crate::workspaces::{BorrowedPack, SpareCheckout};

type Fetched = anyhow::Result<Option<BorrowedPack>>;

/// A fetch that is under way.
pub struct MirrorFetch {
    task: JoinHandle<Fetched>,
    stop: DropGuard,
    spare: Option<SpareCheckout>,
    began: Instant,
}

/// A checkout's use of its mirror. The pack's files go when this is dropped.
pub struct MirrorUse {
    pack: Fetched,
    _spare: Option<SpareCheckout>,
    began: Instant,
}

impl Driver {
    pub(super) async fn start_mirror_fetch(&mut self) -> Result<(), Interruption> {
        let workspaces = self.services.workspaces.clone();
        let mut spare = None;
        if let Some(entry) = workspaces.find_checkout(&self.attempt) {
            spare = workspaces.take_spare_checkout(&entry).await;
            self.used_caches.push(entry.folder);
        }
        self.start_fetch_for(spare).await
    }

    async fn start_fetch_for(&mut self, spare: Option<SpareCheckout>) -> Result<(), Interruption> {
        let spec = self.spec().await?.for_fetching();
        let workspaces = self.services.workspaces.clone();
        let launch = workspaces.launch_spec(&self.attempt);
        let token = self.handle.stop.token().child_token();
        let stop = token.clone().drop_guard();
        let base = spare.as_ref().map(|spare| spare.contents.clone());
        let task = tokio::spawn(async move { workspaces.mirrors.pack_for(launch, spec, base, &token).await });
        self.mirror_fetch = Some(MirrorFetch { task, stop, spare, began: Instant::now() });
        Ok(())
    }

    /// Has the worker get the spare ready while the fetch goes on. If it cannot, the run needs a whole pack.
    async fn offer_spare_checkout(&mut self) -> Result<(), Interruption> {
        let Some(spare) = self.mirror_fetch.as_ref().and_then(|fetch| fetch.spare.as_ref()) else { return Ok(()) };
        let request =
            WorkerRequest::AdoptCheckout { folder: spare.folder.path().to_owned(), unpacked_at: spare.unpacked_at };
        let handle = self.handle.clone();
        let Err(error) = handle.stop.unless_stopped(self.ask_worker::<()>(request)).await? else { return Ok(()) };
        self.log(Level::Debug, format!("{}: miss, since {error:#}", CacheKind::Checkout.label()));
        self.cancel_mirror_fetch().await;
        self.start_fetch_for(None).await
    }

    pub(super) async fn await_mirror_fetch(&mut self, budget: Duration) -> Result<Input, Interruption> {
        self.offer_spare_checkout().await?;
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
