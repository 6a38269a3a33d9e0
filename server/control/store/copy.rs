//! Copies a whole ledger from one kind of database to the other: as it is at one moment, and all of it or nothing.

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use sqlx::any::{AnyRow, AnyTypeInfoKind};
use sqlx::{AnyConnection, AssertSqlSafe, Column, Connection, Executor, Row};

use super::database::{Database, Engine};

/// Each comes after those that it refers to. `run_words` fills itself.
pub const TABLES: [&str; 21] = [
    "runs",
    "submissions",
    "events",
    "runtimes",
    "inbox",
    "posts",
    "profiles",
    "organization",
    "users",
    "delegations",
    "credentials",
    "connections",
    "default_environments",
    "project_files",
    "audit",
    "usage",
    "pull_requests",
    "triggers",
    "trigger_events",
    "trigger_statuses",
    "default_agents",
];

const GENERATED_COLUMN: &str = "standing";

/// Returns the number of rows.
pub async fn all(from: &Database, to: &Database) -> anyhow::Result<u64> {
    let mut source = from.connect_migrated().await?;
    let mut target = to.connect_migrated().await?;
    source.execute(from.engine.pick("BEGIN", "BEGIN ISOLATION LEVEL REPEATABLE READ")).await?;
    target.execute("BEGIN").await?;
    ensure!(!is_in_use(&mut target).await?, "it is not empty; give a new database");
    let mut count = 0;
    for table in TABLES {
        let mut rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table} ORDER BY 1"))).fetch(&mut source);
        while let Some(row) = rows.try_next().await? {
            insert(&mut target, table, &row).await.with_context(|| format!("cannot copy a row of {table}"))?;
            count += 1;
        }
    }
    if to.engine == Engine::Postgres {
        let continue_numbering = "SELECT setval(pg_get_serial_sequence('runs', 'number'), MAX(number)) FROM runs;
                     SELECT setval(pg_get_serial_sequence('inbox', 'number'), MAX(number)) FROM inbox;
                     SELECT setval(pg_get_serial_sequence('audit', 'number'), MAX(number)) FROM audit;
                     ANALYZE runs, run_words, events";
        target.execute(continue_numbering).await?;
    }
    target.execute("COMMIT").await?;
    target.close().await?;
    source.close().await?;
    Ok(count)
}

pub async fn is_in_use(connection: &mut AnyConnection) -> sqlx::Result<bool> {
    let any_row = TABLES.map(|table| format!("EXISTS (SELECT 1 FROM {table})")).join(" OR ");
    Ok(connection.fetch_optional(AssertSqlSafe(format!("SELECT 1 WHERE {any_row}"))).await?.is_some())
}

async fn insert(target: &mut AnyConnection, table: &str, row: &AnyRow) -> sqlx::Result<()> {
    let columns = Vec::from_iter(row.columns().iter().filter(|column| column.name() != GENERATED_COLUMN));
    let names = Vec::from_iter(columns.iter().map(|column| column.name())).join(", ");
    let places = Vec::from_iter((1..=columns.len()).map(|number| format!("${number}"))).join(", ");
    let mut query = sqlx::query(AssertSqlSafe(format!("INSERT INTO {table} ({names}) VALUES ({places})")));
    for column in columns {
        // PostgreSQL wants even a null to have its column's type.
        query = match column.type_info().kind() {
            AnyTypeInfoKind::Text => query.bind(row.try_get::<Option<&str>, _>(column.ordinal())?),
            AnyTypeInfoKind::Blob => query.bind(row.try_get::<Option<Vec<u8>>, _>(column.ordinal())?),
            _ => query.bind(row.try_get::<Option<i64>, _>(column.ordinal())?),
        };
    }
    query.execute(target).await.map(drop)
}
