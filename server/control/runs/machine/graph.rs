//! Turns the interpreter's actions into commands, and feeds it the outcomes in the order that they are recorded.

use zeroshot_graph::{Action, Ending, Execution};
use zeroshot_protocol::event::{Completion, Event, Level, Log, Origin, Reason, RunResult};
use zeroshot_protocol::link::{Command, Report};
use zeroshot_protocol::state::{NodeFailure, RunState};

use super::waiting::new_wait;
use super::{LISTEN, Machine, Next, Transition, delivery, fail};

impl Machine {
    pub(super) fn advance_graph(&mut self, transition: &mut Transition) -> Next {
        if self.assessing.is_some() {
            return LISTEN;
        }
        while let Some(action) = self.progress.actions.front() {
            // Cancelled executions may still be changing the workspace, so nothing else goes ahead until they are gone.
            if !self.cancelling.is_empty() && !matches!(action, Action::Cancel { .. }) {
                break;
            }
            if let Action::Start(execution) = action {
                let state = &transition.state;
                // An execution that has started before is only sent again.
                let is_new = state.execution(execution.number).is_none();
                if state.is_pause_requested && (state.active.is_empty() || self.is_at_rest) {
                    let node = execution.node.to_string();
                    return self.pause(transition, node);
                }
                if is_new && (state.is_pause_requested || state.active.len() >= self.progress.program.concurrency()) {
                    break;
                }
                let needs_worker = self.progress.program.request_worker(&execution.node).is_none();
                if needs_worker && !self.has_worker {
                    return Next::StartWorker { runs_hooks: is_new };
                }
                if needs_worker && is_new && state.needs_hooks {
                    self.plan_hooks(&transition.state);
                    return self.advance(transition);
                }
            }
            if self.is_gated(&transition.state, action) {
                return self.assess(transition);
            }
            if let Some(action) = self.progress.actions.pop_front()
                && let Some(next) = self.carry_out(transition, action)
            {
                return next;
            }
        }
        LISTEN
    }

    /// Returns what comes next if the following actions must wait for this one.
    fn carry_out(&mut self, transition: &mut Transition, action: Action) -> Option<Next> {
        match action {
            Action::Cancel { execution, reason } => {
                if transition.state.execution(execution).is_some() {
                    self.cancelling.insert(execution, reason);
                    transition.commands.push(Command::Cancel { execution });
                }
                None
            }
            Action::Checkpoint(_) => self.config.submission.runtime.has_checkpoints.then_some(Next::Checkpoint),
            Action::Start(execution) => self.start(transition, execution),
            Action::Finish(Ending::Succeeded { output }) => {
                match delivery::check_delivered(&self.progress.program, self.progress.last_outcome.as_ref(), &output) {
                    Ok(()) => Some(Next::End(RunResult::Succeeded { output })),
                    Err(failure) => Some(fail(failure)),
                }
            }
            Action::Finish(Ending::Failed { node, reason }) => {
                Some(fail(self.progress.failure_summary.failure_at(&node, &reason)))
            }
            Action::Finish(Ending::Broken { cause }) => Some(fail(Reason::RuntimeFailed.because(cause))),
        }
    }

    fn start(&mut self, transition: &mut Transition, execution: Execution) -> Option<Next> {
        if let Some(worker) = self.progress.program.request_worker(&execution.node) {
            return self.start_request(transition, execution, worker);
        }
        let Some(command) = self.command_for(&transition.state, &execution) else {
            return Some(fail(Reason::RuntimeFailed.because(format!("Node {} has no task", execution.node))));
        };
        transition.commands.push(command);
        self.is_at_rest = false;
        // An earlier server may have recorded the start, and died before the worker heard of it.
        if transition.state.execution(execution.number).is_none() {
            self.progress.note_start(&execution);
            transition.record(Event::ExecutionStarted(execution));
        }
        None
    }

    /// An execution that was cancelled has no completion.
    pub(super) fn on_ended(&mut self, transition: &mut Transition, execution: u64, completion: Option<Completion>) {
        if let Some(reason) = self.cancelling.remove(&execution) {
            transition.record(Event::ExecutionVoided { execution, reason });
        } else if let Some(completion) = completion
            && transition.state.execution(execution).is_some()
        {
            record_end(transition, execution, completion.clone());
            for boundary in self.progress.complete(execution, completion) {
                transition.record(boundary);
            }
            if delivery::has_merged(&self.progress.program, self.progress.last_outcome.as_ref()) {
                transition.record(Event::Merged);
            }
        }
    }
}

/// What to record of a report from a worker that has been told to stop. The graph does not go on.
pub fn events_after_stop(state: &RunState, report: Report, now: i64) -> Vec<Event> {
    let mut transition = Transition::new(state, now);
    match report {
        Report::DeliveryState(state) => transition.record(Event::DeliveryStateSaved(state)),
        Report::SteerReceived(receipt) => transition.record(Event::SteerReceived(receipt)),
        Report::Checked(result) => transition.record(Event::Checked(result)),
        // The run is being suspended, and the agent goes on when it has a worker again.
        Report::Ended { execution, completion: Completion::Failure { .. } } | Report::Cancelled { execution }
            if state.model_wait(execution).is_some() && !state.is_ending() => {}
        Report::Ended { execution, completion } => record_end(&mut transition, execution, completion),
        Report::Cancelled { execution } => transition.record(Event::ExecutionInterrupted { execution }),
        // The run's end must know of a pull request that the worker has left in a merge queue.
        Report::Waiting { execution, pull, awaited, time_left } => {
            transition.record(Event::Waiting(new_wait(state, execution, pull, awaited, time_left, now)));
        }
        _ => {}
    }
    transition.events
}

fn record_end(transition: &mut Transition, number: u64, completion: Completion) {
    let Some(execution) = transition.state.execution(number).cloned() else { return };
    if let Completion::Failure { error, cause } = &completion {
        let failure = NodeFailure { execution: execution.clone(), error: *error, cause: cause.clone() };
        transition.record(Event::Log(Log {
            execution: Some(execution),
            origin: Origin::Server,
            level: Level::Error,
            lines: vec![failure.to_string()],
        }));
    }
    transition.record(Event::ExecutionEnded { execution: number, completion });
}
