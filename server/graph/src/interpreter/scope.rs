//! A group's copy of the state, and how parts of it get back out.

use std::collections::BTreeMap;
use std::ops::Bound;

use crate::data::Data;
use crate::name::{Name, Path};
use crate::syntax::Group;

pub(super) struct Scope {
    state: Data,
    written: BTreeMap<Path, Age>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Age {
    /// Written by a loop, but not in its last iteration. Only a `par` still counts this as a write.
    Stale,
    Fresh,
}

impl Scope {
    pub fn new(state: Data) -> Self {
        Self { state, written: BTreeMap::new() }
    }

    /// The scope of a group, a branch or an item that starts here.
    pub fn nested(&self) -> Self {
        Self::new(self.state.clone())
    }

    pub fn get(&self, path: &[Name]) -> Option<&Data> {
        self.state.get(path)
    }

    pub fn write(&mut self, path: &Path, value: Data) {
        self.state.set(path, value);
        self.written.insert(path.clone(), Age::Fresh);
    }

    pub fn start_iteration(&mut self) {
        for age in self.written.values_mut() {
            *age = Age::Stale;
        }
    }

    /// The value at `path`, if some of it was written in this scope.
    pub fn written_value(&self, path: &Path) -> Option<&Data> {
        self.get(path).filter(|_| self.writes_within(path).any(|(_, age)| age == Age::Fresh))
    }

    /// Takes what a `seq`, a `choice` or a `loop` promotes.
    pub fn promote(&mut self, inner: &Self, group: &Group) {
        for path in &group.promoted {
            let value = if group.state.requires(path) { inner.get(path) } else { inner.written_value(path) };
            let Some(value) = value else { continue };
            self.state.set(path, value.clone());
            for (part, age) in inner.writes_within(path) {
                let known = self.written.entry(part.clone()).or_insert(age);
                *known = age.max(*known);
            }
        }
    }

    /// Takes only the parts that a winning branch wrote, so that it does not undo another winner's writes.
    pub fn merge(&mut self, branch: &Self, group: &Group) {
        for (part, _) in group.promoted.iter().flat_map(|path| branch.writes_within(path)) {
            if let Some(value) = branch.get(part) {
                self.write(part, value.clone());
            }
        }
    }

    /// The written parts of `path`. A write above it covers all of it.
    fn writes_within<'a>(&'a self, path: &'a Path) -> impl Iterator<Item = (&'a Path, Age)> {
        let above = (1..path.len()).filter_map(move |length| Some((path, *self.written.get(&path[..length])?)));
        let below = self.written.range::<Path, _>((Bound::Included(path), Bound::Unbounded));
        above.chain(below.take_while(|(part, _)| part.starts_with(path)).map(|(part, age)| (part, *age)))
    }
}
