//! Deletes a chain's history in short transactions, so that other writes can commit in between.
//!
//! The first transaction moves the chain's runs to the chain `deleted`, which no read returns, and frees their IDs and
//! their submission key. The others remove the rows. After a crash, the next server or deletion removes the rest.

use std::time::Instant;

use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AnyConnection};
use zeroshot_protocol::ids::RunId;

use super::pool::Statement;
use super::writer::Write;
use super::{Engine, Ledger};

const MAX_BATCH_ROWS: i64 = 1000;
const MAX_BATCH_BYTES: i64 = 4 << 20;

impl Ledger {
    /// Deletes the history of a chain that has been discarded.
    pub async fn delete_history(&self, chain: RunId) -> anyhow::Result<()> {
        self.writer.write(Write::MarkDeleted { chain }).await?;
        self.purge_deleted().await
    }

    /// Removes the rows of every run that is marked as deleted.
    pub(super) async fn purge_deleted(&self) -> anyhow::Result<()> {
        let marked = sqlx::query_scalar("SELECT number FROM runs WHERE chain = 'deleted'");
        let runs: Vec<i64> = marked.fetch_all(&self.readers).await?;
        for &run in &runs {
            while let Some(cursor) = self.end_of_next_batch(run).await? {
                let events = sqlx::query("DELETE FROM events WHERE run = $1 AND last_cursor <= $2");
                self.purge(events.bind(run).bind(cursor)).await?;
            }
            self.purge(sqlx::query("DELETE FROM runs WHERE number = $1").bind(run)).await?;
        }
        if self.database.engine == Engine::Sqlite && !runs.is_empty() {
            self.shrink_file().await?;
        }
        Ok(())
    }

    /// A batch is also limited by size, because one row may hold megabytes.
    async fn end_of_next_batch(&self, run: i64) -> anyhow::Result<Option<i64>> {
        let sizes = sqlx::query_as::<_, (i64, i64)>(
            "SELECT last_cursor, octet_length(body) FROM events WHERE run = $1 ORDER BY last_cursor LIMIT $2",
        );
        let mut end = None;
        let mut bytes = 0;
        for (cursor, size) in sizes.bind(run).bind(MAX_BATCH_ROWS).fetch_all(&self.readers).await? {
            end = Some(cursor);
            bytes += size;
            if bytes >= MAX_BATCH_BYTES {
                break;
            }
        }
        Ok(end)
    }

    /// Gives SQLite's free pages back to the file system, 4 MiB at a time.
    async fn shrink_file(&self) -> anyhow::Result<()> {
        let mut before = i64::MAX;
        loop {
            let free_pages: i64 = sqlx::query_scalar("PRAGMA freelist_count").fetch_one(&self.readers).await?;
            // The count does not fall in a file that was made without `auto_vacuum`.
            if free_pages == 0 || free_pages == before {
                return Ok(());
            }
            before = free_pages;
            self.purge(sqlx::query("PRAGMA incremental_vacuum(1024)")).await?;
        }
    }

    async fn purge(&self, query: Query<'_, Any, AnyArguments>) -> anyhow::Result<()> {
        let statement = Statement::of(query)?;
        let started = Instant::now();
        self.writer.write(Write::Purge(statement)).await?;
        // SQLite has no queue for its lock. Without a pause, `prune` would keep the server from ever getting it.
        tokio::time::sleep(started.elapsed()).await;
        Ok(())
    }
}

/// Marks a chain's runs as deleted. Returns false unless the chain has been discarded.
pub(super) async fn mark(connection: &mut AnyConnection, chain: RunId) -> sqlx::Result<bool> {
    let mut rows = 0;
    for sql in [
        "DELETE FROM submissions WHERE chain IN (SELECT id FROM runs WHERE id = $1 AND is_discarded = 1)",
        "DELETE FROM posts WHERE run IN (SELECT number FROM runs WHERE chain = $1 AND is_discarded = 1)",
        "UPDATE runs SET chain = 'deleted', id = 'deleted ' || number, resumed_from = NULL
         WHERE chain = $1 AND is_discarded = 1",
    ] {
        rows += sqlx::query(sql).bind(chain.to_string()).execute(&mut *connection).await?.rows_affected();
    }
    Ok(rows > 0)
}
