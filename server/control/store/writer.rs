//! The one connection that writes. It commits whatever is waiting together, so an idle server answers at once and a
//! busy one shares each sync. On PostgreSQL, its lease sees to it that each write takes effect once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sqlx::{AnyConnection, Connection, Executor};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::state::RunState;

use super::ballast::{Ballast, Part};
use super::database::in_words;
use super::lease::Lease;
use super::pool::{ANSWER_TIMEOUT, Statement, is_outage, with_timeout};
use super::{Attempt, Engine, Owner, RunNumber, deletion, now, to_json};

const MAX_WRITES_IN_A_COMMIT: usize = 32;
/// How soon an idle server notices that it has lost its connection, and with that its lock.
const HEARTBEAT: Duration = Duration::from_secs(1);

/// What a new attempt is to run.
pub enum RunSource {
    Submission {
        key: String,
        body: String,
        default_environment: Option<String>,
    },
    /// What its predecessor ran, perhaps with another plan.
    Earlier {
        runtime: Option<String>,
    },
}

/// Events for one run, with the summary that holds after them.
pub struct Append {
    pub run: RunNumber,
    pub rows: Vec<EventRow>,
    pub last_report: u64,
    /// Absent if the events are all log lines.
    pub state: Option<String>,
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

pub enum Write {
    /// Does nothing if the run resumes one that has a successor, or whose snapshots are gone.
    Insert(Box<Attempt>, RunSource),
    Append(Arc<Append>),
    /// Marks the snapshots of a chain as gone. Does nothing unless this run has finished and has no successor.
    Discard {
        last: RunId,
    },
    /// Hides a chain's history, for it to be purged. Does nothing unless it has been discarded.
    MarkDeleted {
        chain: RunId,
    },
    /// One short step in removing what is marked as deleted.
    Purge(Statement),
    /// A change that is no part of a run's history.
    Edit(Statement),
}

impl Write {
    fn changes_lists(&self) -> bool {
        match self {
            Self::Append(append) => append.state.is_some(),
            Self::Insert(..) | Self::Discard { .. } | Self::MarkDeleted { .. } => true,
            Self::Purge(_) | Self::Edit(_) => false,
        }
    }

    /// An edit can fail on what a user typed, which must not fail the writes of others.
    fn may_share_a_commit(&self) -> bool {
        !matches!(self, Self::Edit(_))
    }

    /// A commit that is given up is tried again whole, so a large one must get the time that it needs.
    fn longest(&self) -> Duration {
        match self {
            Self::Append(append) => Duration::from_millis(50) * append.rows.len() as u32,
            _ => Duration::ZERO,
        }
    }

