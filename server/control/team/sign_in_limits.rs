//! Limits wrong passwords, without letting someone else's guesses lock a user out.
//!
//! Each name has a count for each source. Sources from which the user has never signed in also share one rate, so that
//! many addresses gain a guesser little.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::error::ServiceError;

const TRIES_WITHOUT_WAIT: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(30);
const MAX_WAIT: Duration = Duration::from_mins(15);
/// The shared rate is well above what one address can use, so it takes many to exhaust it.
const SHARED_INTERVAL: Duration = Duration::from_mins(1);
const SHARED_BURST: u32 = 20;
const MAX_NAMES: usize = 10_000;
const MAX_SOURCES_OF_A_NAME: usize = 64;

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Source {
    /// A device that the user has signed in from before, identified by the ID of its cookie or login.
    Device(String),
    Address(IpAddr),
}

/// Unknown names are limited like real ones, or the waits would show which exist.
#[derive(Default)]
pub struct SignInLimits(Mutex<HashMap<String, Account>>);

struct Account {
    /// A new password starts all counts again.
    password_hash: Option<String>,
    /// When the shared rate will have its whole burst again.
    refilled_at: Instant,
    sources: HashMap<Source, Tries>,
}

struct Tries {
    /// The tries since the last right password.
    count: u32,
    allowed_at: Instant,
    /// Whether the user has signed in from there.
    is_known: bool,
}

impl SignInLimits {
    /// A try is counted before the password is checked, so that concurrent tries gain nothing.
    pub fn admit(
        &self,
        name: &str,
        password_hash: Option<&str>,
        source: &Source,
        now: Instant,
    ) -> Result<(), ServiceError> {
        let mut accounts = self.accounts();
        if accounts.len() >= MAX_NAMES {
            accounts.retain(|_, account| account.password_hash.is_some());
        }
        if accounts.get(name).is_some_and(|account| account.password_hash.as_deref() != password_hash) {
            accounts.remove(name);
        }
        let account = accounts.entry(name.to_owned()).or_insert_with(|| Account {
            password_hash: password_hash.map(String::from),
            refilled_at: now,
            sources: HashMap::new(),
        });
        account.admit(source, now).map_err(|wait| {
            ServiceError::TooMany(format!("too many wrong passwords; try again in {} seconds", wait.as_secs() + 1))
        })
    }

    pub fn record_success(&self, name: &str, source: &Source, now: Instant) {
        if let Some(tries) = self.accounts().get_mut(name).and_then(|account| account.sources.get_mut(source)) {
            *tries = Tries { count: 0, allowed_at: now, is_known: true };
        }
    }

    fn accounts(&self) -> MutexGuard<'_, HashMap<String, Account>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Account {
    /// The error is the time to wait.
    fn admit(&mut self, source: &Source, now: Instant) -> Result<(), Duration> {
        let earlier = self.sources.get(source);
        if let Some(tries) = earlier
            && tries.allowed_at > now
        {
            return Err(tries.allowed_at - now);
        }
        let is_known = matches!(source, Source::Device(_)) || earlier.is_some_and(|tries| tries.is_known);
        let count = earlier.map_or(0, |tries| tries.count).saturating_add(1);
        if !is_known {
            self.take_from_shared_rate(now)?;
        }
        let wait = match count.checked_sub(TRIES_WITHOUT_WAIT) {
            Some(excess) => MAX_WAIT.min(FIRST_WAIT * (1 << excess.min(8))),
            None => Duration::ZERO,
        };
        if !self.sources.contains_key(source) {
            self.evict_source_if_full();
        }
        self.sources.insert(source.clone(), Tries { count, allowed_at: now + wait, is_known });
        Ok(())
    }

    fn take_from_shared_rate(&mut self, now: Instant) -> Result<(), Duration> {
        let refilled_at = self.refilled_at.max(now) + SHARED_INTERVAL;
        let limit = now + SHARED_INTERVAL * SHARED_BURST;
        if refilled_at > limit {
            return Err(refilled_at - limit);
        }
        self.refilled_at = refilled_at;
        Ok(())
    }

    /// Unknown sources go first, so that guessers cannot push out the user's own.
    fn evict_source_if_full(&mut self) {
        if self.sources.len() < MAX_SOURCES_OF_A_NAME {
            return;
        }
        let oldest = self.sources.iter().min_by_key(|(_, tries)| (tries.is_known, tries.allowed_at));
        if let Some(source) = oldest.map(|(source, _)| source.clone()) {
            self.sources.remove(&source);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(number: u32) -> Source {
        Source::Address(IpAddr::from(number.to_be_bytes()))
    }

    #[test]
    fn one_address_that_guesses_all_day_never_keeps_out_another() {
        let (limits, start) = (SignInLimits::default(), Instant::now());
        let mut guesses = 0;
        for second in 0..86_400 {
            let now = start + Duration::from_secs(second.into());
            guesses += u32::from(limits.admit("bob", Some("hash"), &address(0), now).is_ok());
            if second % 600 == 10 {
                assert!(limits.admit("bob", Some("hash"), &address(second), now).is_ok(), "after {second} seconds");
            }
        }
        assert!((96..120).contains(&guesses), "{guesses}");
    }

    #[test]
    fn many_addresses_share_one_rate_which_does_not_bind_the_users_own() {
        let (limits, start) = (SignInLimits::default(), Instant::now());
        let admits = |source: &Source, now| limits.admit("bob", Some("hash"), source, now).is_ok();
        assert!(admits(&address(0), start));
        limits.record_success("bob", &address(0), start);

        let at = |second: u32| start + Duration::from_secs(second.into());
        let guesses = (1..=7200).filter(|second| admits(&address(*second), at(*second))).count();

        assert_eq!(guesses, 19 + 120);
        assert!(!admits(&address(9999), at(7200)));
        assert!(admits(&address(0), at(7200)));
        assert!(admits(&Source::Device("laptop".to_owned()), at(7200)));
        assert_eq!(limits.accounts()["bob"].sources.len(), MAX_SOURCES_OF_A_NAME);
    }
}
