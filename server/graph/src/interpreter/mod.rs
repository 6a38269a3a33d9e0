//! Runs a program: outcomes in, actions out.
//!
//! The interpreter holds one [`Branch`] for each path of execution in progress. An outcome wakes one branch,
//! which steps through the graph until it waits again, so the cost of an outcome does not grow with the run.

mod action;
mod branch;
mod controls;
mod fork;
mod scope;
mod step;

use std::collections::BTreeMap;

use serde_json::Value;

pub use self::action::{Action, Boundary, CancelReason, Ending, Execution, NodeError, Outcome};
use self::branch::{Attempt, Branch, BranchId, Waiting};
use self::controls::View;
use self::step::Step;
use crate::data::Data;
use crate::outline::{NodeId, ROOT};
use crate::program::Program;
use crate::{MAX_VALUE_BYTES, MAX_VALUE_DEPTH};

/// Admission bounds executions, but groups that start none can still multiply without limit.
const MAX_STEPS_PER_BATCH: usize = 1 << 21;

/// Bounds the inputs that start together, since each item of a map gets its own copy of what it reads.
const MAX_BATCH_BYTES: usize = 256 << 20;

const MAIN: BranchId = 0;

/// Why the graph cannot go on.
struct Broken(String);

/// The same outcomes in the same order give the same actions, so a run can be replayed from its history.
pub struct Interpreter {
    program: Program,
    branches: BTreeMap<BranchId, Branch>,
    last_branch: BranchId,
    running: BTreeMap<u64, BranchId>,
    last_execution: u64,
    node_visits: u64,
    loop_iterations: u64,
    instances: BTreeMap<(NodeId, Vec<u64>), u64>,
    /// The steps that are due, last first. That makes nodes start in the order of the text.
    pending_steps: Vec<(BranchId, Step)>,
    batch: Batch,
}

/// The effects of the current outcome so far.
#[derive(Default)]
struct Batch {
    cancelled: Vec<Action>,
    boundary: Option<Boundary>,
    starting: Vec<BranchId>,
    ending: Option<Ending>,
}

impl Interpreter {
    pub fn start(program: Program) -> (Self, Vec<Action>) {
        let mut interpreter = Self {
            branches: BTreeMap::from([(MAIN, Branch::root(program.initial_state().clone()))]),
            program,
            last_branch: MAIN,
            running: BTreeMap::new(),
            last_execution: 0,
            node_visits: 0,
            loop_iterations: 0,
            instances: BTreeMap::new(),
            pending_steps: Vec::new(),
            batch: Batch::default(),
        };
        let actions = interpreter.advance(MAIN, Step::Enter(ROOT));
        (interpreter, actions)
    }

    /// Takes an execution's outcome. The outcome of a cancelled execution gives no actions.
    pub fn settle(&mut self, execution: u64, outcome: Outcome) -> Vec<Action> {
        match self.running.remove(&execution) {
            Some(branch) => self.advance(branch, Step::Settle(outcome)),
            None => Vec::new(),
        }
    }

    fn advance(&mut self, branch: BranchId, step: Step) -> Vec<Action> {
        self.pending_steps.push((branch, step));
        if let Err(Broken(cause)) = self.run_pending_steps().and_then(|()| self.measure_inputs()) {
            self.abandon();
            self.batch.ending = Some(Ending::Broken { cause });
        }
        let Batch { cancelled: mut actions, boundary, starting, ending } = std::mem::take(&mut self.batch);
        if let Some(ending) = ending {
            actions.push(Action::Finish(ending));
        } else {
            if let Some(boundary) = boundary {
                actions.push(Action::Checkpoint(boundary));
            }
            actions.extend(starting.into_iter().filter_map(|id| self.launch(id)).map(Action::Start));
        }
        actions
    }

    fn run_pending_steps(&mut self) -> Result<(), Broken> {
        let program = self.program.clone();
        for _ in 0..MAX_STEPS_PER_BATCH {
            let Some((branch, step)) = self.pending_steps.pop() else { return Ok(()) };
            self.run_step(&program, branch, step)?;
        }
        Err(Broken(format!("the graph took {MAX_STEPS_PER_BATCH} steps without waiting for any node")))
    }

    fn measure_inputs(&self) -> Result<(), Broken> {
        let mut bytes = 0;
        for branch in self.batch.starting.iter().filter_map(|id| self.branches.get(id)) {
            let Some(Waiting::Execution(attempt)) = &branch.waiting else { continue };
            let name = self.program.outline()[attempt.node].name();
            bytes += measure(&attempt.input, || format!("the input of node {name}"))?;
            if bytes > MAX_BATCH_BYTES {
                let limit = MAX_BATCH_BYTES >> 20;
                return Err(Broken(format!("the inputs that start with that of {name} exceed {limit} MiB in all")));
            }
        }
        Ok(())
    }

    /// Turns a branch's attempt into an execution, unless the branch has lost a race in this very batch.
    fn launch(&mut self, id: BranchId) -> Option<Execution> {
        let branch = self.branches.get_mut(&id)?;
        let Some(Waiting::Execution(Attempt { node, attempt, input, number })) = &mut branch.waiting else {
            return None;
        };
        self.last_execution += 1;
        *number = Some(self.last_execution);
        self.running.insert(self.last_execution, id);
        let next_instance = self.instances.len() as u64 + 1;
        Some(Execution {
            number: self.last_execution,
            node: self.program.outline()[*node].name().clone(),
            instance: *self.instances.entry((*node, branch.map_indices.clone())).or_insert(next_instance),
            map_indices: branch.map_indices.clone(),
            loop_iterations: branch.loop_iterations.clone(),
            attempt: *attempt,
            input: Value::from(&*input),
        })
    }

    /// Drops every branch of a graph that cannot go on.
    fn abandon(&mut self) {
        self.pending_steps.clear();
        let branches = std::mem::take(&mut self.branches);
        for (execution, id) in std::mem::take(&mut self.running) {
            let is_item = branches.get(&id).is_some_and(|branch| !branch.map_indices.is_empty());
            let reason = if is_item { CancelReason::MapTerminal } else { CancelReason::ParallelJoin };
            self.batch.cancelled.push(Action::Cancel { execution, reason });
        }
    }

    fn view<'a>(&'a self, branch: &'a Branch) -> View<'a> {
        let ancestors = std::iter::successors(Some(branch), |branch| self.branches.get(&branch.origin?.0));
        View { outline: self.program.outline(), layers: ancestors.map(|branch| &branch.results).collect() }
    }
}

/// The size of a payload as JSON, which must be within the limit.
fn measure(payload: &Data, what: impl FnOnce() -> String) -> Result<usize, Broken> {
    let limit = MAX_VALUE_BYTES >> 20;
    match payload.json_bytes(MAX_VALUE_BYTES) {
        Some(bytes) if payload.nests_within(MAX_VALUE_DEPTH) => Ok(bytes),
        Some(_) => Err(Broken(format!("{} is nested more than {MAX_VALUE_DEPTH} levels deep", what()))),
        None => Err(Broken(format!("{} exceeds {limit} MiB as JSON", what()))),
    }
}
