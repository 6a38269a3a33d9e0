//! Checks that what a node names exists and has the right type. None of this depends on the route to it.

use super::GraphErrors;
use super::budget::{Bounded, Budget};
use super::typing::{Types, type_mismatch};
use crate::interpreter::NodeError;
use crate::name::{Labels, Name, Path};
use crate::outline::{NodeId, Outline};
use crate::syntax::{Control, Flow, Group, Guard, InputBinding, Join, Kind, Origin, Selector, Source, WriteBinding};
use crate::task::Contract;
use crate::types::Type;

pub(super) fn check(outline: &Outline, types: &Types, budget: &Budget, problems: &mut GraphErrors) -> Bounded<()> {
    for (id, entry) in outline.iter() {
        let mut node = Check { outline, types, budget, problems, id };
        match entry.kind() {
            Kind::Executable(executable) => {
                node.payload("input", &executable.input, &executable.input_bindings);
                node.writes(&executable.write_bindings)?;
            }
            Kind::Succeed { output, bindings } => node.payload("output", output, bindings),
            Kind::Group(group) => node.group(group)?,
            Kind::Fail { .. } => {}
        }
    }
    Ok(())
}

/// The labels that a control can have, if its node has such a control.
pub(super) fn domain(outline: &Outline, node: NodeId, control: &Control) -> Option<Labels> {
    match (outline[node].kind(), control.source, &control.field) {
        (Kind::Executable(_), Source::Error, None) => Some(Labels::known(&NodeError::ALL.map(NodeError::as_str))),
        (Kind::Executable(executable), Source::Signal, Some(field)) => match &executable.task.contract {
            Contract::Verifier { signals, .. } => signals.get(field).cloned(),
            Contract::Step { .. } => None,
        },
        (Kind::Group(group), Source::Group, Some(field)) => {
            let own = group.flow.control().filter(|own| own.field == field.as_str())?;
            Some(Labels::known(&[own.met, own.unmet]))
        }
        _ => None,
    }
}

struct Check<'a> {
    outline: &'a Outline,
    types: &'a Types<'a>,
    budget: &'a Budget,
    problems: &'a mut GraphErrors,
    id: NodeId,
}

