//! A `choice`: what each route proves, and what holds after all of them.

use std::collections::BTreeMap;

use super::facts::{Facts, Known, Pending};
use super::{Exit, Walk};
use crate::admission::budget::Bounded;
use crate::admission::logic::{ALWAYS, Condition};
use crate::admission::typing::assignable;
use crate::name::Path;
use crate::outline::NodeId;
use crate::syntax::Guard;
use crate::types::Type;

impl<'a> Walk<'a> {
    pub(super) fn choice(&mut self, id: NodeId, guards: &[Guard], before: Facts<'a>) -> Bounded<Exit<'a>> {
        let children = &self.outline[id].children;
        let (mut remaining, mut completes, mut writes) = (self.premises(guards), Vec::new(), Vec::new());
        let mut open_routes = Vec::new();
        for (position, &child) in children.iter().enumerate() {
            let guard = match guards.get(position) {
                Some(guard) => {
                    self.check_visible(id, guard, ALWAYS, &before)?;
                    self.condition(guard)?
                }
                None => ALWAYS,
            };
            let route = self.logic.all([remaining, guard]);
            remaining = self.logic.but_not(remaining, guard);
            if !self.is_possible(route)? {
                let name = self.outline[child].name();
                self.refuse(id, format_args!("no outcome leads to {name}, given the guards up to it"));
            }
            self.reached_if[child] = route;
            let facts = self.confirm(route, self.copy(&before)?)?;
            let exit = self.node(child, facts)?;
            completes.push(self.logic.all([route, exit.completes]));
            writes.extend(exit.writes);
            if self.is_possible(exit.completes)? {
                open_routes.push((child, route, exit.facts));
            }
        }
        if self.is_possible(remaining)? {
            self.refuse(
                id,
                "its guards do not cover every outcome, errors included, and it has no `otherwise`",
            );
        }
        let facts = self.merge_routes(id, before, open_routes)?;
        Ok(Exit { completes: self.logic.any(completes), facts, writes })
    }

    /// Adds what is certain once `route` has been taken.
    fn confirm(&mut self, route: Condition, mut facts: Facts<'a>) -> Bounded<Facts<'a>> {
        let mut implied = BTreeMap::new();
        let mut confirmed = BTreeMap::<NodeId, Vec<_>>::new();
        for ((writer, path), Pending { ty, when }) in &facts.pending {
            let holds = match implied.get(when) {
                Some(&holds) => holds,
                None => self.implies(route, *when)?,
            };
            implied.insert(*when, holds);
            if holds {
                confirmed.entry(*writer).or_default().push((path.clone(), *ty));
            }
        }
        for (writer, paths) in confirmed {
            facts.define(writer, &paths);
        }
        for node in self.logic.nodes(route, self.budget)? {
            let answered = self.has_no_error(node);
            if self.outline[node].executable().is_some() && self.implies(route, answered)? {
                facts.answered.insert(node);
            }
        }
        Ok(facts)
    }

    /// Keeps what holds on every route that can complete.
    fn merge_routes(
        &mut self,
        id: NodeId,
        before: Facts<'a>,
        routes: Vec<(NodeId, Condition, Facts<'a>)>,
    ) -> Bounded<Facts<'a>> {
        let Some(((_, _, first), others)) = routes.split_first() else { return Ok(before) };
        let mut merged = Facts { ran_if: before.ran_if, pending: before.pending, ..self.copy(first)? };
        for (_, _, facts) in others {
            self.budget.spend_entries(merged.size())?;
            merged.ran.intersect(&facts.ran);
            merged.answered.intersect(&facts.answered);
            for (path, known) in std::mem::take(&mut merged.defined) {
                let Some(other) = facts.defined.get(&path) else { continue };
                merged.defined.extend(self.common(known, *other)?.map(|known| (path, known)));
            }
        }
        for (child, route, facts) in &routes {
            for node in self.outline[*child].span.clone().filter(|&node| facts.ran.contains(node)) {
                merged.ran_if.insert(node, *route);
            }
        }
        let mut written: Option<BTreeMap<Path, (&Type, Vec<Condition>)>> = None;
        for (_, route, facts) in &routes {
            let mut here = BTreeMap::new();
            for (path, Pending { ty, when }) in self.written_inside(id, facts) {
                let taken = self.logic.all([*route, when]);
                match written.as_mut().map(|written| written.remove(&path)) {
                    None => drop(here.insert(path, (ty, vec![taken]))),
                    Some(Some((other, mut conditions))) => {
                        conditions.push(taken);
                        here.extend(self.wider(ty, other)?.map(|ty| (path, (ty, conditions))));
                    }
                    Some(None) => {}
                }
            }
            written = Some(here);
        }
        for (path, (ty, conditions)) in written.unwrap_or_default() {
            if !merged.defined.get(&path).is_some_and(|known| self.wrote(id, known)) {
                merged.pending.insert((id, path), Pending { ty, when: self.logic.any(conditions) });
            }
        }
        Ok(merged)
    }

    /// The paths that were written inside a group, each with the condition under which that is certain.
    pub(super) fn written_inside(&mut self, id: NodeId, facts: &Facts<'a>) -> BTreeMap<Path, Pending<'a>> {
        let span = &self.outline[id].span;
        let mut written = BTreeMap::<Path, Pending>::new();
        for ((_, path), pending) in facts.pending.iter().filter(|((writer, _), _)| span.contains(writer)) {
            let known = written.entry(path.clone()).or_insert(*pending);
            *known = Pending { ty: pending.ty, when: self.logic.any([known.when, pending.when]) };
        }
        for (path, known) in facts.defined.iter().filter(|(_, known)| self.wrote(id, known)) {
            written.insert(path.clone(), Pending { ty: known.ty, when: ALWAYS });
        }
        written
    }

    /// What is known of a value that came one of two ways. It was written in a group only if both were.
    pub(super) fn common(&self, first: Known<'a>, second: Known<'a>) -> Bounded<Option<Known<'a>>> {
        Ok(self.wider(first.ty, second.ty)?.map(|ty| Known { ty, writer: first.writer.min(second.writer) }))
    }

    /// The one of two types that the other is assignable to.
    pub(super) fn wider(&self, first: &'a Type, second: &'a Type) -> Bounded<Option<&'a Type>> {
        Ok(if std::ptr::eq(first, second) || assignable(first, second, self.budget)? {
            Some(second)
        } else {
            assignable(second, first, self.budget)?.then_some(first)
        })
    }
}
