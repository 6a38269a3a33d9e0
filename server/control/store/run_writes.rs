//! The statements that write a run's history. The writer runs them inside its transaction.

use sqlx::AnyConnection;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::state::RunState;

use super::usage::{self, UsageRow};
use super::{Attempt, Owner, Phase, RunNumber, now, to_json};

/// What a new attempt is to run.
pub enum RunSource {
    Submission {
        key: String,
        body: String,
        default_environment: Option<String>,
        params_digest: Option<String>,
    },
    /// What its predecessor ran, perhaps with another plan.
    Earlier {
        runtime: Option<String>,
    },
}

/// Events for one run.
pub struct Append {
    pub rows: Vec<EventRow>,
    pub usage: Vec<UsageRow>,
    pub last_report: u64,
    pub wake_at: i64,
    /// Absent if the events are all log lines.
    pub summary: Option<Summary>,
}

/// What holds for a run after some events.
pub struct Summary {
    pub state: String,
    pub phase: Phase,
    /// Empty unless the run waits.
    pub waiting_for: &'static str,
    /// 0 unless it waits for a person.
    pub needs_person_since: i64,
    pub started_at: Option<i64>,
    pub finished_at: Option<i64>,
}

pub struct EventRow {
    pub last_cursor: i64,
    pub recorded_at: i64,
    pub kind: &'static str,
    pub execution: Option<i64>,
    pub body: String,
}

/// Returns false if the run resumes one that has a successor, or whose snapshots are gone.
pub async fn insert(
    connection: &mut AnyConnection,
    attempt: &Attempt,
    source: &RunSource,
    events: &Append,
) -> sqlx::Result<bool> {
    // `prune` is another process, so only this transaction can tell that the predecessor's files are still kept.
    let number: Vec<i64> = sqlx::query_scalar(
        "INSERT INTO runs (id, chain, submitted_at, origin, title, source, size, connections, resumed_from,
                           from_checkpoint, base_layer, state, owner, submitted_by, has_sealed_secrets, edition,
                           authorship, follows, branch, task, phase)
         SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17, $18, $19, $20, 'queued'
         WHERE $9 IS NULL OR EXISTS (SELECT 1 FROM runs WHERE id = $9 AND is_discarded = 0)
         ON CONFLICT (resumed_from) DO NOTHING RETURNING number",
    )
    .bind(attempt.id().to_string())
    .bind(attempt.chain.to_string())
    .bind(now())
    .bind(&attempt.origin)
    .bind(&attempt.meta.title)
    .bind(to_json(&attempt.meta.source))
    .bind(attempt.meta.size.to_string())
    .bind(to_json(&attempt.connections))
    .bind(attempt.resumed_from.map(String::from))
    .bind(&attempt.from_checkpoint)
    .bind(&attempt.base_layer)
    .bind(to_json(&RunState::default()))
    .bind(attempt.owner.as_ref().map(Owner::as_str))
    .bind(&attempt.submitted_by)
    .bind(i64::from(attempt.has_sealed_secrets))
    .bind(to_json(&attempt.edition))
    .bind(to_json(&attempt.authorship))
    .bind(attempt.follows.map(String::from))
    .bind(&attempt.branch)
    .bind(attempt.task.as_ref().map(to_json))
    .fetch_all(&mut *connection)
    .await?;
    let Some(&number) = number.first() else { return Ok(false) };
    append(connection, RunNumber(number), events).await?;
    let query = match source {
        RunSource::Submission { key, body, default_environment, params_digest } => {
            let query = sqlx::query(
                "INSERT INTO submissions (chain, key, body, environment, params_digest) VALUES ($1, $2, $3, $4, $5)",
            );
            query.bind(attempt.chain.to_string()).bind(key).bind(body).bind(default_environment).bind(params_digest)
        }
        RunSource::Earlier { runtime: Some(body) } => {
            sqlx::query("INSERT INTO runtimes (run, body) VALUES ($1, $2)").bind(number).bind(body)
        }
        RunSource::Earlier { runtime: None } => return Ok(true),
    };
    query.execute(connection).await?;
    Ok(true)
}

pub async fn append(connection: &mut AnyConnection, run: RunNumber, append: &Append) -> sqlx::Result<()> {
    for row in &append.rows {
        sqlx::query(
            "INSERT INTO events (run, last_cursor, recorded_at, kind, execution, body) VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(run.0)
        .bind(row.last_cursor)
        .bind(row.recorded_at)
        .bind(row.kind)
        .bind(row.execution)
        .bind(&row.body)
        .execute(&mut *connection)
        .await?;
    }
    for row in &append.usage {
        usage::add(connection, run, row).await?;
    }
    let summary = append.summary.as_ref();
    sqlx::query(
        "UPDATE runs SET head = COALESCE($2, head), last_report = $3, wake_at = $4, state = COALESCE($5, state),
                         phase = COALESCE($6, phase), started_at = COALESCE(started_at, $7),
                         finished_at = COALESCE(finished_at, $8), waiting_for = COALESCE($9, waiting_for),
                         needs_person_since = COALESCE($10, needs_person_since)
         WHERE number = $1",
    )
    .bind(run.0)
    .bind(append.rows.last().map(|row| row.last_cursor))
    .bind(i64::try_from(append.last_report).unwrap_or(0))
    .bind(append.wake_at)
    .bind(summary.map(|summary| summary.state.as_str()))
    .bind(summary.map(|summary| summary.phase.word()))
    .bind(summary.and_then(|summary| summary.started_at))
    .bind(summary.and_then(|summary| summary.finished_at))
    .bind(summary.map(|summary| summary.waiting_for))
    .bind(summary.map(|summary| summary.needs_person_since))
    .execute(&mut *connection)
    .await?;
    if summary.is_some_and(|summary| summary.phase == Phase::Finished) {
        sqlx::query("DELETE FROM inbox WHERE run = $1").bind(run.0).execute(connection).await?;
    }
    Ok(())
}

/// Returns false unless `last` has finished and ends a chain whose snapshots were kept.
pub async fn mark_discarded(connection: &mut AnyConnection, last: RunId) -> sqlx::Result<bool> {
    let query = sqlx::query(
        "UPDATE runs SET is_discarded = 1
         WHERE is_discarded = 0
           AND chain = (SELECT chain FROM runs WHERE id = $1 AND finished_at IS NOT NULL)
           AND NOT EXISTS (SELECT 1 FROM runs WHERE resumed_from = $1)",
    );
    Ok(query.bind(last.to_string()).execute(connection).await?.rows_affected() > 0)
}
