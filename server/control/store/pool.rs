//! Connections for reads. A server's outlast an outage: the statement waits, and is sent again. So no write may go
//! through them; the writer has the means to tell whether one took effect.

use std::io::ErrorKind;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt, TryFutureExt, TryStreamExt};
use sqlx::any::{AnyArguments, AnyQueryResult, AnyRow, AnyStatement, AnyTypeInfo};
use sqlx::{Any, AnyPool, Either, Error, Execute, Executor, SqlStr};

use super::database::in_words;

/// A connection that is silent for longer has been cut without a word.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(60);
pub const RETRY_PAUSE: Duration = Duration::from_millis(200);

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

    /// Whether the error only means that no row matches. PostgreSQL refuses a NUL, so nothing that it holds has one.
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
    async fn ask(&self, statement: Statement) -> sqlx::Result<Vec<Answer>> {
        let mut tries = 0;
        loop {
            let asking = self.connections.fetch_many(statement.query()).try_collect();
            let time_limit = if self.outlasts_outages { ANSWER_TIMEOUT } else { Duration::MAX };
            match in_time(time_limit, asking).await {
                Err(error) if self.outlasts_outages && is_outage(&error) => {
                    tries += 1;
                    // Each idle connection fails once after a break.
                    if tries == 20 {
                        tracing::warn!("a statement is waiting for the database: {}", in_words(&error));
                    }
                    tokio::time::sleep(RETRY_PAUSE).await;
                }
                Err(error) if statement.matches_nothing(&error) => return Ok(vec![]),
                outcome => return outcome,
            }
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
        let asking = async move { self.ask(statement?).await };
        asking.map_ok(|answers| stream::iter(answers).map(Ok)).try_flatten_stream().boxed()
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

pub async fn in_time<T>(time_limit: Duration, work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    tokio::time::timeout(time_limit, work).await.unwrap_or(Err(Error::Io(ErrorKind::TimedOut.into())))
}

/// Whether PostgreSQL is out of reach, shutting down, starting, full of clients, or has become a standby.
pub fn is_outage(error: &Error) -> bool {
    matches!(error, Error::Io(_) | Error::Tls(_) | Error::Protocol(_) | Error::PoolTimedOut)
        || has_code(error, &["08", "57P", "53300", "25006"])
}

pub fn has_code(error: &Error, beginnings: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code()).unwrap_or_default();
    beginnings.iter().any(|beginning| code.starts_with(beginning))
}
