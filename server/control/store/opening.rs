//! Opens a storage's ledger. A ledger in PostgreSQL and its storage are a pair, and neither is used without the other.

use std::io::ErrorKind;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use sqlx::AnyConnection;
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use url::Url;

use super::ballast::{Ballast, Part};
use super::database::Database;
use super::lease::{self, Lease};
use super::writer::Writer;
use super::{Ledger, copy, loss};
use crate::storage::{Storage, write_private};

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// Holds the database's lease, and waits for the database during an outage.
    Server,
    Command,
}

impl Ledger {
    pub async fn open(storage: &Storage, url: Option<&Url>, role: Role) -> anyhow::Result<Self> {
        let ledger = match url {
            Some(url) => Self::in_postgres(storage, url, role).await?,
            None => Self::in_storage(storage).await?,
        };
        if role == Role::Server {
            let ledger = ledger.clone();
            tokio::spawn(async move {
                if let Err(error) = ledger.purge_deleted().await {
                    tracing::warn!("cannot finish deleting the history of deleted runs: {error:#}");
                }
            });
        }
        Ok(ledger)
    }

    async fn in_storage(storage: &Storage) -> anyhow::Result<Self> {
        let is_in_postgres = tokio::fs::try_exists(storage.database_marker()).await?;
        ensure!(!is_in_postgres, "this storage's history is in PostgreSQL; give --database");
        loss::check_file(storage).await?;
        let ledger = Self::in_file(&storage.ledger()).await?;
        let mut connection = ledger.readers.connections.acquire().await?;
        loss::check_tables(storage, &mut connection).await?;
        Ok(ledger)
    }

    async fn in_postgres(storage: &Storage, url: &Url, role: Role) -> anyhow::Result<Self> {
        let database = Database::postgres(url)?;
        let opening = async {
            let mut connection = database.connect().await?;
            let outage = watch::Sender::new(None);
            if role == Role::Server {
                lease::lock(&mut connection).await?;
            }
            database.migrate(&mut connection).await?;
            check_pairing(storage, &mut connection).await?;
            let lease = match role {
                Role::Server => Some(Lease::take(database.clone(), &mut connection, outage.clone()).await?),
                Role::Command => None,
            };
            let ledger = Self::new(database.clone(), connection, lease, Ballast::beside(&storage.ledger()));
            anyhow::Ok(Self { outage: outage.subscribe(), ..ledger })
        };
        opening.await.with_context(|| format!("cannot open the ledger {}", database.name))
    }

    pub async fn in_file(file: &Path) -> anyhow::Result<Self> {
        let database = Database::sqlite(file)?;
        let ballast = Ballast::beside(file);
        let mut outcome = database.connect_migrated().await;
        // Even to be read, a database in WAL mode needs room for two more files.
        for part in [Part::ForEndings, Part::ForRemovals] {
            if outcome.is_err() && ballast.release(part).await {
                outcome = database.connect_migrated().await;
            }
        }
        let connection = outcome.with_context(|| format!("cannot open the ledger {}", database.name))?;
        Ok(Self::new(database, connection, None, ballast))
    }

    fn new(database: Database, connection: AnyConnection, lease: Option<Lease>, ballast: Ballast) -> Self {
        let readers = database.readers(lease.is_some());
        let writer = Writer::start(database.engine, connection, lease, ballast.clone());
        Self { database, readers, writer, ballast, outage: watch::channel(None).1 }
    }

    /// Copies a storage's own ledger into an empty database, and makes that its ledger. Returns the number of rows.
    pub async fn move_to(storage: &Storage, url: &Url) -> anyhow::Result<u64> {
        let is_in_postgres = tokio::fs::try_exists(storage.database_marker()).await?;
        ensure!(!is_in_postgres, "this storage's history is in PostgreSQL already");
        let from = Self::in_storage(storage).await?.database;
        let to = Database::postgres(url)?;
        let moving = async {
            let mut connection = to.connect().await?;
            lease::lock(&mut connection).await?;
            let rows = copy::all(&from, &to).await?;
            write_marker(storage, ledger_id(&mut connection).await?).await?;
            anyhow::Ok(rows)
        };
        moving.await.with_context(|| format!("cannot move the history to {}", to.name))
    }
}

/// Checks that the storage and the database belong together. If both are new, it pairs them.
async fn check_pairing(storage: &Storage, connection: &mut AnyConnection) -> anyhow::Result<()> {
    let id = ledger_id(connection).await?;
    let file = storage.database_marker();
    match tokio::fs::read_to_string(&file).await {
        Ok(marker) if marker.trim() == id => loss::check_tables(storage, connection).await,
        Ok(_) => bail!("this storage's history is in another database"),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error).context(file.display().to_string()),
        Err(_) if tokio::fs::try_exists(storage.ledger()).await? => {
            bail!("this storage has a history of its own; bring that along with `zeroshot-target move-history`")
        }
        Err(_) if copy::is_in_use(connection).await? => bail!(
            "it belongs to another storage, which has its checkpoints and keys. If that is lost, write {id} to {}",
            file.display()
        ),
        Err(_) => {
            loss::check_tables(storage, connection).await?;
            write_marker(storage, id).await
        }
    }
}

async fn ledger_id(connection: &mut AnyConnection) -> sqlx::Result<String> {
    sqlx::query_scalar("SELECT ledger FROM lease").fetch_one(connection).await
}

async fn write_marker(storage: &Storage, id: String) -> anyhow::Result<()> {
    let file = storage.database_marker();
    let writing = spawn_blocking(move || write_private(&file, format!("{id}\n").as_bytes()));
    writing.await?.with_context(|| format!("cannot write {}", storage.database_marker().display()))
}
