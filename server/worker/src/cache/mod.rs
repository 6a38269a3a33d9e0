//! The caches of the checkout and the hooks, as a worker sees them. Control chooses the entry, and decides whether a new one is stored.
//!
//! An entry is one full snapshot layer of a folder that is laid out as a run's: for a hook, a [`Staging`] folder.

mod checkout;
mod git_index;
mod installed;
mod outputs;
mod relocation;
mod secrets;
mod setup_image;
mod source;
mod spare;
mod staging;
mod walk;

use std::cell::{Cell, RefCell};
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::{CacheKind, CacheOffer, CacheOutcome, OfferedSpare};
use zeroshot_snapshot::{HashedFiles, Layers, Saver, Tree};

use self::checkout::AdoptedCheckout;
pub use self::checkout::pack_checkout;
pub use self::installed::{Installed, installed_in_workspace, record_installed};
pub use self::outputs::{Downloads, Listing, has_files_beside_workspace};
pub use self::setup_image::{BeforeSetup, SETUP_FILES};
pub use self::source::inspect_source;
pub use self::spare::unpack_spare;
use self::staging::{Collision, Existing, Staging};
use crate::dialer::Dialer;
use crate::folder::{RunFolder, create_private, remove_trees};
use crate::process::{Input, User};
use crate::run::{Run, blocking};
use crate::{tool, transfer};

const LAYER: &str = "files";

/// The file that holds the entry in `folder`.
pub fn file_of_entry(folder: &Path) -> anyhow::Result<PathBuf> {
    Layers::new(folder.to_owned()).path(LAYER)
}

/// Unpacks the entry in `folder` into the new folder `to`.
fn unpack_entry(folder: &Path, to: &Path, owner: Option<User>, stop: &CancellationToken) -> anyhow::Result<()> {
    create_private(to, owner)?;
    zeroshot_snapshot::restore(&Layers::new(folder.to_owned()), LAYER, &tree_at(to, owner), &|_| go_on(stop)).map(drop)
}

/// Saves `tree` as the entry in `folder`. Returns the room that the files take.
fn save_entry(tree: &Path, owner: Option<User>, folder: &Path, stop: &CancellationToken) -> anyhow::Result<u64> {
    let layers = Layers::new(folder.to_owned());
    let saved = Saver::default().save(&tree_at(tree, owner), &layers, LAYER, &|_| go_on(stop))?;
    ensure!(saved.skipped.is_empty(), "some files cannot be read: {}", saved.skipped.join(", "));
    walk::bytes_in(tree)
}

fn tree_at(path: &Path, owner: Option<User>) -> Tree {
    Tree { path: path.to_owned(), owner: owner.map(|owner| (owner.uid, owner.gid)) }
}

fn go_on(stop: &CancellationToken) -> ControlFlow<()> {
    if stop.is_cancelled() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
}

pub struct Cache<'a> {
    run: &'a Run,
    remote: Option<&'a Dialer>,
    /// Of the last step, until control asks for it.
    outcome: RefCell<CacheOutcome>,
    /// Whether an image may be made of the container, until control asks.
    setup_image: RefCell<Option<anyhow::Result<()>>>,
    checkout: RefCell<Option<AdoptedCheckout>>,
    /// Of a spare that has been adopted before its hook's turn.
    adopted_early: RefCell<Option<HashedFiles>>,
    /// No file of a new checkout is older.
    checked_out_at: Cell<SystemTime>,
    /// Of the spares that have gone into the workspace.
    hashed: RefCell<Vec<HashedFiles>>,
}

impl<'a> Cache<'a> {
    pub fn new(run: &'a Run, remote: Option<&'a Dialer>) -> Self {
        Self {
            run,
            remote,
            outcome: RefCell::default(),
            setup_image: RefCell::default(),
            checkout: RefCell::default(),
            adopted_early: RefCell::default(),
            checked_out_at: Cell::new(SystemTime::now()),
            hashed: RefCell::default(),
        }
    }

    /// For the next checkpoint.
    pub fn take_hashes(&self) -> Vec<HashedFiles> {
        self.hashed.take()
    }

    /// The spare stays where the run cannot reach it, until the remote has let the run fetch.
    pub async fn adopt_spare(&self, kind: CacheKind, folder: PathBuf, unpacked_at: SystemTime) -> anyhow::Result<()> {
        if kind == CacheKind::Checkout {
            return self.adopt_checkout(folder, unpacked_at).await;
        }
        let owner = self.owner(kind);
        let hashed = blocking(move || spare::adopt(&folder, unpacked_at, owner)).await?;
        self.adopted_early.replace(Some(hashed));
        Ok(())
    }

