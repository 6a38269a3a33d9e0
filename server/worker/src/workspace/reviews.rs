//! Keeps the tree on which the last reviews began. Until the next step starts, that tree is the run's change.
//!
//! Reviewers share the workspace, and may write, stash or commit in it. Whatever they leave is undone before the next
//! node starts, so that it is neither delivered nor taken for the next step's work. Checks rely on the same record.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::bail;
use nix::fcntl::OFlag;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, MutexGuard, OnceCell};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::Job;
use zeroshot_snapshot::Saved;

use super::differ;
use crate::differ::{Action, Change, listed};
use crate::file_times::{ChangeTime, has_changed_since};
use crate::run::Run;

/// In the workspace, so that a checkpoint has the review that goes with its files. It is a stored format.
const FILE: &str = ".git/zeroshot-review.json";
const MAX_FILE_BYTES: u64 = 16 << 20;

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Review {
    Of(Change),
    /// No review covers the files, for this reason, so they may not be delivered.
    Void(String),
}

/// How the files compare with the review's, as far as the saves since its beginning tell.
#[derive(Clone, Copy, PartialEq)]
enum Files {
    Unknown,
    Same,
    Changed,
}

/// The run's change, while checks have the workspace to themselves. Whatever becomes of the files meanwhile, the patch
/// and a restore give this change.
pub struct Pinned<'a> {
    pub change: Change,
    /// Why the files may not be delivered, if no review covers them.
    void: Option<String>,
    _start_lock: MutexGuard<'a, ()>,
}

pub struct Reviews<'a> {
    run: &'a Run,
    /// `None` from the start of a step. It is read from [`FILE`] once, before any agent of this worker could write
    /// that.
    last: OnceCell<RefCell<Option<Review>>>,
    /// Whether a reviewer has been at work since the files last matched the review's.
    has_leftovers: Cell<bool>,
    files: Cell<Files>,
    /// When the last reviews began.
    staged_at: Cell<Option<ChangeTime>>,
    /// How many steps and verifiers are running.
    steps: Cell<usize>,
    verifiers: Cell<usize>,
    /// Held while a node gets ready to start.
    start_lock: Mutex<()>,
}

