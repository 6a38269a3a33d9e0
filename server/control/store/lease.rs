//! One server's exclusive use of a PostgreSQL database: an advisory lock, which lasts as long as the connection that
//! writes.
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
    /// The cause of the current outage, if any.
    outage: watch::Sender<Option<String>>,
}

/// Keeps every other server out until the connection ends.
pub async fn lock(connection: &mut AnyConnection) -> anyhow::Result<()> {
    // The connection of a server that has just been killed may take a moment to close.
    let locking = "SET LOCAL lock_timeout = '3s'; SELECT pg_advisory_lock(hashtext('zeroshot.' || current_schema()))";
    let locked = connection.execute(locking).await;
    ensure!(!locked.as_ref().is_err_and(|error| has_code(error, &["55P03"])), "another server is already using it");
    locked.map_err(in_words)?;
    Ok(())
}

impl Lease {
    /// `connection` must hold the [`lock`].
    pub async fn take(
        database: Database,
        connection: &mut AnyConnection,
        outage: watch::Sender<Option<String>>,
    ) -> anyhow::Result<Self> {
        let lease = Self { database, server: format!("zeroshot-target {}", Uuid::new_v4()), commits: 0, outage };
        lease.set_application_name(connection).await?;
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
                    let has_committed = commits > self.commits;
                    self.commits = commits;
                    return (connection, has_committed);
                }
                Err(error) => {
                    self.outage.send_replace(Some(format!("{error:#}")));
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    async fn try_to_regain(&self) -> anyhow::Result<(AnyConnection, i64)> {
        let mut connection = self.database.connect().await?;
        // The database may not know yet that the old connection is dead.
        let terminate_old = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = $1";
        sqlx::query(terminate_old).bind(&self.server).execute(&mut connection).await?;
        self.set_application_name(&mut connection).await?;
        let locked = lock(&mut connection).await;
        // Unlike a plain read, this fails on a standby.
        let query = sqlx::query_as("SELECT server, commits FROM lease FOR UPDATE");
        let (server, commits): (Option<String>, i64) = query.fetch_one(&mut connection).await.map_err(in_words)?;
        if server.as_ref() != Some(&self.server) || commits < self.commits {
            // What this process knows of its runs is no longer true. It exits at once, since a shutdown would write.
            error!("another server has had the database meanwhile, or it has lost commits; start this server again");
            std::process::exit(1);
        }
        locked?;
        Ok((connection, commits))
    }

    /// Names the connection after this server, so that the next connection can find and end it.
    async fn set_application_name(&self, connection: &mut AnyConnection) -> sqlx::Result<()> {
        let query = sqlx::query("SELECT set_config('application_name', $1, false)").bind(&self.server);
        query.execute(connection).await?;
        Ok(())
    }
}
