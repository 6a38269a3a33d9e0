//! Finds out who wrote the files that changed while both a check and an agent were at work.
//!
//! An agent's work must not be undone, and a check's writing must not stay. So the check runs again on the same files
//! with no agent beside it, and what it writes again is its own.

use std::collections::{BTreeSet, HashMap};

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::CheckPlan;
use zeroshot_protocol::project::Check;

use super::Checks;
use super::execution::undo_notice;
use super::results::Subject;
use crate::differ::{Action, Change, ChangedFile};
use crate::workspace::Pinned;

pub(super) struct Unattributed {
    pub check: Check,
    /// The files on which the check began.
    pub before: Change,
    pub files: Vec<ChangedFile>,
    /// Then only a command that an agent had left running can have written beside the check.
    pub were_agents_idle: bool,
}

impl Checks<'_> {
    /// Only a check's first case is kept, since each costs a run, and a check tends to write the same files each time.
    pub(super) fn note_unattributed(&self, case: Unattributed) {
        let mut cases = self.unattributed.borrow_mut();
        let Some(first) = cases.iter_mut().find(|earlier| earlier.check.name == case.check.name) else {
            cases.extend(Some(case).filter(|case| !case.files.is_empty()));
            return;
        };
        first.were_agents_idle &= case.were_agents_idle;
        let later = by_path(&case.files);
        for file in &mut first.files {
            if let Some(again) = later.get(file.path.as_str()).filter(|again| again.old == file.new) {
                file.new = again.new.clone();
            }
        }
    }

    /// Takes out of the pinned change what checks have written to it.
    pub(super) async fn remove_earlier_writes(
        &self,
        plan: &CheckPlan,
        pinned: &mut Pinned<'_>,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()> {
        for case in self.unattributed.take().into_iter().rev() {
            let paths = self.written_by_check(plan, &case, &pinned.change, cancel).await?;
            if paths.is_empty() {
                continue;
            }
            self.log(&undo_notice(&case.check.name, &Vec::from_iter(paths.iter().cloned()))).await;
            let graft = Action::Graft { onto: pinned.change.root.tree.clone(), from: case.before.root.tree, paths };
            pinned.change = pinned.change.with_tree(self.files.ask(graft).await?);
            self.reviews.replace(pinned.change.clone()).await;
            self.files.switch_to(&pinned.change).await?;
        }
        Ok(())
    }

    async fn written_by_check(
        &self,
        plan: &CheckPlan,
        case: &Unattributed,
        change: &Change,
        cancel: &CancellationToken,
    ) -> anyhow::Result<BTreeSet<String>> {
        let before = &case.before.root.tree;
        let mut suspects = self.files.compare(before, &change.root.tree).await?;
        let earlier = by_path(&case.files);
        // A file that the repository had is the agent's once that has edited it again.
        suspects.retain(|file| {
            earlier.get(file.path.as_str()).is_some_and(|then| file.old.is_none() || then.new == file.new)
        });
        if suspects.is_empty() {
            return Ok(BTreeSet::new());
        }

        self.log(&format!("Finding out which files the check {} has written itself", case.check.name)).await;
        let subject = Subject::of(self.run, change.with_tree(before.clone())).await?;
        let running = async {
            self.run_prerequisites(plan, &case.check, &subject, cancel).await?;
            self.record(&self.execute(&case.check, &subject, cancel).await?.result).await;
            let after: Change = self.files.ask(Action::Stage).await?;
            self.files.compare(before, &after.root.tree).await
        };
        let written = self.files.while_switched(change, &subject.change, running).await?;
        let again = by_path(&written);
        // A report may differ each time. A formatter's output is the check's only if no agent's edit is mixed in.
        let is_the_checks = |file: &ChangedFile| {
            let again = again.get(file.path.as_str());
            again.is_some_and(|again| file.old.is_none() || case.were_agents_idle || again.new == file.new)
        };
        Ok(suspects.into_iter().filter(is_the_checks).map(|file| file.path).collect())
    }
}

fn by_path(files: &[ChangedFile]) -> HashMap<&str, &ChangedFile> {
    files.iter().map(|file| (file.path.as_str(), file)).collect()
}
