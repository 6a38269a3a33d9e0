//! A branch is one path of execution: the run's main branch, a child of a `par`, or an item of a `map`.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::controls::NodeResults;
use super::scope::Scope;
use super::{Broken, NodeError};
use crate::data::Data;
use crate::name::Name;
use crate::outline::{NodeId, Outline};
use crate::syntax::{Executable, InputBinding, Origin, Selector};

pub(super) type BranchId = u64;

pub(super) struct Branch {
    /// The parent branch, and this branch's position in the parent's fork.
    pub origin: Option<(BranchId, usize)>,
    /// The scope of the innermost open group.
    pub scope: Scope,
    /// The open `seq`, `choice` and `loop` groups, outermost first.
    pub frames: Vec<Frame>,
    pub results: NodeResults,
    pub item: Option<Data>,
    pub map_indices: Vec<u64>,
    pub loop_iterations: Vec<u64>,
    pub waiting: Option<Waiting>,
}

pub(super) struct Frame {
    pub group: NodeId,
    /// The position of the running child.
    pub child: usize,
    pub outer: Scope,
}

pub(super) enum Waiting {
    Execution(Attempt),
    Fork(Fork),
}

pub(super) struct Attempt {
    pub node: NodeId,
    pub attempt: u64,
    pub input: Data,
    /// Assigned when the batch is returned, since a branch may lose before then and never start.
    pub number: Option<u64>,
}

impl Attempt {
    pub fn is_repeated_after(&self, error: NodeError, executable: &Executable) -> bool {
        error == NodeError::Crash && self.attempt < executable.attempts
    }
}

/// A `par` or a `map` in progress.
pub(super) struct Fork {
    pub group: NodeId,
    /// A map's items. A `par` has none.
    pub items: Arc<[Data]>,
    pub width: usize,
    /// How many branches or items may be in progress.
    pub window: usize,
    /// How many branches or items have been entered.
    pub entered: usize,
    pub running: BTreeSet<BranchId>,
    /// The winning branches or the completed items with their positions, in order of completion.
    pub completed: Vec<(usize, Scope, NodeResults)>,
}

impl Branch {
    pub fn root(state: Data) -> Self {
        Self {
            origin: None,
            scope: Scope::new(state),
            frames: Vec::new(),
            results: NodeResults::default(),
            item: None,
            map_indices: Vec::new(),
            loop_iterations: Vec::new(),
            waiting: None,
        }
    }

    /// A child of this branch, whose own ID is `id`. The child runs an item of a map if `item` is given.
    pub fn child(&self, id: BranchId, position: usize, item: Option<Data>) -> Self {
        let index = item.is_some().then_some(position as u64);
        Self {
            origin: Some((id, position)),
            scope: self.scope.nested(),
            item: item.or_else(|| self.item.clone()),
            map_indices: self.map_indices.iter().copied().chain(index).collect(),
            loop_iterations: self.loop_iterations.clone(),
            ..Self::root(Data::Null)
        }
    }

    /// The node that this branch waits for, if `error` in that node ends the run.
    pub fn unhandled<'a>(&self, outline: &'a Outline, error: NodeError) -> Option<&'a Name> {
        let Some(Waiting::Execution(attempt)) = &self.waiting else { return None };
        let entry = &outline[attempt.node];
        let is_handled = entry.may_fail || attempt.is_repeated_after(error, entry.executable()?);
        (!is_handled).then(|| entry.name())
    }

    pub fn open(&mut self, group: NodeId) {
        let inner = self.scope.nested();
        self.frames.push(Frame { group, child: 0, outer: std::mem::replace(&mut self.scope, inner) });
    }

    pub fn read(&self, reader: &Name, selector: &Selector) -> Result<&Data, Broken> {
        let value = match selector.source {
            Origin::State => self.scope.get(&selector.path),
            Origin::Item => self.item.as_ref().and_then(|item| item.get(&selector.path)),
        };
        value.ok_or_else(|| {
            Broken(format!(
                "node {reader} reads {selector}, which has no value: \
                 its writer failed, or sits in a map that overflowed or a par that did not join"
            ))
        })
    }

    /// Builds a node's input or the run's output. Without bindings that is `null`, whatever its type.
    pub fn payload(&self, reader: &Name, bindings: &[InputBinding]) -> Result<Data, Broken> {
        let mut payload = Data::Null;
        for binding in bindings {
            payload.set(&binding.target, self.read(reader, &binding.value)?.clone());
        }
        Ok(payload)
    }
}
