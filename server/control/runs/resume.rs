//! Starts the one successor of a run that failed.

use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{Checkpoint, DeliveryState, PriorOutcome, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::replacement::Replacement;
use zeroshot_protocol::secrets::{Declared, Secrets};

use super::{Runs, check_may_change, on_blocking_thread};
use crate::error::ServiceError;
use crate::store::{Attempt, RunNumber, RunSource, StoredRun, StoredSubmission};
use crate::team::{Caller, audit};
use crate::workspaces::detached;

/// The ID of the checkpoint that a run has before it has taken any: the files that it was to start on.
pub const START: &str = "start";

pub struct Resume {
    pub run: RunId,
    pub successor: RunId,
    /// Without one, the graph starts again on the files as they last were.
    pub checkpoint: Option<String>,
    /// Whether it then starts where the failed attempt began, and not at its root.
    pub restarts_attempt: bool,
    pub runtime: Option<Replacement>,
    pub secrets: Secrets,
    pub authorship: Authorship,
    pub origin: String,
    pub caller: Caller,
}

/// Where a successor begins.
struct StartingPoint {
    base_layer: Option<String>,
    prior: Vec<PriorOutcome>,
}

impl Runs {
    /// Returns once the run's successor is on disk.
    pub async fn resume(self: &Arc<Self>, request: Resume) -> Result<(), ServiceError> {
        detached(self.clone().create_successor(request)).await
    }

    async fn create_successor(self: Arc<Self>, request: Resume) -> Result<(), ServiceError> {
        let id = request.run;
        let run = self.get(id).await?;
        check_may_change(&request.caller, &run)?;
        let _chain = self.workspaces().lock_chain(run.attempt.chain).await;
        let run = self.get(id).await?;
        if request.successor == id {
            return Err(ServiceError::IdInUse(id));
        }
        let has_own_runtime = request.runtime.is_some();
        let stored = self.submission_for_successor(&run, request.runtime).await?;
        if run.successor == Some(request.successor) {
            let successor = self.get(request.successor).await?;
            let is_repeat = successor.attempt.from_checkpoint == request.checkpoint
                && self.ledger.submission_of(&successor).await?.runtime == stored.runtime;
            return if is_repeat { Ok(()) } else { Err(ServiceError::IdInUse(request.successor)) };
        }
        if !run.is_recoverable() {
            return Err(ServiceError::Conflict(why_not_recoverable(&run)));
        }

        let checkpoint = match request.checkpoint.as_deref() {
            Some(START) if run.state.checkpoint.is_none() => None,
            Some(checkpoint) => Some(self.ledger.find_checkpoint(&run, checkpoint).await?),
            None => None,
        };
        let source = RunSource::Earlier { runtime: stored.runtime.clone().filter(|_| has_own_runtime) };
        let has_default_environment = stored.has_default_environment();
        let submission = on_blocking_thread(move || stored.parse()).await?;
        let size = self.services.placement.sizes().choose(submission.runtime.size.as_ref())?;
        // The run uses its owner's secrets, whoever resumes it: an admin's own must not go to a member's graph.
        let owner = run.attempt.owner.as_ref();
        let secrets = if request.caller.owner() == owner { request.secrets } else { Secrets::default() };
        let admitted = self.admit(submission, secrets, owner, has_default_environment).await?;

        // This is needed for a resume from a checkpoint too, since the successor takes over the folder.
        let run = self.workspaces().finalize(id).await?;
        // A delivery needs verdicts on the run's last files, and those that the attempt took over were on earlier ones.
        let keeps_prior = request.restarts_attempt && admitted.program.git_delivery().is_none();
        let StartingPoint { base_layer, prior } = self.starting_point(&run, checkpoint, keeps_prior).await?;
        let delivery_state = self.delivery_state_for_successor(&run, &prior).await?;
        let events = admitted.first_events(Some(id), prior, delivery_state).await.map_err(|error| {
            ServiceError::Conflict(format!("run {id} cannot be resumed there: {error:#}. Resume it from its start"))
        })?;
        let successor = Attempt {
            meta: RunMeta { run_id: request.successor, size, ..run.attempt.meta },
            origin: request.origin,
            resumed_from: Some(id),
            from_checkpoint: request.checkpoint,
            base_layer,
            connections: zeroshot_agents::declared_connections(&admitted.submission),
            authorship: request.authorship.or(run.attempt.authorship),
            submitted_by: request.caller.actor(),
            has_sealed_secrets: admitted.has_secrets(),
            ..run.attempt
        };
        if !self.enqueue(self.admission_lock.lock().await, &successor, source, &admitted, events).await? {
            return Err(ServiceError::Conflict(format!("run {id} has just been pruned")));
        }
        audit(&self.ledger, &request.caller, "resumed the run", id).await;
        Ok(())
    }

    async fn starting_point(
        &self,
        run: &StoredRun,
        checkpoint: Option<(RunNumber, Checkpoint)>,
        keeps_prior: bool,
    ) -> anyhow::Result<StartingPoint> {
        let Some((taken_by, checkpoint)) = checkpoint else {
            let prior = if keeps_prior { self.ledger.prior_outcomes(run.number).await? } else { Vec::new() };
            return Ok(StartingPoint { base_layer: run.attempt.last_layer(&run.state), prior });
        };
        let mut prior = self.ledger.outcomes(taken_by).await?;
        prior.truncate(checkpoint.position.outcomes);
        Ok(StartingPoint { base_layer: Some(checkpoint.layer), prior })
    }

    async fn delivery_state_for_successor(
        &self,
        run: &StoredRun,
        prior: &[PriorOutcome],
    ) -> anyhow::Result<DeliveryState> {
        let Some((recorded_by, mut state)) = self.ledger.delivery_state(run.attempt.chain).await? else {
            return Ok(DeliveryState::default());
        };
        // Whoever resumes a run wants another try, also at what the last attempt gave up on.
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

    async fn submission_for_successor(
        &self,
        run: &StoredRun,
        runtime: Option<Replacement>,
    ) -> Result<StoredSubmission, ServiceError> {
        let mut stored = self.ledger.submission_of(run).await?;
        let Some(replacement) = runtime else { return Ok(stored) };
        let replacing = tokio::task::spawn_blocking(move || {
            let mut earlier: Value = serde_json::from_str(&stored.text()?).context("cannot read the submission")?;
            stored.runtime = Some(replacement.applied_to(earlier["runtime"].take())?.to_string());
            Ok(stored)
        });
        replacing.await.context("cannot replace the runtime")?
    }

    /// What a resume with that runtime would need.
    pub async fn requirements(&self, run: &StoredRun, runtime: Option<Replacement>) -> Result<Declared, ServiceError> {
        let stored = self.submission_for_successor(run, runtime).await?;
        on_blocking_thread(move || Ok(zeroshot_agents::declared_connections(&stored.parse()?))).await
    }
}

fn why_not_recoverable(run: &StoredRun) -> String {
    let why = match (&run.state.result, run.successor) {
        (_, Some(successor)) => format!("it has been resumed as {successor}, so resume that one"),
        (None, _) => "it has not finished".to_owned(),
        (Some(RunResult::Succeeded { .. }), _) => "it succeeded".to_owned(),
        _ if run.is_discarded => "its workspace was discarded".to_owned(),
        _ => "it failed before it had a workspace, so submit it again".to_owned(),
    };
    format!("run {} cannot be resumed: {why}", run.attempt.id())
}
