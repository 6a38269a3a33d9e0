//! Making and recognising the secrets by which callers are known.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};

use super::Team;
use crate::store::{NewCredential, Owner, Principal, now};

/// A key's last use is stored to the minute, or each request would cost a write.
const USE_PRECISION_MILLISECONDS: i64 = 60_000;
const PREFIX_BYTES: usize = 9;

/// Each is good only in its own place. The ledger has a hash of the first three; the others are signed tokens.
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
    fn mark(self) -> &'static str {
        match self {
            Self::Key => "zk_",
            Self::Login => "zl_",
            Self::Cookie => "zc_",
            Self::Access => "za_",
            Self::Socket => "zs_",
        }
    }

    /// A key's is its maker's choice, and this the most.
    pub fn life(self) -> Duration {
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
        Self(kind.mark().to_owned() + &random_text())
    }

    pub fn record<'a>(&'a self, owner: &'a Owner, label: &'a str, life: Duration) -> NewCredential<'a> {
        let (hash, expires_at) = (hash(&self.0), now() + life.as_millis() as i64);
        NewCredential { hash, prefix: &self.0[..PREFIX_BYTES], owner, delegation: None, label, expires_at }
    }
}

impl Team {
    /// A login or a cookie. Before giving it out, check that its grounds still hold: from then on, it falls with them.
    pub async fn grant(&self, kind: Kind, user: &Owner) -> anyhow::Result<String> {
        let secret = NewToken::new(kind);
        self.ledger.add_credential(secret.record(user, "", kind.life())).await.map(|_| secret.0)
    }

    /// A token that falls with the holder's own credential. It is not stored, so it can be had on a full disk.
    pub fn derive(&self, kind: Kind, principal: &Principal, subject: &str) -> String {
        let claims =
            format!("{}{}.{}.{subject}", kind.mark(), principal.credential, now() + kind.life().as_millis() as i64);
        format!("{claims}.{}", BASE64_URL_SAFE_NO_PAD.encode(self.vault.sign(&[&claims, &principal.hash])))
    }

    /// Also returns a token's subject.
    pub async fn identify<'a>(&self, secret: &'a str, kinds: &[Kind]) -> anyhow::Result<Option<(Principal, &'a str)>> {
        let (principal, subject) = match kinds.iter().find(|kind| secret.starts_with(kind.mark())) {
            None => return Ok(None),
            Some(kind @ (Kind::Access | Kind::Socket)) => return self.holder_of_token(*kind, secret).await,
            Some(_) => (self.ledger.principal(&hash(secret)).await?, ""),
        };
        let is_due = |key: &Principal| key.last_used_at.is_none_or(|then| now() - then > USE_PRECISION_MILLISECONDS);
        if let Some(key) = principal.as_ref().filter(|principal| principal.delegation.is_some() && is_due(principal)) {
            // On a full disk, people must still get in to make room.
            let _ = self.ledger.note_use(&key.credential).await;
        }
        Ok(principal.map(|principal| (principal, subject)))
    }

    async fn holder_of_token<'a>(&self, kind: Kind, token: &'a str) -> anyhow::Result<Option<(Principal, &'a str)>> {
        let (claims, signature) = token.rsplit_once('.').unwrap_or_default();
        let parts = Vec::from_iter(claims.trim_start_matches(kind.mark()).split('.'));
        let ([credential, expiry, subject], Ok(signature)) = (&parts[..], BASE64_URL_SAFE_NO_PAD.decode(signature))
        else {
            return Ok(None);
        };
        let Some(hash) = self.ledger.hash_of(credential).await? else { return Ok(None) };
        if !self.vault.has_signed(&[claims, &hash], &signature) || expiry.parse().unwrap_or(0) < now() {
            return Ok(None);
        }
        Ok(self.ledger.principal(&hash).await?.map(|principal| (principal, *subject)))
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
