//! A graph's nodes, numbered in the order of the text.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, Range};
use std::sync::Arc;

use crate::name::Name;
use crate::syntax::{Edition, Executable, Flow, Graph, Group, Guard, Kind, Node, Source};

pub(crate) type NodeId = usize;

pub(crate) const ROOT: NodeId = 0;

#[derive(Debug)]
pub(crate) struct Outline {
    entries: Vec<Entry>,
    by_name: BTreeMap<Name, NodeId>,
}

#[derive(Debug)]
pub(crate) struct Entry {
    node: Arc<Node>,
    pub parent: Option<NodeId>,
    pub children: Vec<NodeId>,
    /// This node and everything inside it.
    pub span: Range<NodeId>,
    /// The nearest map around this node.
    pub map: Option<NodeId>,
    /// Whether another node writes from this node's answer.
    pub is_answer_used: bool,
    /// Whether the graph goes on after this node's error.
    pub may_fail: bool,
    /// For a map, the longest list that does not overflow.
    pub item_limit: u64,
}

impl Entry {
    pub fn name(&self) -> &Name {
        &self.node.name
    }

    pub fn kind(&self) -> &Kind {
        &self.node.kind
    }

    pub fn executable(&self) -> Option<&Executable> {
        match self.kind() {
            Kind::Executable(executable) => Some(executable),
            _ => None,
        }
    }

    pub fn group(&self) -> Option<&Group> {
        match self.kind() {
            Kind::Group(group) => Some(group),
            _ => None,
        }
    }

    pub fn flow(&self) -> Option<&Flow> {
        self.group().map(|group| &group.flow)
    }
}

impl Outline {
    pub fn new(graph: &Graph) -> Self {
        let mut outline = Self { entries: Vec::new(), by_name: BTreeMap::new() };
        outline.add(&graph.root, None, None);
        let writes =
            outline.executables().flat_map(|(id, node)| node.write_bindings.iter().map(move |write| (id, write)));
        let used =
            writes.filter_map(|(writer, write)| outline.find(&write.value.node).filter(|&source| source != writer));
        for source in used.collect::<Vec<_>>() {
            outline.entries[source].is_answer_used = true;
        }
        let guards = outline.iter().filter_map(|(_, entry)| entry.flow()).flat_map(Flow::guards).flat_map(Guard::parts);
        let controls = guards.flat_map(Guard::controls).filter(|control| !matches!(control.source, Source::Signal));
        let guarded = BTreeSet::from_iter(controls.filter_map(|control| outline.find(&control.node)));
        for (id, entry) in outline.entries.iter_mut().enumerate() {
            // In the second edition, an error or an overflow counts as handled only if a guard reads it.
            let is_handled = graph.edition == Edition::First || guarded.contains(&id);
            entry.may_fail = is_handled;
            if let Some(&Flow::Map { max_items, .. }) = entry.flow() {
                entry.item_limit = if is_handled { max_items } else { u64::MAX };
            }
        }
        outline
    }

    fn add(&mut self, node: &Arc<Node>, parent: Option<NodeId>, map: Option<NodeId>) -> NodeId {
        let id = self.entries.len();
        self.by_name.entry(node.name.clone()).or_insert(id);
        self.entries.push(Entry {
            node: node.clone(),
            parent,
            children: Vec::new(),
            span: id..id,
            map,
            is_answer_used: false,
            may_fail: true,
            item_limit: 0,
        });
        if let Kind::Group(group) = &node.kind {
            let map = if matches!(group.flow, Flow::Map { .. }) { Some(id) } else { map };
            let children = group.children.iter().map(|child| self.add(child, Some(id), map)).collect();
            self.entries[id].children = children;
        }
        self.entries[id].span.end = self.entries.len();
        id
    }

    /// The first node of that name.
    pub fn find(&self, name: &Name) -> Option<NodeId> {
        self.by_name.get(name).copied()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Entry)> + ExactSizeIterator {
        self.entries.iter().enumerate()
    }

    pub fn executables(&self) -> impl DoubleEndedIterator<Item = (NodeId, &Executable)> {
        self.iter().filter_map(|(id, entry)| Some((id, entry.executable()?)))
    }

    /// The groups around a node, innermost first.
    pub fn ancestors(&self, id: NodeId) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self[id].parent, |&group| self[group].parent)
    }
}

impl Index<NodeId> for Outline {
    type Output = Entry;

    fn index(&self, id: NodeId) -> &Entry {
        &self.entries[id]
    }
}
