//! What only PostgreSQL has. `tests/run` also puts the other subjects on it.

mod pooler;

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::signal::Signal;

use testkit::machine::files_containing;
use testkit::postgres::{DATABASE_PASSWORD, Postgres, new_database, psql};
use testkit::process::stdout_of;
use testkit::relay::{Action, relay};
use testkit::server::{Launch, Server};
use testkit::service::LOOPBACK;
use testkit::team::ADMIN;
use testkit::wait::wait_until;
use testkit::{Value, World, assert_contains, assert_lacks, json};

const COUNT: &str = "for n in $(seq 200); do echo $n; sleep 0.01; done";

fn counted() -> Vec<String> {
    Vec::from_iter((1..=200).map(|number| number.to_string()))
}

fn world_on(url: &str) -> World {
    World::for_trail().flag("--database", url).start()
}

#[test]
fn a_request_that_comes_before_an_outage_has_been_noticed_is_told_of_it_too() {
    let postgres = Postgres::start();
    let world = world_on(&postgres.url);
    postgres.stop("immediate");

    let answer = world.api().get("/native-v2/run-history").send();

    assert_eq!(answer.status, 503);
    assert_contains(&answer.body.to_string(), "cannot reach its database");
    postgres.start_again();
}

#[test]
fn a_restart_or_a_crash_of_the_database_fails_no_run_and_no_follower() {
    let postgres = Postgres::start();
    let world = world_on(&postgres.url);
    let gates = ["one", "two"].map(|node| world.hold_next(node));
    let run = world.trail().startup(COUNT).start();
    let mut follower = world.client.start(&["logs", &run.id]);
    wait_until("the follower", || !follower.stdout().is_empty());

    for (gate, mode) in gates.iter().zip(["fast", "immediate"]) {
        gate.wait_for_arrivals(1);
        postgres.stop(mode);
        gate.open();
        let is_told = || world.api().post("/native-v2/oecp-session", "{}").send().status == 503;
        wait_until("the outage to be told", is_told);
        assert_contains(&world.client.refusal_of("list"), "cannot reach its database");
        assert_eq!(world.api().get("/healthz").send().status, 200);
        postgres.start_again();
    }

    let run = run.wait().succeeded();
    assert_eq!([run.trail(), world.nodes_run()], ["one two three"; 2]);
    assert_eq!(run.output_of("startup"), counted());
    let messages = |events: Vec<Value>| Vec::from_iter(events.iter().map(|it| it["record"].clone()));
    assert_eq!(messages(follower.finish().succeeded().lines()), messages(run.log_events()));
}

#[test]
fn a_commit_whose_request_or_answer_is_lost_takes_effect_once() {
    let (postgres, commits) = (Postgres::start(), Arc::new(AtomicUsize::new(0)));
    let (real, seen) = (postgres.port.local_addr().unwrap(), commits.clone());
    let shaky = relay(LOOPBACK, real, move |is_outward, bytes| match is_outward && bytes.ends_with(b"COMMIT\0") {
        true => [Action::CutBefore, Action::CutAfter][seen.fetch_add(1, SeqCst) % 2],
        false => Action::Forward,
    });
    let mut world = world_on(&postgres.url);
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--database", postgres.url.replace(&real.to_string(), &shaky.to_string()));

    world.fail_next("two");
    let first = world.trail().startup(COUNT).run().failed_with("two_failed");
    let second = first.resume_from(&first.last_checkpoint()).wait().succeeded();

    assert!(commits.load(SeqCst) > 20, "{commits:?}");
    assert_eq!([first.output_of("startup"), second.output_of("startup")], [counted(), counted()]);
    assert_eq!(world.client.list().len(), 2);
    assert!(second.discard());
}

#[test]
fn an_edit_whose_answer_is_lost_takes_effect_once_and_is_reported_as_done() {
    let (postgres, cuts) = (Postgres::start(), Arc::new(AtomicUsize::new(0)));
    let (real, made) = (postgres.port.local_addr().unwrap(), cuts.clone());
    // For the user's row and then for the audit entry, it cuts after the statement and after the next commit.
    let shaky = relay(LOOPBACK, real, move |is_outward, bytes| {
        let awaited = ["$argon2id$", "COMMIT\0", "added the member", "COMMIT\0"].get(made.load(SeqCst));
        if is_outward && awaited.is_some_and(|text| String::from_utf8_lossy(bytes).contains(text)) {
            made.fetch_add(1, SeqCst);
            return Action::CutAfter;
        }
        Action::Forward
    });
    let mut world = World::for_trail().hosted().flag("--database", &postgres.url).start();
    let ada = world.person(ADMIN);
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--database", postgres.url.replace(&real.to_string(), &shaky.to_string()));

    let add = world.api().post("/ui/users", json!({"name": "grace", "role": "member"}));
    let answer = add.header("Cookie", &ada.cookie).send();

    assert_eq!((answer.status, cuts.load(SeqCst)), (200, 4), "{answer:?}");
    assert_eq!(psql(&postgres.url, "SELECT COUNT(*) FROM audit WHERE subject = 'grace'"), "1");
}

#[test]
fn a_second_server_is_kept_out_also_after_a_restart_of_the_database() {
    let postgres = Postgres::start();
    let world = world_on(&postgres.url);
    let second = || Launch::default().flag("--database", &postgres.url).refusal();
    assert_contains(&second(), "another server is already using it");

    postgres.stop("fast");
    postgres.start_again();
    wait_until("the lock to be taken again", || world.server.log().contains("the database is back"));

    assert_contains(&second(), "another server is already using it");
    world.trail().run().succeeded();
}

