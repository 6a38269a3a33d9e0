//! What a delivery waits for, and for how long.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use zeroshot_forge::MoreChecks;

/// For what is not known to be under way, such as a check that has not reported or a rule that blocks the merge.
const STALLED_LIMIT: Duration = Duration::from_secs(30 * 60);
/// GitHub itself gives a job this long to find a runner.
const RUNNING_LIMIT: Duration = Duration::from_secs(24 * 3600);
/// How long checks get to appear where the base branch names none.
const GRACE_PERIOD: Duration = Duration::from_secs(8);
const GRACE_PERIOD_WITH_SIGNS_OF_CI: Duration = Duration::from_secs(60);

pub struct Wait {
    /// It follows the words "Waiting for".
    pub what: String,
    limit: Option<Duration>,
    /// When the wait ends by itself, so that the next poll is no later.
    pub until: Option<Instant>,
}

impl Wait {
    /// For something that may never come.
    pub fn bounded(what: impl Into<String>) -> Self {
        Self { what: what.into(), limit: Some(STALLED_LIMIT), until: None }
    }

    /// For CI or a merge queue that is at work.
    pub fn running(what: impl Into<String>) -> Self {
        Self { what: what.into(), limit: Some(RUNNING_LIMIT), until: None }
    }

    /// People take as long as they take.
    pub fn for_people(what: impl Into<String>) -> Self {
        Self { what: what.into(), limit: None, until: None }
    }

    /// `None` if that time has come.
    pub fn until(time: Instant, what: impl Into<String>) -> Option<Self> {
        (Instant::now() < time).then(|| Self { what: what.into(), limit: None, until: Some(time) })
    }

    /// For checks that may yet appear on a commit which the forge first showed at `seen_at`.
    pub fn grace_period(more_checks: MoreChecks, seen_at: Instant) -> Option<Self> {
        let period = match more_checks {
            MoreChecks::No => return None,
            MoreChecks::Possible => GRACE_PERIOD,
            MoreChecks::Likely => GRACE_PERIOD_WITH_SIGNS_OF_CI,
        };
        Self::until(seen_at + period, format!("checks to appear, for at most {}", in_words(period)))
    }

    pub fn describe(&self) -> String {
        match self.limit {
            Some(limit) => format!("{}, for at most {}", self.what, in_words(limit)),
            None => self.what.clone(),
        }
    }
}

/// The time spent on each wait. It adds up, since a forge works its state out anew whenever the base moves, and that
/// must not start the count again.
#[derive(Default)]
pub struct Waited(HashMap<String, Duration>);

impl Waited {
    pub fn add(&mut self, wait: &Wait, time: Duration) {
        *self.0.entry(wait.what.clone()).or_default() += time;
    }

    /// Why to give up, if the wait has reached its limit.
    pub fn overdue(&self, wait: &Wait) -> Option<String> {
        let (limit, spent) = (wait.limit?, *self.0.get(&wait.what)?);
        (spent >= limit).then(|| format!("after {}, it was still waiting for {}", in_words(limit), wait.what))
    }
}

fn in_words(time: Duration) -> String {
    match time.as_secs() {
        seconds @ ..120 => format!("{seconds} seconds"),
        seconds @ ..7200 => format!("{} minutes", seconds / 60),
        seconds => format!("{} hours", seconds / 3600),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_reaches_its_limit_though_others_interrupt_it() {
        let waits = [Wait::bounded("a rule"), Wait::running("checks"), Wait::for_people("a review")];
        let mut waited = Waited::default();
        let mut overdue_after = |more: Duration| {
            for wait in &waits {
                waited.add(wait, more);
            }
            Vec::from_iter(waits.iter().filter_map(|wait| waited.overdue(wait)))
        };
        assert_eq!(overdue_after(STALLED_LIMIT / 2), [""; 0]);
        assert_eq!(overdue_after(STALLED_LIMIT / 2), ["after 30 minutes, it was still waiting for a rule"]);
        assert_eq!(overdue_after(RUNNING_LIMIT)[1..], ["after 24 hours, it was still waiting for checks"]);
    }

    #[test]
    fn signs_of_ci_give_checks_longer_to_appear() {
        let seen_at = Instant::now() - GRACE_PERIOD;
        assert!(Wait::grace_period(MoreChecks::Likely, seen_at).is_some());
        assert!(Wait::grace_period(MoreChecks::Possible, seen_at).is_none());
        assert!(Wait::grace_period(MoreChecks::No, Instant::now()).is_none());
    }
}
