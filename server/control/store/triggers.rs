//! Triggers, the events that they have dealt with, and their status comments.

use sqlx::Row;
use sqlx::any::AnyRow;
use zeroshot_protocol::forge::Discussion;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::spending::Cost;

use super::{Day, Ledger, StoredRun, flag, now, runs_where, to_json};

pub struct StoredTrigger {
    pub id: String,
    /// The address of its page.
    pub repository: String,
    pub label: String,
    /// JSON.
    pub settings: String,
    /// By the forge's clock. No earlier event counts.
    pub began_at: i64,
    /// By the forge's clock: the last poll that left no event for later.
    pub read_until: i64,
    pub polled_at: Option<i64>,
    /// The last one, with its time.
    pub error: Option<(i64, String)>,
}

/// An attempt that an event has started.
pub struct TriggeredRun {
    pub chain: RunId,
    /// `None` if no label started the work that it goes on with.
    pub issue: Option<u64>,
}

/// What a trigger tells on an issue or a pull request.
#[derive(Clone, PartialEq)]
pub struct TriggerStatus {
    pub repository: String,
    pub discussion: Discussion,
    pub trigger: String,
    pub run: Option<RunId>,
    /// Why the last event has started nothing.
    pub notice: Option<String>,
    pub comment: Option<u64>,
    /// The text that the comment has.
    pub shown: String,
    /// Whether that text stays true unless the run is resumed or followed up.
    pub is_settled: bool,
}

impl Ledger {
    /// Oldest first.
    pub async fn triggers(&self) -> anyhow::Result<Vec<StoredTrigger>> {
        let rows = sqlx::query("SELECT * FROM triggers ORDER BY id").fetch_all(&self.readers).await?;
        rows.iter().map(trigger_in).collect()
    }

    /// Of a trigger that exists, only the label and the settings change.
    pub async fn store_trigger(&self, trigger: &StoredTrigger) -> anyhow::Result<()> {
        let query = sqlx::query(
            "INSERT INTO triggers (id, repository, label, settings, began_at, read_until) VALUES ($1, $2, $3, $4, $5, $6)
             ON CONFLICT (id) DO UPDATE SET label = $3, settings = $4",
        );
        let query = query.bind(&trigger.id).bind(&trigger.repository).bind(&trigger.label).bind(&trigger.settings);
        self.edit(query.bind(trigger.began_at).bind(trigger.read_until)).await.map(drop)
    }

    pub async fn delete_trigger(&self, id: &str) -> anyhow::Result<bool> {
        self.edit(sqlx::query("DELETE FROM triggers WHERE id = $1").bind(id)).await
    }

    /// An earlier error stays, and is told from a current one by its time.
    pub async fn record_poll(&self, id: &str, read_until: i64, error: Option<&str>) -> anyhow::Result<()> {
        let query = match error {
            None => sqlx::query("UPDATE triggers SET polled_at = $2, read_until = $3 WHERE id = $1"),
            Some(_) => sqlx::query(
                "UPDATE triggers SET polled_at = $2, read_until = $3, error_at = $2, error = $4 WHERE id = $1",
            ),
        };
        let query = query.bind(id).bind(now()).bind(read_until);
        self.edit(error.into_iter().fold(query, |query, error| query.bind(error))).await.map(drop)
    }