#[test]
fn a_server_whose_history_has_changed_behind_its_back_ends() {
    let postgres = Postgres::start();
    for change in ["server = 'another'", "commits = commits - 1"] {
        let url = new_database(&postgres.url);
        let mut world = world_on(&url);
        world.trail().run().succeeded();

        let cut = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'zeroshot%'";
        psql(&url, &format!("UPDATE lease SET {change}; COMMIT; {cut}"));

        assert_contains(&world.server.wait().error_output(), "start this server again");
    }
}

#[test]
fn a_storage_and_its_database_are_used_only_together() {
    let postgres = Postgres::start();
    let mut world = world_on(&postgres.url);
    world.trail().run().succeeded();
    world.server.stop(Signal::SIGTERM);

    assert_contains(&world.server.refusal_of(|it| it.without_flag("--database")), "give --database");
    let other = new_database(&postgres.url);
    assert_contains(&world.server.refusal_of(|it| it.flag("--database", other)), "in another database");
    let mark = world.server.storage().join("ledger/postgres");
    let id = fs::read_to_string(&mark).unwrap();
    fs::remove_file(&mark).unwrap();
    assert_contains(&world.server.refusal_of(|it| it), &format!("write {} to", id.trim()));

    fs::write(mark, id.replace('\n', "\r\n")).unwrap();
    world.server.start_again();
    assert_eq!(world.client.list().len(), 1);
}

#[test]
fn a_history_moves_over_whole_and_a_backup_brings_it_back() {
    let postgres = Postgres::start();
    let mut world = World::for_trail().hosted().launch(|it| it.without_flag("--database")).start();
    world.client.store_openai_key("org");
    world.fail_next("two");
    let first = world.trail().startup(r"printf 'a\0b é\n'").without_secrets().run().failed_with("two_failed");
    let (listed, log) = (world.client.list(), first.log_events());
    let move_history = ["move-history", "--database", &postgres.url];
    assert_contains(&world.server.maintain(&move_history).error_output(), "another server is already using it");
    world.server.stop(Signal::SIGTERM);
    assert_contains(&world.server.refusal_of(|it| it.flag("--database", &postgres.url)), "move-history");

    world.server.maintain(&move_history).succeeded();

    assert_contains(&world.server.maintain(&move_history).error_output(), "in PostgreSQL already");
    world.server.start_again_with("--database", &postgres.url);
    let backup = world.server.folder().join("backup");
    world.server.maintain(&["backup", backup.to_str().unwrap()]).succeeded();
    let [before, after] = [world.server.storage(), backup].map(|storage| dump(&storage.join("ledger/ledger.sqlite")));
    assert_eq!(before, after);
    assert_eq!((world.client.list(), first.log_events()), (listed, log));
    assert_eq!(first.resume_from(&first.last_checkpoint()).wait().succeeded().trail(), "one two two three");
    world.server.key_of(ADMIN);
}

/// Every row of every table, but for SQLite's and sqlx's own.
fn dump(file: &Path) -> Vec<String> {
    let script = "import sqlite3, sys; print(*sqlite3.connect(sys.argv[1]).iterdump(), sep='\\n')";
    let all = stdout_of(Command::new("python3").args(["-c", script]).arg(file));
    let is_ours = |line: &&str| line.starts_with("INSERT") && !line.contains("_sqlx_") && !line.contains("run_words_");
    let rows = Vec::from_iter(all.lines().filter(is_ours).map(String::from));
    assert!(rows.len() > 20);
    rows
}

#[test]
fn a_history_does_not_move_into_anothers() {
    let postgres = Postgres::start();
    world_on(&postgres.url).trail().run().succeeded();
    let mut server = Server::start(Launch::default().without_flag("--database"));
    server.stop(Signal::SIGTERM);

    assert_contains(&server.maintain(&["move-history", "--database", &postgres.url]).error_output(), "not empty");

    server.start_again();
}

#[test]
fn the_password_is_shown_to_no_run_and_in_no_message() {
    let postgres = Postgres::start();
    let world = world_on(&postgres.url);

    let run = world.trail().startup(format!("env; tr '\\0' ' ' </proc/{}/cmdline", world.server.pid())).run();

    assert_contains(&run.log(), "--listen");
    assert_lacks(&(run.log() + &world.server.log()), DATABASE_PASSWORD);
    assert_eq!(files_containing(&world.server.storage(), DATABASE_PASSWORD), [""; 0]);
    for (wrong, cause) in [
        (postgres.url.replace("@", "x@"), "password authentication failed"),
        (postgres.url.replace("@", "/x@"), "%2F"),
        (format!("{}?sslpassword={DATABASE_PASSWORD}", postgres.url), "no parameter but"),
        (postgres.url.clone() + "?sslmode=true", "sslmode must be one of"),
        (postgres.url.clone() + "?sslmode=require&sslrootcert=/dev/null", "verify-full"),
        (postgres.url.clone() + "?sslmode=verify-full&sslrootcert=none.pem", "none.pem is no file"),
        (postgres.url.clone() + "x", r#""postgresx" does not exist"#),
    ] {
        let complaint = Launch::default().flag("--database", wrong).refusal();
        assert_contains(&complaint, cause);
        assert_lacks(&complaint, DATABASE_PASSWORD);
        assert_lacks(&complaint, " at line ");
    }
}