impl Check<'_> {
    fn refuse(&mut self, problem: impl std::fmt::Display) {
        self.problems.at(self.outline[self.id].name(), problem);
    }

    fn payload(&mut self, what: &str, ty: &Type, bindings: &[InputBinding]) {
        if !matches!(ty, Type::Null | Type::Record { .. }) {
            return self.refuse(format_args!("its {what} must be null or a record, since bindings set fields"));
        }
        for InputBinding { target, value } in bindings {
            if ty.find(target).is_none() {
                self.refuse(format_args!("it binds {target}, which is not a field of its {what}"));
            }
            self.selector(value, self.types.scope(self.id));
        }
        let targets = self.distinct_targets(bindings.iter().map(|binding| &binding.target));
        if let Some(path) = unbound(ty, &Path::root(), &targets) {
            self.refuse(format_args!("the required field {path} of its {what} has no binding"));
        }
    }

    fn selector(&mut self, selector: &Selector, state: &Type) {
        match selector.source {
            Origin::State if state.find(&selector.path).is_none() => {
                self.refuse(format_args!("it reads {selector}, which the state does not declare"));
            }
            Origin::Item if self.outline[self.id].map.is_none() => {
                self.refuse(format_args!("it reads {selector}, but is not inside a map"));
            }
            _ => {}
        }
    }

    /// Returns the targets, sorted.
    fn distinct_targets<'p>(&mut self, targets: impl Iterator<Item = &'p Path>) -> Vec<&'p Path> {
        let mut targets: Vec<_> = targets.collect();
        targets.sort();
        if let Some([first, second]) = targets.array_windows().find(|[first, second]| first.overlaps(second)) {
            self.refuse(format_args!("two of its bindings overlap, at {first} and {second}"));
        }
        targets
    }

    fn writes(&mut self, bindings: &[WriteBinding]) -> Bounded<()> {
        for WriteBinding { target, value } in bindings {
            match (self.types.answer(value), self.types.in_scope(self.id, target)) {
                (_, None) => self.refuse(format_args!("it writes {target}, which the state does not declare")),
                (None, _) => self.refuse(format_args!("it writes from {value}, which does not exist")),
                (Some(source), Some(place)) => {
                    if let Some(mismatch) = type_mismatch(source.ty, place.ty, self.budget)? {
                        self.refuse(format_args!("{value} cannot be written to {target}: {mismatch}"));
                    }
                }
            }
        }
        self.distinct_targets(bindings.iter().map(|binding| &binding.target));
        Ok(())
    }

    fn group(&mut self, group: &Group) -> Bounded<()> {
        for path in &group.promoted {
            let Some(own) = self.types.resolve(self.id, &group.state, path) else {
                self.refuse(format_args!("it promotes {path}, which its state does not declare"));
                continue;
            };
            if self.types.in_scope(self.id, path).is_none() {
                self.refuse(format_args!("it promotes {path}, which the enclosing state does not declare"));
            }
            if matches!(group.flow, Flow::Map { .. }) && own.ty.items().is_none() {
                self.refuse(format_args!("it promotes {path}, but a map promotes only arrays"));
            }
        }
        match &group.flow {
            Flow::Map { over, .. } => self.selector(over, &group.state),
            Flow::Par { join: Join::Quorum { count } } if *count > group.children.len() as u64 => {
                self.refuse(format_args!("its quorum of {count} exceeds the number of its branches"));
            }
            _ => {}
        }
        for guard in group.flow.guards().iter().flat_map(Guard::parts) {
            let (Guard::In { labels, .. } | Guard::KOfN { labels, .. } | Guard::KOfMap { labels, .. }) = guard else {
                continue;
            };
            self.budget.spend_entries(guard.controls().len() * labels.iter().len())?;
            if let Err(problem) = check_guard(self.outline, guard, labels) {
                self.refuse(problem);
            }
        }
        Ok(())
    }
}

/// A required path, with nothing required below it, that none of the sorted `targets` covers.
fn unbound(ty: &Type, path: &Path, targets: &[&Path]) -> Option<Path> {
    if targets.binary_search(&path).is_ok() {
        return None;
    }
    let mut required = ty.fields().filter(|(_, field)| field.required).peekable();
    if required.peek().is_none() && !path.is_empty() {
        return Some(path.clone());
    }
    required.find_map(|(name, field)| unbound(&field.ty, &path.child(name), targets))
}

fn check_guard(outline: &Outline, guard: &Guard, labels: &Labels) -> Result<(), String> {
    let mut unknown: Vec<&Name> = labels.iter().collect();

    for control in guard.controls() {
        let name = &control.node;
        let node = outline.find(name).ok_or_else(|| format!("a guard names {name}, but there is no such node"))?;
        let domain =
            domain(outline, node, control).ok_or_else(|| format!("a guard reads {control}, which does not exist"))?;
        if domain.is_disjoint(labels) {
            return Err(format!("a guard looks for {labels} in {control}, whose labels are {domain}"));
        }
        unknown.retain(|label| !domain.contains(label.as_str()));
        if let Guard::KOfMap { count, .. } = guard {
            let Some(max_items) = outline[node].map.map(|map| outline[map].item_limit) else {
                return Err(format!("k_of_map names {name}, which is not inside a map"));
            };
            if *count > max_items {
                return Err(format!("k_of_map asks for {count} items of a map whose maxItems is {max_items}"));
            }
        }
    }
    match (unknown.first(), guard) {
        (Some(label), _) => Err(format!("a guard looks for the label {label}, which none of its controls has")),
        (_, Guard::KOfN { count, controls, .. }) if *count > controls.len() as u64 => {
            Err(format!("k_of_n asks for {count} controls, but lists {}", controls.len()))
        }
        _ => Ok(()),
    }
}
