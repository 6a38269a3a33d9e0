//! What happened in a run, gathered from its events: the stages around its graph, and each execution.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use zeroshot_graph::{Action, Diagram, Execution, Interpreter, Name, Outcome, Role};
use zeroshot_protocol::event::{Completion, Event, RunResult, Stage};
use zeroshot_protocol::submission::Submission;

use super::heading::mark_of;
use crate::runs::supervisor::diagnostic_message;
use crate::store::{Ledger, Selection, StoredEvent, StoredRun};
use crate::ui::off_runtime;
use crate::ui::parts::{Badge, Lapse, Mark, Tokens};
use crate::web::{ApiError, AppState};

const MAX_MESSAGE_BYTES: usize = 3000;
/// A graph gives its labels no meaning. These are the ones by which the templates and delivery send work back.
const OBJECTIONS: [&str; 6] = ["rejected", "revise", "stop", "ci_failed", "conflict", "repair_required"];

/// What a run was asked to do.
pub struct Plan {
    pub submission: Arc<Submission>,
    pub figure: Diagram,
}

impl Plan {
    pub async fn read(app: &AppState, run: &StoredRun) -> Result<Self, ApiError> {
        let stored = app.runs.ledger.submission_of(run).await?;
        off_runtime(move || {
            let submission = stored.parse().context("cannot read the stored submission")?;
            let figure = Diagram::of(&submission.graph, &submission.initial_input);
            Ok(Self { submission: submission.into(), figure })
        })
        .await
    }
}

/// A time that the run spent outside its graph.
pub struct Phase {
    pub name: &'static str,
    pub badge: Badge,
    pub lapse: Lapse,
    /// Whose lines of the log are its own.
    pub source: &'static str,
}

pub struct Entry {
    pub execution: Execution,
    pub role: Role,
    pub badge: Badge,
    /// Nothing, if an earlier attempt carried it out.
    pub lapse: Option<Lapse>,
    pub tokens: Tokens,
    /// A verifier's diagnostic, or the cause of a failure.
    pub message: String,
    pub is_message_cut: bool,
    pub has_signals: bool,
    pub answer: Value,
}

impl Entry {
    /// Tells it from the node's other executions in the same round.
    pub fn name(&self) -> String {
        let Execution { node, map_indices, attempt, .. } = &self.execution;
        let items: String = map_indices.iter().map(|index| format!(" [{index}]")).collect();
        if *attempt > 1 { format!("{node}{items}, try {attempt}") } else { format!("{node}{items}") }
    }

    pub fn round(&self) -> String {
        round_name(&self.execution.loop_iterations)
    }
}

/// Such as `2`, or `2.1` for a loop in a loop.
pub fn round_name(iterations: &[u64]) -> String {
    Vec::from_iter(iterations.iter().map(u64::to_string)).join(".")
}

pub struct Story {
    pub before: Vec<Phase>,
    pub entries: BTreeMap<u64, Entry>,
    pub saving: Option<Phase>,
    roles: HashMap<Name, Role>,
    /// The one execution whose input and answer are kept. Each may be megabytes.
    in_full: Option<u64>,
}

impl Story {
    pub async fn read(ledger: &Ledger, run: &StoredRun, plan: &Plan, in_full: Option<u64>) -> Result<Self, ApiError> {
        let name = if run.state.stage.is_none() && run.started_at.is_some() { "Preparation" } else { "Queue" };
        let first = Phase { badge: Mark::Waiting.saying("waiting"), ..Phase::new(name, "@server", run.submitted_at) };
        let roles = plan.figure.work().map(|(name, role)| (name.clone(), role)).collect();
        let mut story = Self { before: vec![first], entries: BTreeMap::new(), saving: None, roles, in_full };
        let (mut reader, mut prior) = (ledger.reader(run.number, Selection::Lifecycle), Vec::new());
        while let Some(page) = reader.next_page().await? {
            for StoredEvent { recorded_at, event, .. } in page {
                match event {
                    Event::PriorOutcome(zeroshot_protocol::event::PriorOutcome { execution, outcome, .. }) => {
                        prior.push((execution, outcome))
                    }
                    event => story.take(event, recorded_at),
                }
            }
        }
        if prior.is_empty() {
            return Ok(story);
        }
        let submission = plan.submission.clone();
        off_runtime(move || Ok(story.take_over(&submission, prior).map(|()| story)?)).await
    }

