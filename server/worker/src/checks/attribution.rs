//! Finds out who wrote the files that changed while both a check and an agent were at work.
//!
//! An agent's work must not be undone, and a check's writing must not stay. So the check runs again on the same files
//! with no agent beside it, and what it writes again is its own.

use std::collections::{BTreeSet, HashMap};

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::project::Check;

use super::Checks;
use crate::differ::{Action, Change, ChangedFile, listed};
use crate::workspace::Pinned;

pub(super) struct Unattributed {
    pub check: Check,
    /// The files on which the check began.
    pub before: Change,
    pub files: Vec<ChangedFile>,
}

impl Checks<'_> {
    /// Only a check's first case is kept, since each costs a run, and a check tends to write the same files each time.
    pub(super) fn note_unattributed(&self, case: Unattributed) {
        let mut cases = self.unattributed.borrow_mut();
        if !case.files.is_empty() && cases.iter().all(|earlier| earlier.check.name != case.check.name) {
            cases.push(case);
        }
    }

    /// Takes out of the pinned change what checks have written to it.
    pub(super) async fn remove_earlier_writes(
        &self,
        pinned: &mut Pinned<'_>,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()> {
        for case in self.unattributed.take().into_iter().rev() {
            let paths = self.written_by_check(&case, &pinned.change, cancel).await?;
            if paths.is_empty() {
                continue;
            }
            let names = listed(&Vec::from_iter(paths.iter().cloned()));
            self.log(&format!("What {} wrote is no part of the change, and is undone: {names}", case.check.name)).await;
            let graft = Action::Graft { onto: pinned.change.root.tree.clone(), from: case.before.root.tree, paths };
            pinned.change = pinned.change.with_tree(self.ask_differ(graft, cancel).await?);
            self.reviews.replace(pinned.change.clone()).await;
            self.switch_to(&pinned.change).await?;
        }
        Ok(())
    }

    async fn written_by_check(
        &self,
        case: &Unattributed,
        change: &Change,
        cancel: &CancellationToken,
    ) -> anyhow::Result<BTreeSet<String>> {
        let comparing = Action::Compare { old: case.before.root.tree.clone(), new: change.root.tree.clone() };
        let mut suspects: Vec<ChangedFile> = self.ask_differ(comparing, cancel).await?;
        let earlier = HashMap::<_, _>::from_iter(case.files.iter().map(|file| (&file.path, &file.new)));
        // A file that the repository had is the agent's once that has edited it again.
        suspects.retain(|file| earlier.get(&file.path).is_some_and(|new| file.old.is_none() || **new == file.new));
        if suspects.is_empty() {
            return Ok(BTreeSet::new());
        }

        self.log(&format!("Finding out which files {} has written itself", case.check.name)).await;
        let subject = self.subject(change.with_tree(case.before.root.tree.clone())).await?;
        let running = async {
            let attempt = self.attempt(&case.check, &subject, cancel).await?;
            self.record(&attempt.result).await;
            self.written_since(&subject.change).await
        };
        let (_, written) = self.on_other_files(change, &subject.change, running).await?;
        let again = HashMap::<_, _>::from_iter(written.iter().map(|file| (&file.path, &file.new)));
        // A report differs each time. A formatter's output is the check's only if no edit is mixed in.
        suspects.retain(|file| again.get(&file.path).is_some_and(|new| file.old.is_none() || **new == file.new));
        Ok(suspects.into_iter().map(|file| file.path).collect())
    }
}
