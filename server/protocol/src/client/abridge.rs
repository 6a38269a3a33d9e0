//! Shortens a run's state, so that the [`Status`] made from it fits in an answer.

use serde_json::json;

use super::Status;
use crate::dialect::Dialect;
use crate::event::RunResult;
use crate::hold::HoldKind;
use crate::state::RunState;
use crate::text::abridge;

impl RunState {
    /// If the status takes more than `max_bytes`, shortens the causes, lists fewer executions and omits the output.
    pub fn abridged(mut self, max_bytes: usize) -> Self {
        for hold in [&mut self.hold, &mut self.handed_over].into_iter().flatten() {
            if let HoldKind::Question(question) = &mut hold.kind {
                question.text = abridge(&question.text, max_bytes / 3).into_owned();
            }
        }
        if status_fits(&self, max_bytes) {
            return self;
        }
        let mut short = self.with_short_causes(max_bytes);
        short.active.truncate(1 + max_bytes / 1200);
        if let Some(RunResult::Succeeded { output }) = &mut short.result {
            *output = json!({"omitted": "The output is too long for this answer. The run's page has it"});
        }
        short
    }

    /// If the status takes more than `max_bytes`, shortens the causes.
    pub fn with_short_causes(mut self, max_bytes: usize) -> Self {
        if status_fits(&self, max_bytes) {
            return self;
        }
        // Escaping can double a text.
        let bytes_per_cause = max_bytes / 3 / (1 + self.failures.len());
        for failure in &mut self.failures {
            failure.cause = abridge(&failure.cause, bytes_per_cause).into_owned();
        }
        if let Some(RunResult::Failed(failure)) = &mut self.result {
            failure.cause = abridge(&failure.cause, bytes_per_cause).into_owned();
        }
        self
    }
}

fn status_fits(state: &RunState, max_bytes: usize) -> bool {
    json!(Status::new(state, Dialect::A10)).to_string().len() <= max_bytes
}
