//! A graph's nodes, numbered in the order of the text.

use std::collections::BTreeMap;
use std::ops::{Index, Range};
use std::sync::Arc;

use crate::name::Name;
use crate::syntax::{Edition, Executable, Flow, Group, Guard, Kind, Node, Source};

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
    pub is_quoted: bool,
    /// Whether a guard reads this node's error, or this map's `overflow`.
    pub is_guarded: bool,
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

    /// Whether this map's `maxItems` limits its list, and not just the items in progress.
    pub fn can_overflow(&self, edition: Edition) -> bool {
        edition == Edition::First || self.is_guarded
    }
}

impl Outline {
    pub fn new(root: &Arc<Node>) -> Self {
        let mut outline = Self { entries: Vec::new(), by_name: BTreeMap::new() };
        outline.add(root, None, None);
        let writes =
            outline.executables().flat_map(|(id, node)| node.write_bindings.iter().map(move |write| (id, write)));
        let quoted =
            writes.filter_map(|(writer, write)| outline.find(&write.value.node).filter(|&source| source != writer));
        for source in quoted.collect::<Vec<_>>() {
            outline.entries[source].is_quoted = true;
        }
        let guards = outline.iter().filter_map(|(_, entry)| entry.flow()).flat_map(Flow::guards).flat_map(Guard::parts);
        let controls = guards.flat_map(Guard::controls).filter(|control| !matches!(control.source, Source::Signal));
        for guarded in Vec::from_iter(controls.filter_map(|control| outline.find(&control.node))) {
            outline.entries[guarded].is_guarded = true;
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
            is_quoted: false,
            is_guarded: false,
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