    fn may_spend(&self) -> &'static [Part] {
        match self {
            Self::Insert(..) | Self::Edit(_) => &[],
            Self::Append(_) => &[Part::ForEndings],
            Self::Discard { .. } | Self::MarkDeleted { .. } | Self::Purge(_) => &[Part::ForEndings, Part::ForRemovals],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Written {
    Nothing,
    Rows,
    NewRun(RunNumber),
}

impl Written {
    fn rows_if(has_changed: bool) -> Self {
        if has_changed { Self::Rows } else { Self::Nothing }
    }
}

struct Request {
    write: Write,
    reply: oneshot::Sender<anyhow::Result<Written>>,
}

#[derive(Clone)]
pub struct Writer {
    queue: mpsc::Sender<Request>,
    changes: watch::Sender<()>,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Writer {
    pub fn start(engine: Engine, connection: AnyConnection, lease: Option<Lease>, ballast: Ballast) -> Self {
        let (sender, mut queue) = mpsc::channel(MAX_WRITES_IN_A_COMMIT);
        let changes = watch::Sender::new(());
        let (closing, closed) = (CancellationToken::new(), CancellationToken::new());
        let writer = Self { queue: sender, changes: changes.clone(), closing: closing.clone(), closed: closed.clone() };
        let mut connection = WriteConnection { engine, connection, lease, ballast, changes };
        tokio::spawn(async move {
            let closed = closed.drop_guard();
            let mut waiting = Vec::new();
            loop {
                tokio::select! {
                    () = closing.cancelled() => break,
                    taken = queue.recv_many(&mut waiting, MAX_WRITES_IN_A_COMMIT) => if taken == 0 { return },
                    () = tokio::time::sleep(HEARTBEAT), if connection.lease.is_some() => connection.keep_lease().await,
                }
                let (shared, single): (Vec<_>, Vec<_>) =
                    waiting.drain(..).partition(|request| request.write.may_share_a_commit());
                if !shared.is_empty() {
                    connection.serve(shared).await;
                }
                for request in single {
                    connection.serve(vec![request]).await;
                }
            }
            if let Err(error) = connection.empty_write_ahead_log().await {
                tracing::warn!("part of the ledger stays in ledger.sqlite-wal until the next start: {error:#}");
            }
            drop(closed);
            // The queue stays open, so that a late write waits for the process to end instead of reporting a failure.
            std::future::pending::<()>().await;
        });
        writer
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changes.subscribe()
    }

    /// Returns when the write is on disk.
    pub async fn write(&self, write: Write) -> anyhow::Result<Written> {
        let (reply, outcome) = oneshot::channel();
        self.queue.send(Request { write, reply }).await.ok().context("the ledger is closed")?;
        outcome.await?.context("cannot write to the ledger")
    }

    /// For SQLite. Returns when all that was committed is in the database's own file.
    pub async fn close(&self) {
        self.closing.cancel();
        self.closed.cancelled().await;
    }
}

fn explain(error: &sqlx::Error) -> anyhow::Error {
    const SQLITE_FULL: &str = "13";
    match error.as_database_error().and_then(|error| error.code()).as_deref() {
        Some(SQLITE_FULL) => anyhow!("the server's storage is out of disk space"),
        _ => in_words(error),
    }
}

struct WriteConnection {
    engine: Engine,
    connection: AnyConnection,
    lease: Option<Lease>,
    ballast: Ballast,
    changes: watch::Sender<()>,
}

impl WriteConnection {
    /// Commits the requests together, and answers them.
    async fn serve(&mut self, requests: Vec<Request>) {
        let mut outcome = self.commit(&requests).await;
        for part in requests.iter().flat_map(|request| request.write.may_spend()) {
            if outcome.is_err() && self.ballast.release(*part).await {
                tracing::warn!("out of disk space: the ledger is using its reserve, and takes no new runs");
                outcome = self.commit(&requests).await;
            }
        }
        if outcome.is_ok() && requests.iter().any(|request| request.write.changes_lists()) {
            self.changes.send_replace(());
        }
        for (index, Request { write, reply }) in requests.into_iter().enumerate() {
            let _ = reply.send(match (&outcome, write) {
                (Ok(written), _) => Ok(written[index]),
                (Err(error), Write::Edit(statement)) if statement.matches_nothing(error) => Ok(Written::Nothing),
                (Err(error), _) => Err(explain(error)),
            });
        }
    }

    /// SQLite rolls back by itself when the disk is full, after which sqlx's own transactions lose count and never
    /// begin again. Hence the plain statements.
    async fn commit(&mut self, requests: &[Request]) -> sqlx::Result<Vec<Written>> {
        let longest: Duration = requests.iter().map(|request| request.write.longest()).sum();
        let time_limit = self.engine.pick(Duration::MAX, ANSWER_TIMEOUT + longest);
        loop {
            // A user who was told that the database is away does not expect the edit to be made later.
            if let [Request { write: Write::Edit(_), reply }] = requests
                && reply.is_closed()
            {
                return Ok(vec![Written::Nothing]);
            }
            let mut written = Vec::new();
            match (with_timeout(time_limit, self.try_commit(requests, &mut written)).await, &mut self.lease) {
                (Ok(()), lease) => {
                    lease.iter_mut().for_each(|lease| lease.commits += 1);
                    return Ok(written);
                }
                (Err(error), Some(lease)) if is_outage(&error) => {
                    let has_committed;
                    (self.connection, has_committed) = lease.regain(error).await;
                    if has_committed {
                        return Ok(written);
                    }
                }
                (Err(error), _) => {
                    let _ = with_timeout(time_limit, self.connection.execute("ROLLBACK")).await;
                    return Err(error);
                }
            }
        }
    }

    async fn try_commit(&mut self, requests: &[Request], written: &mut Vec<Written>) -> sqlx::Result<()> {
        let connection = &mut self.connection;
        let begin = match (self.engine, &self.lease) {
            (Engine::Sqlite, _) => "BEGIN IMMEDIATE",
            (Engine::Postgres, Some(_)) => {
                "BEGIN; UPDATE lease SET commits = commits + 1 WHERE server = current_setting('application_name')"
            }
            (Engine::Postgres, None) => "BEGIN; UPDATE lease SET commits = commits",
        };
        if connection.execute(begin).await?.rows_affected() == 0 && self.lease.is_some() {
            return Err(sqlx::Error::Protocol("the lease is not this server's".to_owned()));
        }
        for request in requests {
            written.push(match &request.write {
                Write::Insert(attempt, basis) => insert(connection, attempt, basis).await?,
                Write::Append(events) => append(connection, events).await?,
                Write::Discard { last } => {
                    let query = sqlx::query(DISCARD).bind(last.to_string());
                    Written::rows_if(connection.execute(query).await?.rows_affected() > 0)
                }
                Write::MarkDeleted { chain } => Written::rows_if(deletion::mark(connection, *chain).await?),
                Write::Purge(statement) | Write::Edit(statement) => {
                    Written::rows_if(connection.execute(statement.query()).await?.rows_affected() > 0)
                }
            });
        }
        connection.execute("COMMIT").await.map(drop)
    }

    async fn empty_write_ahead_log(&mut self) -> anyhow::Result<()> {
        // A stop must not wait for the end of a backup.
        self.connection.execute("PRAGMA busy_timeout = 3000").await.map_err(in_words)?;
        let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        let is_busy: i64 = checkpoint.fetch_one(&mut self.connection).await.map_err(|error| explain(&error))?;
        ensure!(is_busy == 0, "another process is using it");
        Ok(())
    }

    async fn keep_lease(&mut self) {
        if let Err(error) = with_timeout(ANSWER_TIMEOUT, self.connection.ping()).await
            && let Some(lease) = &mut self.lease
        {
            (self.connection, _) = lease.regain(error).await;
        }
    }
}

const DISCARD: &str = "
    UPDATE runs SET is_discarded = 1
    WHERE is_discarded = 0
      AND chain = (SELECT chain FROM runs WHERE id = $1 AND finished_at IS NOT NULL)
      AND NOT EXISTS (SELECT 1 FROM runs WHERE resumed_from = $1)";

async fn insert(connection: &mut AnyConnection, attempt: &Attempt, basis: &RunSource) -> sqlx::Result<Written> {
    // `prune` is another process, so only this transaction can tell that the predecessor's files are still kept.
    let number: Vec<i64> = sqlx::query_scalar(
        "INSERT INTO runs (id, chain, submitted_at, origin, title, source, size, connections, resumed_from,
                           from_checkpoint, base_layer, state, owner, submitted_by, has_stored_secrets, edition,
                           authorship)
         SELECT $1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17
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
    .bind(i64::from(attempt.has_stored_secrets))
    .bind(to_json(&attempt.edition))
    .bind(to_json(&attempt.authorship))
    .fetch_all(&mut *connection)
    .await?;
    let Some(&number) = number.first() else { return Ok(Written::Nothing) };
    let query = match basis {
        RunSource::Submission { key, body, default_environment } => {
            let query = sqlx::query("INSERT INTO submissions (chain, key, body, environment) VALUES ($1, $2, $3, $4)");
            query.bind(attempt.chain.to_string()).bind(key).bind(body).bind(default_environment)
        }
        RunSource::Earlier { runtime: Some(body) } => {
            sqlx::query("INSERT INTO runtimes (run, body) VALUES ($1, $2)").bind(number).bind(body)
        }
        RunSource::Earlier { runtime: None } => return Ok(Written::NewRun(RunNumber(number))),
    };
    query.execute(connection).await?;
    Ok(Written::NewRun(RunNumber(number)))
}

async fn append(connection: &mut AnyConnection, append: &Append) -> sqlx::Result<Written> {
    for row in &append.rows {
        sqlx::query(
            "INSERT INTO events (run, last_cursor, recorded_at, kind, execution, body) VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(append.run.0)
        .bind(row.last_cursor)
        .bind(row.recorded_at)
        .bind(row.kind)
        .bind(row.execution)
        .bind(&row.body)
        .execute(&mut *connection)
        .await?;
    }
    sqlx::query(
        "UPDATE runs SET head = COALESCE($2, head), state = COALESCE($3, state), last_report = $6,
                         started_at = COALESCE(started_at, $4), finished_at = COALESCE(finished_at, $5)
         WHERE number = $1",
    )
    .bind(append.run.0)
    .bind(append.rows.last().map(|row| row.last_cursor))
    .bind(&append.state)
    .bind(append.started_at)
    .bind(append.finished_at)
    .bind(i64::try_from(append.last_report).unwrap_or(0))
    .execute(connection)
    .await?;
    Ok(Written::Rows)
}
