//! What a resume and a follow-up share: admitting a run's submission again, and what its successor takes over.

use std::sync::Arc;

use uuid::Uuid;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{DeliveryState, Event, PriorOutcome};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::{Action, Intervention, Message};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::spending::Budget;
use zeroshot_protocol::steers::Steers;

use super::admit::AdmittedRun;
use super::machine::{Evidence, Inheritance};
use super::{Runs, on_blocking_thread};
use crate::error::ServiceError;
use crate::store::{Attempt, Batch, RunSource, StoredRun, StoredSubmission, now};
use crate::team::Caller;

/// Who wants a run to go on, and what they bring.
pub struct Requester {
    pub caller: Caller,
    /// The address by which they reached the server.
    pub origin: String,
    pub secrets: Secrets,
    pub authorship: Authorship,
}

pub fn new_run_id() -> anyhow::Result<RunId> {
    Ok(Uuid::now_v7().to_string().parse()?)
}

pub(super) fn gone_on(run: RunId, next: RunId) -> ServiceError {
    ServiceError::Conflict(format!("run {run} has gone on as {next}, so turn to that one"))
}

impl Runs {
    pub(super) async fn admit_again(
        &self,
        run: &StoredRun,
        stored: StoredSubmission,
        requester: &Requester,
    ) -> Result<AdmittedRun, ServiceError> {
        let has_default_environment = stored.has_default_environment();
        let submission = on_blocking_thread(move || stored.parse()).await?;
        self.services.placement.sizes().choose(submission.runtime.size.as_ref())?;
        // The run uses its owner's secrets, whoever continues it: an admin's own must not go to a member's graph.
        let owner = run.attempt.owner.as_ref();
        let secrets = if requester.caller.owner() == owner { requester.secrets.clone() } else { Secrets::default() };
        self.admit(submission, secrets, owner, has_default_environment).await
    }

    /// The attempt `id` that goes on from `run`, on the files that it ended with.
    pub(super) fn next_attempt(
        &self,
        run: &StoredRun,
        id: RunId,
        admitted: &AdmittedRun,
        requester: &Requester,
    ) -> Result<Attempt, ServiceError> {
        let earlier = run.attempt.clone();
        let submission = &admitted.submission;
        let size = self.services.placement.sizes().choose(submission.runtime.size.as_ref())?;
        Ok(Attempt {
            meta: RunMeta { run_id: id, size, source: submission.source.clone(), ..earlier.meta },
            origin: requester.origin.clone(),
            resumed_from: Some(run.attempt.id()),
            from_checkpoint: None,
            base_layer: run.attempt.last_layer(&run.state),
            connections: zeroshot_agents::declared_connections(submission),
            authorship: requester.authorship.clone().or(earlier.authorship),
            submitted_by: requester.caller.actor(),
            has_sealed_secrets: admitted.has_secrets(),
            ..earlier
        })
    }

    /// What the successor of `run` starts with, if it takes over the outcomes `prior` and gets `message`.
    pub(super) async fn inheritance(
        &self,
        run: &StoredRun,
        budget: Budget,
        prior: Vec<PriorOutcome>,
        message: Option<Message>,
        caller: &Caller,
    ) -> Result<Inheritance, ServiceError> {
        let events = self.ledger.intervention_events(run).await?;
        let steers = Steers::of(events.iter().map(|stored| &stored.event));
        if let Some(message) = &message {
            steers.check_room_for(&message.text).map_err(ServiceError::Conflict)?;
        }
        let intervention = |message| Intervention {
            number: 1,
            at: now(),
            by: caller.actor(),
            action: Action::Steer(message),
            hands_over: false,
        };
        // Attempts from before 0.10.0 have only their own publications.
        let chain = self.ledger.chain(run.attempt.chain).await?;
        let mut published = Vec::new();
        for publication in chain.into_iter().flat_map(|attempt| attempt.state.published) {
            published.retain(|earlier| *earlier != publication);
            published.push(publication);
        }
        Ok(Inheritance {
            notice: None,
            budget,
            delivery_state: self.delivery_state_for_successor(run, &prior).await?,
            prior,
            project: self.ledger.project_file(run.number).await?,
            check_results: Evidence::results_in(&self.ledger.check_events(run.number).await?),
            published,
            steers: steers.into_standing(),
            intervention: message.map(intervention),
        })
    }

    async fn delivery_state_for_successor(
        &self,
        run: &StoredRun,
        prior: &[PriorOutcome],
    ) -> anyhow::Result<DeliveryState> {
        let Some((recorded_by, mut state)) = self.ledger.delivery_state(run.attempt.chain).await? else {
            return Ok(DeliveryState::default());
        };
        // Whoever continues a run wants another try, also at what the last attempt gave up on.
        state.obstacle = None;
        // Feedback that the successor's graph never gets must be offered again.
        if let Some((execution, _)) = state.offered {
            let outcome_in = |outcomes: &[PriorOutcome]| {
                outcomes.iter().find(|found| found.execution == execution).map(|found| found.outcome.clone())
            };
            let with_feedback = outcome_in(&self.ledger.outcomes(recorded_by).await?);
            if with_feedback.is_none() || with_feedback != outcome_in(prior) {
                state.offered = None;
            }
        }
        Ok(state)
    }

    pub(super) async fn enqueue_successor(
        self: &Arc<Self>,
        attempt: &Attempt,
        source: RunSource,
        admitted: &AdmittedRun,
        events: Batch,
    ) -> Result<(), ServiceError> {
        if !self.enqueue(self.admission_lock.lock().await, attempt, source, admitted, events).await? {
            return Err(ServiceError::Conflict("the run has just been pruned".to_owned()));
        }
        Ok(())
    }

    /// The note or the follow-up with which the attempt was started. It tells a repeated request from another one.
    pub(super) async fn opening_message(&self, run: &StoredRun) -> anyhow::Result<Option<Message>> {
        for stored in self.ledger.intervention_events(run).await? {
            if let Event::Intervened(Intervention { action: Action::Steer(message), at, .. }) = stored.event
                && at <= run.submitted_at
            {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }
}
