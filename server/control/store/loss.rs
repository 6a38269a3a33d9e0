//! Notices that a storage has lost its ledger. A new ledger in its place would hide the loss, and would have no
//! accounts to protect a team's server.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow};
use sqlx::{AnyConnection, Executor};
use tokio::task::spawn_blocking;

use crate::storage::{Storage, chain_of, entries};

/// SQLite's smallest page.
const MIN_FILE_BYTES: u64 = 512;

/// Must run before SQLite opens the file: SQLite would initialize an empty file, and delete its write-ahead log.
pub async fn check_file(storage: &Storage) -> anyhow::Result<()> {
    let file = storage.ledger();
    let problem = match tokio::fs::metadata(&file).await {
        Ok(metadata) if metadata.len() >= MIN_FILE_BYTES => return Ok(()),
        Ok(_) => "is empty",
        Err(error) if error.kind() == ErrorKind::NotFound => "is missing",
        Err(error) => return Err(error).with_context(|| format!("cannot open the ledger {}", file.display())),
    };
    let problem = format!("the ledger {} {problem}", file.display());
    for team_file in [storage.team_marker(), storage.secret_key()] {
        if tokio::fs::try_exists(&team_file).await? {
            return Err(lost_ledger_error(&problem, &team_file));
        }
    }
    match file_of_any_run(storage).await? {
        Some(run_file) => Err(lost_ledger_error(&problem, &run_file)),
        None => Ok(()),
    }
}

/// Detects a ledger that opens, but is new or has been emptied.
pub async fn check_tables(storage: &Storage, connection: &mut AnyConnection) -> anyhow::Result<()> {
    // The marker is read first, since a server that is starting writes it after the row.
    let has_team_marker = tokio::fs::try_exists(storage.team_marker()).await?;
    if has_team_marker && connection.fetch_optional("SELECT 1 FROM organization").await?.is_none() {
        return Err(lost_ledger_error("the ledger has no team", &storage.team_marker()));
    }
    if connection.fetch_optional("SELECT 1 FROM runs LIMIT 1").await?.is_none()
        && let Some(run_file) = file_of_any_run(storage).await?
    {
        return Err(lost_ledger_error("the ledger has no runs", &run_file));
    }
    Ok(())
}

/// A patch, or a file among the snapshots. Both are deleted before their run's history is.
async fn file_of_any_run(storage: &Storage) -> anyhow::Result<Option<PathBuf>> {
    let root = storage.path().to_owned();
    spawn_blocking(move || {
        for folder in entries(&root.join("snapshots"))? {
            if folder.is_dir()
                && chain_of(&folder).is_some()
                && let Some(layer) = entries(&folder)?.pop()
            {
                return Ok(Some(layer));
            }
        }
        let patches = entries(&root.join("patches"))?;
        Ok(patches.into_iter().find(|file| file.extension() == Some("patch".as_ref())))
    })
    .await?
}

fn lost_ledger_error(problem: &str, evidence: &Path) -> anyhow::Error {
    anyhow!(
        "{problem}, but the storage has been in use: it holds {}. Put its ledger back, or restore a backup. To start \
         without its history, give a new folder as --storage",
        evidence.display()
    )
}
