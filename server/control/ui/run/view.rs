//! The view model of a run, built from its events: the stages around its graph, and each execution.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::Context;
use serde_json::Value;
use zeroshot_graph::{Action, Diagram, Execution, Interpreter, Name, Outcome, Role};
use zeroshot_protocol::event::{Completion, Event, RunResult, Stage};
use zeroshot_protocol::spending::Spending;
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::submission::Submission;

use super::receipt::ReceiptEvents;
use super::summary::failure_status;
use crate::runs::diagnostic_message;
use crate::store::{Ledger, RunStatus, Selection, StoredEvent, StoredRun};
use crate::ui::components::{Badge, Status, TimeSpan, Tokens};
use crate::ui::off_runtime;
use crate::web::{ApiError, AppState};

const MAX_MESSAGE_BYTES: usize = 3000;
/// A graph gives its labels no meaning. The templates and delivery use these labels to send work back.
const OBJECTIONS: [&str; 6] = ["rejected", "revise", "stop", "ci_failed", "conflict", "repair_required"];

/// What a run was asked to do.
pub struct Plan {
    pub submission: Arc<Submission>,
    pub diagram: Diagram,
}

impl Plan {
    pub async fn read(app: &AppState, run: &StoredRun) -> Result<Self, ApiError> {
        let stored = app.runs.ledger.submission_of(run).await?;
        off_runtime(move || {
            let submission = stored.parse().context("cannot read the stored submission")?;
            let diagram = Diagram::of(&submission.graph, &submission.initial_input);
            Ok(Self { submission: submission.into(), diagram })
        })
        .await
    }
}

/// A period that the run spent outside its graph.
pub struct Phase {
    pub name: &'static str,
    pub badge: Badge,
    pub span: TimeSpan,
    /// The log's `source` filter that selects the phase's lines.
    pub source: &'static str,
}

pub struct ExecutionView {
    pub execution: Execution,
    pub role: Role,
    pub badge: Badge,
    /// `None` if the execution ran in an earlier attempt.
    pub span: Option<TimeSpan>,
    pub tokens: Tokens,
    /// How many of its requests had to be estimated.
    pub estimates: usize,
    /// A verifier's diagnostic, or the cause of a failure.
    pub message: String,
    pub is_message_cut: bool,
    pub has_signals: bool,
    pub answer: Value,
}

impl ExecutionView {
    /// Distinguishes this execution from the node's other executions in the same round.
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

pub struct RunView {
    pub before: Vec<Phase>,
    pub entries: BTreeMap<u64, ExecutionView>,
    pub saving: Option<Phase>,
    pub receipt: ReceiptEvents,
    roles: HashMap<Name, Role>,
    /// The one execution whose input and answer are kept. Each may be megabytes.
    detailed_execution: Option<u64>,
}

impl RunView {
    pub async fn read(
        ledger: &Ledger,
        run: &StoredRun,
        plan: &Plan,
        detailed_execution: Option<u64>,
    ) -> Result<Self, ApiError> {
        let name = if run.state.stage.is_none() && run.started_at.is_some() { "Preparation" } else { "Queue" };
        let first = Phase { badge: Status::Queued.badge("waiting"), ..Phase::new(name, "@server", run.submitted_at) };
        let roles = plan.diagram.work().map(|(name, role)| (name.clone(), role)).collect();
        let mut view = Self {
            before: vec![first],
            entries: BTreeMap::new(),
            saving: None,
            receipt: ReceiptEvents::default(),
            roles,
            detailed_execution,
        };
        let mut reader = ledger.reader(run.number, Selection::Lifecycle);
        let mut prior = Vec::new();
        while let Some(page) = reader.next_page().await? {
            for StoredEvent { recorded_at, event, .. } in page {
                match event {
                    Event::PriorOutcome(zeroshot_protocol::event::PriorOutcome { execution, outcome, .. }) => {
                        prior.push((execution, outcome))
                    }
                    event => view.apply(event, recorded_at),
                }
            }
        }
        view.show_wait(run);
        if prior.is_empty() {
            return Ok(view);
        }
        let submission = plan.submission.clone();
        off_runtime(move || {
            view.replay_prior(&submission, prior)?;
            Ok(view)
        })
        .await
    }

    fn apply(&mut self, event: Event, time: i64) {
        let done = Status::Succeeded.badge("done");
        match event {
            Event::StageStarted(stage) => {
                self.end_phase(done, time);
                self.before.push(match stage {
                    Stage::Setup => Phase::new("Setup", "@setup", time),
                    Stage::Checkout => Phase::new("Checkout", "@server", time),
                    Stage::Restore => Phase::new("Restore", "@server", time),
                    Stage::Install => Phase::new("Install", "@install", time),
                    Stage::Context => Phase::new("Context", "@server", time),
                    Stage::Startup => Phase::new("Startup", "@startup", time),
                });
            }
            Event::GraphStarted => self.end_phase(done, time),
            Event::ExecutionStarted(execution) => self.begin(execution, Some(TimeSpan { from: time, to: None })),
            Event::TokensUsed { execution, usage } => {
                if let Some(ExecutionView { tokens, .. }) = self.entries.get_mut(&execution) {
                    tokens.reported = Some(tokens.reported.map_or(usage, |total| total.plus(usage)));
                }
            }
            Event::Charged(charge) => {
                if let Some(entry) = self.entries.get_mut(&charge.execution) {
                    entry.tokens.spending = entry.tokens.spending.plus(Spending::of(&charge));
                    entry.estimates += usize::from(charge.is_estimate);
                }
            }
            Event::ExecutionEnded { execution, completion } => self.complete(execution, completion, time),
            Event::ExecutionVoided { execution, .. } => {
                self.end(execution, Status::Stopped.badge("not needed"), time);
            }
            Event::ExecutionInterrupted { execution } => {
                self.end(execution, Status::Stopped.badge("interrupted"), time);
            }
            Event::Ending(result) => {
                self.end_phase(badge_of(&result), time);
                self.saving = Some(Phase::new("Saving", "@server", time));
            }
            Event::Finished(result) => {
                self.end_phase(badge_of(&result), time);
                if let Some(saving) = &mut self.saving {
                    saving.end(done, time);
                }
            }
            other => self.receipt.apply(&other),
        }
    }

