//! The one connection that writes. It commits whatever is waiting together, so an idle server answers at once and a
//! busy one shares each sync. On PostgreSQL, its lease sees to it that each write takes effect once.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use sqlx::{AnyConnection, Connection, Executor};
use tokio::sync::{mpsc, oneshot, watch};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::ids::RunId;

use super::ballast::{Ballast, Part};
use super::database::in_words;
use super::lease::Lease;
use super::pool::{ANSWER_TIMEOUT, Statement, is_outage, with_timeout};
use super::run_writes::{Append, RunSource, append, insert, mark_discarded};
use super::{Attempt, Engine, RunNumber, deletion};

const MAX_WRITES_IN_A_COMMIT: usize = 32;
const TIME_FOR_A_ROW: Duration = Duration::from_millis(50);
/// How soon an idle server notices that it has lost its connection, and with that its lock.
const HEARTBEAT: Duration = Duration::from_secs(1);

pub enum Write {
    /// Does nothing if the run resumes one that has a successor, or whose snapshots are gone.
    Insert(Box<Attempt>, Box<RunSource>, Append),
    Append(RunNumber, Arc<Append>),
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
            Self::Append(_, append) => append.summary.is_some(),
            Self::Insert(..) | Self::Discard { .. } | Self::MarkDeleted { .. } => true,
            Self::Purge(_) | Self::Edit(_) => false,
        }
    }

    fn is_news(&self) -> bool {
        let Self::Append(_, append) = self else { return false };
        append.summary.as_ref().is_some_and(|summary| summary.finished_at.is_some() || summary.needs_person_since > 0)
    }

    /// An edit can fail on what a user typed, which must not fail the writes of others.
    fn may_share_a_commit(&self) -> bool {
        !matches!(self, Self::Edit(_))
    }

    /// A commit that times out is tried again whole, so a large one must get the time that it needs.
    fn extra_time(&self) -> Duration {
        match self {
            Self::Append(_, append) => TIME_FOR_A_ROW * append.rows.len() as u32,
            Self::Insert(_, _, append) => TIME_FOR_A_ROW * append.rows.len() as u32,
            _ => Duration::ZERO,
        }
    }

    fn may_spend(&self) -> &'static [Part] {
        match self {
            Self::Insert(..) | Self::Edit(_) => &[],
            Self::Append(..) => &[Part::ForEndings],
            Self::Discard { .. } | Self::MarkDeleted { .. } | Self::Purge(_) => &[Part::ForEndings, Part::ForRemovals],
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Written {
    Nothing,
    Rows,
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
    news: watch::Sender<()>,
    closing: CancellationToken,
    closed: CancellationToken,
}

impl Writer {
    pub fn start(engine: Engine, connection: AnyConnection, lease: Option<Lease>, ballast: Ballast) -> Self {
        let (sender, mut queue) = mpsc::channel(MAX_WRITES_IN_A_COMMIT);
        let changes = watch::Sender::new(());
        let news = watch::Sender::new(());
        let (closing, closed) = (CancellationToken::new(), CancellationToken::new());
        let writer = Self {
            queue: sender,
            changes: changes.clone(),
            news: news.clone(),
            closing: closing.clone(),
            closed: closed.clone(),
        };
        let mut connection = WriteConnection { engine, connection, lease, ballast, changes, news };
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

    pub fn news(&self) -> watch::Receiver<()> {
        self.news.subscribe()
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
    news: watch::Sender<()>,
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
        if outcome.is_ok() && requests.iter().any(|request| request.write.is_news()) {
            self.news.send_replace(());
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
        let extra_time: Duration = requests.iter().map(|request| request.write.extra_time()).sum();
        let time_limit = self.engine.pick(Duration::MAX, ANSWER_TIMEOUT + extra_time);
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
                    if let Some(lease) = lease {
                        lease.commits += 1;
                    }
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
                Write::Insert(attempt, source, events) => {
                    Written::rows_if(insert(connection, attempt, source, events).await?)
                }
                Write::Append(run, events) => {
                    append(connection, *run, events).await?;
                    Written::Rows
                }
                Write::Discard { last } => Written::rows_if(mark_discarded(connection, *last).await?),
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
