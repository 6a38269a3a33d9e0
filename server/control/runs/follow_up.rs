//! Follows a finished run up: its graph runs again from the root, with a person's further request.
//!
//! That is usually a successor on the run's last files. It is a chain of its own if it needs a new checkout: when the
//! run's pull request has ended, or its files are left only on its branch.

use std::sync::Arc;

use anyhow::Context;
use tokio::task::spawn_blocking;
use zeroshot_forge::{Error, PullState};
use zeroshot_protocol::event::{DeliveryState, Publication, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::{Message, Occasion, check_text};
use zeroshot_protocol::spending::{Budget, Cost};

use super::admit::AdmittedRun;
use super::forges::ForgeAccess;
use super::machine::Inheritance;
use super::successor::{gone_on, new_run_id};
use super::{Requester, Runs, check_may_change};
use crate::error::ServiceError;
use crate::store::{Attempt, RunSource, StoredRun, StoredSubmission};
use crate::team::audit;
use crate::workspaces::detached;

/// The files on which a follow-up starts.
enum Start {
    LastFiles,
    /// The tip of the run's branch, since its own files have been discarded.
    Branch(String),
    /// The tip of the base, since the run's pull request has ended.
    Base {
        revision: String,
        is_merged: bool,
    },
}

/// The submission key of a chain that follows the run up. No client's key has two line feeds.
fn key_after(run: RunId) -> String {
    format!("follow-up\n\n{run}")
}

impl Runs {
    /// Returns the new attempt, once it is on disk. `budget` replaces the run's, and includes what that has spent.
    pub async fn follow_up(
        self: &Arc<Self>,
        id: RunId,
        text: String,
        budget: Option<Cost>,
        requester: Requester,
    ) -> Result<RunId, ServiceError> {
        check_text(&text).map_err(ServiceError::invalid)?;
        detached(self.clone().follow_up_once(id, text, budget, requester)).await
    }

    /// The run's successor, or else the first attempt of the chain that follows it up.
    pub async fn next_after(&self, run: &StoredRun) -> anyhow::Result<Option<RunId>> {
        if run.successor.is_some() || run.state.result.is_none() {
            return Ok(run.successor);
        }
        Ok(self.ledger.submission_with_key(&key_after(run.attempt.id())).await?.map(|first| first.run))
    }

    async fn follow_up_once(
        self: Arc<Self>,
        id: RunId,
        text: String,
        mut budget: Option<Cost>,
        requester: Requester,
    ) -> Result<RunId, ServiceError> {
        let run = self.get(id).await?;
        check_may_change(&requester.caller, &run)?;
        let _chain = self.workspaces().lock_chain(run.attempt.chain).await;
        let run = self.get(id).await?;
        if run.state.result.is_none() {
            return Err(ServiceError::Conflict(format!("run {id} has not finished, so steer it instead")));
        }
        if let Some(next) = self.next_after(&run).await? {
            let opening = self.opening_message(&self.get(next).await?).await?;
            if opening.is_some_and(|message| message.occasion.is_follow_up() && message.text == text) {
                return Ok(next);
            }
            return Err(gone_on(id, next));
        }
        if run.has_failed_to_prepare() {
            return Err(ServiceError::Conflict(format!(
                "run {id} failed before it had a workspace, so submit a new one"
            )));
        }

        let stored = self.ledger.submission_of(&run).await?;
        let admitted = self.admit_again(&run, stored.clone(), &requester).await?;
        let start = self.start_of_follow_up(&run, &admitted).await?;
        let occasion = match start {
            Start::LastFiles | Start::Branch(_) => Occasion::FollowUp,
            Start::Base { is_merged: true, .. } => Occasion::FollowUpAfterMerge,
            Start::Base { is_merged: false, .. } => Occasion::FollowUpAfterClose,
        };
        let message = Message::standing(text, occasion);
        // A new chain counts from nothing.
        if !matches!(start, Start::LastFiles) {
            budget = budget.map(|total| total.minus(run.state.total_spending().priced));
        }
        let budget = self.first_budget(&admitted.submission, run.attempt.owner.as_ref(), Some(&run), budget).await?;
        let mut inheritance = self.inheritance(&run, budget, Vec::new(), Some(message), &requester.caller).await?;
        inheritance.notice = Some(format!("Following up run {id}"));
        inheritance.delivery_state.comment = None;
        // With no pull request to say otherwise, a branch that is gone has been merged by hand, and is pushed anew.
        if !inheritance.published.iter().any(|it| matches!(it, Publication::PullRequest { .. })) {
            inheritance.delivery_state.pushed = None;
        }

        let next = match start {
            Start::LastFiles => self.follow_up_on_last_files(id, &admitted, inheritance, &requester).await?,
            Start::Branch(name) => {
                let revision = run.attempt.meta.source.revision.clone();
                self.follow_up_in_new_chain(&run, stored, revision, Some(name), inheritance, &requester).await?
            }
            Start::Base { revision, .. } => {
                // The pull request ended before a failed follow-up could add to it, so that work is to be done again.
                if matches!(run.state.result, Some(RunResult::Failed(_)))
                    && let Some(undelivered) =
                        inheritance.steers.iter_mut().rfind(|it| it.message.occasion.is_follow_up())
                {
                    undelivered.message.occasion = occasion;
                    let patch = run.attempt.url_of("changes.patch");
                    inheritance.notice = Some(format!(
                        "Following up run {id}. What it did not push is done again, and is also in {patch}"
                    ));
                }
                let delivery_state = DeliveryState::default();
                let inheritance = Inheritance { delivery_state, published: Vec::new(), project: None, ..inheritance };
                self.follow_up_in_new_chain(&run, stored, revision, None, inheritance, &requester).await?
            }
        };
        audit(&self.ledger, &requester.caller, "followed up the run", id).await;
        Ok(next)
    }

    async fn start_of_follow_up(&self, run: &StoredRun, admitted: &AdmittedRun) -> Result<Start, ServiceError> {
        let chain = self.ledger.chain(run.attempt.chain).await?;
        let submission = &admitted.submission;
        if let Some((number, url)) = chain.iter().rev().find_map(|attempt| attempt.state.pull_request()) {
            let project = submission.source.project().context("the run's source is on no forge")?;
            let missing = || ServiceError::NoConnection(format!("{} is needed for {url}", project.kind.token_field()));
            let token = admitted.secrets.token_for(&project, &submission.delivery_connections()).ok_or_else(missing)?;
            let access = ForgeAccess { token: token.to_owned().into(), project };
            let ending = self.services.forges.ending_of(&access, number, &submission.source.branch).await;
            let unknown = format!("cannot tell whether {url} is still open");
            let ending = ending.map_err(|error| match error {
                Error::Denied(cause) => ServiceError::invalid(format!("{unknown}: {cause}")),
                other => anyhow::Error::new(other).context(unknown).into(),
            })?;
            if let Some((state, revision)) = ending {
                return Ok(Start::Base { revision, is_merged: matches!(state, PullState::Merged(_)) });
            }
        }
        if !run.is_discarded {
            return Ok(Start::LastFiles);
        }
        for publication in chain.into_iter().flat_map(|attempt| attempt.state.published) {
            if let Publication::Branch { name } = publication {
                return Ok(Start::Branch(name));
            }
        }
        Err(ServiceError::Conflict(format!(
            "run {} cannot be followed up: its workspace was discarded or has expired, and it pushed no branch. Apply its \
             patch, and submit a new run",
            run.attempt.id()
        )))
    }

    async fn follow_up_on_last_files(
        self: &Arc<Self>,
        id: RunId,
        admitted: &AdmittedRun,
        inheritance: Inheritance,
        requester: &Requester,
    ) -> Result<RunId, ServiceError> {
        let run = self.workspaces().finalize(id).await?;
        let attempt = self.next_attempt(&run, new_run_id()?, admitted, requester)?;
        let events = admitted.first_events(inheritance).await?;
        self.enqueue_successor(&attempt, RunSource::Earlier { runtime: None }, admitted, events).await?;
        Ok(attempt.id())
    }

    async fn follow_up_in_new_chain(
        self: &Arc<Self>,
        run: &StoredRun,
        stored: StoredSubmission,
        revision: String,
        branch: Option<String>,
        inheritance: Inheritance,
        requester: &Requester,
    ) -> Result<RunId, ServiceError> {
        let follows = run.attempt.id();
        let renewing = spawn_blocking(move || stored.renewed(&format!("follow-up of {follows}"), &revision));
        let stored = renewing.await.context("cannot renew the submission")??;
        let admitted = self.admit_again(run, stored.clone(), requester).await?;
        let id = new_run_id()?;
        let attempt = self.next_attempt(run, id, &admitted, requester)?;
        let attempt =
            Attempt { chain: id, resumed_from: None, base_layer: None, follows: Some(follows), branch, ..attempt };
        // A new chain has spent nothing.
        let budget = Budget { limit: inheritance.budget.limit, ..Budget::default() };
        let events = admitted.first_events(Inheritance { budget, ..inheritance }).await?;
        let StoredSubmission { as_received: body, default_environment, .. } = stored;
        let source = RunSource::Submission { key: key_after(follows), body, default_environment, params_digest: None };
        self.enqueue_successor(&attempt, source, &admitted, events).await?;
        Ok(id)
    }
}