    /// Puts a hook's files in their places, and returns whether it could. None of the run's processes may be running.
    ///
    /// The error means that only some of them are there.
    pub async fn restore(
        &self,
        kind: CacheKind,
        offer: CacheOffer,
        is_workspace_restored: bool,
        stop: &CancellationToken,
    ) -> anyhow::Result<bool> {
        let existing = if kind != CacheKind::Install {
            Existing::Stay
        } else if is_workspace_restored {
            Existing::StayInWorkspace
        } else {
            Existing::AreReplaced
        };
        let owner = self.owner(kind);
        let staging = Staging::new(self.run.folder.unpacked_cache_entry());
        let planned = self.unpack(&staging, &offer, owner, existing, stop).await;
        let is_hit = planned.is_ok();
        let note = match planned {
            Ok(moves) => {
                if kind == CacheKind::Install {
                    let checked_out_at = (!is_workspace_restored).then(|| self.checked_out_at.get());
                    installed::date_sources_after(self.run, moves.made_at, checked_out_at, stop).await?;
                }
                blocking(move || moves.carry_out(owner)).await.context("Cannot put the cached files in place")?;
                format!("hit, from {}", offer.origin)
            }
            Err(error) if error.is::<Collision>() => format!("miss, since {error}"),
            Err(error) => {
                self.outcome.borrow_mut().is_offer_damaged = !stop.is_cancelled();
                format!("miss, since its entry cannot be used: {error:#}")
            }
        };
        self.remove_own_files().await?;
        if !stop.is_cancelled() {
            self.run.note(Level::Info, &format!("{}: {note}", kind.label())).await;
        }
        Ok(is_hit)
    }

    async fn unpack(
        &self,
        staging: &Staging,
        offer: &CacheOffer,
        owner: Option<User>,
        existing: Existing,
        stop: &CancellationToken,
    ) -> anyhow::Result<staging::Moves> {
        let mut entry = offer.folder.clone();
        if let Some(control) = self.remote {
            entry = self.run.private_folder(self.packed(), None).await?;
            let file = file_of_entry(&entry)?;
            let fetching = transfer::fetch_cache_entry(control, &file);
            stop.run_until_cancelled(fetching).await.context("it was stopped")??;
        }
        let offered = offer.spare;
        let adopted_early = self.adopted_early.take();
        let staging = staging.clone();
        let folder = self.run.folder.clone();
        let stop = stop.clone();
        let (moves, hashed) = blocking(move || {
            let hashed = match offered {
                Some(OfferedSpare::UnpackedAt(time)) => spare::adopt(staging.path(), time, owner).ok(),
                Some(OfferedSpare::Adopted) => adopted_early,
                None => None,
            };
            if hashed.is_none() {
                remove_trees([staging.path().to_owned()])?;
                unpack_entry(&entry, staging.path(), owner, &stop)?;
            }
            Ok((staging.plan_moves(&folder, existing)?, hashed))
        })
        .await?;
        self.hashed.borrow_mut().extend(hashed);
        Ok(moves)
    }

    /// Makes a new entry of `outputs`, which are relative to the run's folder. If it cannot, the log says why.
    pub async fn pack(&self, kind: CacheKind, outputs: anyhow::Result<Vec<PathBuf>>, stop: &CancellationToken) {
        let packed = match outputs {
            Ok(outputs) => self.try_to_pack(kind, outputs, stop).await,
            Err(error) => Err(error),
        };
        let removed = remove(vec![self.links(), self.run.folder.unpacked_cache_entry()]).await;
        match removed.and(packed) {
            Ok(bytes) => self.outcome.borrow_mut().unpacked_bytes = Some(bytes),
            Err(_) if stop.is_cancelled() => {}
            Err(error) => self.run.note(Level::Warn, &format!("{}: not stored, since {error:#}", kind.label())).await,
        }
    }

