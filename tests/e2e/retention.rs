//! What is kept and for how long: expiry, and `zeroshot-target prune`.

mod last_copy;

use std::process::Command;

use nix::sys::signal::Signal;

use testkit::machine::{files_containing, public_folder, server_binary};
use testkit::process::Running;
use testkit::run::{Ended, Run};
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks, json, write_noise};

#[test]
fn only_the_snapshots_of_chains_that_succeeded_expire() {
    let world = World::for_trail().flag("--keep-succeeded", "500ms").start();
    let (failed, (live, _gate)) = (world.failed_run(), world.held_run());
    let first = world.failed_run();

    let second = first.resume().wait().succeeded();

    wait_until("the snapshots to expire", || world.server.layers(&first.id).is_empty());
    assert_has_only_history(&world, &first);
    assert_has_only_history(&world, &second);
    assert_eq!([failed.trail(), live.files_at(&live.last_checkpoint()).trail()], ["one two", "one"]);
    assert!(failed.is_recoverable());
}

#[test]
fn snapshots_outlast_a_restart_unless_they_have_expired_meanwhile() {
    let mut world = World::for_trail().start();
    let run = world.trail().run().succeeded();
    world.restart(Signal::SIGTERM);
    assert_eq!(run.trail(), "one two three");

    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--keep-succeeded", "500ms");

    wait_until("the snapshots to expire", || world.server.layers(&run.id).is_empty());
    assert_has_only_history(&world, &run);
}

#[test]
fn prune_alone_shows_disk_use_by_run_and_removes_nothing() {
    let world = World::for_trail().start();
    let large = world.trail().startup(format!("echo noise >.gitignore; {}", write_noise("noise", 3))).run();
    let (failed, (live, _gate)) = (world.failed_run(), world.held_run());

    let table = prune(&world, &[]);

    let row = |run: &Run| table.lines().find(|row| row.contains(&run.id)).expect(&table);
    for (run, state) in [(&*large, "succeeded"), (&*failed, "failed"), (&live, "running")] {
        assert_contains(row(run), state);
        assert!(!run.checkpoints().is_empty());
    }
    assert_contains(row(&large), "MiB");
    assert_lacks(row(&failed), "MiB");
}

#[test]
fn prune_removes_by_state_and_age_while_the_server_is_up() {
    let world = World::for_trail().start();
    let (succeeded, failed) = (world.trail().run().succeeded(), world.failed_run());
    let taken_over = world.failed_run();
    let gate = world.hold_next("two");
    let live = taken_over.resume();
    gate.wait_for_arrivals(1);
    let have_files = || [&succeeded, &failed, &taken_over].map(|run| !world.server.layers(&run.id).is_empty());

    prune(&world, &["--older-than", "1h"]);
    prune(&world, &["--older-than", "1h", "--state", "failed"]);
    assert_eq!(have_files(), [true, true, true]);
    prune(&world, &["--state", "failed"]);
    assert_eq!(have_files(), [true, false, true]);
    prune(&world, &["--older-than", "1ms"]);
    assert_eq!(have_files(), [false, false, true]);

    assert_has_only_history(&world, &succeeded);
    assert_has_only_history(&world, &failed);
    gate.open();
    assert_eq!(live.wait().succeeded().trail(), "one two one two three");
    prune(&world, &["--state", "failed"]);
    assert_eq!(taken_over.trail(), "one two", "a chain goes by its last run");
}

#[test]
fn a_dry_run_names_what_would_go_and_removes_nothing() {
    let world = World::for_trail().start();
    let (succeeded, failed) = (world.trail().run().succeeded(), world.failed_run());

    let report = prune(&world, &["--state", "failed", "--history", "--dry-run"]);

    assert_contains(&report, &failed.id);
    assert_lacks(&report, &succeeded.id);
    assert_eq!(failed.resume().wait().succeeded().trail(), "one two one two three");
}

#[test]
fn prune_can_remove_history_too_and_the_server_carries_on() {
    let mut world = World::for_trail().start();
    let (kept, first) = (world.failed_run(), world.failed_run());
    let second = first.resume().wait().succeeded();

    prune(&world, &["--state", "succeeded", "--history"]);

    for run in [&first, &second] {
        assert_contains(&world.client.call(&["status", &run.id]).error_output(), "NOT_FOUND");
        run.download("changes.patch").not_found();
    }
    assert_eq!(files_containing(&world.server.storage().join("patches"), "+three"), [""; 0]);
    assert_eq!(world.server.layers(&first.id).len(), 0);
    let later = world.job().setup("echo later; exit 1").run();
    assert_lacks(&later.log(), "trail");
    world.restart(Signal::SIGKILL);
    let listed: Vec<_> = world.client.list().into_iter().map(|mut run| run["runId"].take()).collect();
    assert_eq!(listed, [json!(kept.id), json!(later.id)]);
}

#[test]
fn prune_works_for_an_ordinary_user_and_with_no_server() {
    let mut world = World::for_trail().by_ordinary_user().start();
    let (failed, (lost, _gate)) = (world.failed_run(), world.held_run());
    world.server.stop(Signal::SIGKILL);

    prune(&world, &["--older-than", "1ms"]);

    world.server.start_again();
    assert_has_only_history(&world, &failed);
    assert_eq!(lost.wait().failed_with("runtime_lost").trail(), "one two");
}

#[test]
fn prune_names_a_wrong_storage_or_flag() {
    let folder = public_folder();
    let missing = folder.path().join("mistyped");
    let error_output = |flags: &[&str]| {
        Running::start(Command::new(server_binary()).arg("prune").arg("--storage").arg(&missing).args(flags))
            .finish()
            .error_output()
    };

    assert_contains(&error_output(&[]), "mistyped");
    assert_contains(&error_output(&["--state", "running"]), "--state");
    assert_contains(&error_output(&["--older-than", "soon"]), "--older-than");
    assert!(!missing.exists());
}

#[track_caller]
fn prune(world: &World, flags: &[&str]) -> String {
    world.server.maintain(&[&["prune"], flags].concat()).succeeded().stdout
}

#[track_caller]
fn assert_has_only_history(world: &World, run: &Ended) {
    assert_eq!((run.checkpoints(), run.is_recoverable()), (vec![], false));
    assert_eq!(world.server.layers(&run.id).len(), 0);
    run.download("workspace.tar.gz").not_found();
    assert_eq!(run.status(), run.status);
    assert_contains(&run.log(), "from one");
    assert_contains(&run.patch(), "+one\n+two\n");
}
