//! The interpreter, and what it has asked for that has not been done yet. All of it can be had again from the ledger.

use std::collections::{HashMap, HashSet, VecDeque};

use anyhow::Context;
use zeroshot_graph::{Action, Interpreter, Name, Outcome, Program};
use zeroshot_protocol::event::{Completion, DeliveryState, Event, Position, PriorOutcome};
use zeroshot_protocol::state::RunState;

use super::cause::Evidence;
use crate::store::{Follower, Journal};

pub struct Course {
    pub program: Program,
    pub actions: VecDeque<Action>,
    pub last_outcome: Option<(Name, Outcome)>,
    pub memory: DeliveryState,
    pub evidence: Evidence,
    interpreter: Interpreter,
    outcomes: usize,
    /// The node of each execution that has no outcome yet.
    unsettled: HashMap<u64, Name>,
}

impl Course {
    /// For a new attempt, at the place that `prior` leads to. What was asked for on the way, earlier attempts did.
    pub fn begin(program: Program, prior: Vec<(u64, Outcome)>, memory: DeliveryState, journal: &mut Journal) -> Self {
        if memory != DeliveryState::default() {
            journal.push(&Event::DeliveryStateSaved(memory.clone()));
        }
        let (mut course, mut actions) = Self::start(program);
        course.memory = memory;
        for (execution, outcome) in prior {
            journal.push(&Event::PriorOutcome(PriorOutcome { execution, node: None, outcome: outcome.clone() }));
            actions = course.settle(execution, outcome);
        }
        course.queue(actions, journal);
        course
    }

    /// For a run that an earlier server left in `state`. Its actions start with those that may not have got through.
    pub async fn recall(program: Program, mut milestones: Follower, state: &RunState) -> anyhow::Result<Self> {
        let (mut course, actions) = Self::start(program);
        course.actions = actions.into();
        let mut unanswered = Vec::new();
        while let Some(page) = milestones.next_page().await? {
            for stored in page {
                match stored.event {
                    Event::PriorOutcome(PriorOutcome { execution, outcome, .. }) => {
                        course.actions = course.settle(execution, outcome).into()
                    }
                    Event::ExecutionStarted(started) => {
                        let is_it = |action: &Action| matches!(action, Action::Start(it) if *it == started);
                        let index = course.actions.iter().position(is_it);
                        course.actions.drain(..=index.context("this release would have run the graph otherwise")?);
                        unanswered.extend(state.execution(started.number).map(|_| Action::Start(started)));
                    }
                    Event::ExecutionEnded { execution, completion } => {
                        let actions = course.complete(execution, completion);
                        course.enqueue(actions);
                    }
                    Event::CheckpointSaved(_) => {
                        let done = course.actions.iter().position(|action| matches!(action, Action::Checkpoint(_)));
                        course.actions.drain(..done.map_or(0, |index| index + 1));
                    }
                    Event::DeliveryStateSaved(memory) => course.memory = memory,
                    _ => {}
                }
            }
        }
        course.actions = unanswered.into_iter().chain(course.actions).collect();
        Ok(course)
    }

    fn start(program: Program) -> (Self, Vec<Action>) {
        let (interpreter, actions) = Interpreter::start(program.clone());
        let (due, last_outcome, memory, evidence, unsettled) = Default::default();
        let mut course =
            Self { program, actions: due, last_outcome, memory, evidence, interpreter, outcomes: 0, unsettled };
        course.note_starts(&actions);
        (course, actions)
    }

    pub fn complete(&mut self, execution: u64, completion: Completion) -> Vec<Action> {
        self.evidence.ended(execution, &completion);
        self.settle(execution, completion.into())
    }

    fn settle(&mut self, execution: u64, outcome: Outcome) -> Vec<Action> {
        self.outcomes += 1;
        self.last_outcome = self.unsettled.remove(&execution).map(|node| (node, outcome.clone()));
        let actions = self.interpreter.settle(execution, outcome);
        self.note_starts(&actions);
        actions
    }

    fn note_starts(&mut self, actions: &[Action]) {
        for action in actions {
            if let Action::Start(execution) = action
                && let Some(task) = self.program.task(&execution.node)
            {
                self.unsettled.insert(execution.number, execution.node.clone());
                self.evidence.started(execution, &task.contract);
            }
        }
    }

    /// A boundary is recorded with the outcome that led to it, so that a run that ends before its checkpoint is taken
    /// still resumes there.
    pub fn queue(&mut self, actions: Vec<Action>, journal: &mut Journal) {
        for action in &actions {
            if let Action::Checkpoint(boundary) = action {
                let (node, loop_iterations) = (boundary.node.to_string(), boundary.loop_iterations.clone());
                journal.push(&Event::BoundaryReached(Position { node, loop_iterations, outcomes: self.outcomes }));
            }
        }
        self.enqueue(actions);
    }

    /// Starts may be waiting for room. A cancellation goes ahead of them, and takes its own start along.
    fn enqueue(&mut self, actions: Vec<Action>) {
        let number_of =
            |action: &Action| if let Action::Cancel { execution, .. } = action { Some(*execution) } else { None };
        let cancelled = HashSet::<u64>::from_iter(actions.iter().filter_map(number_of));
        self.actions.extend(actions);
        if !cancelled.is_empty() {
            self.actions.retain(|action| !matches!(action, Action::Start(it) if cancelled.contains(&it.number)));
            self.actions.make_contiguous().sort_by_key(|action| number_of(action).is_none());
        }
    }
}
