//! Walks the graph once, in order, to check that routes exist and that whatever is read will be there.

mod choice;
mod facts;
mod group;
mod guards;
mod map;
mod par;

use std::collections::BTreeMap;

use self::facts::{Facts, Known, Pending};
use super::GraphErrors;
use super::budget::{Bounded, Budget};
use super::logic::{ALWAYS, Condition, Logic, NEVER};
use super::search;
use super::typing::{Types, required_paths, type_mismatch};
use crate::name::Path;
use crate::outline::{NodeId, Outline, ROOT};
use crate::syntax::{Executable, InputBinding, Kind, Origin, Selector};
use crate::types::Type;

pub(super) fn check<'a>(
    outline: &'a Outline,
    types: &'a Types<'a>,
    budget: &'a Budget,
    problems: &'a mut GraphErrors,
) -> Bounded<()> {
    let mut walk = Walk {
        outline,
        types,
        budget,
        problems,
        logic: Logic::new(),
        items: BTreeMap::new(),
        joins: BTreeMap::new(),
        reached_if: vec![ALWAYS; outline.iter().len()],
    };
    let input = required_paths(&Path::root(), &types.input, budget)?.into_iter().skip(1);
    let defined = input.map(|(path, ty)| (path, Known { ty, writer: None })).collect();
    let exit = walk.node(ROOT, Facts { defined, ..Facts::default() })?;
    if walk.is_possible(exit.completes)? {
        walk.refuse(ROOT, "it can complete without reaching a `succeed` or a `fail`");
    }
    Ok(())
}

struct Walk<'a> {
    outline: &'a Outline,
    types: &'a Types<'a>,
    budget: &'a Budget,
    problems: &'a mut GraphErrors,
    logic: Logic,
    /// The maps that the walk is inside, with the type of their items.
    items: BTreeMap<NodeId, &'a Type>,
    /// For each `par`: when its control has the label `met`, and when `unmet`.
    joins: BTreeMap<NodeId, [Condition; 2]>,
    /// When each node is entered, given that its parent is.
    reached_if: Vec<Condition>,
}

/// How control passes on from a node.
struct Exit<'a> {
    completes: Condition,
    facts: Facts<'a>,
    /// Whatever the node may write to its scope.
    writes: Vec<Write<'a>>,
}

/// A write that may happen. Its type is no longer followed once a group has promoted only a part of it.
struct Write<'a> {
    path: Path,
    ty: Option<&'a Type>,
}

impl<'a> Walk<'a> {
    fn refuse(&mut self, node: NodeId, problem: impl std::fmt::Display) {
        self.problems.at(self.outline[node].name(), problem);
    }

    fn is_possible(&self, condition: Condition) -> Bounded<bool> {
        match condition {
            ALWAYS | NEVER => Ok(condition == ALWAYS),
            _ => search::is_possible(&self.logic, condition, self.budget),
        }
    }

    fn implies(&mut self, premise: Condition, conclusion: Condition) -> Bounded<bool> {
        let exception = self.logic.but_not(premise, conclusion);
        Ok(!self.is_possible(exception)?)
    }

    fn copy(&self, facts: &Facts<'a>) -> Bounded<Facts<'a>> {
        self.budget.spend_entries(facts.size())?;
        Ok(facts.clone())
    }

    fn node(&mut self, id: NodeId, facts: Facts<'a>) -> Bounded<Exit<'a>> {
        match self.outline[id].kind() {
            Kind::Group(group) => return self.group(id, group, facts),
            Kind::Executable(executable) => return self.executable(id, executable, facts),
            Kind::Succeed { output, bindings } => self.bindings(id, output, bindings, &facts)?,
            Kind::Fail { .. } => {}
        }
        Ok(Exit { completes: NEVER, facts, writes: Vec::new() })
    }

    fn executable(&mut self, id: NodeId, node: &'a Executable, mut facts: Facts<'a>) -> Bounded<Exit<'a>> {
        self.bindings(id, &node.input, &node.input_bindings, &facts)?;
        let when = self.has_no_error(id);
        let mut writes = Vec::new();
        for write in &node.write_bindings {
            let name = &write.value.node;
            let (Some(source), Some(value)) = (self.outline.find(name), self.types.answer(&write.value)) else {
                continue;
            };
            if source != id && !facts.ran.contains(source) {
                self.refuse(id, format_args!("it writes from {name}, which may not have run"));
            } else if source != id && !facts.answered.contains(source) {
                self.refuse(id, format_args!("it writes from {name}, whose errors no guard has ruled out"));
            }
            writes.push(Write { path: write.target.clone(), ty: Some(value.ty) });
            let is_element = |path: &Path| self.types.maps_promoting(id, path).next().is_some();
            if value.required || is_element(&write.target) {
                let mut paths = required_paths(&write.target, value.ty, self.budget)?;
                // A write to a record above an element path brings a whole array, which is no element.
                paths.retain(|(path, _)| *path == write.target || !is_element(path));
                facts
                    .pending
                    .extend(paths.into_iter().map(|(path, ty)| ((id, path), Pending { ty, when, join: None })));
            }
        }
        facts.ran.insert(id);
        Ok(Exit { completes: ALWAYS, facts, writes })
    }

    fn bindings(&mut self, id: NodeId, payload: &Type, bindings: &[InputBinding], facts: &Facts<'a>) -> Bounded<()> {
        for InputBinding { target, value } in bindings {
            let source = self.read(id, self.types.scope(id), value, facts);
            if let (Some(source), Some(place)) = (source, payload.find(target))
                && let Some(mismatch) = type_mismatch(source, place.ty, self.budget)?
            {
                self.refuse(id, format_args!("{value} cannot be bound to {target}: {mismatch}"));
            }
        }
        Ok(())
    }

    /// The type of what a node selects, which must be sure to be there.
    fn read(&mut self, id: NodeId, state: &'a Type, selector: &Selector, facts: &Facts<'a>) -> Option<&'a Type> {
        let path = &selector.path;
        let (ty, hint) = if selector.source == Origin::Item {
            let found = self.items.get(&self.outline[id].map?)?.find(path);
            (found.filter(|found| found.required).map(|found| found.ty), "the items do not require that field")
        } else if let Some(map) = self.types.maps_promoting(id, path).next() {
            let known = facts.defined.get(path).filter(|known| self.wrote(map, known));
            (known.map(|known| known.ty), "this item must write it first, and a guard rule out the writer's errors")
        } else {
            let declared = state.find(path).filter(|found| found.required).map(|found| found.ty);
            let ty = facts.defined.get(path).map(|known| known.ty).or(declared);
            (ty, "make it required, or write it and have a guard rule out the writer's errors")
        };
        if ty.is_none() {
            self.refuse(id, format_args!("it reads {selector}, which may be absent: {hint}"));
        }
        ty
    }

    /// Whether a value was written inside a group.
    fn wrote(&self, group: NodeId, known: &Known) -> bool {
        known.writer.is_some_and(|writer| self.outline[group].span.contains(&writer))
    }
}