impl<'a> Reviews<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self {
            run,
            last: OnceCell::new(),
            has_leftovers: Cell::new(false),
            files: Cell::new(Files::Changed),
            staged_at: Cell::new(None),
            steps: Cell::new(0),
            verifiers: Cell::new(0),
            start_lock: Mutex::new(()),
        }
    }

    /// Runs an agent node's `execution`, on the files that it is meant to see.
    pub async fn around(&self, job: &Job, cancel: &CancellationToken, execution: impl Future<Output = ()>) {
        let start_lock = self.start_lock.lock().await;
        let running = if job.is_review {
            // Startup may have run again since the checks passed, and what it has changed is not checked.
            if job.check_plan.assessment.is_some() {
                self.has_leftovers.set(true);
            }
            self.before_verifier(cancel).await;
            &self.verifiers
        } else {
            self.before_step(cancel).await;
            &self.steps
        };
        running.update(|count| count + 1);
        drop(start_lock);
        execution.await;
        running.update(|count| count - 1);
    }

    async fn before_step(&self, cancel: &CancellationToken) {
        // A reviewer that is still running needs its files.
        if self.verifiers.get() == 0 {
            self.undo_leftovers(cancel).await;
        }
        if !cancel.is_cancelled() {
            self.has_leftovers.set(false);
            self.set(None).await;
        }
    }

    async fn before_verifier(&self, cancel: &CancellationToken) {
        // While a step runs, a reviewer's changes cannot be told from the step's.
        if self.steps.get() > 0 {
            return;
        }
        let is_under_review = self.has_leftovers.get() && self.change().await.is_some();
        if self.verifiers.get() == 0 {
            self.undo_leftovers(cancel).await;
        }
        if !is_under_review {
            let review = match differ::ask(self.run, Action::Stage, cancel).await {
                Ok(change) => Review::Of(change),
                Err(_) if cancel.is_cancelled() => return,
                Err(error) => Review::Void(format!("The files could not be staged when the reviews began: {error:#}")),
            };
            self.set(Some(review)).await;
            self.staged_at.set(ChangeTime::before_now().ok());
            self.files.set(Files::Unknown);
        } else if self.files.get() == Files::Same {
            self.files.set(Files::Unknown);
        }
        self.has_leftovers.set(true);
    }

    /// No node starts while the guard lives.
    pub async fn hold_back_nodes(&self) -> MutexGuard<'_, ()> {
        self.start_lock.lock().await
    }

    /// The files match the change afterwards, and the next reviews begin on it.
    pub async fn pin<'lock>(
        &self,
        start_lock: MutexGuard<'lock, ()>,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Pinned<'lock>> {
        let (change, void) = match self.get().await {
            Some(Review::Of(change)) => (self.roll_back(change.clone(), cancel).await.map(|()| change)?, None),
            Some(Review::Void(reason)) => (differ::ask(self.run, Action::Stage, cancel).await?, Some(reason)),
            None => (differ::ask(self.run, Action::Stage, cancel).await?, None),
        };
        self.replace(change.clone()).await;
        self.has_leftovers.set(true);
        Ok(Pinned { change, void, _start_lock: start_lock })
    }

    /// Checks are no review, so files that needed one still do.
    pub async fn unpin(&self, pinned: Pinned<'_>) {
        if let Some(reason) = pinned.void {
            self.void(reason).await;
        }
    }

    /// For a step that goes on after its files have been pinned.
    pub async fn continue_step(&self, cancel: &CancellationToken) {
        let _start_lock = self.start_lock.lock().await;
        self.before_step(cancel).await;
    }

    /// A save also takes a file again that was written just before the last, so each name's times are looked at.
    pub async fn note_save(&self, saved: &Saved) {
        let Some(since) = self.staged_at.get().filter(|_| self.files.get() != Files::Changed) else { return };
        let workspace = self.run.folder.workspace();
        let paths =
            Vec::from_iter(saved.changed.iter().filter(|name| *name != ".git").map(|name| workspace.join(name)));
        let has_changed = move |path: &PathBuf| {
            path.is_symlink() || !path.exists() || has_changed_since(path, since, &HashSet::new())
        };
        let has_changed_files = !saved.skipped.is_empty()
            || (!paths.is_empty() && self.run.as_user(move || Ok(paths.iter().any(has_changed))).await.unwrap_or(true));
        if has_changed_files {
            self.files.set(Files::Changed);
        } else if self.files.get() == Files::Unknown && self.verifiers.get() == 0 {
            self.files.set(Files::Same);
        }
    }

    /// What makes the patch. Files that a save has found unchanged are not compared with the review's again.
    pub async fn patch_action(&self) -> Action {
        match self.change().await {
            Some(change) if self.files.get() == Files::Same && change.is_only_a_tree() => {
                Action::PatchOfTree(change.root)
            }
            reviewed => Action::Patch(reviewed),
        }
    }

    /// Undoes what reviewers left in a restored workspace. It runs before startup, whose own changes are not a
    /// reviewer's.
    pub async fn after_restore(&self, stop: &CancellationToken) {
        self.has_leftovers.set(true);
        self.undo_leftovers(stop).await;
    }

    async fn undo_leftovers(&self, cancel: &CancellationToken) {
        let Some(change) = self.change().await.filter(|_| self.has_leftovers.get()) else { return };
        if let Err(error) = self.roll_back(change, cancel).await
            && !cancel.is_cancelled()
        {
            self.run.note(Level::Warn, &format!("What the reviewers changed could not be undone: {error:#}")).await;
        }
    }

    async fn roll_back(&self, change: Change, cancel: &CancellationToken) -> anyhow::Result<()> {
        let undone: Vec<String> = differ::ask(self.run, Action::RollBack { change, since: None }, cancel).await?;
        self.has_leftovers.set(false);
        if !undone.is_empty() {
            let notice = "What changed after the reviews began is no part of the change, and has been undone";
            self.run.note(Level::Warn, &format!("{notice}: {}", listed(&undone))).await;
        }
        Ok(())
    }

    /// The change that delivery is to push. The files match it afterwards.
    pub async fn for_delivery(&self, cancel: &CancellationToken) -> anyhow::Result<Change> {
        match self.get().await {
            Some(Review::Of(change)) => self.roll_back(change.clone(), cancel).await.map(|()| change),
            Some(Review::Void(reason)) => bail!(reason),
            None => {
                self.run.note(Level::Info, "No review came after the last step, so its files are delivered").await;
                differ::ask(self.run, Action::Stage, cancel).await
            }
        }
    }

    /// Records a new change, after delivery has committed the reviewed change or the forge has brought it up to date.
    pub async fn replace(&self, change: Change) {
        self.set(Some(Review::Of(change))).await;
    }

    /// Cancels the review, since delivery is about to bring in files that no reviewer has seen.
    pub async fn void(&self, reason: String) {
        self.set(Some(Review::Void(reason))).await;
    }

    /// The change under review, or last reviewed, unless a step has started since.
    pub async fn change(&self) -> Option<Change> {
        match self.get().await? {
            Review::Of(change) => Some(change),
            Review::Void(_) => None,
        }
    }

    /// Writes [`FILE`] if it differs from the review in memory, as when an agent has changed it.
    pub async fn store(&self) {
        let wanted = self.get().await.and_then(|review| serde_json::to_vec(&review).ok());
        let path = self.path();
        let storing = self.run.as_user(move || {
            if read(&path) == wanted {
                return Ok(());
            }
            let _ = fs::remove_file(&path);
            if let Some(bytes) = wanted {
                File::create_new(&path)?.write_all(&bytes)?;
            }
            Ok(())
        });
        if let Err(error) = storing.await {
            self.run.note(Level::Debug, &format!("Cannot write {FILE}: {error:#}")).await;
        }
    }

    async fn get(&self) -> Option<Review> {
        self.last().await.borrow().clone()
    }

    async fn set(&self, review: Option<Review>) {
        let is_some = review.is_some();
        self.files.set(Files::Changed);
        if self.last().await.replace(review).is_some() || is_some {
            self.store().await;
        }
    }

    async fn last(&self) -> &RefCell<Option<Review>> {
        let loading = async || {
            let path = self.path();
            let bytes = self.run.as_user(move || Ok(read(&path))).await.ok().flatten();
            let unreadable = |error| Review::Void(format!("{FILE} is damaged: {error}"));
            RefCell::new(bytes.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(unreadable)))
        };
        self.last.get_or_init(loading).await
    }

    fn path(&self) -> PathBuf {
        self.run.folder.workspace().join(FILE)
    }
}

/// An agent may have put anything there, such as a pipe that never opens.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file =
        File::options().read(true).custom_flags((OFlag::O_NONBLOCK | OFlag::O_NOFOLLOW).bits()).open(path).ok()?;
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reviews_that_checkpoints_hold_can_be_read() {
        let stored: serde_json::Value = serde_json::from_str(include_str!("../../tests/reviews-1.json")).unwrap();
        for review in stored.as_array().unwrap() {
            assert_eq!(&serde_json::to_value(Review::deserialize(review).unwrap()).unwrap(), review);
        }
    }
}
