//! Entering a group and promoting its writes, which all groups share, and the two simple groups: `seq` and `loop`.

use std::collections::{BTreeMap, BTreeSet};

use super::facts::{Facts, Known};
use super::{Exit, Walk, Write};
use crate::admission::budget::Bounded;
use crate::admission::logic::ALWAYS;
use crate::admission::typing::{TypeMismatch, type_mismatch};
use crate::name::Path;
use crate::outline::NodeId;
use crate::syntax::{Flow, Group, Guard};
use crate::types::Type;

impl<'a> Walk<'a> {
    pub(super) fn group(&mut self, id: NodeId, group: &'a Group, before: Facts<'a>) -> Bounded<Exit<'a>> {
        if let Some(mismatch) = self.state_mismatch(&Path::root(), self.types.scope(id), &group.state, &before)? {
            self.refuse(id, format_args!("the incoming state does not fit its own: {mismatch}"));
        }
        let facts = self.copy(&before)?;
        let mut exit = match &group.flow {
            Flow::Seq => self.seq(id, facts),
            Flow::Choice { guards } => self.choice(id, guards, facts),
            Flow::Par { join } => self.par(id, group, join, facts),
            Flow::Loop { until, .. } => self.repeat(id, until.as_ref(), facts),
            Flow::Map { over, .. } => self.map(id, group, over, facts),
        }?;
        self.check_promotions(id, group, &exit)?;
        exit.writes = self.promoted_writes(id, group, &exit.writes)?;
        exit.facts = self.leave(id, group, before, exit.facts)?;
        Ok(exit)
    }

    /// Like [`type_mismatch`], except that a defined path counts as required, with its known type.
    fn state_mismatch(&self, path: &Path, outer: &Type, own: &Type, facts: &Facts) -> Bounded<Option<TypeMismatch>> {
        let (Type::Record { fields: offered }, Type::Record { fields: wanted }) = (outer, own) else {
            return type_mismatch(outer, own, self.budget);
        };
        self.budget.spend_entries(wanted.len() * (path.len() + 1))?;
        for (name, want) in wanted {
            let path = path.child(name);
            let known = facts.defined.get(&path);

            let found = match offered.get(name) {
                Some(offer) if offer.required || known.is_some() || !want.required => {
                    let ty = known.map_or(&offer.ty, |known| known.ty);
                    self.state_mismatch(&path, ty, &want.ty, facts)?
                }
                _ => want.required.then(TypeMismatch::absent),
            };
            if let Some(found) = found {
                return Ok(Some(found.inside(name)));
            }
        }
        Ok(None)
    }

    fn seq(&mut self, id: NodeId, facts: Facts<'a>) -> Bounded<Exit<'a>> {
        let mut exit = Exit { completes: ALWAYS, facts, writes: Vec::new() };
        let mut dead_end = None;
        for &child in &self.outline[id].children {
            if let Some(dead_end) = dead_end.take() {
                self.refuse(child, format_args!("it can never run, since {dead_end} before it never completes"));
            }
            self.reached_if[child] = exit.completes;
            let next = self.node(child, exit.facts)?;
            if !self.is_possible(next.completes)? {
                dead_end = Some(self.outline[child].name());
            }
            exit.completes = self.logic.all([exit.completes, next.completes]);
            exit.facts = next.facts;
            exit.writes.extend(next.writes);
        }
        Ok(exit)
    }

    /// The body is walked once, so it cannot rely on an earlier iteration.
    fn repeat(&mut self, id: NodeId, until: Option<&Guard>, facts: Facts<'a>) -> Bounded<Exit<'a>> {
        let exit = self.node(self.outline[id].children[0], facts)?;
        let Some(until) = until else { return Ok(exit) };
        let span = &self.outline[id].span;
        let always_runs =
            |node| span.contains(&node) && self.outline[node].executable().is_some() && exit.facts.ran.contains(node);
        let unreliable = self.named_by(until).find(|&node| !always_runs(node));
        if let Some(name) = unreliable.map(|node| self.outline[node].name()) {
            self.refuse(
                id,
                format_args!("`until` reads {name}, which is not a step or verifier that every iteration runs"),
            );
        }
        let converges = self.condition(until)?;
        if !self.is_possible(converges)? {
            self.refuse(id, "`until` can never be true");
        }
        Ok(exit)
    }

    fn check_promotions(&mut self, id: NodeId, group: &Group, exit: &Exit<'a>) -> Bounded<()> {
        self.budget.spend_entries(exit.facts.pending.len() + group.promoted.len())?;
        let span = &self.outline[id].span;
        // Whether a path's write only waits for a join, having been confirmed in its branch.
        let mut pending = BTreeMap::<&Path, bool>::new();
        for ((_, path), write) in exit.facts.pending.iter().filter(|((writer, _), _)| span.contains(writer)) {
            *pending.entry(path).or_default() |= write.join.is_some();
        }
        for path in &group.promoted {
            let is_confirmed = exit.facts.defined.get(path).is_some_and(|known| self.wrote(id, known))
                || pending.get(path) == Some(&true);
            let is_written = is_confirmed || pending.contains_key(path);
            let is_element = self.types.maps_promoting(id, path).next().is_some();
            let problem = match (&group.flow, group.state.requires(path)) {
                (Flow::Map { .. }, _) if !is_written => "which its body does not write on every route",
                (Flow::Map { .. }, _) => continue,
                (_, false) if !is_written => "which is optional, and not written on every route through it",
                (_, true) if is_element && !is_confirmed => {
                    "a map's element, without writing it and ruling out the writer's errors"
                }
                _ => continue,
            };
            self.refuse(id, format_args!("it promotes {path}, {problem}"));
        }
        Ok(())
    }

    /// The parts of the writes inside a group that come out of it.
    fn promoted_writes(&mut self, id: NodeId, group: &Group, writes: &[Write<'a>]) -> Bounded<Vec<Write<'a>>> {
        self.budget.spend(writes.len().saturating_mul(group.promoted.len()))?;
        let mut promoted = Vec::new();
        for Write { path, ty } in writes {
            if let Some(ty) = ty.filter(|_| group.promoted.contains(path)) {
                self.check_promoted_type(id, path, ty, self.types.in_scope(id, path).map(|found| found.ty))?;
            }
            let parts: BTreeSet<_> = group.promoted.iter().filter_map(|own| own.intersection(path)).collect();
            self.budget.spend_entries(parts.len())?;
            promoted
                .extend(parts.into_iter().map(|part| Write { path: part.clone(), ty: ty.filter(|_| part == path) }));
        }
        Ok(promoted)
    }

    pub(super) fn check_promoted_type(
        &mut self,
        id: NodeId,
        path: &Path,
        ty: &Type,
        place: Option<&Type>,
    ) -> Bounded<()> {
        if let Some(place) = place
            && let Some(mismatch) = type_mismatch(ty, place, self.budget)?
        {
            self.refuse(id, format_args!("what it promotes to {path} may not fit the enclosing state: {mismatch}"));
        }
        Ok(())
    }

    /// Writes made inside a group survive only at or below a promoted path.
    fn leave(&mut self, id: NodeId, group: &Group, before: Facts<'a>, mut facts: Facts<'a>) -> Bounded<Facts<'a>> {
        self.budget.spend_entries(facts.size())?;
        let span = &self.outline[id].span;
        let is_promoted = |path: &Path| (1..=path.len()).any(|length| group.promoted.contains(&path[..length]));
        facts.pending.retain(|write @ (writer, path), _| {
            if span.contains(writer) { is_promoted(path) } else { !facts.confirmed.contains_key(write) }
        });
        facts.confirmed.retain(|(writer, _), _| !span.contains(writer));
        let own = facts.defined_by(span).filter(|(path, _)| is_promoted(path)).collect();
        let older = facts.confirmed.iter().filter(|(write, _)| !before.confirmed.contains_key(write));
        let older = older.map(|((writer, path), ty)| (path.clone(), Known { ty, writer: Some(*writer) })).collect();
        facts.defined = before.defined;
        facts.define(older);
        facts.define(own);
        facts.ran.insert(id);
        Ok(facts)
    }
}
