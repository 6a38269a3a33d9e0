//! A run that waits for a person or the clock: approvals, questions, times and pauses.

use std::time::Duration;

use serde_json::{Value, json};
use zeroshot_graph::{Contract, Execution, NodeError, RequestWorker, Task, Type};
use zeroshot_protocol::event::{Completion, Event, Level};
use zeroshot_protocol::hold::{Hold, HoldKind, Question};
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::text::abridge;

use super::waiting::Timers;
use super::{Machine, Next, Transition, millis};
use crate::readable::utc;

const USUAL_QUESTION_TIME: Duration = Duration::from_hours(7 * 24);
/// A hold is part of the run's state, which every list reads. The execution's input has the whole text.
const MAX_QUESTION_BYTES: usize = 32 << 10;
pub(super) const MAX_LOGGED_BYTES: usize = 2000;

impl Machine {
    pub(super) fn on_unapproved(&mut self, transition: &mut Transition, execution: u64, tree: String) {
        if let Some(node) = transition.state.execution(execution).map(|active| active.node.to_string()) {
            let kind = HoldKind::Approval { tree };
            self.hold(transition, Hold { node, execution: Some(execution), since: transition.now, until: None, kind });
        }
    }

    /// Holds the run before `node`. Nothing may be running.
    pub(super) fn pause(&mut self, transition: &mut Transition, node: String) -> Next {
        self.hold(
            transition,
            Hold { node, execution: None, since: transition.now, until: None, kind: HoldKind::Pause },
        );
        self.rest(transition.now, None)
    }

    /// Starts a node that the server answers. `None` if it has ended at once.
    pub(super) fn start_request(
        &mut self,
        transition: &mut Transition,
        execution: Execution,
        worker: RequestWorker,
    ) -> Option<Next> {
        let now = transition.now;
        let request = match worker {
            RequestWorker::Ask => question_of(self.progress.program.task(&execution.node), &execution.input, now),
            RequestWorker::Wait => due_time(&execution.input, now).map(|time| (HoldKind::Time, time)),
            RequestWorker::Rule(rule) => return self.apply_rule(transition, execution, rule),
        };
        transition.record(Event::ExecutionStarted(execution.clone()));
        let Execution { number, node, .. } = execution;
        let completion = match request {
            Ok((kind, until)) if until > now => {
                let node = node.to_string();
                self.hold(transition, Hold { node, execution: Some(number), since: now, until: Some(until), kind });
                return Some(self.rest(now, Some(until)));
            }
            Ok(_) => self.time_has_come(transition, number),
            Err(cause) => Completion::Failure { error: NodeError::Refusal, cause },
        };
        self.on_ended(transition, number, Some(completion));
        None
    }

    /// `None` if the run is not on hold, or no longer.
    pub(super) fn advance_hold(&mut self, transition: &mut Transition) -> Option<Next> {
        let Hold { execution, until, kind, .. } = transition.state.hold.clone()?;
        let Some(execution) = execution.filter(|_| until.is_some_and(|time| time <= transition.now)) else {
            return Some(self.rest(transition.now, until));
        };
        if kind != HoldKind::Time {
            return Some(Next::Expire { execution });
        }
        let completion = self.time_has_come(transition, execution);
        self.on_ended(transition, execution, Some(completion));
        None
    }

    fn hold(&mut self, transition: &mut Transition, hold: Hold) {
        let page = &self.config.page_url;
        let what = WaitingFor::Hold(&hold).what();
        let until = hold.until.map(utc).unwrap_or_default();
        let notice = match &hold.kind {
            HoldKind::Approval { tree } => {
                format!("Waiting for {what}, the tree {tree}. Approve it or object at {page}")
            }
            HoldKind::Question(question) => {
                format!("Waiting for {what} until {until}, at {page} : {}", abridge(&question.text, MAX_LOGGED_BYTES))
            }
            HoldKind::Time => format!("Waiting until {until}, as {} says", hold.node),
            HoldKind::Pause => format!("Paused at {}. Waiting for {what}, at {page}", hold.node),
        };
        transition.log(Level::Info, notice);
        transition.record(Event::Held(hold));
        self.timers = Timers::due_at(transition.now);
        self.is_at_rest = true;
    }

    fn time_has_come(&self, transition: &Transition, execution: u64) -> Completion {
        self.answer_of(transition, execution, json!({"wait": "elapsed"}), Value::Null, "The time has come".to_owned())
    }

    /// `message` is the diagnostic, if the node has one.
    pub(super) fn answer_of(
        &self,
        transition: &Transition,
        execution: u64,
        signals: Value,
        output: Value,
        message: String,
    ) -> Completion {
        let task = transition.state.execution(execution).and_then(|active| self.progress.program.task(&active.node));
        let diagnostic = match task.map(|task| &task.contract) {
            Some(Contract::Verifier { diagnostic: Type::Null, .. }) => Value::Null,
            _ => json!({"message": message}),
        };
        Completion::Answer(json!({"signals": signals, "output": output, "diagnostic": diagnostic}))
    }
}

/// The question, and when it expires. Client 10.19 sends instructions with every node, so they count only in place of a
/// text.
fn question_of(task: Option<&Task>, input: &Value, now: i64) -> Result<(HoldKind, i64), String> {
    let Some(Task { contract: Contract::Verifier { signals, output, .. }, instructions, timeout_ms }) = task else {
        return Err("a node that asks must be a verifier".to_owned());
    };
    let text = input["text"].as_str().filter(|text| !text.trim().is_empty()).or(instructions.as_deref());
    let text = abridge(text.unwrap_or_default(), MAX_QUESTION_BYTES).into_owned();
    let question = Question { text, signals: signals.clone(), output: output.clone() };
    let time = timeout_ms.map_or(USUAL_QUESTION_TIME, Duration::from_millis);
    Ok((HoldKind::Question(Box::new(question)), now.saturating_add(millis(time))))
}

/// When the wait ends that `input` asks for.
fn due_time(input: &Value, now: i64) -> Result<i64, String> {
    // A string in the graph's state is empty until it is written.
    let due_at = input["dueAt"].as_str().map(str::trim).filter(|text| !text.is_empty());
    let time = match (due_at, input["durationMs"].as_f64()) {
        (Some(text), None) => {
            let time = text.parse::<jiff::Timestamp>();
            time.map_err(|error| format!("dueAt must be a time such as 2030-01-31T09:00:00+01:00: {error}"))?
                .as_millisecond()
        }
        (None, Some(duration)) => now.saturating_add(duration as i64),
        _ => return Err("exactly one of dueAt and durationMs must have a value".to_owned()),
    };
    if time.saturating_sub(now) > millis(Duration::from_millis(RequestWorker::MAX_MILLISECONDS)) {
        return Err("a node may wait for at most 30 days".to_owned());
    }
    Ok(time)
}
