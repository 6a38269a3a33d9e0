//! `zeroshot-target backup`, and a server that starts from one.

mod damage;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

use nix::sys::signal::Signal;

use testkit::run::Run;
use testkit::trail::NODES;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{World, assert_contains};

#[test]
fn a_server_started_from_a_backup_has_everything_and_resumes() {
    check_backup(World::for_trail());
}

#[test]
fn a_server_started_from_a_backup_has_everything_and_resumes_under_an_ordinary_user() {
    check_backup(World::for_trail().by_ordinary_user());
}

fn check_backup(world: Builder) {
    let mut world = world.start();
    let (succeeded, failed) = (world.trail().run().succeeded(), world.failed_run());
    let (live, gate) = world.held_run();
    let all_about = |run: &Run| (run.status(), run.recovery(), run.log(), run.checkpoints(), run.patch(), run.trail());
    let before = [all_about(&succeeded), all_about(&failed)];

    world.server.maintain(&["backup", "the copy"]).succeeded();

    gate.open();
    live.wait().succeeded();
    world.server.stop(Signal::SIGTERM);
    fs::remove_dir_all(world.server.storage()).unwrap();
    for private in ["ledger", "snapshots", "patches"] {
        let folder = world.server.folder().join("the copy").join(private);
        let is_closed = |path: &Path| path.metadata().unwrap().mode() & 0o077 == 0;
        assert!(folder.ancestors().take(2).any(is_closed), "others can read {private}");
    }
    world.server.start_again_with("--storage", "the copy");

    assert_eq!([all_about(&succeeded), all_about(&failed)], before);
    assert_eq!(failed.resume().wait().succeeded().trail(), "one two one two three");
    let lost = live.wait().failed_with("runtime_lost");
    assert_contains(&lost.log(), "from one");
    assert_eq!(lost.trail(), "one");
    assert_eq!(lost.resume_from(&lost.last_checkpoint()).wait().succeeded().trail(), "one two three");
}

#[test]
fn backups_taken_while_runs_come_and_go_are_consistent() {
    let mut world = World::for_trail().start();
    let job = world.trail();
    let copies = ["a", "b", "c", "d"];

    thread::scope(|scope| {
        // Some are discarded, so that files also vanish under the backups.
        let churn = scope.spawn(|| {
            for round in 0..6 {
                let run = job.run().succeeded();
                assert!(round % 2 == 0 || run.discard());
            }
        });
        for copy in copies {
            let started = world.agent.calls().len();
            wait_until("more work", || world.agent.calls().len() > started + 1 || churn.is_finished());
            wait_until("a backup", || {
                let output = world.server.maintain(&["backup", copy]);
                // It leaves nothing if a run both ends and is discarded while it copies.
                let is_whole = output.status.success();
                if !is_whole {
                    assert_contains(&output.error_output(), "discarded meanwhile; try again");
                }
                is_whole
            });
        }
    });

    for copy in copies {
        world.server.stop(Signal::SIGTERM);
        world.server.start_again_with("--storage", copy);
        for listed in world.client.list() {
            let run = world.client.run_with_id(listed["runId"].as_str().unwrap()).wait();
            for (done, checkpoint) in run.checkpoints().iter().enumerate().take(NODES.len()) {
                let trail = run.files_at(checkpoint).trail();
                assert!(NODES[..done].join(" ").starts_with(&trail), "{trail:?} at {checkpoint:?}");
            }
            if run.result()["status"] == "succeeded" {
                assert_contains(&run.patch(), "+one\n+two\n+three\n");
            } else {
                let successor = world.resume_by_hand(&run.failed_with("runtime_lost"), None);
                assert!(successor.wait().succeeded().trail().ends_with("one two three"));
            }
        }
    }
}

#[test]
fn a_backup_needs_no_server_and_overwrites_nothing() {
    let mut world = World::for_trail().start();
    let run = world.failed_run();
    world.server.stop(Signal::SIGKILL);
    let [empty, taken] = ["empty", "taken"].map(|name| world.server.folder().join(name));
    for folder in [&empty, &taken] {
        fs::create_dir(folder).unwrap();
    }
    fs::write(taken.join("precious"), "").unwrap();

    assert_contains(&world.server.maintain(&["backup", "taken"]).error_output(), "taken");
    world.server.maintain(&["backup", "empty"]).succeeded();

    assert_eq!(taken.read_dir().unwrap().count(), 1);
    world.server.start_again_with("--storage", empty);
    assert_eq!(run.trail(), "one two");
}
