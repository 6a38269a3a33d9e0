//! A bound on the work that one admission may take.

use std::cell::Cell;

/// The analysis stopped early. What it has not refused by then is admitted.
pub(super) struct Exhausted;

pub(super) type Bounded<T> = Result<T, Exhausted>;

/// Counts units of work, not time, so that a graph gets the same verdict on every machine.
pub(super) struct Budget(Cell<usize>);

impl Budget {
    /// One unit is one evaluation of one part of a condition.
    const UNITS: usize = 30_000_000;
    /// What it costs to copy or compare a field, a label or a fact.
    const ENTRY: usize = 12;

    pub fn new() -> Self {
        Self(Cell::new(Self::UNITS))
    }

    pub fn spend(&self, units: usize) -> Bounded<()> {
        let left = self.0.get().checked_sub(units);
        self.0.set(left.unwrap_or(0));
        if left.is_some() { Ok(()) } else { Err(Exhausted) }
    }

    pub fn spend_entries(&self, entries: usize) -> Bounded<()> {
        self.spend(entries.saturating_mul(Self::ENTRY))
    }
}
