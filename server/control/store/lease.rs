//! One server's hold on a PostgreSQL database: an advisory lock, which lasts as long as the connection that writes.
//!
//! Each commit also counts itself in the table `lease`. After a break, that tells whether the commit that was under way
//! took effect, and whether anything else has happened to the history meanwhile.

use anyhow::{Context, ensure};
use sqlx::{AnyConnection, Executor};
use tokio::sync::watch;
use tracing::{error, info};
use uuid::Uuid;

use super::database::{Database, in_words};
use super::pool::{ANSWER_TIMEOUT, RETRY_PAUSE, has_code};

pub struct Lease {
    database: Database,
    server: String,
    pub commits: i64,
    /// Its cause, while there is one.
    outage: watch::Sender<Option<String>>,
}

/// Keeps every other server out until the connection ends.
pub async fn lock(connection: &mut AnyConnection) -> anyhow::Result<()> {
    // The connection of a server that has just been killed may take a moment to go.
    let locking = "SET LOCAL lock_timeout = '3s'; SELECT pg_advisory_lock(hashtext('zeroshot.' || current_schema()))";
    let locked = connection.execute(locking).await;
    ensure!(!locked.as_ref().is_err_and(|error| has_code(error, &["55P03"])), "another server is already using it");
    locked.map(drop).map_err(in_words)
}

impl Lease {
    /// The connection has the [`lock`].
    pub async fn take(
        database: Database,
        connection: &mut AnyConnection,
        outage: watch::Sender<Option<String>>,
    ) -> anyhow::Result<Self> {
        let lease = Self { database, server: format!("zeroshot-target {}", Uuid::new_v4()), commits: 0, outage };
        lease.sign(connection).await?;
        sqlx::query("UPDATE lease SET server = $1, commits = 0").bind(&lease.server).execute(connection).await?;
        Ok(lease)
    }

    /// Waits for the database. Returns a connection that has the lock, and whether there has been one more commit.
    pub async fn regain(&mut self, cause: sqlx::Error) -> (AnyConnection, bool) {
        error!("the database is out of reach, and runs wait for it: {}", in_words(&cause));
        loop {
            let regaining = tokio::time::timeout(ANSWER_TIMEOUT, self.try_to_regain());
            match regaining.await.context("it does not answer").flatten() {
                Ok((connection, commits)) => {
                    info!("the database is back");
                    self.outage.send_replace(None);
                    return (connection, std::mem::replace(&mut self.commits, commits) < commits);
                }
                Err(error) => drop(self.outage.send_replace(Some(format!("{error:#}")))),
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn try_to_regain(&self) -> anyhow::Result<(AnyConnection, i64)> {
        let mut connection = self.database.connect().await?;
        // The database may not know yet that the old connection is dead.
        let end_old = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
        sqlx::query(end_old).bind(&self.server).execute(&mut connection).await?;
        self.sign(&mut connection).await?;
        let locked = lock(&mut connection).await;
        // Unlike a plain read, this fails on a standby.
        let mark = sqlx::query_as("SELECT server, commits FROM lease FOR UPDATE");
        let (server, commits): (Option<String>, i64) = mark.fetch_one(&mut connection).await.map_err(in_words)?;
        if server.as_ref() != Some(&self.server) || commits < self.commits {
            // What this process knows of its runs is no longer true. A crash is the one ending that writes nothing.
            error!("another server has had the database meanwhile, or it has lost commits; start this server again");
            std::process::exit(1);
        }
        locked.map(|()| (connection, commits))
    }

    async fn sign(&self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        let query = sqlx::query("SELECT set_config('application_name', $1, false)").bind(&self.server);
        query.execute(connection).await.map(drop)
    }
}
