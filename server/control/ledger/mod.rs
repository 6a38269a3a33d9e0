//! The ledger: every run's submission, its gapless sequence of events, and their sum. All SQL is in this module.

mod accounts;
mod credentials;
mod events;
mod follower;
mod history;
mod journal;
mod posts;
mod profiles;
mod provisions;
mod reserve;
mod run;
mod search;
mod submissions;
mod writer;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::query::Query;
use sqlx::sqlite::{
    SqliteArguments, SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous,
};
use sqlx::{ConnectOptions, SqlSafeStr, Sqlite, SqlitePool};
use tokio::sync::watch;
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::state::RunState;

pub use self::accounts::{Deed, Owner, User};
pub use self::credentials::{Delegation, Holder, Key, NewCredential};
pub use self::events::{Selection, StoredEvent};
pub use self::follower::Follower;
pub use self::journal::Journal;
pub use self::profiles::{Expected, Profile};
use self::reserve::{Part, Reserve};
pub use self::run::{Attempt, RunNumber, StoredRun};
pub use self::search::{Paging, Search, Standing};
pub use self::submissions::StoredSubmission;
pub use self::writer::Basis;
use self::writer::{Write, Writer};

/// The ledger's format is the number of these that it has been through. A released one never changes.
const MIGRATIONS: [(&str, &str); 6] = [
    ("ledger", include_str!("../../../migrations/sqlite/0001_ledger.sql")),
    ("pages", include_str!("../../../migrations/sqlite/0002_pages.sql")),
    ("link", include_str!("../../../migrations/sqlite/0003_link.sql")),
    ("team", include_str!("../../../migrations/sqlite/0004_team.sql")),
    ("clients", include_str!("../../../migrations/sqlite/0005_clients.sql")),
    ("scale", include_str!("../../../migrations/sqlite/0006_scale.sql")),
];

macro_rules! runs_where {
    ($condition:expr) => {
        runs_where!($condition, "number")
    };
    ($condition:expr, $order:literal) => {
        sqlx::query(concat!(
            "SELECT *, (SELECT id FROM runs AS next WHERE next.resumed_from = runs.id) AS successor FROM runs WHERE ",
            $condition,
            " ORDER BY ",
            $order
        ))
    };
}
use runs_where;

#[derive(Clone)]
pub struct Ledger {
    readers: SqlitePool,
    /// For the rare writes that are no part of a run's history.
    editor: SqlitePool,
    writer: Writer,
    reserve: Reserve,
}

impl Ledger {
    pub async fn open(file: &Path) -> anyhow::Result<Self> {
        let reserve = Reserve { folder: file.parent().unwrap_or(file).to_owned() };
        let mut outcome = Self::connect(file, reserve.clone()).await;
        // Even to be read, a database in WAL mode needs room for two more files.
        for part in [Part::ForEndings, Part::ForRemovals] {
            if outcome.is_err() && reserve.spend(part).await {
                outcome = Self::connect(file, reserve.clone()).await;
            }
        }
        outcome.with_context(|| format!("cannot open the ledger {}", file.display()))
    }

