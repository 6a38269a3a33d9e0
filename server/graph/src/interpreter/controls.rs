//! What finished nodes leave behind for guards and for other nodes' writes.

use std::collections::BTreeMap;
use std::ops::Range;

use super::NodeError;
use crate::data::Data;
use crate::name::Labels;
use crate::outline::{NodeId, Outline};
use crate::syntax::{Control, Guard, Source};

/// The result of a node's latest visit.
pub(super) enum Mark {
    /// `answer` is kept only if another node will ask for it.
    Answered {
        signals: Option<Data>,
        answer: Option<Data>,
    },
    Failed(NodeError),
    Group(&'static str),
    /// A node inside a map that has completed: one mark for each item that ran it.
    Items(Vec<Mark>),
}

impl Mark {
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

/// The marks that one strand has made, or taken over from its branches and items.
#[derive(Default)]
pub(super) struct Marks(BTreeMap<NodeId, Mark>);

impl Marks {
    pub fn get(&self, node: NodeId) -> Option<&Mark> {
        self.0.get(&node)
    }

    pub fn set(&mut self, node: NodeId, mark: Mark) {
        self.0.insert(node, mark);
    }

    pub fn forget(&mut self, nodes: Range<NodeId>) {
        self.0.extract_if(nodes, |_, _| true).for_each(drop);
    }

    pub fn add_branch(&mut self, branch: Self) {
        self.0.extend(branch.0);
    }

    pub fn add_item(&mut self, item: Self) {
        for (node, mark) in item.0 {
            if let Mark::Items(marks) = self.0.entry(node).or_insert(Mark::Items(Vec::new())) {
                match mark {
                    Mark::Items(nested) => marks.extend(nested),
                    single => marks.push(single),
                }
            }
        }
    }
}

/// The marks that a strand can see: its own, then those of the strands that it forked from.
pub(super) struct View<'a> {
    pub outline: &'a Outline,
    pub layers: Vec<&'a Marks>,
}

impl View<'_> {
    pub fn mark(&self, node: NodeId) -> Option<&Mark> {
        self.layers.iter().find_map(|marks| marks.get(node))
    }

    pub fn holds(&self, guard: &Guard) -> bool {
        let mark = |control: &Control| self.mark(self.outline.find(&control.node)?);
        let matches = |control, labels| mark(control).is_some_and(|mark| mark.matches(control, labels));
        match guard {
            Guard::In { control, labels } => matches(control, labels),
            Guard::KOfN { count, controls, labels } => {
                controls.iter().filter(|control| matches(control, labels)).count() as u64 >= *count
            }
            Guard::KOfMap { count, control, labels } => {
                let items = match mark(control) {
                    Some(Mark::Items(items)) => items.as_slice(),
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
