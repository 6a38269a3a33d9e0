//! What the tests share: the default plan, and a driver that checks the interpreter's promises.

use std::collections::BTreeMap;

use serde_json::{Value, json};
use zeroshot_graph::{Action, Ending, Execution, Interpreter, Outcome, Program};

/// Each step and verifier of a graph, and whether a map encloses it. The graph may be malformed.
pub fn executables(node: &Value, mapped: bool) -> Vec<(&Value, bool)> {
    match node {
        Value::Array(nodes) => nodes.iter().flat_map(|node| executables(node, mapped)).collect(),
        Value::Object(_) if node["kind"] == "step" || node["kind"] == "verifier" => vec![(node, mapped)],
        Value::Object(_) => ["root", "children", "branches", "node", "otherwise", "body"]
            .iter()
            .flat_map(|key| executables(&node[key], mapped || node["kind"] == "map"))
            .collect(),
        _ => Vec::new(),
    }
}

/// A plan that gives every executable node to Codex.
pub fn default_plan(graph: &Value) -> Value {
    let names = executables(graph, false).into_iter().filter_map(|(node, _)| node["name"].as_str());
    let binding = json!({"kind": "agent", "model": "m", "connections": {"openai": ["OPENAI_API_KEY"]}});
    let nodes: Value = names.map(|name| (name, binding.clone())).collect();
    json!({"harness": "codex", "provider": "openai", "size": "medium", "nodes": nodes})
}

/// Reads and admits a submission as the server does, from text. An error is the message for the user.
pub fn admit(graph: &Value, input: &Value, plan: &Value) -> Result<Program, String> {
    zeroshot_graph::admit(&read(graph)?, input, &read(plan)?).map_err(|rejection| rejection.to_string())
}

pub fn read<T: serde::de::DeserializeOwned>(value: &Value) -> Result<T, String> {
    let text = value.to_string();
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&text)).map_err(|error| error.to_string())
}

/// A run in progress. Every batch of actions is checked against what the interpreter promises its caller.
pub struct Run {
    interpreter: Interpreter,
    pub running: BTreeMap<u64, Execution>,
    pub actions: Vec<Action>,
    pub ending: Option<Ending>,
    started: u64,
}

impl Run {
    pub fn start(program: Program) -> Self {
        let (interpreter, batch) = Interpreter::start(program);
        let mut run = Self { interpreter, running: BTreeMap::new(), actions: Vec::new(), ending: None, started: 0 };
        run.take(batch);
        run
    }

    pub fn settle(&mut self, execution: u64, outcome: Outcome) {
        let batch = self.interpreter.settle(execution, outcome);
        if self.running.remove(&execution).is_none() {
            assert_eq!(batch, [], "an execution that is not running has no effect");
        }
        self.take(batch);
    }

    pub fn executions(&self) -> impl Iterator<Item = &Execution> {
        self.actions.iter().filter_map(|action| match action {
            Action::Start(execution) => Some(execution),
            _ => None,
        })
    }

    /// Why the run broke.
    pub fn cause(&self) -> &str {
        match &self.ending {
            Some(Ending::Broken { cause }) => cause,
            _ => panic!("the run did not break"),
        }
    }

    fn take(&mut self, batch: Vec<Action>) {
        let rank = |action: &Action| match action {
            Action::Cancel { .. } => 0,
            Action::Checkpoint(_) => 1,
            Action::Start(_) | Action::Finish(_) => 2,
        };
        assert!(batch.is_sorted_by_key(rank), "out of order: {batch:?}");
        for (position, action) in batch.iter().enumerate() {
            assert_eq!(self.ending, None, "{action:?} follows the end");
            match action {
                Action::Cancel { execution, .. } => assert!(self.running.remove(execution).is_some()),
                Action::Checkpoint(_) => {
                    assert!(self.running.is_empty(), "a checkpoint while something runs");
                    assert!(matches!(batch.get(position + 1), Some(Action::Start(_))), "a checkpoint for nothing");
                }
                Action::Start(execution) => {
                    self.started += 1;
                    assert_eq!(execution.number, self.started);
                    self.running.insert(execution.number, execution.clone());
                }
                Action::Finish(ending) => self.ending = Some(ending.clone()),
            }
        }
        assert_eq!(self.running.is_empty(), self.ending.is_some(), "a run waits for something until it ends");
        self.actions.extend(batch);
    }
}
