//! Remembers which tree the files last were, so that a stored pass is given without staging them again.

use std::cell::RefCell;
use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::differ::{Action, Change};
use crate::file_times::{ChangeTime, has_changed_since};
use crate::run::Run;
use crate::workspace::differ;

pub(super) struct KnownFiles<'a> {
    run: &'a Run,
    latest: RefCell<Option<Note>>,
}

#[derive(Clone)]
struct Note {
    change: Change,
    since: ChangeTime,
    /// Dependencies and build output, which may be many more than the tree's files, and change all the time.
    ignored: Arc<HashSet<PathBuf>>,
}

impl<'a> KnownFiles<'a> {
    pub fn new(run: &'a Run) -> Self {
        Self { run, latest: RefCell::default() }
    }

    /// The files, if none has changed since they were noted. An agent may have made a commit, so only its trees hold.
    pub async fn get(&self) -> anyhow::Result<Option<Change>> {
        let Some(Note { change, since, ignored }) = self.latest.borrow().clone() else { return Ok(None) };
        let workspace = self.run.folder.workspace();
        let has_changed = self.run.as_user(move || Ok(has_changed_since(&workspace, since, &ignored))).await?;
        Ok((!has_changed).then_some(change))
    }

    /// Stages the files, and notes them.
    pub async fn stage(&self, cancel: &CancellationToken) -> anyhow::Result<Change> {
        let since = ChangeTime::before_now()?;
        let change = differ::ask(self.run, Action::Stage, cancel).await?;
        let ignored = self.list_ignored(&change, cancel).await?;
        self.latest.replace(Some(Note { change: change.clone(), since, ignored }));
        Ok(change)
    }

    /// The files must be those of `change`, and no agent may be touching them.
    pub async fn note(&self, change: &Change, cancel: &CancellationToken) -> anyhow::Result<()> {
        let ignored = self.list_ignored(change, cancel).await?;
        self.latest.replace(Some(Note { change: change.clone(), since: ChangeTime::before_now()?, ignored }));
        Ok(())
    }

    async fn list_ignored(&self, change: &Change, cancel: &CancellationToken) -> anyhow::Result<Arc<HashSet<PathBuf>>> {
        let listing = Action::ListIgnored { tree: change.root.tree.clone() };
        let ignored: Vec<PathBuf> = differ::ask(self.run, listing, cancel).await?;
        let workspace = self.run.folder.workspace();
        Ok(Arc::new(ignored.into_iter().map(|path| workspace.join(path)).collect()))
    }
}
