//! Making and recognising the secrets by which callers are known.

use std::time::Duration;

use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};
use ring::rand::{SystemRandom, generate};

use super::Team;
use crate::ledger::{Holder, NewCredential, Owner, now};

/// A key's last use is stored to the minute, or each request would cost a write.
const USE_PRECISION_MILLISECONDS: i64 = 60_000;
const PREFIX_BYTES: usize = 9;

/// Each is good only in its own place.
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

pub struct Minted(pub String);

impl Minted {
    pub fn new(kind: Kind) -> Self {
        Self(kind.mark().to_owned() + &random_text())
    }

    pub fn record<'a>(&'a self, owner: &'a Owner, label: &'a str, life: Duration) -> NewCredential<'a> {
        let (hash, expires_at) = (hash(&self.0), now() + life.as_millis() as i64);
        NewCredential { hash, prefix: &self.0[..PREFIX_BYTES], owner, root: None, delegation: None, label, expires_at }
    }
}

impl Team {
    /// A login or a cookie.
    pub async fn grant(&self, kind: Kind, user: &Owner) -> anyhow::Result<String> {
        let secret = Minted::new(kind);
        self.ledger.add_credential(secret.record(user, "", kind.life())).await.map(|_| secret.0)
    }

    /// A short-lived token, which falls with the holder's own credential.
    pub async fn derive(&self, kind: Kind, holder: &Holder, label: &str) -> anyhow::Result<String> {
        let secret = Minted::new(kind);
        let record = NewCredential { root: Some(&holder.root), ..secret.record(&holder.owner, label, kind.life()) };
        self.ledger.add_credential(record).await.map(|_| secret.0)
    }

    /// Also returns the credential's label.
    pub async fn identify(&self, secret: &str, kinds: &[Kind]) -> anyhow::Result<Option<(Holder, String)>> {
        if !kinds.iter().any(|kind| secret.starts_with(kind.mark())) {
            return Ok(None);
        }
        let Some((holder, label, last_used_at)) = self.ledger.holder(&hash(secret)).await? else { return Ok(None) };
        if holder.delegation.is_some() && last_used_at.is_none_or(|then| now() - then > USE_PRECISION_MILLISECONDS) {
            // On a full disk, people must still get in to make room.
            let _ = self.ledger.note_use(&holder.root).await;
        }
        Ok(Some((holder, label)))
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