    pub async fn is_event_handled(&self, key: &str) -> anyhow::Result<bool> {
        let query = sqlx::query("SELECT 1 FROM trigger_events WHERE key = $1").bind(key);
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    pub async fn record_event(&self, trigger: &str, key: &str, started: Option<TriggeredRun>) -> anyhow::Result<()> {
        let query = sqlx::query(
            "INSERT INTO trigger_events (key, trigger_id, day, chain, issue) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT DO NOTHING",
        );
        let chain = started.as_ref().map(|run| run.chain.to_string());
        let issue = started.and_then(|run| run.issue).map(i64::try_from).transpose()?;
        self.edit(query.bind(key).bind(trigger).bind(Day::at(now()).0).bind(chain).bind(issue)).await.map(drop)
    }

    /// The trigger that has started an attempt of the chain, if that trigger still exists, and the chain's issue.
    pub async fn origin_of_chain(&self, chain: RunId) -> anyhow::Result<(Option<String>, Option<u64>)> {
        let query = sqlx::query_as(
            "SELECT MIN(triggers.id), MIN(issue) FROM trigger_events LEFT JOIN triggers ON triggers.id = trigger_id
             WHERE chain = $1",
        );
        let (trigger, issue): (Option<String>, Option<i64>) =
            query.bind(chain.to_string()).fetch_one(&self.readers).await?;
        Ok((trigger, issue.map(u64::try_from).transpose()?))
    }

    /// How many attempts the trigger has started on that day, and what all its chains have spent on it.
    pub async fn trigger_usage(&self, trigger: &str, day: Day) -> anyhow::Result<(u32, Cost)> {
        let query = sqlx::query_as(
            "SELECT (SELECT COUNT(chain) FROM trigger_events WHERE trigger_id = $1 AND day = $2),
                    (SELECT CAST(COALESCE(SUM(cost), 0) AS BIGINT) FROM usage
                     WHERE day = $2 AND chain IN (SELECT chain FROM trigger_events WHERE trigger_id = $1))",
        );
        let (runs, cost): (i64, i64) = query.bind(trigger).bind(day.0).fetch_one(&self.readers).await?;
        Ok((runs.try_into()?, Cost(cost.try_into()?)))
    }

    pub async fn unfinished_runs_of_trigger(&self, trigger: &str) -> anyhow::Result<Vec<StoredRun>> {
        let query =
            runs_where!("finished_at IS NULL AND chain IN (SELECT chain FROM trigger_events WHERE trigger_id = $1)");
        self.list(query.bind(trigger)).await
    }

    /// The latest chain that has worked on the pull request. It may have been deleted.
    pub async fn chain_of_pull_request(&self, url: &str) -> anyhow::Result<Option<RunId>> {
        let query = sqlx::query_scalar("SELECT chain FROM pull_requests WHERE url = $1 ORDER BY chain DESC LIMIT 1");
        let chain: Option<String> = query.bind(url).fetch_optional(&self.readers).await?;
        Ok(chain.map(|id| id.parse()).transpose()?)
    }

    pub async fn trigger_status(
        &self,
        repository: &str,
        discussion: Discussion,
    ) -> anyhow::Result<Option<TriggerStatus>> {
        let query = sqlx::query("SELECT * FROM trigger_statuses WHERE repository = $1 AND discussion = $2");
        let row = query.bind(repository).bind(to_json(&discussion)).fetch_optional(&self.readers).await?;
        row.as_ref().map(status_in).transpose()
    }

    /// Those whose comments may be out of date.
    pub async fn unsettled_trigger_statuses(&self, trigger: &str) -> anyhow::Result<Vec<TriggerStatus>> {
        let query = sqlx::query(
            "SELECT * FROM trigger_statuses WHERE trigger_id = $1 AND (
                 is_settled = 0
                 OR EXISTS (SELECT 1 FROM runs WHERE runs.resumed_from = trigger_statuses.run)
                 OR run IN (SELECT follows FROM runs WHERE follows IS NOT NULL)
             )",
        );
        query.bind(trigger).fetch_all(&self.readers).await?.iter().map(status_in).collect()
    }

    pub async fn store_trigger_status(&self, status: &TriggerStatus) -> anyhow::Result<()> {
        let query = sqlx::query(
            "INSERT INTO trigger_statuses (repository, discussion, trigger_id, run, notice, comment, shown, is_settled)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
             ON CONFLICT (repository, discussion) DO UPDATE SET
                 trigger_id = $3, run = $4, notice = $5, comment = $6, shown = $7, is_settled = $8",
        );
        let query = query
            .bind(&status.repository)
            .bind(to_json(&status.discussion))
            .bind(&status.trigger)
            .bind(status.run.map(String::from))
            .bind(status.notice.as_deref())
            .bind(status.comment.map(i64::try_from).transpose()?)
            .bind(&status.shown)
            .bind(i64::from(status.is_settled));
        self.edit(query).await.map(drop)
    }
}

fn trigger_in(row: &AnyRow) -> anyhow::Result<StoredTrigger> {
    let error_at: Option<i64> = row.try_get("error_at")?;
    Ok(StoredTrigger {
        id: row.try_get("id")?,
        repository: row.try_get("repository")?,
        label: row.try_get("label")?,
        settings: row.try_get("settings")?,
        began_at: row.try_get("began_at")?,
        read_until: row.try_get("read_until")?,
        polled_at: row.try_get("polled_at")?,
        error: error_at.zip(row.try_get::<Option<String>, _>("error")?),
    })
}

fn status_in(row: &AnyRow) -> anyhow::Result<TriggerStatus> {
    Ok(TriggerStatus {
        repository: row.try_get("repository")?,
        discussion: serde_json::from_str(row.try_get("discussion")?)?,
        trigger: row.try_get("trigger_id")?,
        run: row.try_get::<Option<&str>, _>("run")?.map(str::parse).transpose()?,
        notice: row.try_get("notice")?,
        comment: row.try_get::<Option<i64>, _>("comment")?.map(u64::try_from).transpose()?,
        shown: row.try_get("shown")?,
        is_settled: flag(row, "is_settled")?,
    })
}
