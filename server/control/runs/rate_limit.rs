//! Spaces out requests, and allows a burst after a quiet time. This is the generic cell rate algorithm.

#[derive(Clone, Copy)]
pub struct Rate {
    pub per_hour: i64,
    pub burst: i64,
}

/// Times are Unix milliseconds.
pub struct RateLimiter {
    rate: Rate,
    /// When the whole burst is available again.
    rested_at: i64,
}

impl RateLimiter {
    pub fn new(rate: Rate) -> Self {
        Self { rate, rested_at: 0 }
    }

    /// Reserves a turn for `count` requests, and returns when it comes. Turns come in the order of the calls.
    pub fn reserve(&mut self, count: i64, now: i64) -> i64 {
        self.rested_at = self.rested_at.max(now) + self.time_for(count);
        now.max(self.rested_at - self.time_for(self.rate.burst))
    }

    /// Gives no new turn before `time`.
    pub fn pause_until(&mut self, time: i64) {
        self.rested_at = self.rested_at.max(time.saturating_add(self.time_for(self.rate.burst)));
    }

    pub fn is_rested(&self, now: i64) -> bool {
        self.rested_at <= now
    }

    fn time_for(&self, count: i64) -> i64 {
        count * 3_600_000 / self.rate.per_hour
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_A_SECOND: Rate = Rate { per_hour: 3600, burst: 2 };

    #[test]
    fn a_burst_goes_at_once_and_the_rest_in_turn() {
        let mut limiter = RateLimiter::new(ONE_A_SECOND);
        assert_eq!([(); 4].map(|()| limiter.reserve(1, 5000)), [5000, 5000, 6000, 7000]);
        assert!(!limiter.is_rested(8999) && limiter.is_rested(9000));
        assert_eq!([(); 3].map(|()| limiter.reserve(1, 60_000)), [60_000, 60_000, 61_000]);
    }

    #[test]
    fn a_pause_holds_back_even_the_burst() {
        let mut limiter = RateLimiter::new(ONE_A_SECOND);
        limiter.pause_until(30_000);
        assert_eq!([(); 2].map(|()| limiter.reserve(1, 0)), [31_000, 32_000]);
    }
}
