//! Saves the workspace, restores it, and makes its patch.

pub mod differ;
pub mod disk;
mod patch;
mod remote;
mod reviews;

use std::cell::Cell;
use std::ops::ControlFlow;
use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::Serialize;
use tokio::sync::{Mutex, OwnedMutexGuard, watch};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::{MinFree, RequestError, StepError, WorkerRequest};
use zeroshot_snapshot::{Layers, Progress, ProgressCallback, Saver, Tree};

pub use self::reviews::{Pinned, Reviews};
use crate::cache::{self, Cache};
use crate::dialer::Dialer;
use crate::differ::Action;
use crate::process::within;
use crate::run::{Run, blocking};
use crate::sessions::Sessions;
use crate::{checkout, git, mirror_pack, tool, transfer};

const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub struct Workspace<'a> {
    run: &'a Run,
    layers: Layers,
    /// For a worker that shares no file with control. `layers` then holds a layer only while it is transferred.
    pub remote: Option<&'a Dialer>,
    /// The layer that the files last matched, before this worker started.
    base: Option<String>,
    saver: Arc<Mutex<Option<Saver>>>,
    patch_lock: Mutex<()>,
    is_restored: Cell<bool>,
    pub cache: Cache<'a>,
    pub reviews: Reviews<'a>,
    pub sessions: Sessions<'a>,
}

/// A request for a checkpoint's layer.
#[derive(Clone, Copy)]
struct Save<'a> {
    request: u64,
    name: &'a str,
    min_free: MinFree,
    stop: &'a CancellationToken,
}

impl<'a> Workspace<'a> {
    pub fn new(run: &'a Run, layers: Layers, base: Option<String>, remote: Option<&'a Dialer>) -> Self {
        Self {
            run,
            layers,
            remote,
            base,
            saver: Arc::default(),
            patch_lock: Mutex::default(),
            is_restored: Cell::new(false),
            cache: Cache::new(run, remote),
            reviews: Reviews::new(run),
            sessions: Sessions::new(run),
        }
    }

    pub async fn restore(&self, layer: String, budget: Duration, stop: &CancellationToken) -> Result<(), StepError> {
        self.run.note(Level::Debug, "Restoring the workspace").await;
        self.is_restored.set(true);
        self.run.private_folder(self.run.folder.workspace(), self.run.user).await?;
        let layers = self.layers.clone();
        let tree = self.tree();
        let (outcome, out_of_time) = within(budget, stop, async {
            let fetched = self.fetch_with_ancestors(&layer, stop).await?;
            let restoring = move |watch: ProgressCallback| zeroshot_snapshot::restore(&layers, &layer, &tree, watch);
            *self.saver.lock().await = Some(self.run_on_tree("Restoring the workspace", stop, restoring).await?);
            for file in fetched {
                remote::truncate(&file).await?;
            }
            self.remove_git_locks(stop).await?;
            self.sessions.load().await;
            self.reviews.after_restore(stop).await;
            anyhow::Ok(())
        })
        .await;
        if out_of_time {
            return Err(StepError::OutOfTime { last_lines: String::new() });
        }
        Ok(outcome.context("Cannot restore the workspace")?)
    }

    /// Whether agents may have worked on its files.
    pub fn is_restored(&self) -> bool {
        self.is_restored.get()
    }

    /// Records which files a hook has decrypted in a new checkout. A restored workspace has that record already, and
    /// also its agents' edits.
    pub async fn record_filtered_files(&self, stop: &CancellationToken) {
        if self.is_restored.get() || !checkout::may_have_attributes(&self.run.folder.workspace()).await {
            return;
        }
        if let Err(error) = differ::call(self.run, Action::RecordFiltered, None, stop).await
            && !stop.is_cancelled()
        {
            self.run.note(Level::Warn, &format!("Cannot tell which files the hook has decrypted: {error:#}")).await;
        }
    }

