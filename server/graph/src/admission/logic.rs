//! Conditions on the outcomes of nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Index;

use super::budget::{Bounded, Budget};
use crate::name::Name;
use crate::outline::NodeId;

/// A condition in a [`Logic`]. Equal conditions have one ID, and an operand's ID is below its parent's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Condition(pub usize);

pub(super) const NEVER: Condition = Condition(0);
pub(super) const ALWAYS: Condition = Condition(1);

/// Something that takes one of `size` values, independently of every other variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Variable {
    pub node: NodeId,
    /// Without a signal: the node's error, or a group's control.
    pub signal: Option<Name>,
    pub size: usize,
}

/// At least `count` of a map's items meet a condition, which each item decides for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Tally {
    pub map: NodeId,
    pub max_items: usize,
    pub count: usize,
    pub item: Condition,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Form {
    Constant(bool),
    /// The values are sorted.
    OneOf(Variable, Vec<usize>),
    Tally(Tally),
    Not(Condition),
    AtLeast(usize, Vec<Condition>),
}

impl Form {
    /// The node that a variable or a tally is about.
    pub fn node(&self) -> Option<NodeId> {
        match self {
            Self::OneOf(Variable { node, .. }, _) | Self::Tally(Tally { map: node, .. }) => Some(*node),
            _ => None,
        }
    }

    pub fn operands(&self) -> &[Condition] {
        match self {
            Self::Not(operand) => std::slice::from_ref(operand),
            Self::AtLeast(_, operands) => operands,
            _ => &[],
        }
    }
}

pub(super) struct Logic {
    forms: Vec<Form>,
    ids: BTreeMap<Form, Condition>,
}

impl Logic {
    pub fn new() -> Self {
        Self { forms: vec![Form::Constant(false), Form::Constant(true)], ids: BTreeMap::new() }
    }

    fn intern(&mut self, form: Form) -> Condition {
        *self.ids.entry(form).or_insert_with_key(|form| {
            self.forms.push(form.clone());
            Condition(self.forms.len() - 1)
        })
    }

    pub fn one_of(&mut self, variable: Variable, values: Vec<usize>) -> Condition {
        self.intern(Form::OneOf(variable, values))
    }

    pub fn tally(&mut self, tally: Tally) -> Condition {
        if tally.item == NEVER { NEVER } else { self.intern(Form::Tally(tally)) }
    }

    pub fn not(&mut self, condition: Condition) -> Condition {
        match self[condition] {
            Form::Constant(true) => NEVER,
            Form::Constant(false) => ALWAYS,
            Form::Not(operand) => operand,
            _ => self.intern(Form::Not(condition)),
        }
    }

    pub fn at_least(&mut self, count: usize, mut operands: Vec<Condition>) -> Condition {
        let count = count.saturating_sub(operands.iter().filter(|&&operand| operand == ALWAYS).count());
        operands.retain(|&operand| operand != ALWAYS && operand != NEVER);
        match operands[..] {
            _ if count == 0 => ALWAYS,
            _ if count > operands.len() => NEVER,
            [only] => only,
            _ => self.intern(Form::AtLeast(count, operands)),
        }
    }

    pub fn all(&mut self, operands: impl Into<Vec<Condition>>) -> Condition {
        let operands = operands.into();
        self.at_least(operands.len(), operands)
    }

    pub fn any(&mut self, operands: impl Into<Vec<Condition>>) -> Condition {
        self.at_least(1, operands.into())
    }

    /// Some conditions and all that they are made of, each after its own parts.
    pub fn parts(&self, mut pending: Vec<Condition>, budget: &Budget) -> Bounded<Vec<Condition>> {
        let mut reached = BTreeSet::new();
        while let Some(condition) = pending.pop() {
            budget.spend_entries(1)?;
            if reached.insert(condition) {
                pending.extend(self[condition].operands());
            }
        }
        Ok(Vec::from_iter(reached))
    }

    pub fn implication(&mut self, premise: Condition, conclusion: Condition) -> Condition {
        let exception = self.but_not(premise, conclusion);
        self.not(exception)
    }

    /// The first holds, and the second does not.
    pub fn but_not(&mut self, first: Condition, second: Condition) -> Condition {
        let not_second = self.not(second);
        self.all([first, not_second])
    }
}

impl Index<Condition> for Logic {
    type Output = Form;

    fn index(&self, condition: Condition) -> &Form {
        &self.forms[condition.0]
    }
}