    async fn connect(file: &Path, reserve: Reserve) -> anyhow::Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("journal_size_limit", (16 << 20).to_string())
            .busy_timeout(Duration::from_secs(30))
            .disable_statement_logging();
        let mut connection = match tokio::fs::try_exists(file).await? {
            true => options.connect().await?,
            // So that pruning gives space back. Asking again would be a write, which a full disk refuses.
            false => options.clone().auto_vacuum(SqliteAutoVacuum::Incremental).connect().await?,
        };
        match migrator().run(&mut connection).await {
            Err(MigrateError::VersionMissing(format)) => {
                bail!("a newer release has moved it to format {format}")
            }
            migrated => migrated?,
        }
        let editor = SqlitePoolOptions::new().max_connections(1).connect_lazy_with(options.clone());
        let readers = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false);
        let readers = readers.connect_lazy_with(options.pragma("query_only", "on"));
        Ok(Self { readers, editor, writer: Writer::start(connection, reserve.clone()), reserve })
    }

    /// Returns once the run is on disk; or nothing, if the run that it resumes can no longer be resumed.
    pub async fn insert(&self, attempt: &Attempt, basis: Basis) -> anyhow::Result<Option<Journal>> {
        // What room is left then is for the endings of the runs that we have.
        if !self.reserve.hold().await {
            bail!("the server's storage is out of disk space");
        }
        let number = self.writer.write(Write::Insert(Box::new(attempt.clone()), basis)).await?;
        Ok(number.map(|number| Journal::new(self.writer.clone(), number, Cursor(0), 0, RunState::default())))
    }

    /// The caller must be the only one to write to this run.
    pub fn journal(&self, run: &StoredRun) -> Journal {
        Journal::new(self.writer.clone(), run.number, run.head, run.last_report, run.state.clone())
    }

    /// Marks a chain's snapshots as gone, if they were kept and `last` has finished and ends the chain.
    pub async fn discard(&self, last: RunId) -> anyhow::Result<bool> {
        Ok(self.writer.write(Write::Discard { last }).await?.is_some())
    }

    /// Deletes the history of a chain that has been discarded.
    pub async fn forget(&self, chain: RunId) -> anyhow::Result<()> {
        self.writer.write(Write::Forget { chain }).await.map(drop)
    }

    /// Moves what has been written into the database itself, which lets both files shrink.
    pub async fn compact(&self) -> anyhow::Result<()> {
        self.edit(sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)")).await.map(drop)
    }

    /// Writes the ledger as it is at one moment to a new file.
    pub async fn copy_to(&self, file: &Path) -> anyhow::Result<()> {
        let query = sqlx::query("VACUUM INTO $1").bind(file.to_str().context("the path is not UTF-8")?);
        self.edit(query).await.map(drop)
    }

    /// Signing in and shutting someone out must work on a full disk too.
    async fn make_room(&self) {
        self.reserve.spend(Part::ForRemovals).await;
    }

    /// Returns whether it changed a row.
    async fn edit(&self, query: Query<'_, Sqlite, SqliteArguments>) -> anyhow::Result<bool> {
        Ok(query.execute(&self.editor).await?.rows_affected() > 0)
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

    /// How many are queued, and how many at work.
    pub async fn count_unfinished(&self) -> anyhow::Result<(i64, i64)> {
        let query = sqlx::query_as(
            "SELECT COUNT(*) - COUNT(started_at), COUNT(started_at) FROM runs WHERE finished_at IS NULL",
        );
        Ok(query.fetch_one(&self.readers).await?)
    }

    /// Those that succeeded more than `age` ago and have not been discarded.
    pub async fn kept_successes_older_than(&self, age: Duration) -> anyhow::Result<Vec<RunId>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM runs INDEXED BY kept_successes
             WHERE standing = 'succeeded' AND is_discarded = 0 AND finished_at <= $1",
        );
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

    pub async fn last_attempt(&self, chain: RunId) -> anyhow::Result<Option<StoredRun>> {
        Ok(self.list(runs_where!("chain = $1", "number DESC LIMIT 1").bind(chain.to_string())).await?.pop())
    }

    async fn list(&self, query: Query<'_, Sqlite, SqliteArguments>) -> anyhow::Result<Vec<StoredRun>> {
        query.fetch_all(&self.readers).await?.into_iter().map(StoredRun::from_row).collect()
    }

    /// Tells of each commit that changes what a list of runs would show.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.writer.changes()
    }

    pub async fn bytes(&self) -> anyhow::Result<i64> {
        let query = sqlx::query_scalar("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size");
        Ok(query.fetch_one(&self.readers).await?)
    }

    pub async fn history_bytes(&self, run: RunNumber) -> anyhow::Result<u64> {
        let query = sqlx::query_scalar("SELECT COALESCE(SUM(octet_length(body)), 0) FROM events WHERE run = $1");
        Ok(query.bind(run.0).fetch_one(&self.readers).await?)
    }
}

/// `sqlx::migrate!` would do this, at the price of compiling sqlx and SQLite twice.
fn migrator() -> Migrator {
    let migrations = (1..).zip(MIGRATIONS).map(|(format, (name, sql))| {
        Migration::new(format, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

pub fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_millis() as i64)
}
