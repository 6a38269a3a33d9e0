//! `move-history`: from the storage's SQLite file into PostgreSQL.

use std::io::Write;

use anyhow::Context;

use crate::config::StorageOption;
use crate::storage::{Storage, StorageLock};
use crate::store::Ledger;

#[tokio::main(flavor = "current_thread")]
pub async fn move_history(options: StorageOption) -> anyhow::Result<()> {
    let url = options.database.context("give --database, to which the history is to move")?;
    let storage = Storage::existing(options.path.as_deref())?;
    let _lock = StorageLock::lock(&storage).context("cannot move this storage's history")?;
    let rows = Ledger::move_to(&storage, &url).await?;
    let old = storage.ledger();
    let advice = "From now on, give --database to every command";
    Ok(writeln!(std::io::stdout(), "Moved {rows} rows. {advice}. {} is no longer used.", old.display())?)
}
