//! Relations between types.

use std::cell::OnceCell;
use std::collections::BTreeMap;

use super::budget::{Bounded, Budget};
use crate::name::{Name, Path};
use crate::outline::{NodeId, Outline};
use crate::syntax::{AnswerSelector, Channel, Flow, Group};
use crate::task::Contract;
use crate::types::{Field, Found, Type};

/// Why a source does not fit a target.
pub(super) struct TypeMismatch {
    /// The fields that lead to the mismatch, innermost first.
    fields: Vec<Name>,
    problem: String,
}

impl TypeMismatch {
    pub fn absent() -> Self {
        Self { fields: Vec::new(), problem: "is required, but may be absent".to_owned() }
    }

    pub fn inside(mut self, field: &Name) -> Self {
        self.fields.push(field.clone());
        self
    }
}

impl std::fmt::Display for TypeMismatch {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let fields: Vec<_> = self.fields.iter().rev().map(Name::as_str).collect();
        write!(f, "{} {}", if fields.is_empty() { "it".to_owned() } else { fields.join(".") }, self.problem)
    }
}

/// Finds what keeps `source` from being assignable to `target`.
pub(super) fn type_mismatch(source: &Type, target: &Type, budget: &Budget) -> Bounded<Option<TypeMismatch>> {
    budget.spend_entries(1)?;
    let fits = match (source, target) {
        (Type::Record { fields: offered }, Type::Record { fields: wanted }) => {
            budget.spend_entries(wanted.len())?;
            for (name, want) in wanted {
                let found = match offered.get(name) {
                    Some(offer) if offer.required || !want.required => type_mismatch(&offer.ty, &want.ty, budget)?,
                    _ => want.required.then(TypeMismatch::absent),
                };
                if let Some(found) = found {
                    return Ok(Some(found.inside(name)));
                }
            }
            true
        }
        (Type::Array { items: source }, Type::Array { items: target }) => {
            return type_mismatch(source, target, budget);
        }
        (Type::Enum { values: source }, Type::Enum { values: target }) => {
            budget.spend_entries(source.iter().len())?;
            source.is_subset(target)
        }
        (Type::Integer, Type::Number) => true,
        _ => source == target,
    };
    let problem = || format!("is {}, but must be {}", source.describe(), target.describe());
    Ok((!fits).then(|| TypeMismatch { fields: Vec::new(), problem: problem() }))
}

pub(super) fn assignable(source: &Type, target: &Type, budget: &Budget) -> Bounded<bool> {
    Ok(type_mismatch(source, target, budget)?.is_none())
}

/// The type of the input once it has been padded to the root's state.
pub(super) fn padded(input: &Type, state: &Type, budget: &Budget) -> Bounded<Type> {
    let (Type::Record { fields: given }, Type::Record { fields: wanted }) = (input, state) else {
        return Ok(input.clone());
    };
    let mut fields = given.clone();
    for (name, want) in wanted {
        let offer = match given.get(name) {
            Some(field) => Some(Field { ty: padded(&field.ty, &want.ty, budget)?, ..*field }),
            None => None,
        };
        let may_be_filled = want.required
            && want.ty.empty_value().is_some()
            && offer
                .as_ref()
                .map_or(Ok(true), |offer| Ok(!offer.required && assignable(&offer.ty, &want.ty, budget)?))?;
        if may_be_filled {
            fields.insert(name.clone(), want.clone());
        } else if let Some(offer) = offer {
            fields.insert(name.clone(), offer);
        }
    }
    Ok(Type::Record { fields })
}

/// `path`, and every path below it that a value of type `ty` is sure to have.
pub(super) fn required_paths<'a>(path: &Path, ty: &'a Type, budget: &Budget) -> Bounded<Vec<(Path, &'a Type)>> {
    let mut paths = vec![(path.clone(), ty)];
    let mut next = 0;
    while let Some((above, ty)) = paths.get(next).cloned() {
        budget.spend_entries(above.len() + ty.fields().len())?;
        let required = ty.fields().filter(|(_, field)| field.required);
        paths.extend(required.map(|(name, field)| (above.child(name), &field.ty)));
        next += 1;
    }
    Ok(paths)
}

/// The types that a graph's nodes see.
pub(super) struct Types<'a> {
    outline: &'a Outline,
    /// The root's scope.
    pub input: Type,
    /// The record of each verifier's signals, by node.
    signals: Vec<Type>,
    arrays: BTreeMap<(NodeId, Path), OnceCell<Type>>,
}

impl<'a> Types<'a> {
    pub fn new(outline: &'a Outline, input: Type) -> Self {
        let signals = outline.iter().map(|(_, entry)| match entry.executable().map(|node| &node.task.contract) {
            Some(Contract::Verifier { signals, .. }) => crate::task::signals_type(signals),
            _ => Type::Null,
        });
        let mut arrays = BTreeMap::new();
        for (id, entry) in outline.iter() {
            if let Some(Group { flow: Flow::Map { .. }, promoted, .. }) = entry.group() {
                arrays.extend(promoted.iter().map(|path| ((id, path.clone()), OnceCell::new())));
            }
        }
        Self { outline, input, signals: signals.collect(), arrays }
    }

    /// The state of the nearest group around a node.
    pub fn scope(&self, node: NodeId) -> &Type {
        self.outline[node]
            .parent
            .and_then(|parent| self.outline[parent].group())
            .map_or(&self.input, |group| &group.state)
    }

    /// The maps around a node that promote `path`, innermost first. For that node it is an element path.
    pub fn maps_promoting(&self, node: NodeId, path: &Path) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.outline[node].map, |&map| self.outline[map].map)
            .filter(move |&map| self.outline[map].group().is_some_and(|group| group.promoted.contains(path)))
    }

    /// What `path` means to a node, in its scope or in its own `state`. An element path has the type that the
    /// outermost map declares for it, less one array for each map.
    pub fn resolve<'t>(&'t self, node: NodeId, state: &'t Type, path: &Path) -> Option<Found<'t>> {
        let found = state.find(path)?;
        let Some((inner_maps, outermost)) = self.maps_promoting(node, path).enumerate().last() else {
            return Some(found);
        };
        let declared = self.outline[outermost].group()?.state.find(path).unwrap_or(found).ty;
        Some(Found { ty: (0..=inner_maps).fold(declared, |ty, _| ty.items().unwrap_or(ty)), ..found })
    }

    /// The array that a map builds at a promoted path. Each map is walked once, so it asks once.
    pub fn array(&self, map: NodeId, path: &Path, items: &Type) -> Option<&Type> {
        let slot = self.arrays.get(&(map, path.clone()))?;
        Some(slot.get_or_init(|| Type::Array { items: Box::new(items.clone()) }))
    }

    pub fn in_scope(&self, node: NodeId, path: &Path) -> Option<Found<'_>> {
        self.resolve(node, self.scope(node), path)
    }

    /// What a write binding selects.
    pub fn answer(&self, selector: &AnswerSelector) -> Option<Found<'_>> {
        let node = self.outline.find(&selector.node)?;
        let channel = match (&self.outline[node].executable()?.task.contract, selector.channel) {
            (Contract::Step { output } | Contract::Verifier { output, .. }, Channel::Out) => output,
            (Contract::Verifier { diagnostic, .. }, Channel::Diagnostic) => diagnostic,
            _ => &self.signals[node],
        };
        channel.find(&selector.path)
    }
}
