//! Which agents could be touching the files. Only while none is can a write be taken for a check's own.

use std::cell::Cell;

#[derive(Default)]
pub struct Agents {
    count: Cell<usize>,
    /// How often one has started, or has logged that it does something.
    activity: Cell<u64>,
}

/// While this lives, the agent may touch the files.
pub struct AtWork<'a>(&'a Agents);

impl Drop for AtWork<'_> {
    fn drop(&mut self) {
        self.0.count.update(|count| count - 1);
    }
}

impl Agents {
    pub(super) fn add(&self) -> AtWork<'_> {
        self.count.update(|count| count + 1);
        self.note_activity();
        AtWork(self)
    }

    pub fn count(&self) -> usize {
        self.count.get()
    }

    pub fn note_activity(&self) {
        self.activity.update(|count| count + 1);
    }

    /// A number that stays the same for as long as one agent is alone and does nothing. Of several, any could be in a
    /// long command, which logs nothing.
    pub(super) fn idle_mark(&self) -> Option<u64> {
        (self.count.get() == 1).then(|| self.activity.get())
    }
}
