//! What is known at a point in the graph, whichever route led there.

use std::collections::BTreeMap;
use std::ops::Bound;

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
}

#[derive(Clone, Copy)]
pub(super) struct Known<'a> {
    pub ty: &'a Type,
    /// The node that wrote the value. The input has none.
    pub writer: Option<NodeId>,
}

#[derive(Clone, Copy)]
pub(super) struct Pending<'a> {
    pub ty: &'a Type,
    pub when: Condition,
}

impl<'a> Facts<'a> {
    /// A measure of what it takes to copy or compare these facts.
    pub fn size(&self) -> usize {
        1 + self.ran_if.len() + self.defined.len() + self.pending.len()
    }

    /// Records the paths that one node wrote, in place of whatever they overlap.
    pub fn define(&mut self, writer: NodeId, paths: &[(Path, &'a Type)]) {
        for (path, _) in paths {
            for length in 1..path.len() {
                self.defined.remove(&path[..length]);
            }
            let below: Vec<_> = at_or_below(&self.defined, path).map(|(below, _)| below.clone()).collect();
            for below in below {
                self.defined.remove(&below);
            }
        }
        self.defined
            .extend(paths.iter().map(|(path, ty)| (path.clone(), Known { ty, writer: Some(writer) })));
    }
}

pub(super) fn at_or_below<'m, T>(
    map: &'m BTreeMap<Path, T>,
    path: &Path,
) -> impl Iterator<Item = (&'m Path, &'m T)> {
    map.range::<Path, _>((Bound::Included(path), Bound::Unbounded))
        .take_while(|(below, _)| below.starts_with(path))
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

    pub fn without(&self, other: &Self) -> impl Iterator<Item = NodeId> {
        let words = (0..self.0.len()).filter(|&word| other.0.get(word) != Some(&self.0[word]));
        words
            .flat_map(|word| word * 64..(word + 1) * 64)
            .filter(|&node| self.contains(node) && !other.contains(node))
    }

    pub fn unite(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), 0);
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word |= other);
    }

    pub fn intersect(&mut self, other: &Self) {
        self.0.truncate(other.0.len());
        self.0.iter_mut().zip(&other.0).for_each(|(word, other)| *word &= other);
    }
}
