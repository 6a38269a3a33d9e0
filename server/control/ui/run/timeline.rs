//! A run's phases and executions against the clock, and its reviews round by round.

use zeroshot_graph::Role;

use super::story::{Entry, Phase, Story};
use crate::ui::parts::Lapse;

const PAGE_ENTRIES: usize = 200;
/// A wait for a slot or a save that took less is not worth a row.
const NOTICEABLE_MILLISECONDS: i64 = 1000;

pub struct Timeline<'a> {
    pub before: Vec<&'a Phase>,
    /// Executions that follow each other in one round, or outside all loops.
    pub rounds: Vec<Vec<&'a Entry>>,
    pub after: Vec<&'a Phase>,
    /// From 1. Unless another is asked for, the last.
    pub page: usize,
    pub pages: usize,
    whole: Lapse,
}

impl<'a> Timeline<'a> {
    pub fn new(story: &'a Story, page: Option<usize>) -> Self {
        let pages = story.entries.len().div_ceil(PAGE_ENTRIES).max(1);
        let page = page.unwrap_or(pages).clamp(1, pages);
        let entries = Vec::from_iter(story.entries.values().skip((page - 1) * PAGE_ENTRIES).take(PAGE_ENTRIES));
        let is_noticeable =
            |phase: &&Phase| phase.lapse.to.is_none() || phase.lapse.length() >= NOTICEABLE_MILLISECONDS;
        let is_shown = |(index, phase): &(usize, &Phase)| *index > 0 || story.before.len() == 1 || is_noticeable(phase);
        let before = story.before.iter().enumerate().filter(is_shown).map(|(_, phase)| phase);
        let before = Vec::from_iter(before.filter(|_| page == 1));
        let after = Vec::from_iter(story.saving.iter().filter(is_noticeable).filter(|_| page == pages));

        let of_phases = before.iter().chain(&after).map(|phase| phase.lapse);
        let lapses = of_phases.chain(entries.iter().filter_map(|entry| entry.lapse));
        let from = lapses.clone().map(|lapse| lapse.from).min().unwrap_or(0);
        let whole = Lapse { from, to: lapses.map(Lapse::end).max() };
        let rounds = entries.chunk_by(|a, b| a.execution.loop_iterations == b.execution.loop_iterations);
        Self { before, rounds: rounds.map(<[_]>::to_vec).collect(), after, page, pages, whole }
    }

    /// Where a bar starts and how long it is, in percent. The shortest can still be seen.
    pub fn bar(&self, lapse: &Lapse) -> (f64, f64) {
        let percent = |time: i64| 99.5 * time as f64 / self.whole.length().max(1) as f64;
        (percent(lapse.from - self.whole.from), percent(lapse.length()) + 0.5)
    }

    /// The verdicts of each round that has any, latest first.
    pub fn reviews(&self) -> Vec<Vec<&'a Entry>> {
        let has_verdict = |entry: &&Entry| entry.role != Role::Step && (entry.has_signals || !entry.message.is_empty());
        let rounds = self.rounds.iter().rev().map(|round| Vec::from_iter(round.iter().copied().filter(has_verdict)));
        rounds.filter(|round| !round.is_empty()).collect()
    }
}