    /// Returns the room that the files take.
    async fn try_to_pack(
        &self,
        kind: CacheKind,
        outputs: Vec<PathBuf>,
        stop: &CancellationToken,
    ) -> anyhow::Result<u64> {
        self.remove_own_files().await?;
        let owner = self.owner(kind);
        let links = self.run.private_folder(self.links(), owner).await?;
        self.link_into(&links, &outputs, kind, stop).await?;

        let staging = Staging::new(self.run.folder.unpacked_cache_entry());
        let folder = self.run.folder.clone();
        let entry = self.packed();
        let credentials = self.run.hook_credentials();
        let stop = stop.clone();
        blocking(move || {
            staging.take(&links, &folder, outputs)?;
            if kind == CacheKind::Install {
                outputs::remove_logins(&RunFolder::new(staging.path().to_owned()))?;
            }
            if let Some(credentials) = credentials
                && let Some((file, name)) = secrets::find_in(staging.path(), &credentials)?
            {
                bail!("{} holds the secret {name}", folder.describe(file.strip_prefix(staging.path())?));
            }
            save_entry(staging.path(), owner, &entry, &stop)
        })
        .await
    }

    /// Makes hard links, as the files' owner, since a startup's services may be changing them.
    async fn link_into(
        &self,
        target: &Path,
        outputs: &[PathBuf],
        kind: CacheKind,
        stop: &CancellationToken,
    ) -> anyhow::Result<()> {
        let mut list = String::new();
        for path in outputs {
            list += path.to_str().with_context(|| format!("the name {} is not UTF-8", path.display()))?;
            list.push('\0');
        }
        let target = target.display().to_string();
        let arguments = ["-0", "-r", "cp", "--archive", "--link", "--parents", "-t", &target, "--"];
        let mut program = self.run.tool("xargs", &arguments, &self.run.tmp);
        program.folder = self.run.folder.path().to_owned();
        program.input = Input::Text(list);
        program.user = self.owner(kind);
        // No link can cross a sandbox's mounts. An install has files on several, and has no process left.
        program.is_trusted = kind == CacheKind::Install;
        let done = tool::complete(self.run, &program, None, Duration::MAX, stop).await?;
        ensure!(done.status.success(), "its files cannot be linked{}", done.stderr_tail.labelled(": "));
        Ok(())
    }

    /// Gives control the entry that the last step has made, if any.
    pub async fn hand_in(&self, request: u64, file: &Path) -> anyhow::Result<CacheOutcome> {
        let outcome = self.outcome.take();
        let own = file_of_entry(&self.packed())?;
        let stored = match (outcome.unpacked_bytes, self.remote) {
            (None, _) => return Ok(outcome),
            (Some(_), Some(control)) => transfer::store(control, request, &own).await,
            (Some(_), None) => tokio::fs::copy(&own, file).await.map(drop).context("cannot copy it to the storage"),
        };
        self.remove_own_files().await?;
        stored.map(|()| outcome)
    }

    /// Gets the container ready to become an image. None of the run's processes may be running.
    pub async fn pack_setup(&self, before: anyhow::Result<BeforeSetup>, stop: &CancellationToken) {
        let folder = self.run.folder.clone();
        let credentials = self.run.hook_credentials();
        let stop = stop.clone();
        let packed = blocking(move || before?.pack(&folder, credentials.as_deref(), &stop)).await;
        self.setup_image.replace(Some(packed));
    }

    pub fn check_setup_image(&self) -> anyhow::Result<()> {
        self.setup_image.take().context("the worker has not prepared it")?
    }

    /// For a container that has started from the image of a setup.
    pub async fn unpack_setup(&self) -> anyhow::Result<()> {
        let folder = self.run.folder.clone();
        blocking(move || setup_image::unpack(&folder)).await.context("Cannot put the cached setup's files in place")
    }

    /// Whose the files are. Setup has the worker's own user.
    fn owner(&self, kind: CacheKind) -> Option<User> {
        self.run.user.filter(|_| kind != CacheKind::Setup)
    }

    /// The folder of the entry that is on its way from or to control.
    fn packed(&self) -> PathBuf {
        self.run.folder.internal().join("packed-cache-entry")
    }

    /// Where a hook's user links its outputs.
    fn links(&self) -> PathBuf {
        self.run.folder.scratch().join("cache-entry")
    }

    async fn remove_own_files(&self) -> anyhow::Result<()> {
        remove(vec![self.packed(), self.run.folder.unpacked_cache_entry()]).await
    }
}

async fn remove(paths: Vec<PathBuf>) -> anyhow::Result<()> {
    blocking(move || remove_trees(paths).context("cannot remove the cache's temporary files")).await
}
