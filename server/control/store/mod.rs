//! The ledger: every run's submission, its gapless sequence of events, and their sum. All SQL is in this module.

mod accounts;
mod attention;
mod ballast;
mod connections;
mod copy;
mod credentials;
mod database;
mod default_agents;
mod deletion;
mod environments;
mod events;
mod follower;
mod history;
mod inbox;
mod journal;
mod lease;
mod loss;
mod opening;
mod pool;
mod profiles;
mod project_files;
mod run;
mod run_writes;
mod schedule;
mod search;
mod submissions;
#[cfg(test)]
mod tests;
mod triggers;
mod usage;
mod webhook_outbox;
mod writer;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row};
use tokio::sync::watch;
use zeroshot_protocol::event::Usage;
use zeroshot_protocol::ids::RunId;

pub use self::accounts::{AuditEntry, Owner, User};
use self::ballast::{Ballast, Part};
pub use self::credentials::{Delegation, Key, NewCredential, Principal};
use self::database::{Database, Engine};
pub use self::events::{Selection, StoredEvent};
pub use self::follower::{CommitPosition, Follower};
pub use self::inbox::InboxItem;
pub use self::journal::{Batch, Journal};
pub use self::opening::Role;
use self::pool::{Pool, Statement};
pub use self::profiles::{Expected, Profile};
pub use self::run::{Attempt, RunNumber, RunStatus, StoredRun};
pub use self::run_writes::RunSource;
pub use self::schedule::Phase;
pub use self::search::{Paging, Search, StatusFilter};
pub use self::submissions::{KeyedSubmission, StoredSubmission};
pub use self::triggers::{StoredTrigger, TriggerStatus, TriggeredRun};
pub use self::usage::{Day, Month, PullRequestState, PullRequestUsage, UsageBy};
pub use self::webhook_outbox::PendingWebhook;
use self::writer::{Write, Writer, Written};

macro_rules! runs_where {
    ($condition:expr) => {
        runs_where!($condition, "number")
    };
    ($condition:expr, $order:literal) => {
        sqlx::query(concat!(
            "SELECT *, (SELECT id FROM runs AS next WHERE next.resumed_from = runs.id) AS successor FROM runs ",
            "WHERE chain <> 'deleted' AND ",
            $condition,
            " ORDER BY ",
            $order
        ))
    };
}
use runs_where;

#[derive(Clone)]
pub struct Ledger {
    database: Database,
    readers: Pool,
    writer: Writer,
    ballast: Ballast,
    outage: watch::Receiver<Option<String>>,
}

impl Ledger {
    /// Returns when the database is in reach, or with the cause if that takes too long.
    pub async fn reach(&self, time_limit: Duration) -> anyhow::Result<()> {
        let mut outage = self.outage.clone();
        let _ = tokio::time::timeout(time_limit, outage.wait_for(Option::is_none)).await;
        outage.borrow().as_ref().map_or(Ok(()), |cause| bail!("the server cannot reach its database: {cause}"))
    }

    /// Waits for an outage that lasts longer than `time_limit`.
    pub async fn long_outage(&self, time_limit: Duration) -> anyhow::Error {
        let mut outage = self.outage.clone();
        while outage.wait_for(Option::is_some).await.is_ok() {
            if let Err(error) = self.reach(time_limit).await {
                return error;
            }
        }
        std::future::pending().await
    }

    /// Stores a new run with its first events. Returns false if the run that it resumes can no longer be resumed.
    pub async fn insert(&self, attempt: &Attempt, source: RunSource, mut events: Batch) -> anyhow::Result<bool> {
        // Without the ballast, the remaining room is needed for the endings of the runs that exist.
        if !self.ballast.reserve().await {
            bail!("the server's storage is out of disk space");
        }
        let write = Write::Insert(Box::new(attempt.clone()), Box::new(source), events.take(0, 0));
        Ok(self.writer.write(write).await? != Written::Nothing)
    }

    /// The caller must be the only one to write to this run. `committed` is told of each commit.
    pub fn journal(&self, run: &StoredRun, committed: watch::Sender<CommitPosition>) -> Journal {
        Journal::new(self.writer.clone(), run, committed)
    }

    /// Marks a chain's snapshots as gone, if they were kept and `last` has finished and ends the chain.
    pub async fn discard(&self, last: RunId) -> anyhow::Result<bool> {
        Ok(self.writer.write(Write::Discard { last }).await? != Written::Nothing)
    }

    /// Frees the room of what has been deleted.
    pub async fn compact(&self) -> anyhow::Result<()> {
        // Neither can be part of a transaction, and both are safe to repeat.
        let query = sqlx::query(self.database.engine.pick("PRAGMA wal_checkpoint(TRUNCATE)", "VACUUM events"));
        query.execute(&self.readers).await?;
        Ok(())
    }

    /// Leaves the whole history in the SQLite file itself, with none in its write-ahead log. It is for the end of the
    /// process: a later write never returns.
    pub async fn close(&self) {
        if self.database.engine == Engine::Sqlite {
            self.writer.close().await;
        }
    }