    /// Returns what [`WorkerRequest`] says, and otherwise an empty string.
    pub async fn handle_request(
        &self,
        number: u64,
        request: WorkerRequest,
        stop: &CancellationToken,
    ) -> Result<String, RequestError> {
        let outcome = match request {
            WorkerRequest::StoreConversations => self.store_conversations().await.map(|()| String::new()),
            WorkerRequest::InspectSource { install } => {
                cache::inspect_source(self.run, install.as_ref(), self.is_restored(), stop).await.and_then(to_json)
            }
            WorkerRequest::StoreCacheEntry { file, .. } => {
                // A cache entry that finds no room is no reason to end the run.
                let outcome = self.cache.hand_in(number, &file).await.map_err(|error| anyhow!("{error:#}"));
                outcome.and_then(to_json)
            }
            WorkerRequest::CheckSetupImage => self.cache.check_setup_image().and_then(to_json),
            WorkerRequest::Save { layer, min_free } => {
                self.save(Save { request: number, name: &layer, min_free, stop }).await
            }
            WorkerRequest::MirrorPack { mirror, base } => {
                mirror_pack::make(self.run, &mirror, base.as_ref(), stop).await.and_then(to_json).map_err(remote_error)
            }
            WorkerRequest::LookUp(lookup) => {
                crate::lookup::look_up(self.run, &lookup, stop).await.and_then(to_json).map_err(remote_error)
            }
            WorkerRequest::PackCheckout { mirror, file } => {
                cache::pack_checkout(self.run, &mirror, file, stop).await.and_then(to_json)
            }
            WorkerRequest::AdoptSpare { kind, folder, unpacked_at } => {
                self.cache.adopt_spare(kind, folder, unpacked_at).await.and_then(to_json)
            }
            WorkerRequest::Patch { file, min_free } => {
                self.patch(number, &file, min_free, stop).await.map(|()| String::new())
            }
        };
        let masked = |error: RequestError| RequestError { cause: self.run.redactor.mask(&error.cause), ..error };
        outcome.map_err(RequestError::from).map_err(masked)
    }

    async fn store_conversations(&self) -> anyhow::Result<()> {
        // A save must not read the file while it is being written.
        let _saver = self.saver.lock().await;
        self.sessions.store().await
    }

    async fn save(&self, save: Save<'_>) -> anyhow::Result<String> {
        let Save { request, name, .. } = save;
        // The next save must not build on this layer before control has it.
        let saver = self.saver.clone().lock_owned().await;
        self.reviews.store().await;
        let (layer, saver) = self.write_layer(save, saver, self.remote).await?;
        if layer != name {
            return Ok(layer);
        }
        match self.upload_layer(request, name).await {
            // The layer uses a chunk that control no longer has. Without a catalog, it holds all of its own.
            Err(error) if error.downcast_ref::<RequestError>().is_some_and(|error| error.is_transient) => {
                let _written = self.write_layer(save, saver, None).await?;
                self.upload_layer(request, name).await?;
            }
            uploaded => uploaded?,
        }
        Ok(layer)
    }

