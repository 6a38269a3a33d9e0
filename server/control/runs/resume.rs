//! Lets a run go on: one that is paused or waits for its model under its own ID, and one that has failed in its one successor.

use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use zeroshot_graph::Program;
use zeroshot_protocol::event::{Checkpoint, PriorOutcome, Reason, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::{Message, Occasion, check_text};
use zeroshot_protocol::replacement::Replacement;
use zeroshot_protocol::secrets::Declared;
use zeroshot_protocol::spending::Cost;

use super::machine::Inheritance;
use super::successor::{gone_on, new_run_id};
use super::{Request, Requester, Runs, check_may_change, on_blocking_thread};
use crate::error::ServiceError;
use crate::store::{Attempt, RunNumber, RunSource, StoredRun, StoredSubmission};
use crate::team::audit;
use crate::workspaces::detached;

/// The ID of the checkpoint that a run has before it has taken any: the files that it was to start on.
pub const START: &str = "start";

pub struct Resume {
    pub run: RunId,
    /// A client chooses it. Otherwise the server does.
    pub successor: Option<RunId>,
    pub from: ResumePoint,
    /// A message for the agents.
    pub note: Option<String>,
    /// A new budget for the run with all its attempts.
    pub budget: Option<Cost>,
    pub runtime: Option<Replacement>,
    pub requester: Requester,
}

/// Where a successor begins. All but a checkpoint have the files as they last were.
#[derive(PartialEq)]
pub enum ResumePoint {
    /// At the node that failed or was interrupted.
    WhereItStopped,
    Root,
    /// Where the failed attempt began.
    AttemptStart,
    Checkpoint(String),
}

struct StartingPoint {
    checkpoint: Option<String>,
    base_layer: Option<String>,
    prior: Vec<PriorOutcome>,
}

impl Runs {
    /// Returns the run itself if it has not finished, or else its successor, once that is on disk.
    pub async fn resume(self: &Arc<Self>, request: Resume) -> Result<RunId, ServiceError> {
        if let Some(note) = &request.note {
            check_text(note).map_err(ServiceError::invalid)?;
        }
        let run = self.get(request.run).await?;
        check_may_change(&request.requester.caller, &run)?;
        if let Some(budget) = request.budget {
            self.services.budgets.check_may_set(&request.requester.caller, budget)?;
        }
        if run.state.result.is_some() || request.successor.is_some() {
            return detached(self.clone().create_successor(request)).await;
        }
        if request.from != ResumePoint::WhereItStopped {
            let id = request.run;
            return Err(ServiceError::Conflict(format!("run {id} has not finished, so it goes on only where it is")));
        }
        if request.budget.is_some() {
            let stored = self.ledger.submission_of(&run).await?;
            self.services.budgets.check_priced(&on_blocking_thread(move || stored.parse()).await?.runtime)?;
        }
        let resume = Request::Resume { note: request.note, budget: request.budget };
        self.intervene(&request.requester.caller, request.run, resume).await?;
        Ok(request.run)
    }

    /// Ends a run that is on hold with `ending`, a resume or an answer, and lets it go on in a successor.
    pub async fn hand_over(self: &Arc<Self>, request: Resume, ending: Request) -> Result<RunId, ServiceError> {
        let runs = self.clone();
        detached(async move {
            let run = runs.get(request.run).await?;
            check_may_change(&request.requester.caller, &run)?;
            // Whatever would refuse the successor must leave the run on hold.
            if run.state.result.is_none() {
                if let Some(id) = request.successor
                    && runs.ledger.run(id).await?.is_some()
                {
                    return Err(ServiceError::IdInUse(id));
                }
                runs.check_room()?;
                let stored = runs.submission_for_successor(&run, request.runtime.clone()).await?;
                runs.admit_again(&run, stored, &request.requester).await?;
            }
            runs.intervene_and_end(&request.requester.caller, request.run, ending).await?;
            runs.finished(request.run).await;
            runs.create_successor(request).await
        })
        .await
    }

    async fn create_successor(self: Arc<Self>, request: Resume) -> Result<RunId, ServiceError> {
        let id = request.run;
        let _chain = self.workspaces().lock_chain(self.get(id).await?.attempt.chain).await;
        let run = self.get(id).await?;
        if request.successor == Some(id) {
            return Err(ServiceError::IdInUse(id));
        }
        let stored = self.submission_for_successor(&run, request.runtime.clone()).await?;
        if let Some(successor) = run.successor
            && request.successor.is_none_or(|wanted| wanted == successor)
        {
            if self.is_repeat(&request, &self.get(successor).await?, &stored).await? {
                return Ok(successor);
            }
            if request.successor.is_some() {
                return Err(ServiceError::IdInUse(successor));
            }
        }
        if !run.is_recoverable() {
            return Err(ServiceError::Conflict(why_not_recoverable(&run)));
        }

        if let Some(next) = self.next_after(&run).await? {
            return Err(gone_on(id, next));
        }

        let named = match &request.from {
            ResumePoint::Checkpoint(checkpoint) if checkpoint == START && run.state.checkpoint.is_none() => None,
            ResumePoint::Checkpoint(checkpoint) => Some(self.ledger.find_checkpoint(&run, checkpoint).await?),
            _ => None,
        };
        let source = RunSource::Earlier { runtime: stored.runtime.clone().filter(|_| request.runtime.is_some()) };
        let Resume { successor, from, note, budget, requester, .. } = request;
        let admitted = self.admit_again(&run, stored, &requester).await?;
        let budget = self.first_budget(&admitted.submission, run.attempt.owner.as_ref(), Some(&run), budget).await?;

        // This is needed for a resume from a checkpoint too, since the successor takes over the folder.
        let run = self.workspaces().finalize(id).await?;
        let StartingPoint { checkpoint, base_layer, prior } =
            self.starting_point(&run, from, named, &admitted.program).await?;
        let note = note.map(|text| Message::standing(text, Occasion::Steering));
        let inheritance = self.inheritance(&run, budget, prior, note, &requester.caller).await?;
        let inheritance = Inheritance { notice: Some(format!("Resuming run {id}")), ..inheritance };
        let events = admitted.first_events(inheritance).await.map_err(|error| {
            ServiceError::Conflict(format!("run {id} cannot be resumed there: {error:#}. Resume it from its start"))
        })?;
        let successor = successor.map_or_else(new_run_id, Ok)?;
        let attempt = self.next_attempt(&run, successor, &admitted, &requester)?;
        let attempt = Attempt { from_checkpoint: checkpoint, base_layer, ..attempt };
        self.enqueue_successor(&attempt, source, &admitted, events).await?;
        audit(&self.ledger, &requester.caller, "resumed the run", id).await;
        Ok(successor)
    }

    async fn is_repeat(
        &self,
        request: &Resume,
        successor: &StoredRun,
        stored: &StoredSubmission,
    ) -> anyhow::Result<bool> {
        let began_at = successor.attempt.from_checkpoint.as_ref();
        let starts_alike = match &request.from {
            ResumePoint::WhereItStopped => true,
            ResumePoint::Root | ResumePoint::AttemptStart => began_at.is_none(),
            ResumePoint::Checkpoint(checkpoint) => began_at == Some(checkpoint),
        };
        let note = request.note.clone().map(|text| Message::standing(text, Occasion::Steering));
        Ok(starts_alike
            && request.budget.is_none_or(|budget| successor.state.budget.limit == Some(budget))
            && self.opening_message(successor).await? == note
            && self.ledger.submission_of(successor).await?.runtime == stored.runtime)
    }

    /// `named` is the checkpoint that `from` names, with the attempt that took it.
    async fn starting_point(
        &self,
        run: &StoredRun,
        from: ResumePoint,
        named: Option<(RunNumber, Checkpoint)>,
        program: &Program,
    ) -> anyhow::Result<StartingPoint> {
        let delivers = program.git_delivery().is_some();
        let has_failed_as = |reason: Reason| matches!(&run.state.result, Some(RunResult::Failed(failure)) if failure.reason == reason.word());
        let is_work = |prior: &PriorOutcome| prior.node.as_ref().is_some_and(|node| program.is_work(node));
        let last_files =
            |prior| StartingPoint { checkpoint: None, base_layer: run.attempt.last_layer(&run.state), prior };
        let (id, taken_by, checkpoint) = match (from, named, &run.state.checkpoint) {
            (ResumePoint::Checkpoint(id), Some((taken_by, checkpoint)), _) => (id, taken_by, checkpoint),
            (ResumePoint::Checkpoint(id), None, _) => {
                let prior = if delivers { Vec::new() } else { self.ledger.prior_outcomes(run.number).await? };
                return Ok(StartingPoint { checkpoint: Some(id), ..last_files(prior) });
            }
            // Nothing was cut short, so every outcome stands.
            (ResumePoint::WhereItStopped, ..) if run.state.handed_over.is_some() => {
                return Ok(last_files(self.ledger.outcomes(run.number).await?));
            }
            // Only work can mend the files, so the last work is done again.
            (ResumePoint::WhereItStopped, ..) if has_failed_as(Reason::ChecksFailed) => {
                let mut prior = self.ledger.outcomes(run.number).await?;
                prior.truncate(prior.iter().rposition(is_work).unwrap_or(0));
                return Ok(last_files(prior));
            }
            // The last work stands, and is reviewed again.
            (ResumePoint::WhereItStopped, ..) if has_failed_as(Reason::ReviewUnanswered) => {
                let mut prior = self.ledger.outcomes(run.number).await?;
                prior.truncate(prior.iter().rposition(is_work).map_or(0, |last| last + 1));
                return Ok(last_files(prior));
            }
            (ResumePoint::WhereItStopped, _, Some(last)) => (last.id.clone(), run.number, last.clone()),
            // A delivery needs verdicts on the run's last files, and those that the attempt took over were on earlier ones.
            (ResumePoint::AttemptStart, ..) if !delivers => {
                return Ok(last_files(self.ledger.prior_outcomes(run.number).await?));
            }
            _ => return Ok(last_files(Vec::new())),
        };
        let mut prior = self.ledger.outcomes(taken_by).await?;
        prior.truncate(checkpoint.position.outcomes);
        Ok(StartingPoint { checkpoint: Some(id), base_layer: Some(checkpoint.layer), prior })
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
