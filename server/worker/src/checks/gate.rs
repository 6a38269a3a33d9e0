//! Has every check pass on the change, while no agent is at work.

use std::time::SystemTime;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{Assessment, CheckPlan, CheckResult};
use zeroshot_protocol::event::Failure;
use zeroshot_protocol::project::Check;
use zeroshot_protocol::text::abridge;

use super::attempt::Attempt;
use super::{Checks, Subject};
use crate::differ::{Action, Change};
use crate::output::in_brief;
use crate::workspace::Pinned;

/// These are shared among the checks that have not passed.
const MAX_CAUSE_OUTPUT_BYTES: usize = 3000;
const MAX_REPORT_BYTES: usize = 48 << 10;

pub type Verdict = Result<Assessment, Failures>;

/// The checks that have not passed on a tree.
#[derive(Clone)]
pub struct Failures(Vec<Attempt>);

impl Failures {
    /// For the agent that is to repair them.
    pub fn report(&self) -> String {
        let share = MAX_REPORT_BYTES / self.0.len().max(1);
        Vec::from_iter(self.0.iter().map(|attempt| abridge(&attempt.report(), share).into_owned())).join("\n\n")
    }

    /// On one line, for the run's failure.
    pub fn cause(&self) -> String {
        let share = MAX_CAUSE_OUTPUT_BYTES / self.0.len().max(1);
        let mut outputs = Vec::new();
        for attempt in self.0.iter().filter(|attempt| !attempt.output.trim().is_empty()) {
            outputs.push(abridge(&in_brief(&attempt.output), share).into_owned());
        }
        let summaries = Vec::from_iter(self.0.iter().map(Attempt::summary)).join(". ");
        if outputs.is_empty() {
            summaries
        } else {
            format!("{summaries}{}{}", Failure::LAST_LINES, outputs.join(" || "))
        }
    }
}

impl Checks<'_> {
    /// Whether the caller is the only agent left that may touch the files.
    pub fn is_last_agent(&self) -> bool {
        self.agents.get() == 1
    }

    /// For an agent that works on after an assessment.
    pub async fn reopen_files(&self, cancel: &CancellationToken) {
        self.verdict.take();
        self.reviews.continue_step(cancel).await;
    }

    /// Makes the files as they are the run's change, and checks that.
    pub async fn assess(&self, plan: &CheckPlan, cancel: &CancellationToken) -> anyhow::Result<Verdict> {
        let _lock = self.lock.lock().await;
        let pinned_tree = self.reviews.change().await.map(|change| change.root.tree);
        if let Some((tree, verdict)) = self.verdict.borrow().as_ref()
            && pinned_tree.as_ref() == Some(tree)
        {
            return Ok(verdict.clone());
        }
        let mut pinned = self.pin(cancel).await?;
        self.remove_earlier_writes(&mut pinned, cancel).await?;
        let verdict = self.judge(plan, &pinned.change, cancel).await?;
        self.note_files(&pinned.change, None, cancel).await?;
        self.verdict.replace(Some((pinned.change.root.tree.clone(), verdict.clone())));
        self.reviews.unpin(pinned).await;
        Ok(verdict)
    }

    /// Checks a tree that the workspace's repository has, and leaves the run's change as it is.
    pub async fn check_tree(
        &self,
        plan: &CheckPlan,
        tree: &str,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Result<Vec<CheckResult>, Failures>> {
        let _lock = self.lock.lock().await;
        let pinned = self.pin(cancel).await?;
        let subject = self.subject(pinned.change.with_tree(tree.to_owned())).await?;
        let outcome =
            self.on_other_files(&pinned.change, &subject.change, self.run_all(plan, &subject, cancel)).await?;
        self.reviews.unpin(pinned).await;
        Ok(outcome)
    }

    async fn pin(&self, cancel: &CancellationToken) -> anyhow::Result<Pinned<'_>> {
        let pinned = self.reviews.pin(cancel).await?;
        self.last_write.set(SystemTime::now());
        Ok(pinned)
    }

    async fn judge(&self, plan: &CheckPlan, change: &Change, cancel: &CancellationToken) -> anyhow::Result<Verdict> {
        let tree = change.root.tree.clone();
        let comparison = self.compare_with_base(plan, change, cancel).await?;
        let is_changed = !comparison.files.is_empty()
            || plan.merged_base.is_some()
            || (!change.is_only_a_tree() && self.ask_differ(Action::HasChanges, cancel).await?);
        if !is_changed {
            return Ok(Ok(Assessment { tree, results: Vec::new(), findings: Vec::new() }));
        }
        let results = match self.run_all(plan, &self.subject(change.clone()).await?, cancel).await? {
            Ok(results) => results,
            Err(failures) => return Ok(Err(failures)),
        };
        let findings = self.findings(plan, change, &comparison, cancel).await?;
        Ok(Ok(Assessment { tree, results, findings }))
    }

    /// A failure does not keep the later checks from running, so that one repair can mend them all.
    async fn run_all(
        &self,
        plan: &CheckPlan,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Result<Vec<CheckResult>, Failures>> {
        let mut passes = Vec::new();
        let mut failures = Vec::new();
        for check in &plan.checks {
            if let Some(pass) = self.stored(plan, check, subject) {
                self.log(&format!("The check {} has passed on the tree {} before", check.name, subject.tree())).await;
                passes.push(pass);
                continue;
            }
            let attempt = self.run_alone(check, subject, cancel).await?;
            if attempt.result.has_passed() {
                passes.push(attempt.result);
            } else {
                failures.push(attempt);
            }
        }
        Ok(if failures.is_empty() { Ok(passes) } else { Err(Failures(failures)) })
    }

    /// With no agent at work, all that changes meanwhile is the check's own writing.
    pub(super) async fn run_alone(
        &self,
        check: &Check,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Attempt> {
        let attempt = self.attempt(check, subject, cancel).await;
        self.undo_writes(check, &subject.change).await?;
        let attempt = attempt?;
        self.record(&attempt.result).await;
        Ok(attempt)
    }
}
