//! The posts that the webhook is owed: one for each run, from its admission until it has been taken.

use sqlx::Row;
use zeroshot_protocol::ids::RunId;

use super::{Ledger, RunNumber, StoredRun};

pub struct PendingWebhook {
    pub run: StoredRun,
    pub tries: i64,
    pub due_at: i64,
}

impl Ledger {
    /// For one run, or for all that are unfinished.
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
        self.edit(query).await.map(drop)
    }

    /// Those of runs that have finished, the earliest due first.
    pub async fn pending_webhooks(&self, limit: usize) -> anyhow::Result<Vec<PendingWebhook>> {
        let query = sqlx::query(
            "SELECT *, NULL AS successor FROM posts CROSS JOIN runs
             WHERE runs.number = posts.run AND finished_at IS NOT NULL ORDER BY due_at, run LIMIT $1",
        );
        let rows = query.bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        let owed = |row: sqlx::any::AnyRow| {
            Ok(PendingWebhook {
                tries: row.try_get("tries")?,
                due_at: row.try_get("due_at")?,
                run: StoredRun::from_row(row)?,
            })
        };
        rows.into_iter().map(owed).collect()
    }

    /// Without a time for another try, it is owed no more.
    pub async fn record_webhook_try(&self, run: RunNumber, again_at: Option<i64>) -> anyhow::Result<()> {
        let query = match again_at {
            Some(time) => {
                sqlx::query("UPDATE posts SET tries = tries + 1, due_at = $2 WHERE run = $1").bind(run.0).bind(time)
            }
            None => sqlx::query("DELETE FROM posts WHERE run = $1").bind(run.0),
        };
        self.edit(query).await.map(drop)
    }
}
