//! A run's phases and executions on a time axis, and its reviews round by round.

use zeroshot_graph::Role;

use super::view::{ExecutionView, Phase, RunView};
use crate::ui::components::TimeSpan;

const PAGE_ENTRIES: usize = 200;
/// A wait for a slot or a save that took less gets no row.
const NOTICEABLE_MILLISECONDS: i64 = 1000;

pub struct Timeline<'a> {
    pub before: Vec<&'a Phase>,
    /// Executions that follow each other in one round, or outside all loops.
    pub rounds: Vec<Vec<&'a ExecutionView>>,
    pub after: Vec<&'a Phase>,
    /// Counted from 1. The default is the last page.
    pub page: usize,
    pub pages: usize,
    total: TimeSpan,
}

impl<'a> Timeline<'a> {
    pub fn new(view: &'a RunView, page: Option<usize>) -> Self {
        let pages = view.entries.len().div_ceil(PAGE_ENTRIES).max(1);
        let page = page.unwrap_or(pages).clamp(1, pages);
        let entries = Vec::from_iter(view.entries.values().skip((page - 1) * PAGE_ENTRIES).take(PAGE_ENTRIES));
        let is_noticeable = |phase: &&Phase| phase.span.to.is_none() || phase.span.length() >= NOTICEABLE_MILLISECONDS;
        let is_shown = |(index, phase): &(usize, &Phase)| *index > 0 || view.before.len() == 1 || is_noticeable(phase);
        let before = view.before.iter().enumerate().filter(is_shown).map(|(_, phase)| phase);
        let before = Vec::from_iter(before.filter(|_| page == 1));
        let after = Vec::from_iter(view.saving.iter().filter(is_noticeable).filter(|_| page == pages));

        let phase_spans = before.iter().chain(&after).map(|phase| phase.span);
        let spans = phase_spans.chain(entries.iter().filter_map(|entry| entry.span));
        let from = spans.clone().map(|span| span.from).min().unwrap_or(0);
        let total = TimeSpan { from, to: spans.map(TimeSpan::end).max() };
        let rounds = entries.chunk_by(|a, b| a.execution.loop_iterations == b.execution.loop_iterations);
        Self { before, rounds: rounds.map(<[_]>::to_vec).collect(), after, page, pages, total }
    }

    /// Where a bar starts and how long it is, in percent. Even the shortest bar is wide enough to be seen.
    pub fn bar(&self, span: &TimeSpan) -> (f64, f64) {
        let percent = |time: i64| 99.5 * time as f64 / self.total.length().max(1) as f64;
        (percent(span.from - self.total.from), percent(span.length()) + 0.5)
    }

    /// The verdicts of each round that has any, latest first.
    pub fn reviews(&self) -> Vec<Vec<&'a ExecutionView>> {
        let has_verdict = |entry: &&ExecutionView| match entry.role {
            Role::Step | Role::Conductor => false,
            Role::Rule => !entry.message.is_empty(),
            _ => entry.has_signals || !entry.message.is_empty(),
        };
        let rounds = self.rounds.iter().rev().map(|round| Vec::from_iter(round.iter().copied().filter(has_verdict)));
        rounds.filter(|round| !round.is_empty()).collect()
    }
}
