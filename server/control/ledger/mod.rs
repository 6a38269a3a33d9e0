//! The ledger: every run's submission, its gapless sequence of events, and their sum. All SQL is in this module.

mod follower;
mod journal;
mod writer;

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::sqlite::{
    SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteRow, SqliteSynchronous,
};
use sqlx::{ConnectOptions, Row, SqlSafeStr, SqlitePool};
use zeroshot_protocol::client::Heading;
use zeroshot_protocol::event::Event;
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::state::RunState;

pub use self::follower::Follower;
pub use self::journal::Journal;
pub use self::writer::NewRun;
use self::writer::Writer;

/// The ledger's format is the number of these that it has been through. A released one never changes.
const MIGRATIONS: [(&str, &str); 1] =
    [("ledger", include_str!("../../../migrations/sqlite/0001_ledger.sql"))];

/// Rows in one read. A short read holds no snapshot for long, so a slow follower cannot make the write-ahead log grow.
const PAGE_ROWS: i64 = 32;

/// A run's key in the ledger.
#[derive(Clone, Copy, Debug)]
pub struct RunNumber(i64);

pub struct StoredRun {
    pub number: RunNumber,
    pub heading: Heading,
    pub head: Cursor,
    pub state: RunState,
}

pub struct StoredEvent {
    /// Of its last line, if it is a log.
    pub cursor: Cursor,
    pub recorded_at: i64,
    pub event: Event,
}

#[derive(Clone, Copy)]
pub enum Selection {
    Logs,
    /// Everything but the log.
    Milestones,
    Execution(u64),
}

#[derive(Clone)]
pub struct Ledger {
    readers: SqlitePool,
    writer: Writer,
}

impl Ledger {
    pub async fn open(file: &Path) -> anyhow::Result<Self> {
        Self::connect(file).await.with_context(|| format!("cannot open the ledger {}", file.display()))
    }

    async fn connect(file: &Path) -> anyhow::Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal)
            .synchronous(SqliteSynchronous::Full)
            .pragma("journal_size_limit", (16 << 20).to_string())
            .busy_timeout(Duration::from_secs(30))
            .disable_statement_logging();
        let mut connection = options.connect().await?;
        match migrator().run(&mut connection).await {
            Err(MigrateError::VersionMissing(format)) => {
                bail!("a newer release has moved it to format {format}")
            }
            migrated => migrated?,
        }
        let readers = SqlitePoolOptions::new().max_connections(4).test_before_acquire(false);
        Ok(Self {
            readers: readers.connect_lazy_with(options.pragma("query_only", "on")),
            writer: Writer::start(connection),
        })
    }

    /// Returns once the run is on disk.
    pub async fn insert(&self, run: NewRun) -> anyhow::Result<Journal> {
        Ok(Journal::new(self.writer.clone(), self.writer.insert(run).await?, Cursor(0), RunState::default()))
    }

    /// The caller must be the only one to write to this run.
    pub fn journal(&self, run: StoredRun) -> Journal {
        Journal::new(self.writer.clone(), run.number, run.head, run.state)
    }

    pub async fn run(&self, id: RunId) -> anyhow::Result<Option<StoredRun>> {
        let query = sqlx::query("SELECT * FROM runs WHERE id = $1").bind(id.to_string());
        query.fetch_optional(&self.readers).await?.map(stored_run).transpose()
    }

    /// Oldest first.
    pub async fn runs(&self) -> anyhow::Result<Vec<StoredRun>> {
        let query = sqlx::query("SELECT * FROM runs ORDER BY number");
        query.fetch_all(&self.readers).await?.into_iter().map(stored_run).collect()
    }

    pub async fn unfinished_runs(&self) -> anyhow::Result<Vec<StoredRun>> {
        let query = sqlx::query("SELECT * FROM runs WHERE finished_at IS NULL ORDER BY number");
        query.fetch_all(&self.readers).await?.into_iter().map(stored_run).collect()
    }

    /// The run that has this key, and its submission.
    pub async fn submission_with_key(&self, key: &str) -> anyhow::Result<Option<(RunId, String)>> {
        let sql = "SELECT id, body FROM runs JOIN submissions ON run = number WHERE submission_key = $1";
        let found: Option<(String, String)> =
            sqlx::query_as(sql).bind(key).fetch_optional(&self.readers).await?;
        found.map(|(id, body)| Ok((id.parse()?, body))).transpose()
    }

    /// The next few events that end after `cursor`. The first may be a log that begins before it.
    pub async fn events(
        &self,
        run: RunNumber,
        selection: Selection,
        cursor: Cursor,
    ) -> anyhow::Result<Vec<StoredEvent>> {
        macro_rules! events_where {
            ($condition:literal) => {
                sqlx::query_as::<_, (i64, i64, String)>(concat!(
                    "SELECT last_cursor, recorded_at, body FROM events WHERE run = $1 AND last_cursor > $2 AND ",
                    $condition,
                    " ORDER BY last_cursor LIMIT $3"
                ))
                .bind(run.0)
                .bind(i64::try_from(cursor.0)?)
                .bind(PAGE_ROWS)
            };
        }
        let query = match selection {
            Selection::Logs => events_where!("is_log = 1"),
            Selection::Milestones => events_where!("is_log = 0"),
            Selection::Execution(number) => {
                events_where!("execution = $4").bind(i64::try_from(number).unwrap_or(-1))
            }
        };
        let stored = |(cursor, recorded_at, body): (i64, i64, String)| {
            Ok(StoredEvent {
                cursor: Cursor(cursor.try_into()?),
                recorded_at,
                event: serde_json::from_str(&body)?,
            })
        };
        query.fetch_all(&self.readers).await?.into_iter().map(stored).collect()
    }
}

/// `sqlx::migrate!` would do this, at the price of compiling sqlx and SQLite twice.
fn migrator() -> Migrator {
    let migrations = (1..).zip(MIGRATIONS).map(|(format, (name, sql))| {
        Migration::new(format, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    Migrator::with_migrations(migrations.collect())
}

fn stored_run(row: SqliteRow) -> anyhow::Result<StoredRun> {
    let heading = Heading {
        run_id: row.try_get::<&str, _>("id")?.parse()?,
        title: row.try_get("title")?,
        source: serde_json::from_str(row.try_get("source")?)?,
        size: serde_json::from_value(row.try_get::<&str, _>("size")?.into())?,
    };
    let (head, state) = (Cursor(row.try_get("head")?), serde_json::from_str(row.try_get("state")?)?);
    Ok(StoredRun { number: RunNumber(row.try_get("number")?), heading, head, state })
}

fn now() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_millis() as i64)
}
