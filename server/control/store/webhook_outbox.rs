//! The webhook's outbox, in the table `posts`. A run has a row from its admission until its post is accepted.

use sqlx::Row;
use zeroshot_protocol::ids::RunId;

use super::{Ledger, RunNumber, StoredRun};

pub struct PendingWebhook {
    pub run: StoredRun,
    pub tries: i64,
    pub due_at: i64,
}

impl Ledger {
    /// Adds a row for one run, or with `None` for every unfinished run.
    pub async fn enqueue_webhook(&self, run: Option<RunId>) -> anyhow::Result<()> {
        let query = match run {
            Some(id) => {
                sqlx::query("INSERT INTO posts (run) SELECT number FROM runs WHERE id = $1 ON CONFLICT DO NOTHING")
                    .bind(id.to_string())
            }
            None => sqlx::query(
                "INSERT INTO posts (run) SELECT number FROM runs WHERE finished_at IS NULL ON CONFLICT DO NOTHING",
            ),
        };
        self.edit(query).await?;
        Ok(())
    }

    /// The posts of runs that have finished, the earliest due first.
    pub async fn pending_webhooks(&self, limit: usize) -> anyhow::Result<Vec<PendingWebhook>> {
        let query = sqlx::query(
            "SELECT *, NULL AS successor FROM posts CROSS JOIN runs
             WHERE runs.number = posts.run AND finished_at IS NOT NULL ORDER BY due_at, run LIMIT $1",
        );
        let rows = query.bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        let from_row = |row: sqlx::any::AnyRow| {
            Ok(PendingWebhook {
                tries: row.try_get("tries")?,
                due_at: row.try_get("due_at")?,
                run: StoredRun::from_row(row)?,
            })
        };
        rows.into_iter().map(from_row).collect()
    }

    /// Without `retry_at`, the post leaves the outbox.
    pub async fn record_webhook_try(&self, run: RunNumber, retry_at: Option<i64>) -> anyhow::Result<()> {
        let query = match retry_at {
            Some(time) => {
                sqlx::query("UPDATE posts SET tries = tries + 1, due_at = $2 WHERE run = $1").bind(run.0).bind(time)
            }
            None => sqlx::query("DELETE FROM posts WHERE run = $1").bind(run.0),
        };
        self.edit(query).await?;
        Ok(())
    }
}
