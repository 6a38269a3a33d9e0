//! The results of finished nodes, kept for guards and for other nodes' writes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::NodeError;
use crate::data::Data;
use crate::name::Labels;
use crate::outline::{NodeId, Outline};
use crate::syntax::{Control, Guard, Source};

/// The result of a node's latest visit.
pub(super) enum NodeResult {
    /// `answer` is kept only if another node will ask for it.
    Answered {
        signals: Option<Data>,
        answer: Option<Data>,
    },
    Failed(NodeError),
    Group(&'static str),
    /// A node inside a map that has completed: one result for each item that ran it.
    Items(Vec<NodeResult>),
}

impl NodeResult {
    fn label(&self, control: &Control) -> Option<&str> {
        match (self, control.source) {
            (Self::Failed(error), Source::Error) => Some(error.as_str()),
            (Self::Group(label), Source::Group) => Some(label),
            (Self::Answered { signals: Some(signals), .. }, Source::Signal) => {
                signals.field(control.field.as_ref()?.as_str())?.as_str()
            }
            _ => None,
        }
    }

    fn matches(&self, control: &Control, labels: &Labels) -> bool {
        self.label(control).is_some_and(|label| labels.contains(label))
    }
}

/// The results of the nodes that one branch has run, including those in its completed forks.
#[derive(Default)]
pub(super) struct NodeResults(BTreeMap<NodeId, NodeResult>);

impl NodeResults {
    pub fn get(&self, node: NodeId) -> Option<&NodeResult> {
        self.0.get(&node)
    }

    pub fn set(&mut self, node: NodeId, result: NodeResult) {
        self.0.insert(node, result);
    }

    pub fn remove_range(&mut self, nodes: Range<NodeId>) {
        self.0.extract_if(nodes, |_, _| true).for_each(drop);
    }

    pub fn add_branch(&mut self, branch: Self) {
        self.0.extend(branch.0);
    }

    pub fn add_item(&mut self, item: Self) {
        for (node, result) in item.0 {
            if let NodeResult::Items(results) = self.0.entry(node).or_insert(NodeResult::Items(Vec::new())) {
                match result {
                    NodeResult::Items(nested) => results.extend(nested),
                    single => results.push(single),
                }
            }
        }
    }
}

/// The results that a branch can see: its own, then those of the branches that it forked from.
pub(super) struct View<'a> {
    pub outline: &'a Outline,
    pub layers: Vec<&'a NodeResults>,
}

impl View<'_> {
    pub fn result(&self, node: NodeId) -> Option<&NodeResult> {
        self.layers.iter().find_map(|results| results.get(node))
    }

    pub fn holds(&self, guard: &Guard) -> bool {
        let result = |control: &Control| self.result(self.outline.find(&control.node)?);
        let matches = |control, labels| result(control).is_some_and(|result| result.matches(control, labels));
        match guard {
            Guard::In { control, labels } => matches(control, labels),
            Guard::KOfN { count, controls, labels } => {
                controls.iter().filter(|control| matches(control, labels)).count() as u64 >= *count
            }
            Guard::KOfMap { count, control, labels } => {
                let items = match result(control) {
                    Some(NodeResult::Items(items)) => items.as_slice(),
                    Some(current_item) => std::slice::from_ref(current_item),
                    None => &[],
                };
                items.iter().filter(|item| item.matches(control, labels)).count() as u64 >= *count
            }
            Guard::All(guards) => guards.iter().all(|guard| self.holds(guard)),
            Guard::Any(guards) => guards.iter().any(|guard| self.holds(guard)),
            Guard::Not(guard) => !self.holds(guard),
        }
    }
}
