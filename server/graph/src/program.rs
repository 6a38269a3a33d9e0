//! An admitted graph with its input: the only thing that the interpreter runs.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::admission::delivery::needs_forge;
use crate::data::Data;
use crate::name::Name;
use crate::outline::{NodeId, Outline, ROOT};
use crate::task::Task;

#[derive(Clone, Debug)]
pub struct Program(Arc<Parts>);

#[derive(Debug)]
struct Parts {
    outline: Outline,
    initial_state: Data,
    iterations: Iterations,
}

/// How often each loop may run, once the input has had its say.
pub(crate) type Iterations = BTreeMap<NodeId, u64>;

impl Program {
    pub(crate) fn new(outline: Outline, input: &Value, iterations: Iterations) -> Self {
        let mut state = input.clone();
        if let Some(root) = outline[ROOT].group() {
            root.state.pad(&mut state);
        }
        Self(Arc::new(Parts { outline, initial_state: state.into(), iterations }))
    }

    /// What the executable node of that name asks for.
    pub fn task(&self, node: &Name) -> Option<&Task> {
        let outline = self.outline();
        Some(&outline[outline.find(node)?].executable()?.task)
    }

    /// The node that opens or merges a pull request, if there is one.
    pub fn pull_request_node(&self) -> Option<&Name> {
        let (id, _) = self.outline().executables().find(|(_, node)| needs_forge(&node.worker.0))?;
        Some(self.outline()[id].name())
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
