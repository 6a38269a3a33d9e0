//! What the pages say about a run, in its heading and in its row of a list.

use zeroshot_protocol::event::{Failure, Reason, RunResult};
use zeroshot_protocol::wait::Wait;

use crate::store::StoredRun;
use crate::ui::components::{Badge, Status, TimeSpan, Timestamp, Tokens, short_repository};

pub fn failure_status(failure: &Failure) -> Status {
    if failure.reason == Reason::ForceStopped.word() { Status::Stopped } else { Status::Failed }
}

impl StoredRun {
    pub(in crate::ui) fn badge(&self) -> Badge {
        let state = &self.state;
        match &state.result {
            Some(RunResult::Succeeded { .. }) => Status::Succeeded.badge("Succeeded"),
            Some(RunResult::Failed(failure)) if failure_status(failure) == Status::Stopped => {
                Status::Stopped.badge("Stopped")
            }
            Some(RunResult::Failed(_)) => Status::Failed.badge("Failed"),
            None if state.stop_requested => Status::Running.badge("Stopping"),
            None if state.ending.is_some() => Status::Running.badge("Saving"),
            None if self.wait().is_some() => Status::Waiting.badge("Waiting"),
            None if state.is_suspended => Status::Queued.badge("Queued"),
            None if state.graph_started => Status::Running.badge("Running"),
            None if state.stage.is_some() => Status::Running.badge("Preparing"),
            None => Status::Queued.badge("Queued"),
        }
    }

    /// `None` once the run is stopping or has a result, even if its delivery has not ended yet.
    pub(in crate::ui) fn wait(&self) -> Option<&Wait> {
        let state = &self.state;
        let is_ending = state.stop_requested || state.ending.is_some() || state.result.is_some();
        if is_ending { None } else { state.waiting() }
    }

    /// What the run waits for, its active nodes, or the reason for its failure.
    pub(in crate::ui) fn detail(&self) -> String {
        if let Some(wait) = self.wait() {
            return format!("for {}", wait.awaited.what);
        }
        let mut nodes = Vec::from_iter(self.state.active.iter().map(|execution| execution.node.as_str()));
        nodes.dedup();
        match &self.state.result {
            Some(RunResult::Failed(failure)) if failure_status(failure) == Status::Failed => failure.reason.clone(),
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
        Tokens(self.state.usage)
    }
}
