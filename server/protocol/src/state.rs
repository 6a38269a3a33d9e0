//! A run's state, computed from its events. The ledger stores the state beside the events to keep lists cheap.

use serde::{Deserialize, Serialize};
use zeroshot_graph::NodeError;

use crate::checks::CheckResult;
use crate::dialect::Dialect;
use crate::event::{Checkpoint, Completion, Event, PatchDigest, Position, Publication, RunResult, Stage, Usage};
use crate::hold::{Hold, HoldKind};
use crate::ids::ExecutionRef;
use crate::intervention::{Action, Intervention};
use crate::model_wait::ModelWait;
use crate::spending::{Budget, Cost, Spending, Tokens};
use crate::wait::Wait;

/// The client accepts at most this many node failures in a status.
const KEPT_FAILURES: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RunState {
    /// The latest stage that has started.
    pub stage: Option<Stage>,
    pub graph_started: bool,
    pub stop_requested: bool,
    pub position: Position,
    /// The latest checkpoint.
    pub checkpoint: Option<Checkpoint>,
    /// Releases before 0.8.0 stored patches without a digest.
    #[serde(default)]
    pub patch: Option<PatchDigest>,
    /// If the workspace is lost, even a final checkpoint lacks the run's last work.
    #[serde(default)]
    pub is_workspace_lost: bool,
    pub active: Vec<ExecutionRef>,
    /// The latest wait of an execution that has not ended. See [`Self::forge_wait`].
    #[serde(default)]
    pub wait: Option<Wait>,
    /// Whether that wait is over.
    #[serde(default)]
    pub is_woken: bool,
    #[serde(default)]
    pub hold: Option<Hold>,
    /// From a pause until its resume. The hold begins when the nodes that were running have ended.
    #[serde(default)]
    pub is_pause_requested: bool,
    /// The number of the latest intervention.
    #[serde(default)]
    pub interventions: u64,
    /// The hold at which the attempt ends, for a successor to go on.
    #[serde(default)]
    pub handed_over: Option<Hold>,
    /// Whether the run's files are in its last checkpoint, and in no workspace.
    #[serde(default)]
    pub is_suspended: bool,
    /// Whether the run's hooks must run again before an agent does.
    #[serde(default)]
    pub needs_hooks: bool,
    /// As the agents' CLIs count. `None` until an agent has had a turn.
    pub usage: Option<Usage>,
    /// Of this attempt.
    #[serde(default, skip_serializing_if = "Spending::is_empty")]
    pub spending: Spending,
    #[serde(default)]
    pub budget: Budget,
    /// At most one for each active execution.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub model_waits: Vec<ModelWait>,
    /// The latest failures, oldest first.
    pub failures: Vec<NodeFailure>,
    #[serde(default)]
    pub published: Vec<Publication>,
    /// The latest result of each check on the run's own files.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checks: Vec<CheckResult>,
    /// The result that the run is about to have.
    pub ending: Option<RunResult>,
    pub result: Option<RunResult>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NodeFailure {
    pub execution: ExecutionRef,
    pub error: NodeError,
    pub cause: String,
}

/// Why a run has nothing to do.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitingFor<'a> {
    Forge(&'a Wait),
    Hold(&'a Hold),
    Model(&'a ModelWait),
}

impl WaitingFor<'_> {
    /// As the API and the ledger spell it.
    pub fn kind(self) -> &'static str {
        match self {
            Self::Forge(_) => "forge",
            Self::Model(wait) if wait.obstacle.is_budget() => "budget",
            Self::Model(_) => "provider",
            Self::Hold(hold) => match hold.kind {
                HoldKind::Approval { .. } => "approval",
                HoldKind::Question(_) => "question",
                HoldKind::Time => "time",
                HoldKind::Pause => "paused",
            },
        }
    }

    /// It follows the words "Waiting for".
    pub fn what(self) -> String {
        match self {
            Self::Forge(wait) => wait.awaited.what.clone(),
            Self::Model(wait) => wait.obstacle.what(),
            Self::Hold(hold) => match hold.kind {
                HoldKind::Approval { .. } => "approval of the change".to_owned(),
                HoldKind::Question(_) => format!("an answer to {}", hold.node),
                HoldKind::Time => format!("the time of {}", hold.node),
                HoldKind::Pause => "someone to resume it".to_owned(),
            },
        }
    }

    pub fn since(self) -> i64 {
        match self {
            Self::Forge(wait) => wait.began_at,
            Self::Model(wait) => wait.since,
            Self::Hold(hold) => hold.since,
        }
    }

    /// When the wait ends by itself.
    pub fn until(self) -> Option<i64> {
        match self {
            Self::Forge(wait) => wait.deadline,
            Self::Model(wait) => wait.until,
            Self::Hold(hold) => hold.until,
        }
    }

    pub fn execution(self) -> Option<u64> {
        match self {
            Self::Forge(wait) => Some(wait.execution),
            Self::Model(wait) => Some(wait.execution),
            Self::Hold(hold) => hold.execution,
        }
    }

    pub fn is_person(self) -> bool {
        match self {
            Self::Forge(wait) => wait.awaited.is_person,
            Self::Model(wait) => wait.obstacle.is_budget(),
            Self::Hold(hold) => hold.kind != HoldKind::Time,
        }
    }
}

impl RunState {
    /// Returns whether the status that clients see has changed.
    pub fn apply(&mut self, event: &Event) -> bool {
        match event {
            Event::Log(_)
            | Event::PriorOutcome(_)
            | Event::DeliveryStateSaved(_)
            | Event::ProjectRead(_)
            | Event::AdminProjectRead(_)
            | Event::PriorCheck(_)
            | Event::PriorSteer(_)
            | Event::Merged
            | Event::SteerReceived(_) => return false,
            Event::Checked(result) => {
                self.note_check(result);
                return false;
            }
            Event::Assessed(assessment) => {
                self.checks = assessment.results.clone();
                return false;
            }
            Event::Held(hold) => {
                self.hold = Some(hold.clone());
                return hold.is_suspension();
            }
            Event::Intervened(intervention) => return self.intervene(intervention),
            Event::StageStarted(stage) => {
                self.stage = Some(*stage);
                return false;
            }
            Event::Published(publication) => {
                self.published.retain(|earlier| earlier != publication);
                self.published.push(publication.clone());
                return false;
            }
            Event::BoundaryReached(position) => {
                self.position = position.clone();
                return false;
            }
            Event::CheckpointSaved(checkpoint) => {
                self.checkpoint = Some(checkpoint.clone());
                return false;
            }
            Event::PatchStored(digest) => {
                self.patch = Some(digest.clone());
                return false;
            }
            Event::WorkspaceLost => {
                self.is_workspace_lost = true;
                return false;
            }
            Event::TokensUsed { usage, .. } => {
                self.usage = Some(self.usage.map_or(*usage, |total| total.plus(*usage)));
                return false;
            }
            Event::Charged(charge) => {
                self.spending = self.spending.plus(Spending::of(charge));
                return false;
            }
            Event::Budgeted(budget) => {
                self.budget = *budget;
                return false;
            }
            Event::ModelWaiting(wait) => {
                self.model_waits.retain(|earlier| earlier.execution != wait.execution);
                self.model_waits.push(wait.clone());
                return false;
            }
            Event::ModelRetrying { execution } => {
                for wait in self.model_waits.iter_mut().filter(|wait| wait.execution == *execution) {
                    wait.is_retrying = true;
                }
                return false;
            }
            Event::ModelAnswered { execution } => {
                self.model_waits.retain(|wait| wait.execution != *execution);
                return false;
            }
            Event::Waiting(wait) => {
                self.wait = Some(wait.clone());
                self.is_woken = false;
                return false;
            }
            Event::Woken => {
                self.is_woken = true;
                return false;
            }
            Event::Suspended => {
                self.is_suspended = true;
                self.needs_hooks = true;
                return false;
            }
            Event::WorkspaceRestored => {
                self.is_suspended = false;
                return false;
            }
            Event::EnvironmentPrepared => {
                self.needs_hooks = false;
                return false;
            }
            Event::GraphStarted => self.graph_started = true,
            Event::ExecutionStarted(started) => self.active.push(started.into()),
            Event::ExecutionEnded { execution, completion } => {
                let ended = self.end(*execution);
                if let (Some(execution), Completion::Failure { error, cause }) = (ended, completion) {
                    self.failures.push(NodeFailure { execution, error: *error, cause: cause.clone() });
                    self.failures.drain(..self.failures.len().saturating_sub(KEPT_FAILURES));
                }
            }
            Event::ExecutionVoided { execution, .. } | Event::ExecutionInterrupted { execution } => {
                self.end(*execution);
            }
            Event::StopRequested => self.stop_requested = true,
            Event::Ending(result) => {
                self.ending = Some(result.clone());
                return false;
            }
            Event::Finished(result) => {
                self.ending = None;
                self.result = Some(result.clone());
            }
        }
        true
    }

    fn note_check(&mut self, result: &CheckResult) {
        if result.is_on_old_code {
            return;
        }
        match self.checks.iter_mut().find(|earlier| earlier.name == result.name) {
            Some(earlier) => *earlier = result.clone(),
            None => self.checks.push(result.clone()),
        }
    }

    fn intervene(&mut self, intervention: &Intervention) -> bool {
        self.interventions = intervention.number;
        if intervention.hands_over {
            self.handed_over = self.hold.clone();
        }
        match intervention.action {
            Action::Steer(_) => false,
            Action::Pause => {
                self.is_pause_requested = true;
                true
            }
            Action::Resume { budget, .. } => {
                self.budget.limit = budget.or(self.budget.limit);
                // Whoever raises the budget of a run that is to pause lets its running nodes finish, and no more.
                let only_raises = budget.is_some() && self.hold.is_none() && !self.model_waits.is_empty();
                for wait in &mut self.model_waits {
                    wait.is_retrying |= budget.is_some() || !wait.obstacle.is_budget();
                }
                self.is_pause_requested &= only_raises;
                self.hold.take_if(|hold| hold.kind == HoldKind::Pause);
                true
            }
            Action::Decide { execution, .. } | Action::Answer { execution, .. } | Action::Expire { execution } => {
                self.hold.take_if(|hold| hold.execution == Some(execution));
                // The status changes with the execution's end.
                false
            }
        }
    }

    /// Whether the run has finished, or can do nothing but finish.
    pub fn is_ending(&self) -> bool {
        self.stop_requested || self.ending.is_some() || self.result.is_some() || self.handed_over.is_some()
    }

    /// `None` while the run has anything to do. A hold and a delivery are always alone, but agents work side by side.
    pub fn waiting_for(&self) -> Option<WaitingFor<'_>> {
        if self.is_ending() {
            return None;
        }
        let waiting = self.hold.as_ref().map(WaitingFor::Hold).or(self.forge_wait().map(WaitingFor::Forge));
        waiting.or(self.wait_of_all_agents().map(WaitingFor::Model))
    }

    /// If every agent is held back: a wait that needs a person, or else the one that ends first.
    fn wait_of_all_agents(&self) -> Option<&ModelWait> {
        if !self.has_only_model_waits() || self.model_waits.iter().any(|wait| wait.is_retrying) {
            return None;
        }
        self.model_waits.iter().min_by_key(|wait| (!wait.obstacle.is_budget(), wait.until))
    }

    /// Whether every execution waits for its model or is trying it again, so that another worker could take it up.
    pub fn has_only_model_waits(&self) -> bool {
        !self.active.is_empty() && self.model_waits.len() == self.active.len()
    }

    pub fn model_wait(&self, execution: u64) -> Option<&ModelWait> {
        self.model_waits.iter().find(|wait| wait.execution == execution)
    }

    /// With that of the attempts before it.
    pub fn total_spending(&self) -> Spending {
        self.budget.earlier.plus(self.spending)
    }

    /// The attempt's tokens and their cost. An attempt with no charges, such as one from before 0.11.0, has what its
    /// CLIs reported, whose cost is unknown.
    pub fn tokens_and_cost(&self) -> (Tokens, Option<Cost>) {
        let reported = Tokens::from(self.usage.unwrap_or_default());
        if self.spending.is_empty() && reported != Tokens::default() {
            return (reported, None);
        }
        (self.spending.tokens, self.spending.cost())
    }

    /// Since when the run has been waiting for a person, if it is.
    pub fn needs_person_since(&self) -> Option<i64> {
        self.waiting_for().filter(|waiting| waiting.is_person()).map(WaitingFor::since)
    }

    /// The wait of a delivery for its forge, until the forge shows work.
    pub fn forge_wait(&self) -> Option<&Wait> {
        self.wait.as_ref().filter(|_| !self.is_woken)
    }

    /// The hold for which later clients see the attempt as `suspended`.
    pub fn suspension(&self) -> Option<&Hold> {
        let current = self.hold.as_ref().filter(|hold| hold.is_suspension() && !self.is_ending());
        self.handed_over.as_ref().or(current)
    }

    /// Whether such a client's resume ends the hold, and the attempt with it. Some clients of dialect `a` can do that,
    /// though others refuse the phase `suspended`.
    pub fn is_resumable_hold_for(&self, dialect: Dialect) -> bool {
        dialect > Dialect::A10 && self.result.is_none() && self.suspension().is_some()
    }

    /// The number and address of the latest pull request.
    pub fn pull_request(&self) -> Option<(u64, &str)> {
        self.published.iter().rev().find_map(|publication| match publication {
            Publication::PullRequest { number, url } => Some((*number, url.as_str())),
            _ => None,
        })
    }

    /// Whether the workspace may hold work that no final checkpoint has.
    pub fn has_unsaved_work(&self) -> bool {
        let is_saved = self.checkpoint.as_ref().is_some_and(|checkpoint| checkpoint.is_final);
        self.graph_started && !is_saved && !self.is_workspace_lost && !self.is_suspended
    }

    pub fn execution(&self, number: u64) -> Option<&ExecutionRef> {
        self.active.iter().find(|execution| execution.number == number)
    }

    fn end(&mut self, number: u64) -> Option<ExecutionRef> {
        self.wait.take_if(|wait| wait.execution == number);
        self.hold.take_if(|hold| hold.execution == Some(number));
        self.model_waits.retain(|wait| wait.execution != number);
        let index = self.active.iter().position(|execution| execution.number == number)?;
        Some(self.active.remove(index))
    }
}

impl std::fmt::Display for NodeFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Node {} failed: {}: {}", self.execution.node, self.error, self.cause)
    }
}
