//! Starts the one successor of a run that failed.

use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{Checkpoint, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::replacement::Replacement;
use zeroshot_protocol::secrets::{Declared, Secrets};

use super::{Runs, detached, off_runtime};
use crate::error::ServiceError;
use crate::runs::supervisor::AdmittedRun;
use crate::store::{Attempt, RunNumber, RunSource, StoredRun, StoredSubmission};
use crate::team::{Caller, audit};

/// The ID of the checkpoint that a run has before it has taken any: the files that it was to start on.
pub const START: &str = "start";

pub struct Resume {
    pub run: String,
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

impl Runs {
    /// Returns the run that was resumed, once its successor is on disk.
    pub async fn resume(self: &Arc<Self>, request: Resume) -> Result<RunId, ServiceError> {
        detached(self.clone().succeed(request)).await
    }

    async fn succeed(self: Arc<Self>, request: Resume) -> Result<RunId, ServiceError> {
        let _chain = self.lock_chain(self.find_to_change(&request.caller, &request.run).await?.attempt.chain).await;
        let run = self.find(&request.run).await?;
        let id = run.attempt.id();
        if request.successor == id {
            return Err(ServiceError::IdInUse(id));
        }
        let has_own_runtime = request.runtime.is_some();
        let stored = self.submission_for_successor(&run, request.runtime).await?;
        if run.successor == Some(request.successor) {
            let successor = self.find(&request.successor.to_string()).await?;
            let is_repeat = successor.attempt.from_checkpoint == request.checkpoint
                && self.ledger.submission_of(&successor).await?.runtime == stored.runtime;
            return is_repeat.then_some(id).ok_or(ServiceError::IdInUse(request.successor));
        }
        if !run.is_recoverable() {
            return Err(ServiceError::Conflict(why_not_recoverable(&run)));
        }

        let checkpoint = match request.checkpoint.as_deref() {
            Some(START) if run.state.checkpoint.is_none() => None,
            Some(checkpoint) => Some(self.find_checkpoint(&run, checkpoint).await?),
            None => None,
        };
        let basis = RunSource::Earlier { runtime: stored.runtime.clone().filter(|_| has_own_runtime) };
        let (has_default_environment, mut secrets) = (stored.has_default_environment(), request.secrets);
        let (submission, mut provenance) = (off_runtime(move || stored.parse()).await?, None);
        let (size, connections) = (
            self.services.placement.sizes().choose(submission.runtime.size.as_ref())?,
            zeroshot_agents::declared_connections(&submission),
        );
        // The owner's, whoever resumes it: an admin's own secrets must not go to a member's graph.
        if let Some(team) = &self.services.team {
            let owner = run.attempt.owner.as_ref();
            if request.caller.owner() != owner {
                secrets = Secrets::default();
            }
            provenance = Some(team.provide(owner, &submission, has_default_environment, &mut secrets).await?);
        }
        let mut admitted = off_runtime(move || AdmittedRun::admit(submission, secrets, provenance)).await?;
        // Also from a checkpoint, since the successor takes over the folder.
        let run = self.finalize_workspace(run).await?;
        let (remembered_by, memory) = self.ledger.delivery_state(run.attempt.chain).await?.unzip();
        admitted.memory = memory.unwrap_or_default();
        // Whoever resumes a run wants another try, also at what the last attempt gave up on.
        admitted.memory.obstacle = None;
        let offered = admitted.memory.offered.take();
        let base_layer = match checkpoint {
            Some((taken_by, checkpoint)) => {
                admitted.prior = self.ledger.outcomes(taken_by).await?;
                admitted.prior.truncate(checkpoint.position.outcomes);
                Some(checkpoint.layer)
            }
            None => {
                // The verdicts that it took over were not about the files that it has left.
                if request.restarts_attempt && admitted.program.git_delivery().is_none() {
                    admitted.prior = self.ledger.prior_outcomes(run.number).await?;
                }
                run.attempt.last_layer(&run.state)
            }
        };
        // Feedback that the successor's graph never gets must be offered again.
        if let (Some(remembered_by), Some((execution, _))) = (remembered_by, &offered) {
            let outcomes = self.ledger.outcomes(remembered_by).await?;
            let is_taken_over =
                outcomes.iter().any(|outcome| outcome.0 == *execution && admitted.prior.contains(outcome));
            admitted.memory.offered = offered.filter(|_| is_taken_over);
        }
        let successor = Attempt {
            meta: RunMeta { run_id: request.successor, size, ..run.attempt.meta },
            origin: request.origin,
            resumed_from: Some(id),
            from_checkpoint: request.checkpoint,
            base_layer,
            connections,
            authorship: request.authorship.or(run.attempt.authorship),
            submitted_by: request.caller.actor(),
            has_stored_secrets: admitted.has_stored_secrets(),
            ..run.attempt
        };
        if !self.start(self.admission.write().await, successor, basis, admitted).await? {
            return Err(ServiceError::Conflict(format!("run {id} has just been pruned")));
        }
        audit(&self.ledger, &request.caller, "resumed the run", id).await;
        Ok(id)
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
        off_runtime(move || Ok(zeroshot_agents::declared_connections(&stored.parse()?))).await
    }

    /// Looks in the run and the attempts before it, and also returns which of them took the checkpoint.
    pub(super) async fn find_checkpoint(
        &self,
        run: &StoredRun,
        id: &str,
    ) -> Result<(RunNumber, Checkpoint), ServiceError> {
        for attempt in self.ledger.chain(run.attempt.chain).await? {
            let mut checkpoints = self.ledger.checkpoints(&attempt).await?.into_iter();
            if let Some((found, _)) = checkpoints.find(|(checkpoint, _)| checkpoint.id == id.trim()) {
                return Ok((attempt.number, found));
            }
            if attempt.attempt.id() == run.attempt.id() {
                break;
            }
        }
        Err(ServiceError::NotFound(format!("run {} has no checkpoint {id}", run.attempt.id())))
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
