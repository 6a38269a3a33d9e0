//! A clean stop leaves the ledger in one file, and a storage that has lost its ledger is refused.

use std::fs;

use nix::sys::signal::Signal;

use testkit::postgres::{Postgres, new_database, psql};
use testkit::server::{Launch, Server};
use testkit::{World, assert_contains};

fn on_sqlite(launch: Launch) -> Launch {
    launch.without_flag("--database")
}

fn remove_write_ahead_log(server: &Server) {
    for name in ["ledger/ledger.sqlite-wal", "ledger/ledger.sqlite-shm"] {
        let file = server.storage().join(name);
        if file.exists() {
            fs::remove_file(file).unwrap();
        }
    }
}

/// The server, with and without `--hosted`, and the commands that can make a ledger.
#[track_caller]
fn assert_all_refuse(server: &Server, problem: &str) {
    for subcommand in ["serve", "serve --hosted"] {
        assert_contains(&server.refusal_of(|launch| launch.subcommand(subcommand)), problem);
    }
    assert_contains(&server.maintain(&["user", "add", "eve", "--admin"]).error_output(), problem);
    assert_contains(&server.maintain(&["key", "create", "--user", "eve"]).error_output(), problem);
}

#[test]
fn a_clean_stop_and_a_command_leave_nothing_in_the_write_ahead_log() {
    let mut world = World::for_trail().launch(on_sqlite).start();
    let run = world.trail().run().succeeded();
    let log = run.log();

    world.server.stop(Signal::SIGTERM);
    remove_write_ahead_log(&world.server);
    world.server.key_of("bob");
    remove_write_ahead_log(&world.server);

    world.server.start_again();
    assert_eq!(run.wait().succeeded().log(), log);
    assert_contains(&world.server.maintain(&["key", "list"]).stdout, "bob");
}

#[test]
fn an_emptied_or_missing_ledger_beside_a_runs_files_is_refused_and_left_as_it_is() {
    let mut world = World::for_trail().launch(on_sqlite).start();
    let run = world.trail().run().succeeded();
    run.patch();
    world.server.stop(Signal::SIGKILL);
    let storage = world.server.storage();
    let (ledger, kept) = (storage.join("ledger/ledger.sqlite"), world.server.folder().join("kept"));

    fs::rename(&ledger, &kept).unwrap();
    assert_all_refuse(&world.server, "ledger.sqlite is missing");
    assert!(!ledger.exists());
    fs::write(&ledger, "").unwrap();
    fs::remove_dir_all(storage.join("snapshots")).unwrap();
    assert_all_refuse(&world.server, "ledger.sqlite is empty");
    let unreachable = ["move-history", "--database", "postgres://127.0.0.1:1/none"];
    assert_contains(&world.server.maintain(&unreachable).error_output(), "ledger.sqlite is empty");

    // After the kill, the run is only in the write-ahead log, which no refusal has touched.
    fs::rename(&kept, &ledger).unwrap();
    world.server.start_again();
    run.wait().succeeded();

    world.server.stop(Signal::SIGTERM);
    world.server.execute("DELETE FROM runs");
    assert_all_refuse(&world.server, "the ledger has no runs");
}

#[test]
fn a_teams_storage_does_not_open_up_when_its_ledger_is_lost() {
    let mut server = Server::start(on_sqlite(Launch::default().hosted()));
    server.stop(Signal::SIGTERM);
    let storage = server.storage();
    let [key, marker] = ["secret.key", "team"].map(|name| storage.join(name));
    let key_elsewhere = server.folder().join("key");

    fs::rename(&key, &key_elsewhere).unwrap();
    server.execute("DELETE FROM organization");
    assert_all_refuse(&server, "the ledger has no team");
    fs::remove_dir_all(storage.join("ledger")).unwrap();
    assert_all_refuse(&server, "ledger.sqlite is missing");

    // Earlier releases wrote no marker.
    fs::remove_file(marker).unwrap();
    fs::rename(&key_elsewhere, &key).unwrap();
    assert_all_refuse(&server, "ledger.sqlite is missing");
}

mod postgres {
    use super::*;

    #[test]
    fn an_emptied_or_a_new_postgresql_database_is_refused_too() {
        let postgres = Postgres::start();
        let mut world = World::for_trail().hosted().flag("--database", &postgres.url).start();
        world.trail().run().succeeded();
        world.server.stop(Signal::SIGTERM);

        psql(&postgres.url, "TRUNCATE runs CASCADE");
        assert_all_refuse(&world.server, "the ledger has no runs");
        psql(&postgres.url, "TRUNCATE organization");
        assert_all_refuse(&world.server, "the ledger has no team");

        let mark = world.server.storage().join("ledger/postgres");
        fs::remove_file(&mark).unwrap();
        let new = new_database(&postgres.url);
        assert_contains(&world.server.refusal_of(|launch| launch.flag("--database", new)), "the ledger has no team");
        assert_contains(&world.server.refusal_of(on_sqlite), "ledger.sqlite is missing");
        assert!(!mark.exists());
    }
}
