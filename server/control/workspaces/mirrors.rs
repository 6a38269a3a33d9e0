//! A bare copy of each repository, so that a run fetches only what is new.
//!
//! No run touches a mirror. A helper worker on this machine fetches into it with the run's credential, and packs just
//! what the run would have fetched. Whatever goes wrong, the run can still fetch for itself.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use serde::de::DeserializeOwned;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zeroshot_protocol::link::{CachedCheckout, MirrorPack, RequestError, RunSpec, Settings, User, WorkerRequest};
use zeroshot_protocol::source::Source;
use zeroshot_worker::host::RunFolder;

use crate::locks::{Guard, Locks};
use crate::placement::{LaunchSpec, Placement, Processes, Worker};
use crate::storage::{Storage, TempPath, entries};

/// The group of the helper workers, just past the IDs of runs. It keeps out even other processes of `nobody`.
const GROUP: u32 = 60_000;
/// Each fetch of new commits adds a pack. Past this many the mirror is removed: unlike repacking, that also drops
/// deleted branches.
const MAX_PACKS: usize = 200;
/// How long a run waits for another run's fetch, which probably brings its commit too, before it fetches in parallel.
const LOCK_TIMEOUT: Duration = Duration::from_secs(2);
/// Likewise, while the mirror is still empty.
const FIRST_FETCH_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// A temporary pack that has not grown for this long was left by a fetch that was killed.
const ABANDONED_AFTER: Duration = Duration::from_secs(60 * 60);

pub struct Mirrors {
    fetchers: Processes,
    user: Option<User>,
    storage: Storage,
    keep: Duration,
    fetch_locks: Locks<PathBuf>,
}

/// A pack made from a mirror for one run. Its files are deleted when it is dropped.
pub struct BorrowedPack {
    pub mirror_pack: MirrorPack,
    _folder: TempPath,
}

impl Mirrors {
    pub fn open(settings: Settings, storage: Storage, is_root: bool, keep: Duration) -> anyhow::Result<Self> {
        let mut user = None;
        if is_root {
            // OpenSSH needs an account.
            let nobody = nix::unistd::User::from_name("nobody")?.context("there is no account called nobody")?;
            user = Some(User { uid: nobody.uid.as_raw(), gid: GROUP });
        }
        make_folder(&storage.mirrors(), user)?;
        let fetchers = Processes::without_leases(settings, storage.clone());
        Ok(Self { fetchers, user, storage, keep, fetch_locks: Locks::new() })
    }

    pub fn are_kept(&self) -> bool {
        !self.keep.is_zero()
    }

    /// Updates the source's mirror, and packs what the run needs. Returns `None` if mirrors are turned off.
    ///
    /// The remote is asked even if the mirror has the commit, since that is the proof that this run may read it.
    pub async fn pack_for(
        &self,
        launch: LaunchSpec,
        spec: RunSpec,
        base: Option<CachedCheckout>,
        stop: &CancellationToken,
    ) -> anyhow::Result<Option<BorrowedPack>> {
        if !self.are_kept() {
            return Ok(None);
        }
        let mirror = self.path_of(&spec.source);
        let locking = self.lock_if_outdated(&mirror, spec.source.revision.as_str());
        let _guard = stop.run_until_cancelled(locking).await.context("it was stopped")??;
        // An operator may have deleted the folder.
        let root = self.storage.mirrors();
        let user = self.user;
        spawn_blocking(move || make_folder(&root, user)).await??;

        let request = WorkerRequest::MirrorPack { mirror: mirror.clone(), base };
        let (mirror_pack, folder) = self.ask_helper(LaunchSpec { spec, ..launch }, request, stop).await?;
        spawn_blocking(move || File::open(mirror)?.set_modified(SystemTime::now())).await??;
        Ok(Some(BorrowedPack { mirror_pack, _folder: folder }))
    }

    /// Writes a checkout of the source's default branch to `file`, as a cache entry. Also returns its unpacked size.
    pub async fn pack_checkout(
        &self,
        launch: LaunchSpec,
        file: &Path,
        stop: &CancellationToken,
    ) -> anyhow::Result<(CachedCheckout, u64)> {
        let request = WorkerRequest::PackCheckout { mirror: self.path_of(&launch.spec.source), file: file.to_owned() };
        Ok(self.ask_helper(launch, request, stop).await?.0)
    }

    /// Starts a worker for one request. Returns its answer, and its folder.
    pub(super) async fn ask_helper<T: DeserializeOwned>(
        &self,
        launch: LaunchSpec,
        request: WorkerRequest,
        stop: &CancellationToken,
    ) -> anyhow::Result<(T, TempPath)> {
        let mut folder = TempPath::new(&self.storage);
        let launch = LaunchSpec { folder: RunFolder::new(folder.path().to_owned()), ..launch };
        let mut worker = self.fetchers.start_as(launch, self.user, None, stop)?;
        match stop.run_until_cancelled(worker.link.call(request)).await.context("it was stopped").flatten() {
            Ok(answer) => {
                // The work is complete, so the run's checkout need not wait for this worker to exit.
                // Its shutdown needs the folder, to find the credential's copy.
                folder.keep_until(tokio::spawn(shut_down(worker)));
                Ok((serde_json::from_str(&answer)?, folder))
            }
            Err(error) => {
                // A run that is stopped or fails must leave no Git process behind.
                shut_down(worker).await;
                Err(error)
            }
        }
    }

