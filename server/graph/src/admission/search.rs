//! Looks for outcomes under which a condition holds.
//!
//! The search decides one variable at a time, picks only variables that still matter, and tries one value
//! for each set of values that the condition cannot tell apart. So its cost follows the condition, not the
//! number of outcomes.

use std::collections::{BTreeMap, BTreeSet};

use super::budget::{Bounded, Budget, Exhausted};
use super::logic::{Condition, Form, Logic, Tally, Variable};
use crate::outline::NodeId;

/// An item's condition may count the items of an earlier map, and so on. Each such step takes stack.
const MAX_TALLY_NESTING: usize = 16;

pub(super) fn is_possible(logic: &Logic, condition: Condition, budget: &Budget) -> Bounded<bool> {
    Search { logic, budget, nesting: 0 }.satisfy(&[(condition, true)])
}

#[derive(Clone, Copy)]
struct Search<'a> {
    logic: &'a Logic,
    budget: &'a Budget,
    nesting: usize,
}

/// A part of a condition, with its operands given as positions in the same list.
enum Part<'a> {
    Constant(bool),
    OneOf { unknown: usize, values: &'a [usize] },
    Not(usize),
    AtLeast(usize, Vec<usize>),
}

/// A variable, or the truth of a tally.
struct Unknown {
    candidates: Vec<usize>,
    /// The position of the candidate that is being tried.
    chosen: Option<usize>,
    tally: Option<Tally>,
}

/// Conditions that must be true or false, laid out for evaluation. The last part is their conjunction.
struct Problem<'a> {
    parts: Vec<Part<'a>>,
    unknowns: Vec<Unknown>,
    /// The parts that tallies read from outside their maps, and that all their items therefore share.
    shared: Vec<(Condition, usize)>,
    size: usize,
}

impl<'a> Search<'a> {
    fn satisfy(self, goals: &[(Condition, bool)]) -> Bounded<bool> {
        let mut problem = self.lay_out(goals)?;
        let mut decided = Vec::new();
        let mut truth = Vec::new();
        loop {
            self.budget.spend(problem.size)?;
            problem.evaluate(&mut truth);
            if let Some(next) = problem.open_unknown(&truth) {
                problem.unknowns[next].chosen = Some(0);
                decided.push(next);
                continue;
            }
            if truth.last() == Some(&Some(true)) && self.tallies_can_hold(&problem, &truth)? {
                return Ok(true);
            }
            loop {
                let Some(&last) = decided.last() else { return Ok(false) };
                let Unknown { candidates, chosen, .. } = &mut problem.unknowns[last];
                *chosen = chosen.map(|position| position + 1).filter(|&position| position < candidates.len());
                if chosen.is_some() {
                    break;
                }
                decided.pop();
            }
        }
    }

