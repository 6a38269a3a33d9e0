//! Shares a list of work between two threads.

use std::{panic, thread};

use anyhow::Result;

/// Fewer items are not worth a thread.
const MIN_ITEMS: usize = 8;

/// Calls `work` on each half of `items`, or on all of them if they are few or no thread can be started.
pub fn in_halves<I: Sync, T: Send>(items: &[I], work: impl Fn(&[I]) -> Result<T> + Sync) -> Result<Vec<T>> {
    let (first, second) = items.split_at(items.len() / 2);
    thread::scope(|scope| {
        let helper = (items.len() >= MIN_ITEMS).then(|| thread::Builder::new().spawn_scoped(scope, || work(first)));
        let Some(Ok(helper)) = helper else { return Ok(vec![work(items)?]) };
        let own = work(second);
        Ok(vec![helper.join().unwrap_or_else(|cause| panic::resume_unwind(cause))?, own?])
    })
}
