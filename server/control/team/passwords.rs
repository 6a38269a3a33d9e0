//! Passwords: Argon2id hashes, and signing in with one.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use argon2::{Argon2, PasswordHasher, PasswordVerifier};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use tokio::sync::Semaphore;

use super::credentials::random_text;
use super::sign_in_limits::Source;
use super::{Caller, Kind, Team, audit, user_name};
use crate::error::ServiceError;
use crate::store::User;

pub const DEVICE_COOKIE_LIFETIME: Duration = Duration::from_hours(365 * 24);
const PASSWORD_LENGTHS: std::ops::RangeInclusive<usize> = 12..=1024;

/// Limits concurrent hashes, each of which takes 19 MiB and a processor.
static HASHING: Semaphore = Semaphore::const_new(2);
/// Limits the sign-ins that wait for a hash, since anyone can start one. This many are about a second's work.
static WAITING: Semaphore = Semaphore::const_new(64);
/// Known devices have a separate limit, which other clients cannot exhaust.
static WAITING_DEVICES: Semaphore = Semaphore::const_new(16);

pub fn new_password() -> String {
    random_text().replace(['-', '_'], "").chars().take(22).collect()
}

pub async fn hash_password(password: &str) -> Result<String, ServiceError> {
    if !PASSWORD_LENGTHS.contains(&password.chars().count()) {
        return Err(ServiceError::invalid(format!(
            "a password has {} to {} characters",
            PASSWORD_LENGTHS.start(),
            PASSWORD_LENGTHS.end()
        )));
    }
    let password = password.to_owned();
    let hashed = run_hash(move || Argon2::default().hash_password(password.as_bytes()).map(|hash| hash.to_string()));
    Ok(hashed.await?.map_err(|error| anyhow!("cannot hash the password: {error}"))?)
}

async fn run_hash<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<T> {
    let permit = HASHING.acquire().await?;
    let hashing = tokio::task::spawn_blocking(move || {
        // The thread holds the permit, since it goes on even if the request is cancelled.
        let _permit = permit;
        work()
    });
    hashing.await.context("cannot hash the password")
}

/// The values of the cookies that a browser gets when it signs in.
pub struct SignedIn {
    pub session: String,
    /// Grants no access. It only gives this browser its own count of wrong passwords.
    pub device: String,
}

impl Team {
    pub async fn sign_in(
        &self,
        name: &str,
        password: String,
        address: IpAddr,
        device_cookie: Option<&str>,
    ) -> Result<SignedIn, ServiceError> {
        let name = user_name(name).map_err(|_| wrong_password())?;
        let user = self.ledger.user(&name).await?;
        let hash = user.as_ref().and_then(|user| user.password_hash.as_deref()).unwrap_or_default();
        let device = device_cookie.and_then(|cookie| self.verify_device_cookie(cookie, hash));
        let user = self.check_password(&name, user, password, device.unwrap_or(Source::Address(address))).await?;
        let secret = self.grant(Kind::Cookie, &user.id).await?;
        let is_unchanged =
            self.ledger.user(&user.name).await?.is_some_and(|current| current.password_hash == user.password_hash);
        let (principal, _) =
            self.identify(&secret, &[Kind::Cookie]).await?.filter(|_| is_unchanged).ok_or_else(wrong_password)?;
        audit(&self.ledger, &Caller::Known(principal), "signed in", "").await;
        Ok(SignedIn { session: secret, device: self.device_cookie(user.password_hash.as_deref().unwrap_or_default()) })
    }

    /// The signature covers the password's salted hash, so the cookie is for one user, until their password changes.
    fn device_cookie(&self, password_hash: &str) -> String {
        let id = random_text();
        format!("{id}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.vault.sign(&["device", &id, password_hash])))
    }

    fn verify_device_cookie(&self, cookie: &str, password_hash: &str) -> Option<Source> {
        let (id, signature) = cookie.split_once('.')?;
        let signature = BASE64_URL_SAFE_NO_PAD.decode(signature).ok()?;
        self.vault.has_signed(&["device", id, password_hash], &signature).then(|| Source::Device(id.to_owned()))
    }

    async fn check_password(
        &self,
        name: &str,
        user: Option<User>,
        password: String,
        source: Source,
    ) -> Result<User, ServiceError> {
        let busy = |_| ServiceError::TooMany("too many people are signing in; try again in a moment".to_owned());
        let waiting = if matches!(source, Source::Device(_)) { &WAITING_DEVICES } else { &WAITING };
        let _permit = waiting.try_acquire().map_err(busy)?;
        let hash = user.as_ref().filter(|user| !user.is_disabled).and_then(|user| user.password_hash.clone());
        self.sign_in_limits.admit(name, hash.as_deref(), &source, Instant::now())?;
        let verifying = run_hash(move || match hash {
            Some(hash) => Argon2::default().verify_password(password.as_bytes(), hash.as_str()).is_ok(),
            None => {
                // An unknown name must take as long as a wrong password, or the time would show which names exist.
                let _ = std::hint::black_box(Argon2::default().hash_password(password.as_bytes()));
                false
            }
        });
        let is_right = verifying.await?;
        let Some(user) = user else { return Err(wrong_password()) };
        if !is_right {
            let _ = self.ledger.add_audit_entry("someone", "failed to sign in as", name).await;
            return Err(wrong_password());
        }
        self.sign_in_limits.record_success(name, &source, Instant::now());
        Ok(user)
    }

    /// Also ends all of the user's logins and cookies, including the current one. Returns a new device cookie.
    pub async fn change_own_password(&self, caller: &Caller, old: String, new: &str) -> Result<String, ServiceError> {
        caller.must_be_person("change a password")?;
        let principal = caller.principal().ok_or_else(wrong_password)?;
        let name = principal.user_name.as_deref().unwrap_or_default();
        let user = self.ledger.user(name).await?;
        let user = self.check_password(name, user, old, Source::Device(principal.credential.clone())).await?;
        let hash = hash_password(new).await?;
        if !self.ledger.set_password(&user.id, &hash, user.password_hash.as_deref()).await? {
            return Err(wrong_password());
        }
        audit(&self.ledger, caller, "set the password of", name).await;
        Ok(self.device_cookie(&hash))
    }
}

fn wrong_password() -> ServiceError {
    ServiceError::Forbidden("the name or the password is wrong".to_owned())
}