    /// Writes the ledger as it is at one moment to a new SQLite file.
    pub async fn copy_to(&self, file: &Path) -> anyhow::Result<()> {
        if self.database.engine == Engine::Postgres {
            return copy::all(&self.database, &Database::sqlite(file)?).await.map(drop);
        }
        let query = sqlx::query("VACUUM INTO $1").bind(file.to_str().context("the path is not UTF-8")?);
        query.execute(&self.readers).await?;
        Ok(())
    }

    /// Signing in and shutting someone out must work on a full disk too.
    async fn make_room(&self) {
        self.ballast.release(Part::ForRemovals).await;
    }

    /// Returns whether it changed a row.
    async fn edit(&self, query: Query<'_, Any, AnyArguments>) -> anyhow::Result<bool> {
        let statement = Statement::of(query)?;
        Ok(self.writer.write(Write::Edit(statement)).await? != Written::Nothing)
    }

    pub async fn run(&self, id: RunId) -> anyhow::Result<Option<StoredRun>> {
        let query = runs_where!("id = $1").bind(id.to_string());
        query.fetch_optional(&self.readers).await?.map(StoredRun::from_row).transpose()
    }

    /// Oldest first, like all lists of runs.
    pub async fn runs(&self) -> anyhow::Result<Vec<StoredRun>> {
        self.list(runs_where!("TRUE")).await
    }

    pub async fn unfinished_runs(&self) -> anyhow::Result<Vec<StoredRun>> {
        self.list(runs_where!("finished_at IS NULL")).await
    }

    /// Those that succeeded more than `age` ago and have not been discarded.
    pub async fn kept_successes_older_than(&self, age: Duration) -> anyhow::Result<Vec<RunId>> {
        let query = sqlx::query_scalar(AssertSqlSafe(format!(
            "SELECT id FROM runs {} WHERE standing = 'succeeded' AND is_discarded = 0 AND finished_at <= $1",
            self.database.engine.pick("INDEXED BY kept_successes", "")
        )));
        let ids: Vec<String> = query.bind(now() - age.as_millis() as i64).fetch_all(&self.readers).await?;
        ids.iter().map(|id| Ok(id.parse()?)).collect()
    }

    /// The latest first.
    pub async fn runs_before(&self, bound: Option<RunNumber>, count: usize) -> anyhow::Result<Vec<StoredRun>> {
        let query = runs_where!("number < $1", "number DESC LIMIT $2").bind(bound.map_or(i64::MAX, |run| run.0));
        self.list(query.bind(i64::try_from(count)?)).await
    }

    pub async fn chain(&self, chain: RunId) -> anyhow::Result<Vec<StoredRun>> {
        self.list(runs_where!("chain = $1").bind(chain.to_string())).await
    }

    /// Makes `run` stand for its whole chain, by adding the tokens that the attempts before it have spent.
    pub async fn add_earlier_tokens(&self, run: &mut StoredRun) -> anyhow::Result<()> {
        if run.attempt.resumed_from.is_some() {
            let chain = self.chain(run.attempt.chain).await?;
            let earlier = chain.iter().filter(|other| other.number < run.number).filter_map(|other| other.state.usage);
            run.state.usage = earlier.chain(run.state.usage).reduce(Usage::plus);
        }
        Ok(())
    }

    pub async fn last_attempt(&self, chain: RunId) -> anyhow::Result<Option<StoredRun>> {
        Ok(self.list(runs_where!("chain = $1", "number DESC LIMIT 1").bind(chain.to_string())).await?.pop())
    }

    async fn list(&self, query: Query<'_, Any, AnyArguments>) -> anyhow::Result<Vec<StoredRun>> {
        query.fetch_all(&self.readers).await?.into_iter().map(StoredRun::from_row).collect()
    }

    /// Tells of each commit that changes what a list of runs would show.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.writer.changes()
    }

    /// Tells of each commit that leaves a run finished, or waiting for a person.
    pub fn news(&self) -> watch::Receiver<()> {
        self.writer.news()
    }

    pub async fn bytes(&self) -> anyhow::Result<i64> {
        let query = sqlx::query_scalar(self.database.engine.pick(
            "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size",
            "SELECT pg_database_size(current_database())",
        ));
        Ok(query.fetch_one(&self.readers).await?)
    }

    pub async fn history_bytes(&self, run: RunNumber) -> anyhow::Result<u64> {
        let query = sqlx::query_scalar(
            "SELECT CAST(COALESCE(SUM(octet_length(body)), 0) AS BIGINT) FROM events WHERE run = $1",
        );
        let bytes: i64 = query.bind(run.0).fetch_one(&self.readers).await?;
        Ok(bytes.try_into()?)
    }
}

/// The two databases have no Boolean type in common.
fn flag(row: &AnyRow, column: &str) -> sqlx::Result<bool> {
    row.try_get(column).map(|number: i64| number != 0)
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_millis() as i64)
}

fn to_json(value: &impl serde::Serialize) -> String {
    serde_json::to_string(value).expect("what the ledger stores has only string keys")
}
