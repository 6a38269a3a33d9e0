//! What every step of one delivery shares: its log, its stored state, cancellation and retries.

use std::cell::RefCell;
use std::path::PathBuf;
use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio_util::sync::CancellationToken;
use zeroshot_forge::{Access, Forge};
use zeroshot_protocol::checks::Assessment;
use zeroshot_protocol::event::{DeliveryState, Level, Origin, Publication};
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::link::{Delivery, Report};
use zeroshot_protocol::wait::PullWatch;

use super::error::DeliveryError;
use crate::checks::Checks;
use crate::folder::CREDENTIALS;
use crate::run::Logger;
use crate::run::Run;
use crate::workspace::Reviews;

const FIRST_RETRY: Duration = Duration::from_secs(1);
/// Jitter makes each delay up to twice as long.
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub struct DeliveryContext<'a> {
    pub run: &'a Run,
    pub reviews: &'a Reviews<'a>,
    pub checks: &'a Checks<'a>,
    /// Of the tree that is being delivered. `None` in a project without checks.
    pub assessment: RefCell<Option<Assessment>>,
    pub job: &'a Delivery,
    pub cancel: &'a CancellationToken,
    /// The pull request, while it may be in a merge queue that it must leave if the delivery ends.
    pub queued_pull: RefCell<Option<PullWatch>>,
    state: RefCell<DeliveryState>,
    waiting_for: RefCell<Option<String>>,
}

impl<'a> DeliveryContext<'a> {
    pub fn new(
        run: &'a Run,
        reviews: &'a Reviews<'a>,
        checks: &'a Checks<'a>,
        job: &'a Delivery,
        cancel: &'a CancellationToken,
    ) -> Self {
        let queued_pull = job.resumed.clone().filter(|pull| pull.may_be_queued);
        Self {
            run,
            reviews,
            checks,
            assessment: job.check_plan.assessment.clone().into(),
            job,
            cancel,
            queued_pull: queued_pull.into(),
            state: job.state.clone().into(),
            waiting_for: None.into(),
        }
    }

    /// The home folders of Git in the workspace and of Git with the credential.
    pub fn homes(&self) -> [PathBuf; 2] {
        [&self.run.tmp, &self.run.tmp.with_file_name(CREDENTIALS)]
            .map(|parent| parent.join(format!("git-{}", self.job.execution.number)))
    }

    pub fn forge<F: Forge>(&self, project: &Project) -> Result<F, DeliveryError> {
        Ok(F::connect(project, &self.access(project)?)?)
    }

    pub fn access(&self, project: &Project) -> Result<Access, DeliveryError> {
        let missing =
            || DeliveryError::refusal(format!("it needs {} for {}", project.kind.token_field(), project.base));
        let token = self.run.token_for(project).ok_or_else(missing)?;
        Ok(Access { token, network: self.run.settings.network.clone() })
    }

    pub async fn log(&self, text: &str) {
        self.note(Level::Info, text).await;
    }

    pub async fn note(&self, level: Level, text: &str) {
        Logger::new(self.run, Origin::Server, Some(self.job.execution.clone())).note(level, text).await;
    }

    pub async fn report_publication(&self, publication: Publication) {
        self.run.report(Report::Published(publication)).await;
    }

    /// Logs what the delivery is waiting for, if that has changed. Returns whether it has.
    pub async fn log_wait(&self, what: &str) -> bool {
        let has_changed = self.waiting_for.replace(Some(what.to_owned())).as_deref() != Some(what);
        if has_changed {
            self.log(&format!("Waiting for {what}")).await;
        }
        has_changed
    }

    /// For the message of a timeout.
    pub fn activity(&self) -> String {
        self.waiting_for.borrow().as_ref().map_or("at work".to_owned(), |what| format!("waiting for {what}"))
    }

    /// The next agent's prompt has the message itself.
    pub fn check_for_messages(&self) -> Result<(), DeliveryError> {
        if self.job.has_unheard_message {
            let request = "A person has sent a message that no agent has seen yet. Act on it before the change goes on";
            return Err(DeliveryError::Repairable(request.to_owned()));
        }
        Ok(())
    }

    /// Control starts a delivery only after the checks. This makes sure that they were on the same files.
    pub fn check_assessed(&self, tree: &str) -> Result<(), DeliveryError> {
        let is_assessed = self.assessment.borrow().as_ref().is_some_and(|assessment| assessment.tree == tree);
        if !is_assessed && !self.job.check_plan.checks.is_empty() {
            return Err(DeliveryError::refusal(format!("the checks have not passed on the tree {tree}")));
        }
        Ok(())
    }

    /// For the body of a pull request whose head is `commit`. `None` in a project without checks.
    pub fn receipt_for(&self, commit: &str) -> Option<String> {
        let assessment = self.assessment.borrow().clone()?;
        let receipt = self.job.receipt.to_markdown(commit, &assessment, self.state().approval_of(&assessment.tree));
        Some(self.run.answer_redactor.mask(&receipt))
    }

    pub fn state(&self) -> DeliveryState {
        self.state.borrow().clone()
    }

    /// Returns when the change is in the ledger.
    pub async fn update_state(&self, change: impl FnOnce(&mut DeliveryState)) -> Result<(), DeliveryError> {
        let mut state = self.state();
        change(&mut state);
        if self.state.replace(state.clone()) == state {
            return Ok(());
        }
        let number = self.run.outbox.send(&Report::DeliveryState(Box::new(state))).await;
        self.unless_cancelled(self.run.outbox.acknowledged(number)).await
    }

    /// Makes one call to a forge, unless the delivery is cancelled first.
    pub async fn call_forge<T>(
        &self,
        call: impl Future<Output = zeroshot_forge::Result<T>>,
    ) -> Result<T, DeliveryError> {
        Ok(self.unless_cancelled(call).await??)
    }

    pub async fn sleep(&self, time: Duration) -> Result<(), DeliveryError> {
        self.unless_cancelled(tokio::time::sleep(time)).await
    }

    /// Repeats a step for as long as its errors are transient.
    pub async fn retry<T>(&self, mut step: impl AsyncFnMut() -> Result<T, DeliveryError>) -> Result<T, DeliveryError> {
        let mut delays = ExponentialBuilder::new()
            .with_min_delay(FIRST_RETRY)
            .with_max_delay(LONGEST_RETRY)
            .with_jitter()
            .without_max_times()
            .build();
        loop {
            match step().await {
                Err(DeliveryError::Transient { cause, retry_after, .. }) if !self.cancel.is_cancelled() => {
                    let delay = delays.next().unwrap_or(LONGEST_RETRY);
                    let wait = retry_after.map_or(delay, |asked| asked.max(FIRST_RETRY));
                    self.waiting_for.replace(Some(format!("the remote: {cause}")));
                    self.note(Level::Warn, &format!("Waiting for {}s to try again: {cause}", wait.as_secs())).await;
                    self.sleep(wait).await?;
                }
                outcome => return outcome,
            }
        }
    }

    async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Result<T, DeliveryError> {
        self.cancel.run_until_cancelled(work).await.ok_or_else(|| DeliveryError::crash("it was stopped"))
    }
}
