//! The interpreter, and the actions that it has asked for and that are not done yet.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::{Context, bail, ensure};
use zeroshot_graph::{Action, Execution, Interpreter, Name, Outcome, Program};
use zeroshot_protocol::checks::CheckResult;
use zeroshot_protocol::event::{Completion, DeliveryState, Event, Level, Position, PriorOutcome, Publication};
use zeroshot_protocol::hold::Hold;
use zeroshot_protocol::intervention::{self, Intervention, Steer};
use zeroshot_protocol::project::ProjectFile;
use zeroshot_protocol::spending::Budget;
use zeroshot_protocol::steers::Steers;

use super::checks::Evidence;
use super::delivery::has_delivered;
use super::failure_summary::FailureSummary;
use super::interventions::describe;

const REPLAY_DIFFERS: &str = "this release would have run the graph otherwise";

/// What an attempt takes over from the one before. The default is a new run's.
#[derive(Default)]
pub struct Inheritance {
    /// For the log's first line.
    pub notice: Option<String>,
    pub budget: Budget,
    pub prior: Vec<PriorOutcome>,
    pub delivery_state: DeliveryState,
    pub project: Option<ProjectFile>,
    pub check_results: Vec<CheckResult>,
    pub published: Vec<Publication>,
    pub steers: Vec<Steer>,
    /// The note or the follow-up with which it starts.
    pub intervention: Option<Intervention>,
}

pub struct GraphProgress {
    pub(super) program: Program,
    pub(super) actions: VecDeque<Action>,
    pub(super) last_outcome: Option<(Name, Outcome)>,
    /// The latest execution of the graph's Git delivery.
    pub(super) delivery: Option<Execution>,
    /// How often people have decided on that execution's change.
    pub(super) decisions: u32,
    pub(super) delivery_state: DeliveryState,
    pub(super) repository_project: ProjectFile,
    admin_project: ProjectFile,
    pub(super) evidence: Evidence,
    pub(super) steers: Steers,
    pub(super) failure_summary: FailureSummary,
    interpreter: Interpreter,
    pub(super) outcomes: usize,
    /// The node of each execution that has no outcome yet.
    unsettled: HashMap<u64, Name>,
    /// The executions that a worker has been told to start, and that have no outcome yet.
    pub(super) started: HashMap<u64, Execution>,
    /// During a replay, the executions that have started and have no answer.
    unanswered: Vec<Execution>,
}

impl GraphProgress {
    /// At the graph's beginning. [`Self::replay`] brings it to where a stored run is.
    pub fn new(program: Program) -> Self {
        let (interpreter, actions) = Interpreter::start(program.clone());
        let mut progress = Self {
            program,
            actions: VecDeque::new(),
            last_outcome: None,
            delivery: None,
            decisions: 0,
            delivery_state: DeliveryState::default(),
            repository_project: ProjectFile::default(),
            admin_project: ProjectFile::default(),
            evidence: Evidence::default(),
            steers: Steers::default(),
            failure_summary: FailureSummary::default(),
            interpreter,
            outcomes: 0,
            unsettled: HashMap::new(),
            started: HashMap::new(),
            unanswered: Vec::new(),
        };
        progress.note_planned_starts(&actions);
        progress.actions = actions.into();
        progress
    }

