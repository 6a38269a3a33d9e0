//! Changes the workspace's files and index for a check, and puts them back. A stop cuts none of this short.

use std::cell::Cell;
use std::fs;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;

use crate::differ::{Action, Change, ChangedFile};
use crate::run::Run;
use crate::workspace::differ;

const INDEX: &str = ".git/index";
const SAVED_INDEX: &str = ".git/zeroshot-index";
/// The clock of file times may be this far behind.
const CLOCK_LAG: Duration = Duration::from_millis(20);

pub(super) struct Files<'a> {
    run: &'a Run,
    /// No file is newer than this.
    last_write: Cell<SystemTime>,
}

impl<'a> Files<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self { run, last_write: Cell::new(UNIX_EPOCH) }
    }

    pub async fn ask<T: DeserializeOwned>(&self, action: Action) -> anyhow::Result<T> {
        differ::ask(self.run, action, &CancellationToken::new()).await
    }

    pub async fn compare(&self, old: &str, new: &str) -> anyhow::Result<Vec<ChangedFile>> {
        if old == new {
            return Ok(Vec::new());
        }
        self.ask(Action::Compare { old: old.to_owned(), new: new.to_owned() }).await
    }

    pub fn note_write(&self) {
        self.last_write.set(SystemTime::now());
    }

    /// Undoes what a check has written since `began`, and returns its paths. Ignored files stay.
    pub async fn undo_writes(&self, change: &Change, began: SystemTime) -> anyhow::Result<Vec<String>> {
        let undone: Vec<String> = self.ask(Action::RollBack { change: change.clone(), since: Some(began) }).await?;
        self.note_write();
        Ok(undone)
    }

    /// Python and other tools tell a file's versions apart by its size and its time in whole seconds. So each version
    /// gets a second of its own, also in a build's output, or a check could run what was compiled from the one before.
    pub async fn switch_to(&self, change: &Change) -> anyhow::Result<()> {
        let second = self.last_write.get().duration_since(UNIX_EPOCH)?.as_secs();
        let next_second = UNIX_EPOCH + Duration::from_secs(second + 1) + CLOCK_LAG;
        if let Ok(wait) = next_second.duration_since(SystemTime::now()) {
            tokio::time::sleep(wait.min(Duration::from_secs(1) + CLOCK_LAG)).await;
        }
        self.ask::<Vec<String>>(Action::RollBack { change: change.clone(), since: None }).await?;
        self.note_write();
        Ok(())
    }

    /// Does `work` on the files of `other`, and then puts those of `own` back, also after an error.
    pub async fn while_switched<T>(
        &self,
        own: &Change,
        other: &Change,
        work: impl Future<Output = anyhow::Result<T>>,
    ) -> anyhow::Result<T> {
        if own.root.tree == other.root.tree {
            return work.await;
        }
        let outcome = match self.switch_to(other).await {
            Ok(()) => work.await,
            Err(error) => Err(error),
        };
        self.switch_to(own).await?;
        outcome
    }

    /// As in CI, `git ls-files` then lists the new files, and `git diff` shows only what a check changes.
    pub async fn add_to_index(&self, change: &Change) {
        // Unmerged paths would pass for resolved.
        if !change.obstacles.is_empty() {
            return;
        }
        if let Err(error) = self.ask::<()>(Action::AddToIndex { tree: change.root.tree.clone() }).await {
            self.run.note(Level::Warn, &format!("The check runs without the change in Git's index: {error:#}")).await;
        }
    }

    /// Git replaces its index and never edits it, so a second link keeps the index as it is.
    pub async fn save_index(&self) {
        self.with_index_paths(|index, saved| {
            let _ = fs::remove_file(saved);
            let _ = fs::hard_link(index, saved);
        })
        .await;
    }

    /// If this fails or is left out, the change merely stays staged.
    pub async fn restore_index(&self, is_wanted: bool) {
        self.with_index_paths(move |index, saved| {
            if is_wanted {
                let _ = fs::rename(saved, index);
            }
            let _ = fs::remove_file(saved);
        })
        .await;
    }

    async fn with_index_paths(&self, work: impl FnOnce(&Path, &Path) + Send + 'static) {
        let workspace = self.run.folder.workspace();
        let working = self.run.as_user(move || {
            work(&workspace.join(INDEX), &workspace.join(SAVED_INDEX));
            Ok(())
        });
        let _ = working.await;
    }
}
