//! Issuing and verifying the secrets that authenticate callers.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};

use super::Team;
use crate::store::{NewCredential, Owner, Principal, now};

/// A key's last use is stored to the minute, or each request would cost a write.
const USE_PRECISION_MILLISECONDS: i64 = 60_000;
const SHOWN_PREFIX_BYTES: usize = 9;

/// Each kind is accepted only where it is expected. The ledger has a hash of the first three; the others are signed
/// tokens.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Key,
    /// The client's refresh token.
    Login,
    Cookie,
    Access,
    Socket,
}

impl Kind {
    fn prefix(self) -> &'static str {
        match self {
            Self::Key => "zk_",
            Self::Login => "zl_",
            Self::Cookie => "zc_",
            Self::Access => "za_",
            Self::Socket => "zs_",
        }
    }

    /// For a key this is the maximum, and its creator may choose less.
    pub fn lifetime(self) -> Duration {
        const DAY: u64 = 24 * 60 * 60;
        Duration::from_secs(match self {
            Self::Key => 365 * DAY,
            Self::Login => 30 * DAY,
            Self::Cookie => 7 * DAY,
            Self::Access => 600,
            Self::Socket => 60,
        })
    }
}

pub struct NewToken(pub String);

impl NewToken {
    pub fn new(kind: Kind) -> Self {
        Self(kind.prefix().to_owned() + &random_text())
    }

    pub fn record<'a>(&'a self, owner: &'a Owner, label: &'a str, lifetime: Duration) -> NewCredential<'a> {
        let hash = hash(&self.0);
        let expires_at = now() + lifetime.as_millis() as i64;
        NewCredential { hash, prefix: &self.0[..SHOWN_PREFIX_BYTES], owner, delegation: None, label, expires_at }
    }
}

impl Team {
    /// Stores a new login or cookie. Before returning it to the user, check that what they authenticated with is still
    /// valid: a revocation removes only the credentials that are stored at that moment.
    pub async fn grant(&self, kind: Kind, user: &Owner) -> anyhow::Result<String> {
        let secret = NewToken::new(kind);
        self.ledger.add_credential(secret.record(user, "", kind.lifetime())).await?;
        Ok(secret.0)
    }

    /// A signed token that is revoked with the principal's credential. It is not stored, so it works on a full disk.
    pub fn derive(&self, kind: Kind, principal: &Principal, subject: &str) -> String {
        let expires_at = now() + kind.lifetime().as_millis() as i64;
        let claims = format!("{}{}.{expires_at}.{subject}", kind.prefix(), principal.credential);
        format!("{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.vault.sign(&[&claims, &principal.hash])))
    }

    /// Also returns a token's subject.
    pub async fn identify<'a>(&self, secret: &'a str, kinds: &[Kind]) -> anyhow::Result<Option<(Principal, &'a str)>> {
        let principal = match kinds.iter().find(|kind| secret.starts_with(kind.prefix())) {
            None => return Ok(None),
            Some(kind @ (Kind::Access | Kind::Socket)) => return self.verify_token(*kind, secret).await,
            Some(_) => self.ledger.principal(&hash(secret)).await?,
        };
        let is_use_outdated =
            |key: &Principal| key.last_used_at.is_none_or(|last_used| now() - last_used > USE_PRECISION_MILLISECONDS);
        if let Some(key) = &principal
            && key.delegation.is_some()
            && is_use_outdated(key)
        {
            // A failure is ignored: on a full disk, people must still be able to authenticate and free space.
            let _ = self.ledger.record_use(&key.credential).await;
        }
        Ok(principal.map(|principal| (principal, "")))
    }

    async fn verify_token<'a>(&self, kind: Kind, token: &'a str) -> anyhow::Result<Option<(Principal, &'a str)>> {
        let (claims, signature) = token.rsplit_once('.').unwrap_or_default();
        let parts = Vec::from_iter(claims.trim_start_matches(kind.prefix()).split('.'));
        let [credential, expiry, subject] = parts[..] else { return Ok(None) };
        let Ok(signature) = BASE64_URL_SAFE_NO_PAD.decode(signature) else { return Ok(None) };
        let Some(hash) = self.ledger.hash_of(credential).await? else { return Ok(None) };
        if !self.vault.has_signed(&[claims, &hash], &signature) || expiry.parse().unwrap_or(0) < now() {
            return Ok(None);
        }
        Ok(self.ledger.principal(&hash).await?.map(|principal| (principal, subject)))
    }
}

/// Unlike a password, 256 random bits need no slow hash.
fn hash(secret: &str) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(digest(&SHA256, secret.as_bytes()))
}

pub fn random_bytes() -> [u8; 32] {
    generate(&SystemRandom::new()).expect("the kernel gives random bytes").expose()
}

pub fn random_text() -> String {
    BASE64_URL_SAFE_NO_PAD.encode(random_bytes())
}