    /// The first events of an attempt. Fails if the outcomes that it takes over do not fit the graph.
    pub fn first_events(program: Program, inheritance: Inheritance) -> anyhow::Result<Vec<Event>> {
        let Inheritance {
            budget, prior, delivery_state, project, check_results, published, steers, intervention, ..
        } = inheritance;
        let mut events = Vec::from_iter(project.map(Event::ProjectRead));
        events.extend((budget != Budget::default()).then_some(Event::Budgeted(budget)));
        events.extend(check_results.into_iter().map(Event::PriorCheck));
        events.extend(published.into_iter().map(Event::Published));
        events.extend(steers.into_iter().map(Event::PriorSteer));
        if let Some(intervention) = intervention {
            events.extend([Event::log(Level::Info, describe(&intervention)), Event::Intervened(intervention)]);
        }
        if delivery_state != DeliveryState::default() {
            events.push(Event::DeliveryStateSaved(Box::new(delivery_state)));
        }
        let mut progress = Self::new(program);
        // An attempt that starts inside a par or a map has the position of that group.
        let mut boundary = progress.boundaries_in(&progress.actions).pop();
        for outcome in prior {
            progress.replay_prior(outcome.clone())?;
            events.push(Event::PriorOutcome(outcome));
            boundary = progress.boundaries_in(&progress.actions).pop().or(boundary);
        }
        events.extend(boundary);
        Ok(events)
    }

    /// Takes a stored run's events in order. Call [`Self::finish_replay`] after the last.
    pub fn replay(&mut self, event: Event) -> anyhow::Result<()> {
        self.steers.apply(&event);
        self.evidence.apply(&event);
        match event {
            Event::PriorOutcome(prior) => self.replay_prior(prior)?,
            Event::ExecutionStarted(started) => {
                let is_its_start = |action: &Action| matches!(action, Action::Start(it) if *it == started);
                let index = self.actions.iter().position(is_its_start).context(REPLAY_DIFFERS)?;
                self.actions.drain(..=index);
                self.note_start(&started);
                self.unanswered.push(started);
            }
            Event::ExecutionEnded { execution, completion } => {
                self.mark_answered(execution);
                self.complete(execution, completion);
            }
            Event::ExecutionVoided { execution, .. } | Event::ExecutionInterrupted { execution } => {
                self.mark_answered(execution);
            }
            // From then on, the state of the wait says what to send.
            Event::Waiting(wait) => self.mark_answered(wait.execution),
            Event::Held(Hold { execution: Some(execution), .. }) => self.mark_answered(execution),
            Event::Intervened(Intervention { action: intervention::Action::Decide { .. }, .. }) => {
                self.decisions += 1;
                self.unanswered.extend(self.delivery.clone());
            }
            Event::ProjectRead(file) => self.repository_project = file,
            Event::AdminProjectRead(file) => self.admin_project = file,
            Event::CheckpointSaved(_) => {
                if let Some(index) = self.actions.iter().position(|action| matches!(action, Action::Checkpoint(_))) {
                    self.actions.drain(..=index);
                }
            }
            Event::DeliveryStateSaved(state) => self.delivery_state = *state,
            _ => {}
        }
        Ok(())
    }

    /// Queues again the starts that have no answer, since the worker may not have heard of them.
    pub fn finish_replay(&mut self) {
        while let Some(execution) = self.unanswered.pop() {
            self.actions.push_front(Action::Start(execution));
        }
    }

    pub(super) fn project(&self) -> ProjectFile {
        ProjectFile::combine(&self.admin_project, &self.repository_project)
    }

    /// Each file's patterns by themselves, so that an exception in the repository's takes nothing from the admin's.
    pub(super) fn critical_patterns(&self) -> Vec<Vec<String>> {
        let lists = [&self.admin_project, &self.repository_project].map(|file| &file.review.critical);
        lists.into_iter().filter(|patterns| !patterns.is_empty()).cloned().collect()
    }

    /// For an execution that a worker is first told to start.
    pub(super) fn note_start(&mut self, execution: &Execution) {
        self.started.insert(execution.number, execution.clone());
        if self.program.is_work(&execution.node) {
            self.evidence.note_work();
        }
    }

    /// Queues the delivery that a person has decided on.
    pub(super) fn deliver_again(&mut self) {
        self.decisions += 1;
        if let Some(delivery) = self.delivery.clone() {
            self.actions.push_front(Action::Start(delivery));
        }
    }

    fn mark_answered(&mut self, number: u64) {
        self.unanswered.retain(|execution| execution.number != number);
    }