    /// Changes the badge of an execution that waits, or needs a slot after that.
    fn show_wait(&mut self, run: &StoredRun) {
        for active in &run.state.active {
            let own_wait = run.state.model_wait(active.number).filter(|wait| !wait.is_retrying).map(WaitingFor::Model);
            let badge = match (own_wait.or(run.state.waiting_for()), run.status()) {
                (Some(WaitingFor::Model(wait)), _) if wait.obstacle.is_budget() => {
                    Status::Waiting.badge("waiting for a budget")
                }
                (Some(WaitingFor::Model(_)), _) => Status::Waiting.badge("waiting for its provider"),
                (Some(waiting), _) => Status::Waiting.badge(format!("waiting for {}", waiting.what())),
                (None, RunStatus::Queued) => Status::Queued.badge("queued"),
                _ => continue,
            };
            // The events were read after `run`, so the execution may have ended meanwhile.
            if let Some(entry) = self.entries.get_mut(&active.number).filter(|entry| entry.badge.status.is_unfinished())
            {
                entry.badge = badge;
            }
        }
    }

    /// The execution that chose the workflow, once it has ended.
    pub fn conductor(&self) -> Option<&ExecutionView> {
        self.entries.values().rfind(|entry| entry.role == Role::Conductor && !entry.badge.status.is_unfinished())
    }

    /// The verdicts on the files as they are: those since the last step, in order.
    pub fn latest_reviews(&self) -> Vec<&ExecutionView> {
        let since_last_step = self.entries.values().rev().take_while(|entry| entry.role != Role::Step);
        let mut reviews = Vec::from_iter(since_last_step.filter(|entry| entry.role == Role::Verifier));
        reviews.reverse();
        reviews
    }

    /// The ledger has only the outcomes of earlier attempts' executions, so the interpreter replays them to find the
    /// executions themselves.
    fn replay_prior(&mut self, submission: &Submission, prior: Vec<(u64, Outcome)>) -> anyhow::Result<()> {
        let program = zeroshot_graph::admit(&submission.graph, &submission.initial_input, &submission.runtime)?;
        let (mut interpreter, mut actions) = Interpreter::start(program);
        let mut unsettled = HashMap::new();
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

    fn begin(&mut self, mut execution: Execution, span: Option<TimeSpan>) {
        if self.detailed_execution != Some(execution.number) {
            execution.input = Value::Null;
        }
        let role = self.roles.get(&execution.node).copied().unwrap_or(Role::Step);
        if role == Role::Step && span.is_some() {
            self.receipt.note_step();
        }
        let entry = ExecutionView {
            execution,
            role,
            badge: Status::Running.badge("running"),
            span,
            tokens: Tokens::default(),
            estimates: 0,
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
            Completion::Failure { error, cause } => (Status::Failed.badge(error), cause, Value::Null),
            Completion::Answer(answer) if is_step => (Status::Succeeded.badge("done"), String::new(), answer),
            Completion::Answer(answer) => {
                let diagnostic = Some(&answer["diagnostic"]).filter(|diagnostic| !diagnostic.is_null());
                (verdict(&answer["signals"]), diagnostic.map(diagnostic_message).unwrap_or_default(), answer)
            }
        };
        let is_kept = self.detailed_execution == Some(number);
        if let Some(entry) = self.end(number, badge, time) {
            entry.is_message_cut = !is_kept && message.len() > MAX_MESSAGE_BYTES;
            let end = if entry.is_message_cut { message.floor_char_boundary(MAX_MESSAGE_BYTES) } else { message.len() };
            entry.message = message[..end].to_owned();
            entry.has_signals = answer["signals"].as_object().is_some_and(|signals| !signals.is_empty());
            entry.answer = if is_kept { answer } else { Value::Null };
        }
    }

    fn end(&mut self, number: u64, badge: Badge, time: i64) -> Option<&mut ExecutionView> {
        let entry = self.entries.get_mut(&number)?;
        entry.badge = badge;
        if let Some(span) = &mut entry.span {
            span.to = Some(time);
        }
        Some(entry)
    }

    fn end_phase(&mut self, badge: Badge, time: i64) {
        if let Some(phase) = self.before.last_mut() {
            phase.end(badge, time);
        }
    }
}

impl Phase {
    fn new(name: &'static str, source: &'static str, from: i64) -> Self {
        Self { name, badge: Status::Running.badge("running"), span: TimeSpan { from, to: None }, source }
    }

    fn end(&mut self, badge: Badge, time: i64) {
        if self.span.to.is_none() {
            self.badge = badge;
            self.span.to = Some(time);
        }
    }
}

fn badge_of(result: &RunResult) -> Badge {
    let status = if let RunResult::Failed(failure) = result { failure_status(failure) } else { Status::Succeeded };
    status.badge(status.name())
}

fn verdict(signals: &Value) -> Badge {
    let labels = Vec::from_iter(signals.as_object().into_iter().flatten().filter_map(|(_, label)| label.as_str()));
    let status =
        if labels.iter().any(|label| OBJECTIONS.contains(label)) { Status::Objected } else { Status::Succeeded };
    status.badge(if labels.is_empty() { "done".to_owned() } else { labels.join(", ") })
}
