//! A real PostgreSQL: a test's own, to stop and start, or the one on which `ZEROSHOT_TEST_POSTGRES` puts every server.

use std::process::Command;

use tempfile::TempDir;
use tokio::net::TcpSocket;
use url::Url;
use uuid::Uuid;

use super::machine::{project_file, public_folder};
use super::process::stdout_of;
use super::server::reserve_port;
use super::service::LOOPBACK;

pub const DATABASE_PASSWORD: &str = "made-up-database-password";

pub struct Postgres {
    pub url: String,
    pub port: TcpSocket,
    folder: TempDir,
}

impl Postgres {
    pub fn start() -> Self {
        let mut postgres = Self { url: String::new(), port: reserve_port(LOOPBACK), folder: public_folder() };
        postgres.url = postgres.start_again();
        postgres
    }

    pub fn start_again(&self) -> String {
        stdout_of(&mut self.command("start", &self.port.local_addr().unwrap().port().to_string()))
    }

    /// In a mode of `pg_ctl`'s.
    pub fn stop(&self, mode: &str) {
        stdout_of(&mut self.command("stop", mode));
    }

    fn command(&self, action: &str, argument: &str) -> Command {
        let mut command = Command::new(project_file("tests/postgres"));
        command.arg(action).arg(self.folder.path()).arg(argument);
        command
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        let _ = self.command("stop", "immediate").output();
    }
}

/// Returns the URL of a new database beside that one.
pub fn new_database(beside: &str) -> String {
    let (name, mut url) = (format!("test_{}", Uuid::new_v4().simple()), Url::parse(beside).unwrap());
    psql(beside, &format!("CREATE DATABASE {name}"));
    url.set_path(&name);
    url.into()
}

#[track_caller]
pub fn psql(url: &str, sql: &str) -> String {
    stdout_of(Command::new("psql").args([url, "--no-psqlrc", "--no-align", "--tuples-only", "--command", sql]))
}