    /// Keeps runs from downloading the same commits at once. Runs whose commit the mirror has go ahead in parallel.
    async fn lock_if_outdated(&self, mirror: &Path, revision: &str) -> anyhow::Result<Option<Guard>> {
        if has_branch_at(mirror, revision).await? {
            return Ok(None);
        }
        let guard = self.lock_with_timeout(mirror).await?;
        // The lock's previous holder may have fetched the commit.
        if has_branch_at(mirror, revision).await? {
            return Ok(None);
        }
        Ok(guard)
    }

    /// Returns `None` after the timeout.
    async fn lock_with_timeout(&self, mirror: &Path) -> anyhow::Result<Option<Guard>> {
        let mut locking = pin!(self.fetch_locks.lock(mirror.to_owned()));
        let started = Instant::now();
        while started.elapsed() < FIRST_FETCH_TIMEOUT {
            if let Ok(guard) = timeout(LOCK_TIMEOUT, &mut locking).await {
                return Ok(Some(guard));
            }
            let mirror = mirror.to_owned();
            if !spawn_blocking(move || packs(&mirror)).await?.is_empty() {
                break;
            }
        }
        Ok(None)
    }

    /// Removes a mirror that failed although the run's own fetch then succeeded. The mirror stays if the error was
    /// transient, or if it has served another run meanwhile.
    pub async fn drop_if_at_fault(&self, source: &Source, error: &anyhow::Error, since: Instant) -> anyhow::Result<()> {
        let mirror = self.path_of(source);
        let path = mirror.clone();
        let is_transient = error.downcast_ref::<RequestError>().is_some_and(|error| error.is_transient);
        if !is_transient && spawn_blocking(move || age(&path)).await? >= since.elapsed() {
            warn!(repository = source.repository, "removing a mirror that failed: {error:#}");
            tokio::spawn(self.storage.trash(mirror).await?);
        }
        Ok(())
    }

    /// Ends a fetch that an earlier server left, and removes its copy of the credential.
    pub async fn clear(&self, folder: &RunFolder) -> anyhow::Result<()> {
        self.fetchers.clear(folder).await
    }

    pub async fn prune(&self) -> anyhow::Result<()> {
        self.remove_unused_for(self.keep).await
    }

    /// Frees disk space for runs' work, which unlike a mirror cannot be fetched again.
    pub async fn remove_all(&self) -> anyhow::Result<()> {
        self.remove_unused_for(Duration::ZERO).await
    }

    async fn remove_unused_for(&self, time: Duration) -> anyhow::Result<()> {
        let should_remove = move |mirror: &Path| {
            let is_abandoned = |file: &PathBuf| file.extension().is_none() && age(file) > ABANDONED_AFTER;
            age(mirror) >= time || packs(mirror).len() > MAX_PACKS || pack_files(mirror).iter().any(is_abandoned)
        };
        let folder = self.storage.mirrors();
        let listing = spawn_blocking(move || {
            let mut mirrors = entries(&folder)?;
            mirrors.retain(|mirror| should_remove(mirror));
            anyhow::Ok(mirrors)
        });
        for mirror in listing.await?? {
            info!(mirror = %mirror.display(), "removing a mirror");
            self.storage.trash(mirror).await?.await?;
        }
        Ok(())
    }

    fn path_of(&self, source: &Source) -> PathBuf {
        self.storage.mirrors().join(BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, source.url().as_bytes())))
    }
}

fn make_folder(folder: &Path, user: Option<User>) -> std::io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::set_permissions(folder, PermissionsExt::from_mode(if user.is_some() { 0o710 } else { 0o700 }))?;
    chown(folder, None, user.map(|user| user.gid))
}

async fn shut_down(worker: Worker) {
    if let Err(error) = worker.destroy().await {
        warn!("a mirror's worker did not exit cleanly: {error:#}");
    }
}

/// Reads the branches' files, which saves starting Git. A wrong answer costs only a wait or a second download.
async fn has_branch_at(mirror: &Path, revision: &str) -> anyhow::Result<bool> {
    let folder = mirror.join("refs/heads");
    let revision = revision.to_owned();
    let reading = spawn_blocking(move || {
        let branches = entries(&folder).unwrap_or_default();
        branches.iter().any(|branch| fs::read_to_string(branch).is_ok_and(|tip| tip.trim() == revision))
    });
    Ok(reading.await?)
}

fn age(path: &Path) -> Duration {
    path.metadata()
        .and_then(|metadata| metadata.modified())
        .ok()
        .and_then(|time| time.elapsed().ok())
        .unwrap_or_default()
}

fn pack_files(mirror: &Path) -> Vec<PathBuf> {
    entries(&mirror.join("objects/pack")).unwrap_or_default()
}

fn packs(mirror: &Path) -> Vec<PathBuf> {
    pack_files(mirror)
        .into_iter()
        .filter(|file| file.extension().is_some_and(|extension| extension == "pack"))
        .collect()
}
