//! A bare copy of each repository, so that a run fetches only what is new.
//!
//! No run touches one. A worker of its own, on this machine, fetches into it with the run's credential, and packs just
//! what the run would have fetched. Whatever goes wrong, the run can still fetch for itself.

use std::fs::{self, File};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};
use zeroshot_protocol::link::{MirrorPack, RunSpec, Settings, User, WorkerRequest};
use zeroshot_protocol::source::Source;
use zeroshot_worker::host::{RunFolder, may_pass};

use crate::locks::{Guard, Locks};
use crate::placement::{LaunchSpec, Placement, Processes};
use crate::storage::{Storage, bytes_in, entries};

/// Just past those of runs. With it, not even another process of `nobody` gets in.
const GROUP: u32 = 60_000;
/// Each fetch of news adds one. Starting afresh also sheds dead branches, which repacking would keep.
const MAX_PACKS: usize = 200;
/// How long a run waits for another's fetch, which brings what it needs too, before it fetches alongside.
const TURN_TIMEOUT: Duration = Duration::from_secs(2);
const FIRST_FETCH_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// To fetch this much costs less than the mirror's extra processes.
const SMALL_BYTES: u64 = 256 << 10;
const SMALLNESS_HOLDS: Duration = Duration::from_secs(60 * 60);
/// A pack that has not grown for so long is what is left of a fetch that was killed.
const ABANDONED: Duration = Duration::from_secs(60 * 60);

pub struct Mirrors {
    fetchers: Processes,
    user: Option<User>,
    storage: Storage,
    keep: Duration,
    turns: Locks<PathBuf>,
}

/// Its files go when it is dropped.
pub struct BorrowedPack {
    pub seed: MirrorPack,
    _folder: Scrap,
}

struct Scrap(Storage, RunFolder);

impl Drop for Scrap {
    fn drop(&mut self) {
        let (storage, path) = (self.0.clone(), self.1.path().to_owned());
        tokio::spawn(async move { storage.trash(path).await?.await });
    }
}

impl Mirrors {
    pub fn open(settings: Settings, storage: Storage, is_root: bool, keep: Duration) -> anyhow::Result<Self> {
        let mut user = None;
        if is_root && !keep.is_zero() {
            // OpenSSH needs an account.
            let nobody = nix::unistd::User::from_name("nobody")?.context("there is no account called nobody")?;
            user = Some(User { uid: nobody.uid.as_raw(), gid: GROUP });
        }
        make_folder(&storage.mirrors(), user)?;
        let fetchers = Processes::without_leases(settings, storage.clone());
        Ok(Self { fetchers, user, storage, keep, turns: Locks::new() })
    }

    pub fn are_kept(&self) -> bool {
        !self.keep.is_zero()
    }

    /// Nothing, if the run is better off without.
    pub async fn lend(
        &self,
        order: LaunchSpec,
        spec: RunSpec,
        stop: &CancellationToken,
    ) -> anyhow::Result<Option<BorrowedPack>> {
        let (mirror, folder) = (self.path_of(&spec.source), RunFolder::new(self.storage.temporary()));
        let _turn = stop.run_until_cancelled(self.turn_at(&mirror)).await.context("it was stopped")??;
        let (all, user, looked_at) = (self.storage.mirrors(), self.user, mirror.clone());
        if spawn_blocking(move || was_just_found_small(&looked_at)).await? {
            return Ok(None);
        }
        // An operator may have deleted the folder.
        spawn_blocking(move || make_folder(&all, user)).await??;
        let scrap = Scrap(self.storage.clone(), folder.clone());
        let mut worker =
            self.fetchers.start_as(LaunchSpec { folder: folder.clone(), spec, ..order }, self.user, None, stop)?;
        let tip =
            stop.run_until_cancelled(worker.link.call(WorkerRequest::MirrorPack { mirror: mirror.clone() })).await;
        let ended = worker.destroy().await;
        let seed = MirrorPack { folder: folder.workspace(), tip: tip.context("it was stopped")?? };
        spawn_blocking(move || File::open(mirror)?.set_modified(SystemTime::now())).await??;
        ended.map(|()| Some(BorrowedPack { seed, _folder: scrap }))
    }

    async fn turn_at(&self, mirror: &Path) -> anyhow::Result<Option<Guard>> {
        let (mut turn, began) = (pin!(self.turns.lock(mirror.to_owned())), Instant::now());
        while began.elapsed() < FIRST_FETCH_TIMEOUT {
            if let Ok(turn) = timeout(TURN_TIMEOUT, &mut turn).await {
                return Ok(Some(turn));
            }
            let mirror = mirror.to_owned();
            if !spawn_blocking(move || packs(&mirror)).await?.is_empty() {
                break;
            }
        }
        Ok(None)
    }

    /// For one that failed where the run itself then did not. It stays if it has served another run meanwhile.
    pub async fn drop_if_at_fault(&self, source: &Source, error: &anyhow::Error, since: Instant) -> anyhow::Result<()> {
        let (mirror, looked_at) = (self.path_of(source), self.path_of(source));
        if !may_pass(error) && spawn_blocking(move || age(&looked_at)).await? >= since.elapsed() {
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
        self.remove_those_unused_for(self.keep).await
    }

    /// They can be had again, unlike the work that needs the room.
    pub async fn remove_all(&self) -> anyhow::Result<()> {
        self.remove_those_unused_for(Duration::ZERO).await
    }

    async fn remove_those_unused_for(&self, time: Duration) -> anyhow::Result<()> {
        let is_due = move |mirror: &Path| {
            let is_debris = |file: &PathBuf| file.extension().is_none() && age(file) > ABANDONED;
            age(mirror) >= time || packs(mirror).len() > MAX_PACKS || pack_files(mirror).iter().any(is_debris)
        };
        let folder = self.storage.mirrors();
        let listing =
            spawn_blocking(move || entries(&folder).map(|all| Vec::from_iter(all.into_iter().filter(|it| is_due(it)))));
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

fn was_just_found_small(mirror: &Path) -> bool {
    age(mirror) < SMALLNESS_HOLDS && (1..SMALL_BYTES).contains(&bytes_in(packs(mirror)))
}

fn age(path: &Path) -> Duration {
    path.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

fn pack_files(mirror: &Path) -> Vec<PathBuf> {
    entries(&mirror.join("objects/pack")).unwrap_or_default()
}

fn packs(mirror: &Path) -> Vec<PathBuf> {
    pack_files(mirror).into_iter().filter(|file| file.extension().is_some_and(|it| it == "pack")).collect()
}
