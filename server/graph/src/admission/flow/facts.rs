//! What is known at a point in the graph, whichever route led there.

use std::collections::BTreeMap;
use std::ops::{Bound, Range};

use crate::admission::logic::Condition;
use crate::name::Path;
use crate::outline::NodeId;
use crate::types::Type;

#[derive(Clone, Default)]
pub(super) struct Facts<'a> {
    /// The nodes that have certainly completed.
    pub ran: NodeSet,
    /// The nodes whose errors a route has ruled out.
    pub answered: NodeSet,
    /// The executable nodes that ran if an earlier choice took a certain route.
    pub ran_if: BTreeMap<NodeId, Condition>,
    /// The paths that are certainly present.
    pub defined: BTreeMap<Path, Known<'a>>,
    /// The writes that happened if some condition holds.
    pub pending: BTreeMap<(NodeId, Path), Pending<'a>>,
    /// The writes that a route has confirmed. A later write hides such a write in `defined`, but it counts again
    /// if a group then drops the later write.
    pub confirmed: BTreeMap<(NodeId, Path), &'a Type>,
}

#[derive(Clone, Copy)]
pub(super) struct Known<'a> {
    pub ty: &'a Type,
    /// The node that wrote the value. `None` for the run's input.
    pub writer: Option<NodeId>,
}

#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    pub ty: &'a Type,
    pub when: Condition,
    /// The `par` whose control a route must read to confirm this write.
    pub join: Option<NodeId>,
}

impl<'a> Facts<'a> {
    /// A measure of what it takes to copy or compare these facts.
    pub fn size(&self) -> usize {
        1 + self.ran_if.len() + self.defined.len() + self.pending.len() + self.confirmed.len()
    }

    /// Keeps only the ruled-out errors and the confirmed writes that `other` has too.
    pub fn intersect_proofs(&mut self, other: &Self) {
        self.answered.intersect(&other.answered);
        self.confirmed.retain(|write, _| other.confirmed.contains_key(write));
    }

    /// The defined paths that these nodes wrote.
    pub fn defined_by(&self, writers: &Range<NodeId>) -> impl Iterator<Item = (Path, Known<'a>)> {
        let paths =
            self.defined.iter().filter(|(_, known)| known.writer.is_some_and(|writer| writers.contains(&writer)));
        paths.map(|(path, known)| (path.clone(), *known))
    }

    /// Defines what these nodes wrote and confirmed in a branch, as if its `par` were sure to join. Where
    /// routes, branches or items come together, the official client loses track of that condition.
    pub fn assume_joins(&mut self, writers: &Range<NodeId>) {
        let joined =
            self.pending.iter().filter(|((writer, _), write)| writers.contains(writer) && write.join.is_some());
        let paths = joined.map(|((writer, path), write)| (path.clone(), Known { ty: write.ty, writer: Some(*writer) }));
        self.define(paths.collect());
    }

    /// Records some paths in place of whatever they overlap.
    pub fn define(&mut self, paths: Vec<(Path, Known<'a>)>) {
        for (path, _) in &paths {
            for length in 1..path.len() {
                self.defined.remove(&path[..length]);
            }
            let below: Vec<_> = at_or_below(&self.defined, path).map(|(below, _)| below.clone()).collect();
            for below in below {
                self.defined.remove(&below);
            }
        }
        self.defined.extend(paths);
    }
}

fn at_or_below<'m, T>(map: &'m BTreeMap<Path, T>, path: &Path) -> impl Iterator<Item = (&'m Path, &'m T)> {
    map.range::<Path, _>((Bound::Included(path), Bound::Unbounded)).take_while(|(below, _)| below.starts_with(path))
}

#[derive(Clone, Default)]
pub(super) struct NodeSet(Vec<u64>);

impl NodeSet {
    pub fn contains(&self, node: NodeId) -> bool {
        self.0.get(node / 64).is_some_and(|word| word >> (node % 64) & 1 == 1)
    }

    pub fn insert(&mut self, node: NodeId) {
        self.0.resize(self.0.len().max(node / 64 + 1), 0);
        self.0[node / 64] |= 1 << (node % 64);
    }

    /// Drops `first` and every later node.
    pub fn truncate(&mut self, first: NodeId) {
        self.0.resize(first / 64 + 1, 0);
        self.0[first / 64] &= (1 << (first % 64)) - 1;
    }

    pub fn extend(&mut self, nodes: impl Iterator<Item = NodeId>) {
        for node in nodes {
            self.insert(node);
        }
    }

    pub fn intersect(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        for (word, other) in self.0.iter_mut().zip(&other.0) {
            *word &= other;
        }
    }
}
