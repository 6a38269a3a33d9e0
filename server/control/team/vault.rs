//! Seals connections and the secrets of runs, and signs tokens, under a key that is neither in the ledger nor in a backup.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::hmac;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;

use super::credentials::{random_bytes, random_text};
use crate::storage::{Storage, write_private};

const SHORTEST_KEY: usize = 32;

pub struct Vault {
    /// ring calls it "less safe" because we bring the nonces. They are random.
    sealing: LessSafeKey,
    signing: hmac::Key,
}

impl Vault {
    /// Without the operator's file, it uses one in the storage, which it makes only if it `may_make_key`.
    pub fn open(storage: &Storage, given: Option<&Path>, may_make_key: bool) -> anyhow::Result<Self> {
        let own = storage.secret_key();
        let file = given.unwrap_or(&own);
        let cannot_use = || format!("cannot use {} (--secret-key-file)", file.display());
        if !file.try_exists().with_context(cannot_use)? {
            ensure!(given.is_none(), "{} is missing (--secret-key-file)", file.display());
            ensure!(
                may_make_key,
                "{} is missing. It is the key to this team's connections, and a backup leaves it out. Put your copy \
                 there, or give it as --secret-key-file. If it is lost, start once with --forget-unreadable-connections",
                file.display()
            );
            make_key(file)?;
        }
        Self::with_key_in(file).with_context(cannot_use)
    }

    /// With the key in `file`, which is made if it is missing.
    pub(super) fn open_or_create(file: &Path) -> anyhow::Result<Self> {
        if !file.try_exists()? {
            make_key(file)?;
        }
        Self::with_key_in(file).with_context(|| format!("cannot use {}", file.display()))
    }

    fn with_key_in(file: &Path) -> anyhow::Result<Self> {
        let text = fs::read_to_string(file)?;
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            text.len() >= SHORTEST_KEY,
            "it needs {SHORTEST_KEY} random characters, as from `openssl rand -base64 32`"
        );
        let material = Salt::new(HKDF_SHA256, b"zeroshot-target").extract(text.as_bytes());
        let sealing = material.expand(&[b"connections"], &CHACHA20_POLY1305).ok();
        let sealing = sealing.context("cannot derive a key")?;
        let signing = material.expand(&[b"tokens"], hmac::HMAC_SHA256).ok().context("cannot derive a key")?;
        Ok(Self { sealing: LessSafeKey::new(UnboundKey::from(sealing)), signing: signing.into() })
    }

    pub fn sign(&self, parts: &[&str]) -> hmac::Tag {
        hmac::sign(&self.signing, parts.join("\n").as_bytes())
    }

    pub fn has_signed(&self, parts: &[&str], signature: &[u8]) -> bool {
        hmac::verify(&self.signing, parts.join("\n").as_bytes(), signature).is_ok()
    }

    /// It opens only for the same `place`, so a row cannot be moved to another owner.
    pub fn seal(&self, place: &str, mut bytes: Vec<u8>) -> anyhow::Result<Vec<u8>> {
        let nonce: [u8; NONCE_LEN] = random_bytes()[..NONCE_LEN].try_into()?;
        let sealing =
            self.sealing.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::from(place), &mut bytes);
        sealing.ok().context("cannot seal it")?;
        Ok([&nonce[..], &bytes].concat())
    }

    pub fn unseal<'a>(&self, place: &str, sealed: &'a mut [u8]) -> Option<&'a [u8]> {
        let (nonce, bytes) = sealed.split_first_chunk_mut()?;
        Some(self.sealing.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::from(place), bytes).ok()?)
    }
}

/// A team's vault, or a direct target's. That one makes its key when it first needs it, so that it can start on a full
/// disk.
#[derive(Clone)]
pub struct LazyVault {
    key_file: PathBuf,
    vault: Arc<OnceCell<Arc<Vault>>>,
}

impl LazyVault {
    pub fn new(storage: &Storage, teams_vault: Option<Arc<Vault>>) -> Self {
        Self { key_file: storage.run_secrets_key(), vault: Arc::new(OnceCell::new_with(teams_vault)) }
    }

    pub async fn get(&self) -> anyhow::Result<&Vault> {
        let open = async || {
            let file = self.key_file.clone();
            spawn_blocking(move || Vault::open_or_create(&file).map(Arc::new)).await?
        };
        Ok(self.vault.get_or_try_init(open).await?)
    }
}

fn make_key(file: &Path) -> anyhow::Result<()> {
    let key = random_text() + "\n";
    write_private(file, key.as_bytes()).with_context(|| format!("cannot write {}", file.display()))
}
