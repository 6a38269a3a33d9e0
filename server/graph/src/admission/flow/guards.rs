//! What a guard may read, and what it means as a condition.

use super::Walk;
use super::facts::Facts;
use crate::admission::budget::Bounded;
use crate::admission::logic::{ALWAYS, Condition, NEVER, Tally, Variable};
use crate::admission::references::domain;
use crate::interpreter::NodeError;
use crate::name::Labels;
use crate::outline::NodeId;
use crate::syntax::{Control, Flow, Guard, Source};

/// An executable node's variable has one value for each error, and then this value for no error.
const NO_ERROR: usize = NodeError::ALL.len();

impl Walk<'_> {
    pub(super) fn has_no_error(&mut self, node: NodeId) -> Condition {
        self.logic.one_of(Variable { node, signal: None, size: NO_ERROR + 1 }, vec![NO_ERROR])
    }

    pub(super) fn named_by(&self, guard: &Guard) -> impl Iterator<Item = NodeId> {
        guard.parts().flat_map(Guard::controls).filter_map(|control| self.outline.find(&control.node))
    }

    pub(super) fn condition(&mut self, guard: &Guard) -> Bounded<Condition> {
        let mut operands = Vec::new();
        for operand in guard.operands() {
            operands.push(self.condition(operand)?);
        }
        Ok(match guard {
            Guard::In { control, labels } => self.matches(control, labels)?,
            Guard::KOfN { count, controls, labels } => {
                let matches = controls.iter().map(|control| self.matches(control, labels)).collect::<Bounded<_>>()?;
                self.logic.at_least(*count as usize, matches)
            }
            Guard::KOfMap { count, control, labels } => {
                let Some(node) = self.outline.find(&control.node) else { return Ok(NEVER) };
                let Some(map) = self.outline[node].map else { return Ok(NEVER) };
                let on_the_way = [node].into_iter().chain(self.outline.ancestors(node)).take_while(|&id| id != map);
                let mut item: Vec<_> = on_the_way.map(|id| self.reached_if[id]).collect();
                item.push(self.matches(control, labels)?);
                let item = self.logic.all(item);
                self.items_meet(map, *count as usize, item)
            }
            Guard::All(_) => self.logic.all(operands),
            Guard::Any(_) => self.logic.any(operands),
            Guard::Not(_) => self.logic.but_not(ALWAYS, operands[0]),
        })
    }

    /// Each `par` that the guards read has one of its labels. That leaves out the outcomes under which a `first`
    /// is not satisfied and not all its branches complete.
    pub(super) fn joins_are_decided(&mut self, guards: &[Guard]) -> Condition {
        let direct = guards.iter().flat_map(Guard::parts).filter(|guard| !matches!(guard, Guard::KOfMap { .. }));
        let nodes = direct.flat_map(Guard::controls).filter_map(|control| self.outline.find(&control.node));
        let decided: Vec<_> = nodes.filter_map(|node| Some(self.logic.any(*self.joins.get(&node)?))).collect();
        self.logic.all(decided)
    }

    /// Where a `k_of_map` stands inside the map that it counts, what it says of the items holds for the current item.
    pub(super) fn this_item_is_counted(&mut self, guards: &[Guard]) -> Condition {
        let tallies = guards.iter().flat_map(Guard::parts).filter(|guard| matches!(guard, Guard::KOfMap { .. }));
        let mut links = Vec::new();
        for node in tallies.flat_map(Guard::controls).filter_map(|control| self.outline.find(&control.node)) {
            if let Some(map) = self.outline[node].map.filter(|map| self.items.contains_key(map)) {
                let this_item = self.has_no_error(node);
                let items = self.holds_for_items(map, this_item);
                links.push(self.logic.implication(items, this_item));
            }
        }
        self.logic.all(links)
    }

    /// At least `count` of a map's items meet the condition `item`.
    pub(super) fn items_meet(&mut self, map: NodeId, count: usize, item: Condition) -> Condition {
        self.logic.tally(Tally { map, max_items: self.outline[map].item_limit as usize, count, item })
    }

    fn matches(&mut self, control: &Control, labels: &Labels) -> Bounded<Condition> {
        let Some(node) = self.outline.find(&control.node) else { return Ok(NEVER) };
        if let (Some(&[met, unmet]), Some(own)) =
            (self.joins.get(&node), self.outline[node].flow().and_then(Flow::control))
        {
            let when = |label, condition| if labels.contains(label) { condition } else { NEVER };
            return Ok(self.logic.any([when(own.met, met), when(own.unmet, unmet)]));
        }
        let Some(domain) = domain(self.outline, node, control) else { return Ok(NEVER) };
        let size = domain.iter().len();
        self.budget.spend_entries(size)?;
        let values = domain.iter().enumerate().filter(|(_, label)| labels.contains(label.as_str()));
        let values = values.map(|(value, _)| value).collect();
        Ok(match control.source {
            Source::Error => self.logic.one_of(Variable { node, signal: None, size: NO_ERROR + 1 }, values),
            Source::Group => self.logic.one_of(Variable { node, signal: None, size }, values),
            Source::Signal => {
                let answered = self.has_no_error(node);
                let signalled = self.logic.one_of(Variable { node, signal: control.field.clone(), size }, values);
                self.logic.all([answered, signalled])
            }
        })
    }

    /// Checks that the nodes which a guard of `owner` reads have run. `given` is what the operands to the
    /// guard's left have established.
    pub(super) fn check_visible(
        &mut self,
        owner: NodeId,
        guard: &Guard,
        given: Condition,
        facts: &Facts,
    ) -> Bounded<()> {
        let is_race = matches!(self.outline[owner].flow(), Some(Flow::Par { .. }));
        for control in guard.controls() {
            let Some(node) = self.outline.find(&control.node) else { continue };
            let map = self.outline[node].map.filter(|_| matches!(guard, Guard::KOfMap { .. }));
            let route = facts.ran_if.get(&node).copied().filter(|_| control.source == Source::Error);
            let is_visible = facts.ran.contains(node)
                || map.is_some_and(|map| facts.ran.contains(map))
                || (is_race && node != owner && self.outline[owner].span.contains(&node))
                || route.map_or(Ok(false), |route| self.implies(given, route))?;
            if !is_visible {
                self.refuse(owner, format_args!("a guard reads {}, which may not have run", control.node));
            }
        }
        let mut given = given;
        for operand in guard.operands() {
            self.check_visible(owner, operand, given, facts)?;
            let held = self.condition(operand)?;
            given = match guard {
                Guard::All(_) => self.logic.all([given, held]),
                _ => self.logic.but_not(given, held),
            };
        }
        Ok(())
    }
}
