//! An admitted graph with its input: the only thing that the interpreter runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::MAX_CONCURRENCY;
use crate::admission::delivery::{GitWorker, destination};
use crate::admission::requests::{RequestWorker, Rule};
use crate::data::Data;
use crate::interpreter::Execution;
use crate::name::Name;
use crate::outline::{NodeId, Outline, ROOT};
use crate::plan::RuntimePlan;
use crate::syntax::Edition;
use crate::task::{CONDUCTOR_WORKER, Contract, Task};

const DEFAULT_CONCURRENCY: u64 = 64;

#[derive(Clone, Debug)]
pub struct Program(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    outline: Outline,
    concurrency: usize,
    initial_state: Data,
    iterations: Iterations,
    comment_destination: Option<[Value; 2]>,
}

/// How often each loop may run, after any limits in the input have been applied.
pub(crate) type Iterations = BTreeMap<NodeId, u64>;

impl Program {
    pub(crate) fn new(
        outline: Outline,
        edition: Edition,
        plan: &RuntimePlan,
        input: &Value,
        iterations: Iterations,
    ) -> Self {
        let usual = if edition == Edition::First { MAX_CONCURRENCY } else { DEFAULT_CONCURRENCY };
        let concurrency = plan.max_concurrency.unwrap_or(usual).min(MAX_CONCURRENCY) as usize;
        let mut state = input.clone();
        if let Some(root) = outline[ROOT].group() {
            root.state.pad(&mut state);
        }
        let comment_destination = outline.executables().find_map(|(_, node)| destination(node, input));
        Self(Arc::new(Parts { outline, concurrency, initial_state: state.into(), iterations, comment_destination }))
    }

    /// What the executable node of that name asks for.
    pub fn task(&self, node: &Name) -> Option<&Task> {
        let outline = self.outline();
        Some(&outline[outline.find(node)?].executable()?.task)
    }

    /// `None` unless the server answers the node itself.
    pub fn request_worker(&self, node: &Name) -> Option<RequestWorker> {
        RequestWorker::named(self.worker(node)?)
    }

    /// Whether the node asks if the change touches a critical path.
    pub fn asks_for_critical_paths(&self, node: &Name) -> bool {
        self.request_worker(node) == Some(RequestWorker::Rule(Rule::Critical))
    }

    /// Whether the node is a conductor or a rule, whose answer only chooses a route.
    pub fn only_routes(&self, node: &Name) -> bool {
        self.worker(node) == Some(CONDUCTOR_WORKER) || matches!(self.request_worker(node), Some(RequestWorker::Rule(_)))
    }

    fn worker(&self, node: &Name) -> Option<&str> {
        let outline = self.outline();
        Some(&outline[outline.find(node)?].executable()?.worker.0)
    }

    /// Whether the node judges the work of steps. In a graph without steps, the verifiers do the work themselves.
    pub fn is_review(&self, task: &Task) -> bool {
        let is_step = |task: &Task| matches!(task.contract, Contract::Step { .. });
        !is_step(task) && self.outline().executables().any(|(_, node)| is_step(&node.task))
    }

    /// Whether the node is an agent whose edits become part of the change.
    pub fn is_work(&self, node: &Name) -> bool {
        self.agent_task(node).is_some_and(|task| !self.is_review(task))
    }

    /// Whether the node is an agent that reviews the change.
    pub fn is_reviewer(&self, node: &Name) -> bool {
        self.agent_task(node).is_some_and(|task| self.is_review(task)) && !self.only_routes(node)
    }

    /// Whether the node reviews the change, decides how it is reviewed, or delivers it through Git.
    pub fn is_judgement(&self, node: &Name) -> bool {
        let is_delivery = self.git_delivery().is_some_and(|(delivery, _)| delivery == node);
        is_delivery || self.is_reviewer(node) || self.asks_for_critical_paths(node)
    }

    /// Whether the execution is work that may be followed by a judgement or a success, with no other work between.
    pub fn may_be_judged_next(&self, execution: &Execution) -> bool {
        let id = self.outline().find(&execution.node).filter(|_| self.is_work(&execution.node));
        id.is_some_and(|id| self.may_be_judged_after(id, &execution.loop_iterations))
    }

    fn agent_task(&self, node: &Name) -> Option<&Task> {
        self.task(node).filter(|task| task.instructions.is_some() && self.request_worker(node).is_none())
    }

    /// The node that delivers through Git, if there is one, and its worker.
    pub fn git_delivery(&self) -> Option<(&Name, &str)> {
        let (id, node) = self.outline().executables().find(|(_, node)| GitWorker::named(&node.worker.0).is_some())?;
        Some((self.outline()[id].name(), &node.worker.0))
    }

    /// The `url` and `reviewScope` of the node that posts a comment, if there is one.
    pub fn comment_destination(&self) -> Option<&[Value; 2]> {
        self.0.comment_destination.as_ref()
    }

    /// How many executions may run at once. The interpreter ignores this limit, so that a replay does not depend on it.
    pub fn concurrency(&self) -> usize {
        self.0.concurrency
    }

    pub(crate) fn outline(&self) -> &Outline {
        &self.0.outline
    }

    pub(crate) fn initial_state(&self) -> &Data {
        &self.0.initial_state
    }

    pub(crate) fn max_iterations(&self, id: NodeId) -> u64 {
        self.0.iterations[&id]
    }
}
