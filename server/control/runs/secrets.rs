//! The secrets that came with an unfinished run. They are sealed in a file of their own, so that the run outlives the
//! server while they stay out of the ledger and its backups.

use std::collections::HashSet;
use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;

use anyhow::Context;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use tokio::task::spawn_blocking;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::secrets::{Secret, Secrets};

use crate::storage::{Storage, entries, write_private};
use crate::team::LazyVault;

pub struct RunSecrets {
    storage: Storage,
    vault: LazyVault,
}

impl RunSecrets {
    pub fn new(storage: Storage, vault: LazyVault) -> Self {
        Self { storage, vault }
    }

    /// Returns when the file is on disk.
    pub async fn seal(&self, run: RunId, secrets: &Secrets) -> anyhow::Result<()> {
        let sealed = self.vault.get().await?.seal(&context_of(run), serde_json::to_vec(secrets)?)?;
        let folder = self.storage.run_secrets();
        let file = self.file_of(run);
        let writing = spawn_blocking(move || {
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            write_private(&file, &sealed)
        });
        match writing.await? {
            Err(error) if error.kind() == ErrorKind::StorageFull => {
                Err(error).context("the server's storage is out of disk space")
            }
            written => written.context("cannot store the run's secrets"),
        }
    }

    pub async fn unseal(&self, run: RunId) -> anyhow::Result<Secrets> {
        let mut sealed = match tokio::fs::read(self.file_of(run)).await {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                anyhow::bail!("the secrets that came with it are gone, as they are from a backup")
            }
            read => read.context("cannot read its secrets")?,
        };
        let bytes = self.vault.get().await?.unseal(&context_of(run), &mut sealed);
        Ok(serde_json::from_slice(bytes.context("its secrets were sealed with another key")?)?)
    }

    /// What the run's workers seal its agents' conversations with.
    pub async fn conversation_key(&self, run: RunId) -> anyhow::Result<Secret> {
        let tag = self.vault.get().await?.sign(&["conversations", &run.to_string()]);
        Ok(STANDARD.encode(tag).into())
    }

    pub async fn erase(&self, run: RunId) {
        match tokio::fs::remove_file(self.file_of(run)).await {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                tracing::warn!("the run's sealed secrets stay until the next start: {error}");
            }
            _ => {}
        }
    }

    /// Removes what a crash has left behind. No run may be admitted meanwhile.
    pub async fn erase_all_but(&self, unfinished: &[RunId]) -> anyhow::Result<()> {
        let needed: HashSet<PathBuf> = unfinished.iter().map(|run| self.file_of(*run)).collect();
        let folder = self.storage.run_secrets();
        spawn_blocking(move || {
            for file in entries(&folder)?.iter().filter(|file| !needed.contains(*file)) {
                fs::remove_file(file).with_context(|| format!("cannot remove {}", file.display()))?;
            }
            Ok(())
        })
        .await?
    }

    fn file_of(&self, run: RunId) -> PathBuf {
        self.storage.run_secrets().join(run.to_string())
    }
}

/// It binds the sealed bytes to their run.
fn context_of(run: RunId) -> String {
    format!("run {run}")
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;

    #[tokio::test]
    async fn what_release_0_9_0_sealed_opens() {
        let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/run-secrets/0.9.0");
        let run = "01a2d78d-e7a1-7630-8924-694831cf0d18".parse().unwrap();

        let storage = Storage::at(fixture);
        let secrets = RunSecrets::new(storage.clone(), LazyVault::new(&storage, None)).unseal(run).await.unwrap();

        assert_eq!(secrets.field("model", "OPENAI_API_KEY"), Some("made-up-model-key"));
        assert_eq!(secrets.github_token.unwrap().expose(), "made-up-forge-token");
    }
}