    /// Returns the layer that holds the workspace. A remote worker gets its catalog from `catalog_from`.
    async fn write_layer(
        &self,
        Save { request, name, min_free, stop }: Save<'_>,
        mut saver: OwnedMutexGuard<Option<Saver>>,
        catalog_from: Option<&Dialer>,
    ) -> anyhow::Result<(String, OwnedMutexGuard<Option<Saver>>)> {
        let layers = self.layers.clone();
        let tree = self.tree();
        let base = self.base.clone();
        let new = name.to_owned();
        let is_remote = self.remote.is_some();
        let hashed = self.cache.take_hashes();
        let stop = stop.child_token();
        let (catalog, fetching_catalog) = remote::catalog_source(catalog_from, request, &stop);
        let saving = move |watch: ProgressCallback| {
            // If the base cannot be read, the save makes a full layer.
            let start = || base.and_then(|base| Saver::after(&layers, &base).ok()).unwrap_or_default();
            let started = saver.get_or_insert_with(start);
            started.use_hashes(hashed);
            let saved = if is_remote {
                started.save_for_import(&tree, &layers, &new, &catalog, watch)?
            } else {
                started.save(&tree, &layers, &new, watch)?
            };
            Ok((saved, saver))
        };
        let file = self.layers.partial_path(name)?;
        let saving =
            async { tokio::join!(self.run_on_tree("Saving the workspace", &stop, saving), fetching_catalog).0 };
        let (saved, saver) = disk::within_limit(&file, min_free, disk::Writes::OnlyTheFile, &stop, saving).await?;
        self.reviews.note_save(&saved).await;
        for skipped in saved.skipped {
            self.run.note(Level::Warn, &format!("Not saved: {skipped}")).await;
        }
        Ok((saved.layer, saver))
    }

    async fn patch(
        &self,
        request: u64,
        file: &Path,
        min_free: MinFree,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let _lock = self.patch_lock.lock().await;
        let making = async {
            let action = self.reviews.patch_action().await;
            let Some(control) = self.remote else {
                return patch::write(self.run, action, file, min_free, stop).await;
            };
            let own = self.run.folder.path().join("changes.patch");
            patch::write(self.run, action, &own, min_free, stop).await?;
            let uploaded = transfer::store(control, request, &own).await;
            tokio::fs::remove_file(&own).await?;
            uploaded
        };
        self.with_progress_notes(making, || Some("Still making the patch".to_owned())).await
    }

    /// A Git process that was killed leaves a lock, on which every later Git command fails.
    async fn remove_git_locks(&self, stop: &CancellationToken) -> anyhow::Result<()> {
        let search = [".", "-path", "*/.git/*", "-name", "*.lock", "-type", "f", "-delete"];
        let find = self.run.tool("find", &search, &self.run.folder.workspace());
        // The exit status would only report folders that cannot be read.
        tool::complete(self.run, &find, None, Duration::MAX, stop).await.map(drop)
    }

    fn tree(&self) -> Tree {
        Tree { path: self.run.folder.workspace(), owner: self.run.user.map(|user| (user.uid, user.gid)) }
    }

    /// Runs work on the tree that can be stopped, and logs its progress for as long as it makes any.
    async fn run_on_tree<T: Send + 'static>(
        &self,
        what: &str,
        stop: &CancellationToken,
        work: impl FnOnce(ProgressCallback) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let (progress, mut latest) = watch::channel(Progress::default());
        let stop = stop.clone();
        let working = blocking(move || {
            work(&|so_far| {
                progress.send_replace(so_far);
                if stop.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })
        });
        self.with_progress_notes(working, || {
            let so_far = latest.borrow_and_update();
            so_far.has_changed().then(|| format!("{what}: {} files, {} MiB so far", so_far.files, so_far.bytes >> 20))
        })
        .await
    }

    /// Awaits `work`, and logs the text from `note` at intervals.
    async fn with_progress_notes<T>(
        &self,
        work: impl Future<Output = T>,
        mut note: impl FnMut() -> Option<String>,
    ) -> T {
        let mut work = pin!(work);
        loop {
            match tokio::time::timeout(PROGRESS_INTERVAL, &mut work).await {
                Ok(outcome) => return outcome,
                Err(_) => self.run.note(Level::Info, &note().unwrap_or_default()).await,
            }
        }
    }
}

/// Tells control whether Git's failure may pass.
fn remote_error(error: anyhow::Error) -> anyhow::Error {
    let is_transient = git::may_pass(&error);
    RequestError { is_transient, ..RequestError::from(error) }.into()
}

fn to_json(answer: impl Serialize) -> anyhow::Result<String> {
    Ok(serde_json::to_string(&answer)?)
}
