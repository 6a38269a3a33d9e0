//! Storages that earlier versions wrote, in `tests/fixtures`. None is ever rewritten.
//!
//! `VERSION` is a backup by the server of that version. `VERSION-postgres` has a dump in place of the SQLite file.

use std::fs;
use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::machine::{project_file, public_folder, server_binary};
use super::postgres::Postgres;
use super::process::stdout_of;
use super::server::Server;
use super::world::Builder;

const DUMP: &str = "ledger/dump.sql";

pub struct Stored {
    pub name: String,
    copy: TempDir,
    postgres: Option<Postgres>,
}

impl Stored {
    /// A copy of each in `tests/fixtures/KIND`.
    pub fn all(kind: &str) -> impl Iterator<Item = Self> {
        Self::on_sqlite(kind).chain(Self::on_postgres(kind))
    }

    pub fn on_sqlite(kind: &str) -> impl Iterator<Item = Self> {
        Self::having(kind, "ledger/ledger.sqlite")
    }

    pub fn on_postgres(kind: &str) -> impl Iterator<Item = Self> {
        Self::having(kind, DUMP)
    }

    fn having(kind: &str, file: &str) -> impl Iterator<Item = Self> {
        let mut fixtures = Vec::from_iter(project_file("tests/fixtures").join(kind).read_dir().unwrap().flatten());
        fixtures.retain(|fixture| fixture.path().join(file).exists());
        assert!(!fixtures.is_empty());
        fixtures.into_iter().map(|fixture| {
            let (name, copy) = (fixture.file_name().into_string().unwrap(), public_folder());
            println!("{name}");
            copy_folder(&fixture.path(), copy.path());
            let dump = copy.path().join(DUMP);
            let postgres = dump.exists().then(Postgres::start).inspect(|postgres| {
                let options = ["--no-psqlrc", "--set=ON_ERROR_STOP=on", "--file"];
                stdout_of(Command::new("psql").arg(&postgres.url).args(options).arg(dump));
            });
            Self { name, copy, postgres }
        })
    }

    pub fn served_by(&self, world: Builder) -> Builder {
        // However old the fixture grows, its snapshots must not expire.
        let world = world.flag("--storage", self.copy.path()).flag("--keep-succeeded", "99y");
        self.postgres.iter().fold(world, |world, postgres| world.flag("--database", &postgres.url))
    }

    /// Adds what the server holds to `tests/fixtures/KIND`, for both databases.
    pub fn write(kind: &str, server: &Server) {
        let version = env!("CARGO_PKG_VERSION");
        let [backup, moved] =
            ["", "-postgres"].map(|end| project_file(&format!("tests/fixtures/{kind}/{version}{end}")));
        server.maintain(&["backup", backup.to_str().unwrap()]).succeeded();

        let postgres = Postgres::start();
        copy_folder(&backup, &moved);
        stdout_of(
            Command::new(server_binary()).args(["move-history", "--database", &postgres.url, "--storage"]).arg(&moved),
        );
        let dump = stdout_of(Command::new("pg_dump").args(["--no-owner", &postgres.url]));
        // An older psql does not know these commands.
        let portable = dump.lines().filter(|line| !line.starts_with(r"\restrict") && !line.starts_with(r"\unrestrict"));
        fs::write(moved.join(DUMP), String::from_iter(portable.flat_map(|line| [line, "\n"]))).unwrap();
        for unused in ["ledger/ledger.sqlite", "lock"] {
            fs::remove_file(moved.join(unused)).unwrap();
        }
    }
}

fn copy_folder(from: &Path, to: &Path) {
    stdout_of(Command::new("cp").arg("-rT").args([from, to]));
}
