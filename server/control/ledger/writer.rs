//! The one connection that writes. It commits whatever is waiting together, so an idle server answers at once and a
//! busy one shares each sync.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use sqlx::{Executor, SqliteConnection};
use tokio::sync::{mpsc, oneshot};
use zeroshot_protocol::client::Heading;
use zeroshot_protocol::state::RunState;

use super::{RunNumber, now};

const MAX_WRITES_IN_A_COMMIT: usize = 32;

pub struct NewRun {
    pub heading: Heading,
    pub submission_key: String,
    pub submission: String,
}

/// Events for one run, with the summary that holds after them.
pub struct Append {
    pub run: RunNumber,
    pub rows: Vec<EventRow>,
    /// Absent if the events are all log lines.
    pub state: Option<String>,
    pub finished_at: Option<i64>,
}

pub struct EventRow {
    pub last_cursor: i64,
    pub recorded_at: i64,
    pub is_log: bool,
    pub execution: Option<i64>,
    pub body: String,
}

enum Write {
    Insert(Box<NewRun>),
    Append(Arc<Append>),
}

type Reply = oneshot::Sender<anyhow::Result<RunNumber>>;

#[derive(Clone)]
pub struct Writer(mpsc::Sender<(Write, Reply)>);

impl Writer {
    pub fn start(mut connection: SqliteConnection) -> Self {
        let (sender, mut queue) = mpsc::channel::<(Write, Reply)>(MAX_WRITES_IN_A_COMMIT);
        tokio::spawn(async move {
            let mut waiting = Vec::new();
            while queue.recv_many(&mut waiting, MAX_WRITES_IN_A_COMMIT).await > 0 {
                let (writes, replies): (Vec<_>, Vec<_>) = waiting.drain(..).unzip();
                let outcome = commit(&mut connection, &writes).await;
                for (index, reply) in replies.into_iter().enumerate() {
                    let _ = reply
                        .send(outcome.as_ref().map(|runs| runs[index]).map_err(|error| anyhow!("{error}")));
                }
            }
        });
        Self(sender)
    }

    pub async fn insert(&self, run: NewRun) -> anyhow::Result<RunNumber> {
        self.write(Write::Insert(Box::new(run))).await
    }

    pub async fn append(&self, append: Arc<Append>) -> anyhow::Result<()> {
        self.write(Write::Append(append)).await.map(drop)
    }

    async fn write(&self, write: Write) -> anyhow::Result<RunNumber> {
        let (reply, outcome) = oneshot::channel();
        self.0.send((write, reply)).await.ok().context("the ledger is closed")?;
        outcome.await?.context("cannot write to the ledger")
    }
}

/// SQLite rolls back by itself when the disk is full, after which sqlx's own transactions lose count and never
/// begin again. Hence the plain statements.
async fn commit(connection: &mut SqliteConnection, writes: &[Write]) -> anyhow::Result<Vec<RunNumber>> {
    let outcome = try_commit(connection, writes).await;
    if outcome.is_err() {
        let _ = connection.execute("ROLLBACK").await;
    }
    outcome
}

async fn try_commit(connection: &mut SqliteConnection, writes: &[Write]) -> anyhow::Result<Vec<RunNumber>> {
    connection.execute("BEGIN IMMEDIATE").await?;
    let mut runs = Vec::new();
    for write in writes {
        runs.push(match write {
            Write::Insert(run) => insert(connection, run).await?,
            Write::Append(events) => append(connection, events).await?,
        });
    }
    connection.execute("COMMIT").await?;
    Ok(runs)
}

async fn insert(connection: &mut SqliteConnection, run: &NewRun) -> anyhow::Result<RunNumber> {
    let number: i64 = sqlx::query_scalar(
        "INSERT INTO runs (id, submission_key, submitted_at, title, source, size, head, state)
         VALUES ($1, $2, $3, $4, $5, $6, 0, $7) RETURNING number",
    )
    .bind(run.heading.run_id.to_string())
    .bind(&run.submission_key)
    .bind(now())
    .bind(&run.heading.title)
    .bind(serde_json::to_string(&run.heading.source)?)
    .bind(run.heading.size.to_string())
    .bind(serde_json::to_string(&RunState::default())?)
    .fetch_one(&mut *connection)
    .await?;
    let query = sqlx::query("INSERT INTO submissions (run, body) VALUES ($1, $2)");
    query.bind(number).bind(&run.submission).execute(connection).await?;
    Ok(RunNumber(number))
}

async fn append(connection: &mut SqliteConnection, append: &Append) -> anyhow::Result<RunNumber> {
    for row in &append.rows {
        sqlx::query(
            "INSERT INTO events (run, last_cursor, recorded_at, is_log, execution, body) VALUES ($1, $2, $3, $4, $5, $6)",
        )
        .bind(append.run.0)
        .bind(row.last_cursor)
        .bind(row.recorded_at)
        .bind(i64::from(row.is_log))
        .bind(row.execution)
        .bind(&row.body)
        .execute(&mut *connection)
        .await?;
    }
    sqlx::query("UPDATE runs SET head = COALESCE($2, head), state = COALESCE($3, state), finished_at = $4 WHERE number = $1")
        .bind(append.run.0)
        .bind(append.rows.last().map(|row| row.last_cursor))
        .bind(&append.state)
        .bind(append.finished_at)
        .execute(connection)
        .await?;
    Ok(append.run)
}
