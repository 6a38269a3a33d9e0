//! Files stay for as long as no stored patch has their changes.

use std::fs;

use nix::sys::signal::Signal;

use super::{assert_has_only_history, prune};
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Turn, World, assert_contains};

#[test]
fn prune_leaves_a_chain_alone_until_every_attempt_has_a_whole_patch() {
    let world = World::for_trail().start();
    let first = world.failed_run();
    let second = first.resume().wait().succeeded();
    fs::remove_file(world.stored_patch(&first)).unwrap();
    fs::write(world.stored_patch(&second), "").unwrap();

    for run in [&first, &second] {
        assert_contains(&prune(&world, &["--state", "succeeded"]), &run.id);
        assert_eq!(second.trail(), "one two one two three");
        assert_contains(&run.patch(), "+one\n+two\n");
    }
    prune(&world, &["--state", "succeeded"]);

    assert_has_only_history(&world, &first);
    assert_has_only_history(&world, &second);
}

#[test]
fn expiry_first_makes_the_patches_that_are_missing() {
    let mut world = World::for_trail().start();
    let first = world.failed_run();
    first.resume().wait().succeeded();
    world.server.stop(Signal::SIGTERM);
    fs::remove_file(world.stored_patch(&first)).unwrap();

    world.server.start_again_with("--keep-succeeded", "500ms");

    wait_until("the snapshots to expire", || world.server.layers(&first.id).is_empty());
    assert_has_only_history(&world, &first);
}

#[test]
fn files_that_give_no_patch_go_only_with_the_history() {
    let world = World::for_trail().flag("--keep-succeeded", "500ms").start();
    world.agent.once("three", turn("three", "accepted", "rm -rf .git"));
    let run = world.trail().run().succeeded();

    wait_until("expiry to pass it over", || world.server.log().contains("snapshots do not expire"));
    assert_contains(&world.client.call(&["discard-workspace", &run.id]).error_output(), "no stored patch");
    prune(&world, &["--state", "succeeded"]);

    assert_eq!(run.trail(), "one two three");
    prune(&world, &["--state", "succeeded", "--history"]);
    assert_eq!(world.server.layers(&run.id).len(), 0);
}

#[test]
fn files_that_the_patch_leaves_out_are_not_pruned() {
    let world = World::with_agent(|_| {
        Turn::agree().after_running("mkdir closed; echo work | tee open >closed/file; chmod 0 closed")
    });
    let run = world.job().run().succeeded();

    world.server.maintain(&["prune", "--state", "succeeded"]);

    assert_contains(&run.patch(), "leaves out files");
    world.repository.apply(run.download("changes.patch").succeeded().path());
    run.download("workspace.tar.gz").succeeded();
}