    /// Earlier attempts have done whatever the interpreter asks for on the way to the last prior outcome, except for
    /// the starts that have no outcome.
    fn replay_prior(&mut self, prior: PriorOutcome) -> anyhow::Result<()> {
        let PriorOutcome { execution, node, outcome } = prior;
        let Some(expected) = self.unsettled.get(&execution) else {
            bail!("{REPLAY_DIFFERS}: it has no execution {execution} at that point");
        };
        if let Some(node) = node {
            ensure!(node == *expected, "{REPLAY_DIFFERS}: execution {execution} was {node}, and would be {expected}");
        }
        self.actions.retain(|action| matches!(action, Action::Start(it) if it.number != execution));
        let actions = self.settle(execution, outcome);
        self.enqueue(actions);
        Ok(())
    }

    /// Returns the boundaries that the outcome leads to. They are recorded with it, so that a run that ends before
    /// their checkpoints are taken still resumes there.
    pub(super) fn complete(&mut self, execution: u64, completion: Completion) -> Vec<Event> {
        self.failure_summary.ended(execution, &completion);
        if matches!(completion, Completion::Failure { .. }) {
            self.steers.note_failure(execution);
        }
        let actions = self.settle(execution, completion.into());
        let boundaries = self.boundaries_in(&actions);
        self.enqueue(actions);
        boundaries
    }

    fn settle(&mut self, execution: u64, outcome: Outcome) -> Vec<Action> {
        self.outcomes += 1;
        self.started.remove(&execution);
        self.last_outcome = self.unsettled.remove(&execution).map(|node| (node, outcome.clone()));
        self.note_last_outcome();
        let actions = self.interpreter.settle(execution, outcome);
        self.note_planned_starts(&actions);
        actions
    }

    fn note_last_outcome(&mut self) {
        let Some((node, outcome)) = &self.last_outcome else { return };
        let is_delivery = self.delivery.as_ref().is_some_and(|delivery| delivery.node == *node);
        if self.program.is_work(node) {
            self.evidence.note_work();
        } else if is_delivery && !has_delivered(&self.program, outcome) {
            self.evidence.note_failed_delivery();
        } else if self.program.is_reviewer(node) {
            self.evidence.note_review(node, outcome);
        }
    }

    fn note_planned_starts(&mut self, actions: &[Action]) {
        for action in actions {
            if let Action::Start(execution) = action
                && let Some(task) = self.program.task(&execution.node)
            {
                self.unsettled.insert(execution.number, execution.node.clone());
                // Neither explains a failure: the graph goes on without a conductor, and a rule repeats what is known.
                if !self.program.only_routes(&execution.node) {
                    self.failure_summary.started(execution, &task.contract);
                }
                if self.program.git_delivery().is_some_and(|(node, _)| *node == execution.node) {
                    self.delivery = Some(execution.clone());
                    self.decisions = 0;
                }
            }
        }
    }

    fn boundaries_in<'a>(&self, actions: impl IntoIterator<Item = &'a Action>) -> Vec<Event> {
        let mut events = Vec::new();
        for action in actions {
            if let Action::Checkpoint(boundary) = action {
                events.push(Event::BoundaryReached(Position {
                    node: boundary.node.to_string(),
                    loop_iterations: boundary.loop_iterations.clone(),
                    outcomes: self.outcomes,
                }));
            }
        }
        events
    }

    /// Starts may be waiting for room under the concurrency limit. A cancellation goes ahead of them, and removes the
    /// start of its own execution.
    fn enqueue(&mut self, actions: Vec<Action>) {
        let mut cancelled = HashSet::new();
        for action in &actions {
            if let Action::Cancel { execution, .. } = action {
                cancelled.insert(*execution);
                self.started.remove(execution);
            }
        }
        self.actions.extend(actions);
        if !cancelled.is_empty() {
            self.actions.retain(|action| !matches!(action, Action::Start(it) if cancelled.contains(&it.number)));
            self.actions.make_contiguous().sort_by_key(|action| !matches!(action, Action::Cancel { .. }));
        }
    }
}
