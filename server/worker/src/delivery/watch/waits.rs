//! The waits that stay in the worker, and their limits.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use zeroshot_forge::{MoreChecks, STALLED_LIMIT};
use zeroshot_protocol::wait::{Awaited, in_words};

/// How long checks get to appear where the base branch names none.
const GRACE_PERIOD: Duration = Duration::from_secs(8);
const GRACE_PERIOD_WITH_SIGNS_OF_CI: Duration = Duration::from_secs(60);

pub struct Wait {
    pub awaited: Awaited,
    /// When the wait ends by itself, so that the next poll is no later.
    pub until: Option<Instant>,
}

impl From<Awaited> for Wait {
    fn from(awaited: Awaited) -> Self {
        Self { awaited, until: None }
    }
}

impl Wait {
    /// For something that may never come.
    pub fn bounded(what: impl Into<String>) -> Self {
        Awaited::new(what, Some(STALLED_LIMIT)).into()
    }

    /// `None` if that time has come.
    pub fn until(time: Instant, what: impl Into<String>) -> Option<Self> {
        (Instant::now() < time).then(|| Self { awaited: Awaited::new(what, None), until: Some(time) })
    }

    /// For checks that may yet appear on a commit which the forge has shown for `shown_for`.
    pub fn grace_period(more_checks: MoreChecks, shown_for: Duration) -> Option<Self> {
        let period = match more_checks {
            MoreChecks::No => return None,
            MoreChecks::Possible => GRACE_PERIOD,
            MoreChecks::Likely => GRACE_PERIOD_WITH_SIGNS_OF_CI,
        };
        let end = Instant::now() + period.checked_sub(shown_for)?;
        Self::until(end, format!("checks to appear, for at most {}", in_words(period)))
    }
}

/// In Unix milliseconds, which unlike an [`Instant`] mean the same to the next worker.
pub fn now() -> i64 {
    let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since_epoch.as_millis().try_into().unwrap_or(i64::MAX)
}

/// Zero if `time` came from a clock that is ahead of ours.
pub fn elapsed_since(time: i64) -> Duration {
    Duration::from_millis(now().saturating_sub(time).try_into().unwrap_or(0))
}

pub fn is_within(limit: Duration, time: Option<i64>) -> bool {
    time.is_some_and(|time| elapsed_since(time) < limit)
}

/// The total time spent on each wait. A forge recomputes its state whenever the base moves, and that interruption
/// must not reset the count.
#[derive(Default)]
pub struct WaitTimes(HashMap<String, Duration>);

impl WaitTimes {
    pub fn add(&mut self, wait: &Wait, time: Duration) {
        *self.0.entry(wait.awaited.what.clone()).or_default() += time;
    }

    /// Why to give up, if the wait has reached its limit.
    pub fn overdue(&self, wait: &Wait) -> Option<String> {
        let what = &wait.awaited.what;
        let limit = wait.awaited.limit?;
        let spent = *self.0.get(what)?;
        (spent >= limit).then(|| format!("after {}, it was still waiting for {what}", in_words(limit)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_reaches_its_limit_though_others_interrupt_it() {
        let day = Duration::from_secs(24 * 3600);
        let wait = |what: &str, limit| Wait::from(Awaited::new(what, limit));
        let waits = [Wait::bounded("a rule"), wait("checks", Some(day)), wait("a review", None)];
        let mut wait_times = WaitTimes::default();
        let mut overdue_after = |more: Duration| {
            for wait in &waits {
                wait_times.add(wait, more);
            }
            Vec::from_iter(waits.iter().filter_map(|wait| wait_times.overdue(wait)))
        };
        assert_eq!(overdue_after(STALLED_LIMIT / 2), [""; 0]);
        assert_eq!(overdue_after(STALLED_LIMIT / 2), ["after 30 minutes, it was still waiting for a rule"]);
        assert_eq!(overdue_after(day)[1..], ["after 24 hours, it was still waiting for checks"]);
    }

    #[test]
    fn signs_of_ci_give_checks_longer_to_appear() {
        assert!(Wait::grace_period(MoreChecks::Likely, GRACE_PERIOD).is_some());
        assert!(Wait::grace_period(MoreChecks::Possible, GRACE_PERIOD).is_none());
        assert!(Wait::grace_period(MoreChecks::No, Duration::ZERO).is_none());
    }
}
