//! A merge with the base is another tree than the one that was pushed, so the project's checks must pass on it too.

use zeroshot_forge::{Forge, PullState, Readiness, Status};
use zeroshot_protocol::checks::{Assessment, CheckResult};
use zeroshot_protocol::link::Report;
use zeroshot_protocol::wait::Awaited;

use super::super::answer::Verdict;
use super::super::error::DeliveryError;
use super::super::update::update;
use super::waits::is_within;
use super::{REPEAT_REQUEST_AFTER, Step, Watch, wait_for};
use crate::checks::Failures;

/// A base that keeps moving while the checks run would never let the merge happen.
const MAX_CHECKED_MERGES: u32 = 5;

enum Checked {
    Passed(Vec<CheckResult>),
    Failed(Failures),
    NeedsHooks,
}

impl<F: Forge> Watch<'_, F> {
    /// For a head into which the forge has merged the base, as we or a person asked. `None` once it has passed.
    pub(super) async fn check_head(&mut self, status: &Status) -> Result<Option<Step>, DeliveryError> {
        let Self { context, branch, forge, .. } = *self;
        let Some(earlier) = context.assessment.borrow().clone() else { return Ok(None) };
        let tree = branch.workspace.tree_of(&self.pull.head).await?;
        if earlier.tree == tree {
            return Ok(None);
        }
        let url = self.pull.url.clone();
        let results = match self.check(&tree).await? {
            Checked::Passed(results) => results,
            Checked::NeedsHooks => return Ok(Some(self.ask_for_hooks())),
            Checked::Failed(failures) if status.state == PullState::Open => {
                let message = format!("The base has been merged into {url}. {}", failures.report());
                return Ok(Some(Step::Finish(Verdict { outcome: "ci_failed", message, obstacle: tree })));
            }
            Checked::Failed(failures) => {
                return Err(DeliveryError::refusal(format!(
                    "someone has updated and merged {url}. {}",
                    failures.cause()
                )));
            }
        };
        let assessment = Assessment { tree, results, findings: earlier.findings.clone() };
        context.assessment.replace(Some(assessment.clone()));
        let updating = context.retry(async || {
            match context.call_forge(forge.find_pull(&branch.name, Some(&self.pull.base))).await? {
                Some(pull) => update(context, forge, &pull, self.change_text, &self.pull.head).await,
                None => Ok(()),
            }
        });
        updating.await?;
        context.run.report(Report::Reassessed(assessment)).await;
        wait_for("the forge's state after the project's checks").map(Some)
    }

    /// Whether the next request would have the forge merge the head and the base. A queue makes merges of its own.
    pub(super) fn is_about_to_merge(&self, status: &Status) -> bool {
        let progress = &self.pull.progress;
        match status.readiness {
            Readiness::Behind => !self.context.job.needs_approval && !progress.is_update_requested,
            Readiness::Ready => {
                self.pull.merges && !status.has_queue && !is_within(REPEAT_REQUEST_AFTER, progress.merge_accepted_at)
            }
            _ => false,
        }
    }

    /// Checks the merge here, before the forge makes it. `None` if the forge may.
    pub(super) async fn check_merge(&mut self) -> Result<Option<Step>, DeliveryError> {
        let Self { context, branch, .. } = *self;
        if context.job.check_plan.checks.is_empty() {
            return Ok(None);
        }
        let base = branch.fetch_base().await?;
        let Some(tree) = branch.remote.merged_tree(&self.pull.head, &base).await? else {
            return self.conflict().await.map(Some);
        };
        if context.checks.results.passes_on(&context.job.check_plan, &tree).is_some() {
            return Ok(None);
        }
        let name = self.pull.base.clone();
        if self.checked_merges == MAX_CHECKED_MERGES {
            return Err(DeliveryError::refusal(format!(
                "{name} has moved each of the {MAX_CHECKED_MERGES} times that the checks ran on a merge with it. Resume \
                 the run when it is quieter, or give {name} a merge queue"
            )));
        }
        self.checked_merges += 1;
        branch.remote.export(&branch.workspace, &tree).await?;
        match self.check(&tree).await? {
            Checked::Passed(_) => wait_for("the forge's state after the project's checks").map(Some),
            Checked::NeedsHooks => Ok(Some(self.ask_for_hooks())),
            Checked::Failed(failures) => {
                let advice = branch.merge_base_branch(&base).await?;
                let message =
                    format!("{name} has moved, and the change fails with it. {advice}\n\n{}", failures.report());
                Ok(Some(Step::Finish(Verdict { outcome: "conflict", message, obstacle: tree })))
            }
        }
    }

    async fn check(&self, tree: &str) -> Result<Checked, DeliveryError> {
        let context = self.context;
        let plan = &context.job.check_plan;
        if let Some(results) = context.checks.results.passes_on(plan, tree) {
            return Ok(Checked::Passed(results));
        }
        if !context.job.has_run_hooks {
            return Ok(Checked::NeedsHooks);
        }
        context.log(&format!("Checking the change together with {}", self.pull.base)).await;
        Ok(match context.checks.check_tree(plan, tree, context.cancel).await? {
            Ok(results) => Checked::Passed(results),
            Err(failures) => Checked::Failed(failures),
        })
    }

    fn ask_for_hooks(&mut self) -> Step {
        self.pull.needs_hooks = true;
        Step::HandOff(Awaited::new("the run's hooks, before a check", None))
    }
}
