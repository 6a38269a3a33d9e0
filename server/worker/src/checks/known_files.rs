//! Remembers which tree the files last were, so that a stored pass is given without staging them again.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::Checks;
use crate::differ::{Action, Change};
use crate::file_times::{ChangeTime, has_changed_since};

#[derive(Clone)]
pub(super) struct KnownFiles {
    change: Change,
    since: ChangeTime,
    /// Dependencies and build output, which may be many more than the tree's files, and change all the time.
    ignored: Arc<HashSet<PathBuf>>,
}

impl Checks<'_> {
    /// The files, if none has changed since they were noted. An agent may have made a commit, so only its trees hold.
    pub(super) async fn known_files(&self) -> anyhow::Result<Option<Change>> {
        let Some(KnownFiles { change, since, ignored }) = self.known.borrow().clone() else { return Ok(None) };
        let workspace = self.run.folder.workspace();
        let has_changed = self.run.as_user(move || Ok(has_changed_since(&workspace, since, &ignored))).await?;
        Ok((!has_changed).then_some(change))
    }

    pub(super) async fn stage_and_note(&self, cancel: &CancellationToken) -> anyhow::Result<Change> {
        let since = ChangeTime::before_now()?;
        let change = self.ask_differ(Action::Stage, cancel).await?;
        self.note_files(&change, Some(since), cancel).await?;
        Ok(change)
    }

    /// The files were those of `change` at the time `since`. Without one, they are now, and no agent is touching them.
    pub(super) async fn note_files(
        &self,
        change: &Change,
        since: Option<ChangeTime>,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()> {
        let ignored: Vec<PathBuf> =
            self.ask_differ(Action::ListIgnored { tree: change.root.tree.clone() }, cancel).await?;
        let workspace = self.run.folder.workspace();
        let ignored = Arc::new(ignored.into_iter().map(|path| workspace.join(path)).collect());
        let since = since.map_or_else(ChangeTime::before_now, Ok)?;
        self.known.replace(Some(KnownFiles { change: change.clone(), since, ignored }));
        Ok(())
    }
}
