//! What the pages say about a run, in its heading and in its row of a list.

use zeroshot_protocol::event::{Failure, RunResult};
use zeroshot_protocol::hold::{Hold, HoldKind};
use zeroshot_protocol::model_wait::Obstacle;
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::wait::PullWatch;

use crate::store::{RunStatus, StoredRun};
use crate::ui::components::{Badge, Status, TimeSpan, Timestamp, Tokens, short_repository};

pub fn failure_status(failure: &Failure) -> Status {
    if failure.is_a_stop() { Status::Stopped } else { Status::Failed }
}

impl StoredRun {
    pub(in crate::ui) fn badge(&self) -> Badge {
        let state = &self.state;
        match self.status() {
            RunStatus::Succeeded => Status::Succeeded.badge("Succeeded"),
            RunStatus::Stopped if state.handed_over.is_some() => Status::Stopped.badge("Continued"),
            RunStatus::Stopped => Status::Stopped.badge("Stopped"),
            RunStatus::Failed => Status::Failed.badge("Failed"),
            RunStatus::Running if state.stop_requested => Status::Running.badge("Stopping"),
            RunStatus::Running if state.is_ending() => Status::Running.badge("Saving"),
            RunStatus::Running if state.is_pause_requested => Status::Running.badge("Pausing"),
            RunStatus::Running => Status::Running.badge("Running"),
            RunStatus::Waiting if self.hold().is_some_and(|hold| hold.kind == HoldKind::Pause) => {
                Status::Waiting.badge("Paused")
            }
            RunStatus::Waiting => Status::Waiting.badge("Waiting"),
            RunStatus::Preparing => Status::Running.badge("Preparing"),
            RunStatus::Queued => Status::Queued.badge("Queued"),
        }
    }

    /// `None` once the run is ending.
    pub(in crate::ui) fn hold(&self) -> Option<&Hold> {
        match self.state.waiting_for()? {
            WaitingFor::Hold(hold) => Some(hold),
            WaitingFor::Forge(_) | WaitingFor::Model(_) => None,
        }
    }

    /// What holds back any of its agents, a budget first.
    pub(in crate::ui) fn model_obstacle(&self) -> Option<&Obstacle> {
        let waits = self.state.model_waits.iter().filter(|wait| !wait.is_retrying && !self.state.is_ending());
        waits.map(|wait| &wait.obstacle).max_by_key(|obstacle| obstacle.is_budget())
    }

    /// The pull request for which the run waits.
    pub(in crate::ui) fn awaited_pull(&self) -> Option<&PullWatch> {
        match self.state.waiting_for()? {
            WaitingFor::Forge(wait) => Some(&wait.pull),
            WaitingFor::Hold(_) | WaitingFor::Model(_) => None,
        }
    }

    /// What the run waits for, its active nodes, or the reason for its failure.
    pub(in crate::ui) fn detail(&self) -> String {
        match self.state.waiting_for() {
            Some(WaitingFor::Hold(Hold { kind: HoldKind::Pause, node, .. })) => return format!("at {node}"),
            Some(waiting) => return format!("for {}", waiting.what()),
            None => {}
        }
        let mut nodes = Vec::from_iter(self.state.active.iter().map(|execution| execution.node.as_str()));
        nodes.dedup();
        match &self.state.result {
            Some(RunResult::Failed(failure)) if self.status() == RunStatus::Failed => failure.reason.clone(),
            _ => nodes[..nodes.len().min(3)].join(", "),
        }
    }

    pub(in crate::ui) fn repository(&self) -> &str {
        short_repository(&self.attempt.meta.source.repository)
    }

    pub(in crate::ui) fn start(&self) -> Timestamp {
        Timestamp(self.started_at.unwrap_or(self.submitted_at))
    }

    pub(in crate::ui) fn duration(&self) -> Option<TimeSpan> {
        Some(TimeSpan { from: self.started_at?, to: self.finished_at })
    }

    pub(in crate::ui) fn tokens(&self) -> Tokens {
        Tokens { spending: self.state.spending, reported: self.state.usage }
    }
}
