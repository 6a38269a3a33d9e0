//! A `par`: when it joins, and what holds whichever branches win.

use std::collections::BTreeMap;

use super::facts::{Facts, Pending};
use super::{Exit, Walk, Write};
use crate::admission::budget::Bounded;
use crate::admission::logic::{ALWAYS, Condition, NEVER};
use crate::name::Path;
use crate::outline::NodeId;
use crate::syntax::{Group, Guard, Join};

/// How a `par` picks its winners.
struct Race {
    needed: usize,
    /// When each branch is a candidate.
    wins: Vec<Condition>,
    /// When there are enough winners.
    met: Condition,
}

impl<'a> Walk<'a> {
    pub(super) fn par(&mut self, id: NodeId, group: &Group, join: &Join, before: Facts<'a>) -> Bounded<Exit<'a>> {
        let mut branches = Vec::new();
        for &child in &self.outline[id].children {
            let mut branch = self.node(child, self.copy(&before)?)?;
            branch.facts.assume_joins(&self.outline[child].span);
            branches.push(branch);
        }
        let completions: Vec<_> = branches.iter().map(|branch| branch.completes).collect();
        let needed = join.winners_needed(branches.len());
        let wins = match join {
            Join::First { when } => self.satisfiers(id, when, &before, &branches)?,
            _ => completions.clone(),
        };
        let met = self.logic.at_least(needed, wins.clone());
        let (unmet, completes) = if matches!(join, Join::First { .. }) {
            let all_complete = self.logic.all(completions.clone());
            (self.logic.but_not(all_complete, met), self.logic.any([met, all_complete]))
        } else {
            (self.logic.not(met), met)
        };
        self.joins.insert(id, [met, unmet]);
        self.check_conflicts(id, group, join, &branches)?;
        let mut facts = before;
        let race = Race { needed, wins, met };
        if self.is_possible(met)? {
            self.keep_what_all_learned(id, &mut facts, &branches, &race)?;
            self.keep_what_winners_did(id, &mut facts, &branches, &race)?;
        } else {
            // A `first` that nothing can satisfy goes on all the same.
            let race = Race { needed, wins: completions, met: completes };
            self.keep_what_all_learned(id, &mut facts, &branches, &race)?;
        }
        Ok(Exit { completes, facts, writes: branches.into_iter().flat_map(|branch| branch.writes).collect() })
    }

    /// When each branch wins a `first`: it completes, has run all that `when` reads, and makes it true.
    fn satisfiers(&mut self, id: NodeId, when: &Guard, before: &Facts, branches: &[Exit]) -> Bounded<Vec<Condition>> {
        self.check_visible(id, when, ALWAYS, before)?;
        let holds = self.condition(when)?;
        let mut nodes = Vec::new();
        for part in when.parts() {
            let named = part.controls().iter().filter_map(|control| self.outline.find(&control.node));
            let is_tally = matches!(part, Guard::KOfMap { .. });
            nodes.extend(named.map(|node| if is_tally { self.seen_from(id, node) } else { node }));
        }
        self.budget.spend(nodes.len() * branches.len())?;
        let wins = branches.iter().map(|branch| {
            let sees_all = nodes.iter().all(|&node| branch.facts.ran.contains(node));
            if sees_all { self.logic.all([branch.completes, holds]) } else { NEVER }
        });
        Ok(wins.collect())
    }

    /// The outermost map that hides `node` from a `par`, or else the node itself.
    fn seen_from(&self, par: NodeId, node: NodeId) -> NodeId {
        let maps = std::iter::successors(self.outline[node].map, |&map| self.outline[map].map);
        maps.take_while(|&map| !self.outline[map].span.contains(&par)).last().unwrap_or(node)
    }

    fn check_conflicts(&mut self, id: NodeId, group: &Group, join: &Join, branches: &[Exit<'a>]) -> Bounded<()> {
        let mut writes = Vec::new();
        for (branch, node) in branches.iter().zip(&group.children) {
            writes.extend(branch.writes.iter().map(|write| (write, &node.name)));
        }
        writes.sort_by_key(|(write, _)| &write.path);
        for (index, (Write { path, ty }, branch)) in writes.iter().enumerate() {
            let overlapping = writes[index + 1..].iter().take_while(|(other, _)| other.path.starts_with(path));
            for (other, other_branch) in overlapping {
                self.budget.spend_entries(1)?;
                if *join == Join::All && branch != other_branch {
                    self.refuse(id, format_args!("its branches {branch} and {other_branch} both write {}", other.path));
                    return Ok(());
                }
                if let (Some(ty), Some(other_ty)) = (ty, other.ty)
                    && *path == other.path
                    && group.promoted.contains(path)
                    && self.wider(ty, other_ty)?.is_none()
                {
                    self.refuse(id, format_args!("it promotes {path}, to which two unrelated types are written"));
                    return Ok(());
                }
            }
        }
        Ok(())
    }

    /// Keeps what every branch that can win has learned about the nodes before the `par`.
    fn keep_what_all_learned(
        &mut self,
        id: NodeId,
        facts: &mut Facts<'a>,
        branches: &[Exit<'a>],
        race: &Race,
    ) -> Bounded<()> {
        let mut is_first = true;
        for (branch, &wins) in branches.iter().zip(&race.wins) {
            let is_winner = self.logic.all([wins, race.met]);
            if !self.is_possible(is_winner)? {
                continue;
            }
            if std::mem::take(&mut is_first) {
                facts.answered = branch.facts.answered.clone();
                facts.answered.truncate(id);
                facts.confirmed = branch.facts.confirmed.clone();
            }
            facts.intersect_proofs(&branch.facts);
        }
        Ok(())
    }

    /// Keeps what a branch did if every possible set of winners holds a branch that did it.
    fn keep_what_winners_did(
        &mut self,
        id: NodeId,
        facts: &mut Facts<'a>,
        branches: &[Exit<'a>],
        race: &Race,
    ) -> Bounded<()> {
        let mut defined = BTreeMap::<Path, Vec<_>>::new();
        for (position, Exit { facts: branch, .. }) in branches.iter().enumerate() {
            let span = &self.outline[self.outline[id].children[position]].span;
            if self.always_among_winners(race, &[position])? {
                facts.ran.extend(span.clone().filter(|&node| branch.ran.contains(node)));
                facts.answered.extend(span.clone().filter(|&node| branch.answered.contains(node)));
                facts.ran_if.extend(branch.ran_if.range(span.clone()));
                let inside = branch.pending.iter().filter(|((writer, _), _)| span.contains(writer));
                facts.pending.extend(inside.map(|(key, write)| (key.clone(), *write)));
            }
            for (path, known) in branch.defined_by(span) {
                defined.entry(path).or_default().push((position, known.ty));
            }
        }
        for (path, writes) in defined {
            let (holders, types): (Vec<_>, Vec<_>) = writes.into_iter().unzip();
            let mut widest = types.first().copied();
            for ty in types {
                widest = widest.map_or(Ok(None), |widest| self.wider(widest, ty))?;
            }
            if let Some(ty) = widest
                && self.always_among_winners(race, &holders)?
            {
                facts.pending.insert((id, path), Pending { ty, when: race.met, join: Some(id) });
            }
        }
        Ok(())
    }

    /// Whether every possible set of winners holds one of these branches, whose positions are sorted.
    fn always_among_winners(&mut self, race: &Race, holders: &[usize]) -> Bounded<bool> {
        self.budget.spend(race.wins.len())?;
        let others = race.wins.iter().enumerate().filter(|(position, _)| holders.binary_search(position).is_err());
        let without_them = self.logic.at_least(race.needed, others.map(|(_, &wins)| wins).collect());
        Ok(!self.is_possible(without_them)?)
    }
}