    fn lay_out(self, goals: &[(Condition, bool)]) -> Bounded<Problem<'a>> {
        let mut order = self.logic.parts(goals.iter().map(|&(goal, _)| goal).collect(), self.budget)?;
        let shared = self.shared_parts(&order)?;
        order.extend(&shared);
        order.sort();
        order.dedup();
        let size = order.iter().map(|&part| 1 + self.logic[part].operands().len()).sum();
        let position = |condition: &Condition| order.partition_point(|earlier| earlier < condition);
        let mut parts = Vec::new();
        let mut unknowns = Vec::new();
        let mut variables = BTreeMap::<&Variable, (usize, Vec<&[usize]>)>::new();
        for &condition in &order {
            let mut add_unknown = |candidates, tally| {
                unknowns.push(Unknown { candidates, chosen: None, tally });
                unknowns.len() - 1
            };
            parts.push(match &self.logic[condition] {
                Form::Constant(value) => Part::Constant(*value),
                Form::Not(operand) => Part::Not(position(operand)),
                Form::AtLeast(count, operands) => Part::AtLeast(*count, operands.iter().map(position).collect()),
                Form::Tally(tally) => Part::OneOf { unknown: add_unknown(vec![0, 1], Some(*tally)), values: &[1] },
                Form::OneOf(variable, values) => {
                    let (unknown, sets) =
                        variables.entry(variable).or_insert_with(|| (add_unknown(Vec::new(), None), Vec::new()));
                    sets.push(values);
                    Part::OneOf { unknown: *unknown, values }
                }
            });
        }
        for (variable, (unknown, sets)) in variables {
            unknowns[unknown].candidates = self.distinct_values(variable.size, &sets)?;
        }
        let mut conjuncts = Vec::new();
        for (goal, wanted) in goals {
            parts.push(if *wanted { Part::AtLeast(1, vec![position(goal)]) } else { Part::Not(position(goal)) });
            conjuncts.push(parts.len() - 1);
        }
        parts.push(Part::AtLeast(conjuncts.len(), conjuncts));
        let shared = shared.into_iter().map(|part| (part, position(&part))).collect();
        Ok(Problem { parts, unknowns, shared, size })
    }

    fn shared_parts(self, parts: &[Condition]) -> Bounded<BTreeSet<Condition>> {
        let mut shared = BTreeSet::new();
        for &part in parts {
            let Form::Tally(Tally { map, item, .. }) = self.logic[part] else { continue };
            let is_earlier = |part: &Condition| self.logic[*part].node().is_some_and(|node| node < map);
            shared.extend(self.logic.parts(vec![item], self.budget)?.into_iter().filter(is_earlier));
        }
        Ok(shared)
    }

    /// One value for each way of being in some of the sets and not in the others.
    fn distinct_values(self, size: usize, sets: &[&[usize]]) -> Bounded<Vec<usize>> {
        self.budget.spend_entries(size + sets.iter().map(|set| set.len()).sum::<usize>())?;
        let mut memberships = vec![Vec::new(); size];
        for (index, set) in sets.iter().enumerate() {
            for &value in *set {
                memberships[value].push(index);
            }
        }
        Ok(memberships.into_iter().zip(0..).collect::<BTreeMap<_, _>>().into_values().collect())
    }

    /// Whether each map can have items that make its tallies as true or as false as has been decided.
    fn tallies_can_hold(self, problem: &Problem, truth: &[Option<bool>]) -> Bounded<bool> {
        let shared: Vec<_> =
            problem.shared.iter().map(|&(part, position)| (part, truth[position] == Some(true))).collect();
        let mut maps = BTreeMap::<(NodeId, usize), BTreeMap<Condition, Quota>>::new();
        for unknown in &problem.unknowns {
            let (Some(tally), Some(chosen)) = (unknown.tally, unknown.chosen) else { continue };
            let quotas = maps.entry((tally.map, tally.max_items)).or_default();
            let quota = quotas.entry(tally.item).or_insert(Quota { at_least: 0, below: None });
            if chosen == 1 {
                quota.at_least = quota.at_least.max(tally.count);
            } else {
                quota.below = Some(quota.below.map_or(tally.count, |below| below.min(tally.count)));
            }
        }
        for ((_, max_items), quotas) in maps {
            let (conditions, quotas): (Vec<_>, Vec<_>) = quotas.into_iter().unzip();
            if !self.can_fill(&quotas, &self.kinds_of_item(&conditions, &shared)?, max_items)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Each combination of the conditions that a single item can meet.
    fn kinds_of_item(self, conditions: &[Condition], shared: &[(Condition, bool)]) -> Bounded<Vec<Vec<bool>>> {
        if self.nesting == MAX_TALLY_NESTING {
            return Err(Exhausted);
        }
        let nested = Self { nesting: self.nesting + 1, ..self };
        let mut kinds = vec![Vec::new()];
        for _ in conditions {
            for kind in std::mem::take(&mut kinds) {
                for meets in [false, true] {
                    let longer = [&kind[..], &[meets]].concat();
                    let mut goals = shared.to_vec();
                    goals.extend(conditions.iter().copied().zip(longer.iter().copied()));
                    if nested.satisfy(&goals)? {
                        kinds.push(longer);
                    }
                }
            }
        }
        Ok(kinds)
    }

    /// Adds one item at a time, always one that serves the first quota that is still short.
    fn can_fill(self, quotas: &[Quota], kinds: &[Vec<bool>], max_items: usize) -> Bounded<bool> {
        let mut totals = BTreeSet::from([vec![0; quotas.len()]]);
        for _ in 0..=max_items {
            if totals.is_empty() {
                break;
            }
            for counts in std::mem::take(&mut totals) {
                self.budget.spend_entries(kinds.len() * quotas.len())?;
                let short = quotas.iter().zip(&counts).position(|(quota, &count)| count < quota.at_least);
                let Some(short) = short else { return Ok(true) };
                totals.extend(kinds.iter().filter(|kind| kind[short]).filter_map(|kind| {
                    let added = quotas.iter().zip(&counts).zip(kind);
                    added.map(|((quota, &count), &meets)| quota.admit(count + usize::from(meets))).collect()
                }));
            }
        }
        Ok(false)
    }
}

/// How many items must meet one condition.
struct Quota {
    at_least: usize,
    below: Option<usize>,
}

impl Quota {
    /// `None` if `count` breaks the quota. Counts that the quota cannot tell apart give the same value.
    fn admit(&self, count: usize) -> Option<usize> {
        match self.below {
            Some(below) => (count < below).then_some(count),
            None => Some(count.min(self.at_least)),
        }
    }
}

impl Problem<'_> {
    /// Finds each part's truth, as far as the decided unknowns settle it.
    fn evaluate(&self, truth: &mut Vec<Option<bool>>) {
        truth.clear();
        for part in &self.parts {
            truth.push(match part {
                Part::Constant(value) => Some(*value),
                Part::OneOf { unknown, values } => {
                    let Unknown { candidates, chosen, .. } = &self.unknowns[*unknown];
                    chosen.map(|position| values.binary_search(&candidates[position]).is_ok())
                }
                Part::Not(operand) => truth[*operand].map(|value| !value),
                Part::AtLeast(count, operands) => {
                    let mut sure = 0;
                    let mut possible = 0;
                    for &operand in operands {
                        sure += usize::from(truth[operand] == Some(true));
                        possible += usize::from(truth[operand] != Some(false));
                    }
                    (sure >= *count || possible < *count).then_some(sure >= *count)
                }
            });
        }
    }

    /// An unknown on which the whole still depends.
    fn open_unknown(&self, truth: &[Option<bool>]) -> Option<usize> {
        let whole = self.parts.len() - 1;
        let mut part = match truth[whole] {
            None => whole,
            Some(true) => self.shared.iter().map(|&(_, part)| part).find(|&part| truth[part].is_none())?,
            Some(false) => return None,
        };
        loop {
            part = match &self.parts[part] {
                Part::Constant(_) => return None,
                Part::OneOf { unknown, .. } => return Some(*unknown),
                Part::Not(operand) => *operand,
                Part::AtLeast(_, operands) => operands.iter().copied().find(|&operand| truth[operand].is_none())?,
            };
        }
    }
}
