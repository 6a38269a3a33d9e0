//! Connections for reads. During an outage, a server's read waits and is sent again. So no write may use these
//! connections: only the writer can tell whether a write took effect.

use std::io::ErrorKind;
use std::time::Duration;

use backon::{ConstantBuilder, Retryable};
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::any::{AnyArguments, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Error, Execute, Executor, SqlStr};

use super::database::in_words;

/// A connection that is silent for longer is taken to be broken.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);
/// Each idle connection fails once after a break, so the first retries are not logged.
const WARN_AFTER_TRIES: u32 = 20;

type Answer = Either<AnyQueryResult, AnyRow>;

/// A query that can be sent more than once.
pub struct Statement {
    sql: SqlStr,
    arguments: AnyArguments,
}

impl Statement {
    pub fn of<'q>(mut query: impl Execute<'q, Any>) -> sqlx::Result<Self> {
        let arguments = query.take_arguments().map_err(Error::Encode)?.unwrap_or_default();
        Ok(Self { sql: query.sql(), arguments })
    }

    pub fn query(&self) -> (SqlStr, Option<AnyArguments>) {
        let mut arguments = AnyArguments::default();
        arguments.values.0.clone_from(&self.arguments.values.0);
        (self.sql.clone(), Some(arguments))
    }

    /// Whether the error only means that no row matches. PostgreSQL refuses a NUL, so no stored value contains one.
    pub fn matches_nothing(&self, error: &Error) -> bool {
        has_code(error, &["22021"]) && !self.sql.as_str().starts_with("INSERT")
    }
}

#[derive(Clone, Debug)]
pub struct Pool {
    pub connections: AnyPool,
    pub outlasts_outages: bool,
}

impl Pool {
    async fn fetch_with_retries(&self, statement: Statement) -> sqlx::Result<Vec<Answer>> {
        let timeout = if self.outlasts_outages { ANSWER_TIMEOUT } else { Duration::MAX };
        // With jitter, the waiting reads do not all reach a database that has just come back at the same moment.
        let backoff = ConstantBuilder::new().with_delay(RETRY_PAUSE).with_jitter().without_max_times();
        let mut tries = 0;
        let outcome = (|| with_timeout(timeout, self.connections.fetch_many(statement.query()).try_collect()))
            .retry(backoff)
            .when(|error| self.outlasts_outages && is_outage(error))
            .notify(|error, _| {
                tries += 1;
                if tries == WARN_AFTER_TRIES {
                    tracing::warn!("a statement is waiting for the database: {}", in_words(error));
                }
            })
            .await;
        match outcome {
            Err(error) if statement.matches_nothing(&error) => Ok(Vec::new()),
            outcome => outcome,
        }
    }
}

impl<'c> Executor<'c> for &'c Pool {
    type Database = Any;

    fn fetch_many<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(self, query: E) -> BoxStream<'e, sqlx::Result<Answer>>
    where
        'c: 'e,
    {
        let statement = Statement::of(query);
        let fetching = async move { self.fetch_with_retries(statement?).await };
        fetching.map_ok(|answers| stream::iter(answers).map(Ok)).try_flatten_stream().boxed()
    }

    fn fetch_optional<'e, 'q: 'e, E: 'q + Execute<'q, Any>>(
        self,
        query: E,
    ) -> BoxFuture<'e, sqlx::Result<Option<AnyRow>>>
    where
        'c: 'e,
    {
        self.fetch_all(query).map_ok(|rows| rows.into_iter().next()).boxed()
    }

    fn prepare_with<'e>(self, sql: SqlStr, types: &'e [AnyTypeInfo]) -> BoxFuture<'e, sqlx::Result<AnyStatement>>
    where
        'c: 'e,
    {
        self.connections.prepare_with(sql, types)
    }
}

pub async fn with_timeout<T>(timeout: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    tokio::time::timeout(timeout, work).await.unwrap_or(Err(Error::Io(ErrorKind::TimedOut.into())))
}

/// Whether PostgreSQL is out of reach, shutting down, starting, full of clients, or has become a standby.
pub fn is_outage(error: &Error) -> bool {
    matches!(error, Error::Io(_) | Error::Tls(_) | Error::Protocol(_) | Error::PoolTimedOut)
        || has_code(error, &["08", "57P", "53300", "25006"])
}

pub fn has_code(error: &Error, prefixes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
    prefixes.iter().any(|prefix| code.starts_with(prefix))
}
