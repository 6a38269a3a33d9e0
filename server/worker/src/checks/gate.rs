//! Has every check pass on the change, while no agent is at work.

use std::time::SystemTime;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::checks::{Assessment, CheckPlan, CheckResult};
use zeroshot_protocol::event::Failure;
use zeroshot_protocol::project::Check;
use zeroshot_protocol::text::abridge;

use super::Checks;
use super::execution::{CheckRun, undo_notice};
use super::results::Subject;
use crate::differ::{Action, Change};
use crate::output::in_brief;
use crate::workspace::Pinned;

/// These are shared among the checks that have not passed.
const MAX_CAUSE_OUTPUT_BYTES: usize = 3000;
const MAX_REPORT_BYTES: usize = 48 << 10;

pub type GateResult = Result<Assessment, Failures>;

#[derive(Default)]
struct Passes {
    results: Vec<CheckResult>,
    /// What the checks wrote.
    undone: Vec<String>,
}

/// The checks that have not passed on a tree.
#[derive(Clone)]
pub struct Failures(Vec<CheckRun>);

impl Failures {
    /// For the agent that is to repair them.
    pub fn report(&self) -> String {
        let share = MAX_REPORT_BYTES / self.0.len().max(1);
        Vec::from_iter(self.0.iter().map(|failed| abridge(&failed.report(), share).into_owned())).join("\n\n")
    }

    /// On one line, for the run's failure.
    pub fn cause(&self) -> String {
        let share = MAX_CAUSE_OUTPUT_BYTES / self.0.len().max(1);
        let mut outputs = Vec::new();
        for failed in self.0.iter().filter(|failed| !failed.output.trim().is_empty()) {
            outputs.push(abridge(&in_brief(&failed.output), share).into_owned());
        }
        let summaries = Vec::from_iter(self.0.iter().map(CheckRun::summary)).join(". ");
        if outputs.is_empty() {
            summaries
        } else {
            format!("{summaries}{}{}", Failure::LAST_LINES, outputs.join(" || "))
        }
    }
}

impl<'a> Checks<'a> {
    /// Makes the files as they are the run's change, and checks that. `None` if any agent is at work but the caller's
    /// `own_agents`.
    pub async fn assess(
        &self,
        plan: &CheckPlan,
        own_agents: usize,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Option<GateResult>> {
        let _lock = self.lock.lock().await;
        let start_lock = self.reviews.hold_back_nodes().await;
        if self.agents.count() > own_agents {
            return Ok(None);
        }
        let pinned_tree = self.reviews.change().await.map(|change| change.root.tree);
        if let Some((tree, result)) = self.latest_gate.borrow().as_ref()
            && pinned_tree.as_ref() == Some(tree)
        {
            return Ok(Some(result.clone()));
        }
        let pinned = self.reviews.pin(start_lock, cancel).await?;
        let judging = self.while_pinned(pinned, async |pinned| {
            self.remove_earlier_writes(plan, pinned, cancel).await?;
            let result = self.judge(plan, &pinned.change, cancel).await?;
            self.known_files.note(&pinned.change, cancel).await?;
            self.latest_gate.replace(Some((pinned.change.root.tree.clone(), result.clone())));
            Ok(Some(result))
        });
        judging.await
    }

    /// For an agent that works on after an assessment.
    pub async fn reopen_files(&self, cancel: &CancellationToken) {
        self.latest_gate.take();
        self.reviews.continue_step(cancel).await;
    }

    /// Checks a tree that the workspace's repository has, and leaves the run's change as it is.
    pub async fn check_tree(
        &self,
        plan: &CheckPlan,
        tree: &str,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Result<Vec<CheckResult>, Failures>> {
        let _lock = self.lock.lock().await;
        let pinned = self.reviews.pin(self.reviews.hold_back_nodes().await, cancel).await?;
        let checking = self.while_pinned(pinned, async |pinned| {
            let subject = Subject::of(self.run, pinned.change.with_tree(tree.to_owned())).await?;
            let running = async { Ok(self.run_all(plan, &subject, cancel).await?.map(|passes| passes.results)) };
            self.files.while_switched(&pinned.change, &subject.change, running).await
        });
        checking.await
    }

    async fn while_pinned<T>(
        &self,
        mut pinned: Pinned<'a>,
        work: impl AsyncFnOnce(&mut Pinned<'a>) -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        self.files.note_write();
        self.files.save_index().await;
        let outcome = work(&mut pinned).await;
        self.files.restore_index(true).await;
        self.reviews.unpin(pinned).await;
        outcome
    }

    async fn judge(&self, plan: &CheckPlan, change: &Change, cancel: &CancellationToken) -> anyhow::Result<GateResult> {
        let tree = change.root.tree.clone();
        let comparison = self.compare_with_base(plan, change).await?;
        let is_changed = !comparison.files.is_empty()
            || plan.merged_base.is_some()
            || (!change.is_only_a_tree() && self.files.ask(Action::HasChanges).await?);
        if !is_changed {
            return Ok(Ok(Assessment { tree, results: Vec::new(), findings: Vec::new() }));
        }
        let passes = match self.run_all(plan, &Subject::of(self.run, change.clone()).await?, cancel).await? {
            Ok(passes) => passes,
            Err(failures) => return Ok(Err(failures)),
        };
        let findings = self.findings(plan, change, &comparison, &passes.undone, cancel).await?;
        Ok(Ok(Assessment { tree, results: passes.results, findings }))
    }

    /// A failure does not keep the later checks from running, so that one repair can mend them all.
    async fn run_all(
        &self,
        plan: &CheckPlan,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<Result<Passes, Failures>> {
        let mut passes = Passes::default();
        let mut failures = Vec::new();
        for check in &plan.checks {
            if let Some(pass) = self.results.stored(plan, check, subject) {
                self.log(&format!("The check {} has passed on the tree {} before", check.name, subject.tree())).await;
                passes.results.push(pass);
                continue;
            }
            let check_run = self.run_alone(plan, check, subject, cancel).await?;
            if check_run.result.has_passed() {
                passes.results.push(check_run.result);
                passes.undone.extend(check_run.undone);
            } else {
                failures.push(check_run);
            }
        }
        Ok(if failures.is_empty() { Ok(passes) } else { Err(Failures(failures)) })
    }

    /// Runs a check after its prerequisites, and records its result.
    pub(super) async fn run_alone(
        &self,
        plan: &CheckPlan,
        check: &Check,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<CheckRun> {
        self.run_prerequisites(plan, check, subject, cancel).await?;
        let check_run = self.execute_and_undo(check, subject, cancel).await?;
        self.record(&check_run.result).await;
        Ok(check_run)
    }

    pub(super) async fn run_prerequisites(
        &self,
        plan: &CheckPlan,
        check: &Check,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<()> {
        for earlier in self.results.prerequisites(plan, check, subject) {
            self.execute_and_undo(earlier, subject, cancel).await?;
        }
        Ok(())
    }

    /// With no agent at work, all that changes meanwhile is the check's own writing.
    async fn execute_and_undo(
        &self,
        check: &Check,
        subject: &Subject,
        cancel: &CancellationToken,
    ) -> anyhow::Result<CheckRun> {
        let began = SystemTime::now();
        let check_run = self.execute(check, subject, cancel).await;
        let undone = self.files.undo_writes(&subject.change, began).await?;
        if !undone.is_empty() {
            self.log(&undo_notice(&check.name, &undone)).await;
        }
        let mut check_run = check_run?;
        check_run.undone = undone;
        Ok(check_run)
    }
}
