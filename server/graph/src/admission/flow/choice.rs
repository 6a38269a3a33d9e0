//! A `choice`: what each route proves, and what holds after all of them.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Known, Pending};
use super::{Exit, Walk};
use crate::admission::budget::Bounded;
use crate::admission::logic::{ALWAYS, Condition};
use crate::admission::typing::assignable;
use crate::name::Path;
use crate::outline::NodeId;
use crate::syntax::Guard;
use crate::types::Type;

/// A route that can complete, with the facts at its end.
struct Route<'a> {
    node: NodeId,
    /// At first the route's own guard. Once all routes are known, it also requires the earlier guards to be false.
    taken: Condition,
    facts: Facts<'a>,
}

impl<'a> Walk<'a> {
    pub(super) fn choice(&mut self, id: NodeId, guards: &[Guard], before: Facts<'a>) -> Bounded<Exit<'a>> {
        let children = &self.outline[id].children;
        let this_item = self.this_item_is_counted(guards);
        let mut remaining = self.joins_are_decided(guards);
        let mut named = BTreeSet::new();
        let mut completes = Vec::new();
        let mut writes = Vec::new();
        let mut open_routes = Vec::new();
        for (position, &child) in children.iter().enumerate() {
            let guard = match guards.get(position) {
                Some(guard) => {
                    self.check_visible(id, guard, ALWAYS, &before)?;
                    named.extend(self.named_by(guard));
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
            let known = self.logic.all([route, this_item]);
            let facts = self.confirm(known, &named, self.copy(&before)?)?;
            let exit = self.node(child, facts)?;
            let completes_here = self.logic.all([route, exit.completes]);
            completes.push(completes_here);
            writes.extend(exit.writes);
            if self.is_possible(completes_here)? {
                open_routes.push(Route { node: child, taken: guard, facts: exit.facts });
            }
        }
        // Counts inside their own map are tied to the current item too loosely to prove that a route is missing.
        if this_item == ALWAYS && self.is_possible(remaining)? {
            self.refuse(id, "its guards do not cover every outcome, errors included, and it has no `otherwise`");
        }
        let facts = self.merge_routes(id, before, open_routes)?;
        Ok(Exit { completes: self.logic.any(completes), facts, writes })
    }

    /// Adds what is certain once `route`, whose guards name the nodes `named`, has been taken.
    fn confirm(&mut self, route: Condition, named: &BTreeSet<NodeId>, mut facts: Facts<'a>) -> Bounded<Facts<'a>> {
        let mut implied = BTreeMap::new();
        let mut confirmed = BTreeMap::<NodeId, Vec<_>>::new();
        for ((writer, path), Pending { ty, when, join }) in &facts.pending {
            let holds = match implied.get(when) {
                Some(&holds) => holds,
                None => self.implies(route, *when)?,
            };
            implied.insert(*when, holds);
            if holds && join.is_none_or(|par| named.contains(&par)) {
                confirmed.entry(*writer).or_default().push((path.clone(), Known { ty, writer: Some(*writer) }));
            }
        }
        for (writer, paths) in confirmed {
            for (path, known) in &paths {
                facts.pending.remove(&(writer, path.clone()));
                facts.confirmed.insert((writer, path.clone()), known.ty);
            }
            facts.define(paths);
        }
        let parts = self.logic.parts(vec![route], self.budget)?;
        for node in parts.iter().filter_map(|&part| self.logic[part].node()).collect::<BTreeSet<_>>() {
            let answered = self.has_no_error(node);
            if self.outline[node].is_answer_used && self.implies(route, answered)? {
                facts.answered.insert(node);
            }
        }
        Ok(facts)
    }

    /// Keeps what holds on every route that can complete.
    fn merge_routes(&mut self, id: NodeId, before: Facts<'a>, mut routes: Vec<Route<'a>>) -> Bounded<Facts<'a>> {
        if routes.len() == 1 {
            return Ok(routes.swap_remove(0).facts);
        }
        let span = &self.outline[id].span;
        // Later nodes run only if the choice completed, so only these routes need telling apart.
        if let Some(last) = routes.last_mut() {
            last.taken = ALWAYS;
        }
        let mut remaining = ALWAYS;
        for route in &mut routes {
            let guard = route.taken;
            route.taken = self.logic.all([remaining, guard]);
            remaining = self.logic.but_not(remaining, guard);
            route.facts.assume_joins(span);
        }
        let Some((first, others)) = routes.split_first() else { return Ok(before) };
        let Facts { ran, answered, confirmed, .. } = self.copy(&first.facts)?;
        let mut merged = Facts { ran, answered, confirmed, ..before };
        let mut defined: BTreeMap<_, _> = first.facts.defined_by(span).collect();
        for Route { facts, .. } in others {
            merged.ran.intersect(&facts.ran);
            merged.intersect_proofs(facts);
            let so_far = std::mem::take(&mut defined);
            for (path, known) in facts.defined_by(span) {
                let Some(other) = so_far.get(&path) else { continue };
                if let Some(ty) = self.wider(known.ty, other.ty)? {
                    defined.insert(path, Known { ty, ..known });
                }
            }
        }
        merged.define(defined.into_iter().collect());
        for Route { node, taken, facts } in &routes {
            let ran = self.outline[*node].span.clone().filter(|&inside| facts.ran.contains(inside));
            merged.ran_if.extend(ran.map(|inside| (inside, *taken)));
        }
        for (path, pending) in self.written_on_every_route(id, &routes)? {
            if !merged.defined.get(&path).is_some_and(|known| self.wrote(id, known)) {
                merged.pending.insert((id, path), pending);
            }
        }
        Ok(merged)
    }

    /// Each such path is pending on the write of whichever route is taken.
    fn written_on_every_route(&mut self, id: NodeId, routes: &[Route<'a>]) -> Bounded<BTreeMap<Path, Pending<'a>>> {
        let mut everywhere = BTreeMap::<Path, Pending>::new();
        for (position, route) in routes.iter().enumerate() {
            let so_far = std::mem::take(&mut everywhere);
            for (path, mut write) in self.written_inside(id, &route.facts) {
                write.when = self.logic.implication(route.taken, write.when);
                if position > 0 {
                    let Some(other) = so_far.get(&path) else { continue };
                    let Some(ty) = self.wider(write.ty, other.ty)? else { continue };
                    write = Pending { ty, when: self.logic.all([other.when, write.when]), join: None };
                }
                everywhere.insert(path, write);
            }
        }
        Ok(everywhere)
    }

    /// The paths that were written inside a group, each with the condition under which that is certain.
    pub(super) fn written_inside(&mut self, id: NodeId, facts: &Facts<'a>) -> BTreeMap<Path, Pending<'a>> {
        let span = &self.outline[id].span;
        let mut written = BTreeMap::<Path, Pending>::new();
        for ((_, path), pending) in facts.pending.iter().filter(|((writer, _), _)| span.contains(writer)) {
            let known = written.entry(path.clone()).or_insert(*pending);
            *known = Pending { ty: pending.ty, when: self.logic.any([known.when, pending.when]), join: None };
        }
        for (path, known) in facts.defined.iter().filter(|(_, known)| self.wrote(id, known)) {
            written.insert(path.clone(), Pending { ty: known.ty, when: ALWAYS, join: None });
        }
        written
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