    fn take(&mut self, event: Event, time: i64) {
        let done = Mark::Succeeded.saying("done");
        match event {
            Event::StageStarted(stage) => {
                self.end_phase(done, time);
                self.before.push(match stage {
                    Stage::Setup => Phase::new("Setup", "@setup", time),
                    Stage::Checkout => Phase::new("Checkout", "@server", time),
                    Stage::Restore => Phase::new("Restore", "@server", time),
                    Stage::Context => Phase::new("Context", "@server", time),
                    Stage::Startup => Phase::new("Startup", "@startup", time),
                });
            }
            Event::GraphStarted => self.end_phase(done, time),
            Event::ExecutionStarted(execution) => self.begin(execution, Some(Lapse { from: time, to: None })),
            Event::TokensUsed { execution, usage } => {
                if let Some(Entry { tokens: Tokens(total), .. }) = self.entries.get_mut(&execution) {
                    *total = Some(total.map_or(usage, |total| total.plus(usage)));
                }
            }
            Event::ExecutionEnded { execution, completion } => self.complete(execution, completion, time),
            Event::ExecutionVoided { execution, .. } => {
                self.end(execution, Mark::Stopped.saying("not needed"), time);
            }
            Event::ExecutionInterrupted { execution } => {
                self.end(execution, Mark::Stopped.saying("interrupted"), time);
            }
            Event::Ending(result) => {
                self.end_phase(badge_of(&result), time);
                self.saving = Some(Phase::new("Saving", "@server", time));
            }
            Event::Finished(result) => {
                self.end_phase(badge_of(&result), time);
                self.saving.iter_mut().for_each(|saving| saving.end(done.clone(), time));
            }
            _ => {}
        }
    }

    /// The ledger has only the outcomes of what earlier attempts did. The interpreter knows what they were of.
    fn take_over(&mut self, submission: &Submission, prior: Vec<(u64, Outcome)>) -> anyhow::Result<()> {
        let program = zeroshot_graph::admit(&submission.graph, &submission.initial_input, &submission.runtime)?;
        let ((mut interpreter, mut actions), mut unsettled) = (Interpreter::start(program), HashMap::new());
        for (number, outcome) in prior {
            for action in actions {
                if let Action::Start(execution) = action {
                    unsettled.insert(execution.number, execution);
                }
            }
            actions = interpreter.settle(number, outcome.clone());
            self.begin(unsettled.remove(&number).context("an outcome has no execution")?, None);
            let completion = match outcome {
                Outcome::Answer(answer) => Completion::Answer(answer),
                Outcome::Error(error) => Completion::Failure { error, cause: String::new() },
            };
            self.complete(number, completion, 0);
        }
        Ok(())
    }

    fn begin(&mut self, mut execution: Execution, lapse: Option<Lapse>) {
        if self.in_full != Some(execution.number) {
            execution.input = Value::Null;
        }
        let (role, badge) =
            (self.roles.get(&execution.node).copied().unwrap_or(Role::Step), Mark::Running.saying("running"));
        let entry = Entry {
            execution,
            role,
            badge,
            lapse,
            tokens: Tokens(None),
            message: String::new(),
            is_message_cut: false,
            has_signals: false,
            answer: Value::Null,
        };
        self.entries.insert(entry.execution.number, entry);
    }

    fn complete(&mut self, number: u64, completion: Completion, time: i64) {
        let is_step = self.entries.get(&number).is_none_or(|entry| entry.role == Role::Step);
        let (badge, message, answer) = match completion {
            Completion::Failure { error, cause } => (Mark::Failed.saying(error), cause, Value::Null),
            Completion::Answer(answer) if is_step => (Mark::Succeeded.saying("done"), String::new(), answer),
            Completion::Answer(answer) => {
                let diagnostic = Some(&answer["diagnostic"]).filter(|diagnostic| !diagnostic.is_null());
                (verdict(&answer["signals"]), diagnostic.map(diagnostic_message).unwrap_or_default(), answer)
            }
        };
        let is_kept = self.in_full == Some(number);
        if let Some(entry) = self.end(number, badge, time) {
            entry.is_message_cut = !is_kept && message.len() > MAX_MESSAGE_BYTES;
            let end = if entry.is_message_cut { message.floor_char_boundary(MAX_MESSAGE_BYTES) } else { message.len() };
            entry.message = message[..end].to_owned();
            entry.has_signals = answer["signals"].as_object().is_some_and(|signals| !signals.is_empty());
            entry.answer = if is_kept { answer } else { Value::Null };
        }
    }

    fn end(&mut self, number: u64, badge: Badge, time: i64) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(&number)?;
        (entry.badge, entry.lapse) = (badge, entry.lapse.map(|lapse| Lapse { to: Some(time), ..lapse }));
        Some(entry)
    }

    fn end_phase(&mut self, badge: Badge, time: i64) {
        self.before.last_mut().into_iter().for_each(|phase| phase.end(badge.clone(), time));
    }
}

impl Phase {
    fn new(name: &'static str, source: &'static str, from: i64) -> Self {
        Self { name, badge: Mark::Running.saying("running"), lapse: Lapse { from, to: None }, source }
    }

    fn end(&mut self, badge: Badge, time: i64) {
        if self.lapse.to.is_none() {
            (self.badge, self.lapse.to) = (badge, Some(time));
        }
    }
}

fn badge_of(result: &RunResult) -> Badge {
    let mark = if let RunResult::Failed(failure) = result { mark_of(failure) } else { Mark::Succeeded };
    mark.saying(mark.name())
}

fn verdict(signals: &Value) -> Badge {
    let labels = Vec::from_iter(signals.as_object().into_iter().flatten().filter_map(|(_, label)| label.as_str()));
    let mark = if labels.iter().any(|label| OBJECTIONS.contains(label)) { Mark::Objected } else { Mark::Succeeded };
    mark.saying(if labels.is_empty() { "done".to_owned() } else { labels.join(", ") })
}
