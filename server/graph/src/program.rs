//! An admitted graph with its input: the only thing that the interpreter runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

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
    /// The nodes whose answer another node writes to the state.
    quoted: BTreeSet<NodeId>,
}

/// How often each loop may run, once the input has had its say.
pub(crate) type Iterations = BTreeMap<NodeId, u64>;

impl Program {
    pub(crate) fn new(outline: Outline, input: &Value, iterations: Iterations) -> Self {
        let mut initial_state = Data::from(input.clone());
        if let Some(root) = outline[ROOT].group() {
            initial_state.pad(&root.state);
        }
        let mut quoted = BTreeSet::new();
        for (id, executable) in outline.executables() {
            let sources =
                executable.write_bindings.iter().filter_map(|write| outline.find(&write.value.node));
            quoted.extend(sources.filter(|&source| source != id));
        }
        Self(Arc::new(Parts { outline, initial_state, iterations, quoted }))
    }

    /// What the executable node of that name asks for.
    pub fn task(&self, node: &Name) -> Option<&Task> {
        let outline = self.outline();
        Some(&outline[outline.find(node)?].executable()?.task)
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

    pub(crate) fn is_quoted(&self, id: NodeId) -> bool {
        self.0.quoted.contains(&id)
    }
}
