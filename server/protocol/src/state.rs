//! A run's state, computed from its events. The ledger stores the state beside the events to keep lists cheap.

use serde::{Deserialize, Serialize};
use zeroshot_graph::NodeError;

use crate::event::{Checkpoint, Completion, Event, PatchDigest, Position, Publication, RunResult, Stage, Usage};
use crate::ids::ExecutionRef;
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
    /// The latest wait of an execution that has not ended. See [`Self::waiting`].
    #[serde(default)]
    pub wait: Option<Wait>,
    /// Whether that wait is over.
    #[serde(default)]
    pub is_woken: bool,
    /// Whether the run's files are in its last checkpoint, and in no workspace.
    #[serde(default)]
    pub is_suspended: bool,
    /// Whether the run's hooks must run again before an agent does.
    #[serde(default)]
    pub needs_hooks: bool,
    /// `None` until an agent has had a turn.
    pub usage: Option<Usage>,
    /// The latest failures, oldest first.
    pub failures: Vec<NodeFailure>,
    #[serde(default)]
    pub published: Vec<Publication>,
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

impl RunState {
    /// Returns whether the status that clients see has changed.
    pub fn apply(&mut self, event: &Event) -> bool {
        match event {
            Event::Log(_) | Event::PriorOutcome(_) | Event::DeliveryStateSaved(_) => return false,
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

    /// What the run is waiting for now.
    pub fn waiting(&self) -> Option<&Wait> {
        self.wait.as_ref().filter(|_| !self.is_woken)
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
        let index = self.active.iter().position(|execution| execution.number == number)?;
        Some(self.active.remove(index))
    }
}

impl std::fmt::Display for NodeFailure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Node {} failed: {}: {}", self.execution.node, self.error, self.cause)
    }
}
