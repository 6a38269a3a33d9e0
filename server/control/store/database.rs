//! SQLite or PostgreSQL: how a connection is made, and the tables brought to today's format.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, bail};
use sqlx::any::{AnyConnectOptions, AnyPoolOptions};
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{AnyConnection, ConnectOptions, Executor, SqlSafeStr};
use url::Url;

use super::pool::Pool;

/// The ledger's format is the number of the last that it has been through. A released one never changes.
const SQLITE_MIGRATIONS: &[(i64, &str, &str)] = &[
    (1, "ledger", include_str!("../../../migrations/sqlite/0001_ledger.sql")),
    (2, "pages", include_str!("../../../migrations/sqlite/0002_pages.sql")),
    (3, "link", include_str!("../../../migrations/sqlite/0003_link.sql")),
    (4, "team", include_str!("../../../migrations/sqlite/0004_team.sql")),
    (5, "clients", include_str!("../../../migrations/sqlite/0005_clients.sql")),
    (6, "scale", include_str!("../../../migrations/sqlite/0006_scale.sql")),
    (7, "waiting", include_str!("../../../migrations/sqlite/0007_waiting.sql")),
    (8, "people", include_str!("../../../migrations/sqlite/0008_people.sql")),
    (9, "usage", include_str!("../../../migrations/sqlite/0009_usage.sql")),
    (10, "installs", include_str!("../../../migrations/sqlite/0010_installs.sql")),
    (11, "intake", include_str!("../../../migrations/sqlite/0011_intake.sql")),
];
const POSTGRES_MIGRATIONS: &[(i64, &str, &str)] = &[
    (6, "ledger", include_str!("../../../migrations/postgres/0006_ledger.sql")),
    (7, "waiting", include_str!("../../../migrations/postgres/0007_waiting.sql")),
    (8, "people", include_str!("../../../migrations/postgres/0008_people.sql")),
    (9, "usage", include_str!("../../../migrations/postgres/0009_usage.sql")),
    (10, "installs", include_str!("../../../migrations/postgres/0010_installs.sql")),
    (11, "intake", include_str!("../../../migrations/postgres/0011_intake.sql")),
];

const SQLITE_SETTINGS: &str =
    "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 16777216";
/// With the keepalives, the database notices within half a minute that a server's machine has gone, and frees its lock.
const POSTGRES_SETTINGS: &str = "
    SET client_min_messages = warning; SET plan_cache_mode = force_custom_plan; SET jit = off;
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3;
    SET tcp_user_timeout = 25000;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

/// It ends before a server takes the silence for a broken connection, and sends the same slow statement again.
const POSTGRES_READ_TIMEOUT: &str = "SET statement_timeout = '50s'";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Sqlite,
    Postgres,
}

impl Engine {
    pub fn pick<T>(self, sqlite: T, postgres: T) -> T {
        if self == Self::Sqlite { sqlite } else { postgres }
    }

    async fn set_up(self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        if self == Self::Sqlite {
            connection.execute("PRAGMA busy_timeout = 30000").await?;
            // So that pruning gives space back. Asking again would be a write, which a full disk refuses.
            if sqlx::query_scalar::<_, i64>("PRAGMA page_count").fetch_one(&mut *connection).await? == 0 {
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL").await?;
            }
        }
        connection.execute(self.pick(SQLITE_SETTINGS, POSTGRES_SETTINGS)).await.map(drop)
    }
}

#[derive(Clone)]
pub struct Database {
    pub engine: Engine,
    /// For messages. It has no password.
    pub name: String,
    options: AnyConnectOptions,
}

impl Database {
    pub fn sqlite(file: &Path) -> anyhow::Result<Self> {
        let address = Url::from_file_path(std::path::absolute(file)?).ok().context("its path is not usable")?;
        Self::new(Engine::Sqlite, file.display().to_string(), &format!("sqlite://{}?mode=rwc", address.path()).parse()?)
    }

    pub fn postgres(url: &Url) -> anyhow::Result<Self> {
        let place = &url[url::Position::BeforeHost..url::Position::AfterPath];
        Self::new(Engine::Postgres, format!("postgres://{place} (--database)"), url)
    }

    fn new(engine: Engine, name: String, url: &Url) -> anyhow::Result<Self> {
        sqlx::any::install_default_drivers();
        Ok(Self { engine, name, options: AnyConnectOptions::from_url(url)?.disable_statement_logging() })
    }

    pub async fn connect(&self) -> anyhow::Result<AnyConnection> {
        let connecting = tokio::time::timeout(CONNECT_TIMEOUT, self.options.connect());
        let mut connection = connecting.await.context("it does not answer")?.map_err(in_words)?;
        self.engine.set_up(&mut connection).await.map_err(in_words)?;
        Ok(connection)
    }

    pub async fn connect_migrated(&self) -> anyhow::Result<AnyConnection> {
        let mut connection = self.connect().await?;
        self.migrate(&mut connection).await.map(|()| connection)
    }

    /// Only the pool of a server on PostgreSQL outlasts outages.
    pub fn readers(&self, outlasts_outages: bool) -> Pool {
        let engine = self.engine;
        let connections = AnyPoolOptions::new()
            .max_connections(engine.pick(4, 8))
            .test_before_acquire(false)
            .after_connect(move |connection, _| {
                Box::pin(async move {
                    engine.set_up(connection).await?;
                    if outlasts_outages {
                        connection.execute(POSTGRES_READ_TIMEOUT).await?;
                    }
                    Ok(())
                })
            })
            .connect_lazy_with(self.options.clone());
        Pool { connections, outlasts_outages }
    }

    /// `sqlx::migrate!` would do this, at the price of compiling sqlx and SQLite twice.
    pub async fn migrate(&self, connection: &mut AnyConnection) -> anyhow::Result<()> {
        let migrations = self.engine.pick(SQLITE_MIGRATIONS, POSTGRES_MIGRATIONS).iter().map(|&(format, name, sql)| {
            Migration::new(format, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        });
        match Migrator::with_migrations(migrations.collect()).run(connection).await {
            Err(MigrateError::VersionMissing(format)) => bail!("a newer release has moved it to format {format}"),
            migrated => migrated.map_err(in_words),
        }
    }
}

/// An error of sqlx has its causes in its own text, and would repeat them. PostgreSQL's ends with a line number in
/// PostgreSQL's own source.
pub fn in_words(error: impl std::error::Error) -> anyhow::Error {
    let text = error.to_string();
    match text.rsplit_once(" at line ") {
        // sqlx always sends this parameter through its `Any` driver. The ledger has no floating-point column.
        _ if text.contains("unsupported startup parameter: extra_float_digits") => {
            anyhow!("{text}. Add `ignore_startup_parameters = extra_float_digits` to PgBouncer's settings")
        }
        Some((words, line)) if line.parse::<u32>().is_ok() => anyhow!("{words}"),
        _ if text.ends_with("UnknownIssuer") => {
            anyhow!("{text}. Name the certificate of the database's authority in the URL, as sslrootcert=FILE")
        }
        _ => anyhow!(text),
    }
}
