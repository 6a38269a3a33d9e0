//! Passwords: Argon2id hashes, and a limit on wrong tries.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use tokio::sync::Semaphore;

use super::credentials::random_text;
use super::{Caller, Kind, Team, audit, user_name};
use crate::denial::Denial;
use crate::ledger::User;

const LENGTHS: std::ops::RangeInclusive<usize> = 12..=1024;
const FREE_TRIES: u32 = 5;
const FIRST_WAIT: Duration = Duration::from_secs(30);
const LONGEST_WAIT: Duration = Duration::from_secs(15 * 60);
const MAX_STRANGERS: usize = 10_000;

/// Each takes 19 MiB and a processor.
static HASHING: Semaphore = Semaphore::const_new(2);
/// About a second's work. Anyone can ask for more.
static WAITING: Semaphore = Semaphore::const_new(64);

pub fn new_password() -> String {
    random_text().replace(['-', '_'], "").chars().take(22).collect()
}

pub async fn hash_password(password: &str) -> Result<String, Denial> {
    if !LENGTHS.contains(&password.chars().count()) {
        return Err(Denial::invalid(format!("a password has {} to {} characters", LENGTHS.start(), LENGTHS.end())));
    }
    let password = password.to_owned();
    let hashed = in_turn(move || Argon2::default().hash_password(password.as_bytes()).map(|hash| hash.to_string()));
    Ok(hashed.await?.map_err(|error| anyhow!("cannot hash the password: {error}"))?)
}

async fn in_turn<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<T> {
    let turn = HASHING.acquire().await?;
    tokio::task::spawn_blocking(move || (work(), turn).0).await.context("cannot hash the password")
}

/// Counts the tries at each name since its last right or new password. Names that nobody has are treated alike, or the waits
/// would tell which exist.
#[derive(Default)]
pub struct Doorman(Mutex<HashMap<String, Tries>>);

struct Tries {
    count: u32,
    next: Instant,
    password_hash: Option<String>,
}

impl Doorman {
    /// A try is counted before it is judged, so that many at once gain nothing.
    fn admit(&self, name: &str, password_hash: Option<String>) -> Result<(), Denial> {
        let (mut all, now) = (self.0.lock().unwrap_or_else(PoisonError::into_inner), Instant::now());
        if all.len() >= MAX_STRANGERS {
            all.retain(|_, tries| tries.password_hash.is_some());
        }
        if all.get(name).is_some_and(|tries| tries.password_hash != password_hash) {
            all.remove(name);
        }
        let tries = all.entry(name.to_owned()).or_insert(Tries { count: 0, next: now, password_hash });
        if let Some(wait) = tries.next.checked_duration_since(now).filter(|wait| !wait.is_zero()) {
            return Err(Denial::TooMany(format!(
                "too many wrong passwords; try again in {} seconds",
                wait.as_secs() + 1
            )));
        }
        tries.count += 1;
        if let Some(beyond) = tries.count.checked_sub(FREE_TRIES) {
            tries.next = now + LONGEST_WAIT.min(FIRST_WAIT * (1 << beyond.min(8)));
        }
        Ok(())
    }

    fn forget(&self, name: &str) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).remove(name);
    }
}

impl Team {
    /// Returns a cookie's secret.
    pub async fn sign_in(&self, name: &str, password: String) -> Result<String, Denial> {
        let user = self.check_password(name, password).await?;
        let secret = self.grant(Kind::Cookie, &user.id).await?;
        let is_unchanged =
            self.ledger.user(&user.name).await?.is_some_and(|now| now.password_hash == user.password_hash);
        let (holder, _) = self.identify(&secret, &[Kind::Cookie]).await?.filter(|_| is_unchanged).ok_or_else(wrong)?;
        audit(&self.ledger, &Caller::Known(holder), "signed in", "").await;
        Ok(secret)
    }

    async fn check_password(&self, name: &str, password: String) -> Result<User, Denial> {
        let busy = |_| Denial::TooMany("too many people are signing in; try again in a moment".to_owned());
        let _place = WAITING.try_acquire().map_err(busy)?;
        let name = user_name(name).map_err(|_| wrong())?;
        let user = self.ledger.user(&name).await?;
        let hash = user.as_ref().filter(|user| !user.is_disabled).and_then(|user| user.password_hash.clone());
        self.doorman.admit(&name, hash.clone())?;
        let is_right = in_turn(move || match hash {
            Some(hash) => Argon2::default().verify_password(password.as_bytes(), hash.as_str()).is_ok(),
            // It takes as long to be turned away as nobody.
            None => std::hint::black_box(Argon2::default().hash_password(password.as_bytes())).is_ok_and(|_| false),
        });
        match (is_right.await?, user) {
            (true, Some(user)) => {
                self.doorman.forget(&name);
                Ok(user)
            }
            (_, Some(_)) => {
                let _ = self.ledger.record_deed("someone", "failed to sign in as", &name).await;
                Err(wrong())
            }
            (_, None) => Err(wrong()),
        }
    }

    /// It ends all of the user's logins and cookies, the present one too.
    pub async fn change_own_password(&self, caller: &Caller, old: String, new: &str) -> Result<(), Denial> {
        caller.must_be_person("change a password")?;
        let name = caller.holder().and_then(|holder| holder.user_name.as_deref()).unwrap_or_default();
        let user = self.check_password(name, old).await?;
        if !self.ledger.set_password(&user.id, &hash_password(new).await?, user.password_hash.as_deref()).await? {
            return Err(wrong());
        }
        audit(&self.ledger, caller, "set the password of", name).await;
        Ok(())
    }
}

fn wrong() -> Denial {
    Denial::Forbidden("the name or the password is wrong".to_owned())
}
