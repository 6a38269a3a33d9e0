//! The webhook's outbox, in the table `posts`. A run has a row from its admission until the post of its end is accepted.
//!
//! What is to be posted follows from the run's present state, so a wait that is over is never announced late.

use sqlx::Row;
use zeroshot_protocol::ids::RunId;

use super::{Ledger, StoredRun};

/// The subject of the post for a run's end. That of a wait is the time at which it began.
const END: i64 = -1;
/// When a post that has been accepted is due again.
const NEVER: i64 = i64::MAX;

pub struct PendingWebhook {
    pub run: StoredRun,
    pub tries: i64,
    pub due_at: i64,
    subject: i64,
}

impl PendingWebhook {
    /// The same in every try.
    pub fn id(&self) -> String {
        match self.subject {
            END => self.run.attempt.id().to_string(),
            since => format!("{}-{since}", self.run.attempt.id()),
        }
    }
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

    /// The posts of runs that have finished or need a person, the earliest due first.
    pub async fn pending_webhooks(&self, limit: usize) -> anyhow::Result<Vec<PendingWebhook>> {
        let query = sqlx::query(
            "SELECT runs.*, NULL AS successor, news, new_tries, new_due_at FROM (
                 SELECT run, news, CASE WHEN subject = news THEN tries ELSE 0 END AS new_tries,
                        CASE WHEN subject = news THEN due_at ELSE 0 END AS new_due_at
                 FROM (
                     SELECT posts.*, CASE WHEN finished_at IS NULL THEN needs_person_since ELSE $1 END AS news
                     FROM posts CROSS JOIN runs WHERE runs.number = posts.run
                 ) AS with_news
                 WHERE news <> 0 AND NOT (subject = news AND due_at = $2) ORDER BY new_due_at, run LIMIT $3
             ) AS pending CROSS JOIN runs WHERE runs.number = pending.run ORDER BY new_due_at, run",
        );
        let rows = query.bind(END).bind(NEVER).bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        let from_row = |row: sqlx::any::AnyRow| {
            Ok(PendingWebhook {
                tries: row.try_get("new_tries")?,
                due_at: row.try_get("new_due_at")?,
                subject: row.try_get("news")?,
                run: StoredRun::from_row(row)?,
            })
        };
        rows.into_iter().map(from_row).collect()
    }

    /// Without `retry_at`, the post is not tried again.
    pub async fn record_webhook_try(&self, post: &PendingWebhook, retry_at: Option<i64>) -> anyhow::Result<()> {
        let run = post.run.number.0;
        let query = if post.subject == END && retry_at.is_none() {
            sqlx::query("DELETE FROM posts WHERE run = $1").bind(run)
        } else {
            let query = sqlx::query("UPDATE posts SET subject = $2, tries = $3, due_at = $4 WHERE run = $1");
            query.bind(run).bind(post.subject).bind(post.tries + 1).bind(retry_at.unwrap_or(NEVER))
        };
        self.edit(query).await?;
        Ok(())
    }
}
