//! A workspace that goes before it is saved, as a pod's or a pruned volume's can.

use std::fs;

use nix::sys::signal::Signal;

use testkit::disk::SmallDisk;
use testkit::run::Run;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Gate, World, assert_contains, quoted, write_noise};

#[test]
fn a_restart_after_the_loss_does_not_make_a_success_of_it() {
    let mut world = World::for_trail().start();
    world.failed_run();
    // The service holds up the run's ending.
    let service = Gate::closed();
    let script = format!("(trap {} TERM; while :; do sleep 1; done) &", quoted(&service.to_string()));
    let run = world.trail().startup(script).start();
    service.wait_for_arrivals(1);
    let history = format!("/native-v2/run-history/{}/page", run.id);
    wait_until("the ending", || world.api().get(&history).send().body.to_string().contains("Ending the run"));
    world.server.stop(Signal::SIGKILL);
    service.open();
    wait_until("the worker to end", || world.server.processes_of(&run.id).is_empty());
    fs::remove_dir_all(world.server.workspace(&run.id)).unwrap();
    // With one run finished, this keeps the server from recording the other's result.
    world.server.execute("CREATE UNIQUE INDEX one_result ON runs (is_discarded) WHERE finished_at IS NOT NULL");
    world.server.start_again();
    wait_until("the result to be held up", || world.server.log().contains("the run waits until"));
    world.server.stop(Signal::SIGKILL);
    world.server.execute("DROP INDEX one_result");

    world.server.start_again();

    let run = run.wait().failed_with("runtime_lost");
    assert_contains(&run.download("changes.patch").not_found(), "lost");
    assert_eq!(run.resume_from(&run.last_checkpoint()).wait().succeeded().trail(), "one two three");
}

#[test]
fn a_success_that_loses_its_unsaved_workspace_gives_no_older_files_as_its_result() {
    let Some(disk) = SmallDisk::mount() else { return };
    let mut world = World::for_trail().flag("--storage", disk.storage()).start();
    let gate = Gate::closed();
    world.agent.once("three", turn("three", "accepted", &format!("{}; {gate}", write_noise("noise", 8))));
    let run = world.trail().start();
    gate.wait_for_arrivals(1);
    disk.fill_but_for(3);
    gate.open();
    let run = run.wait().succeeded();

    fs::remove_dir_all(world.server.workspace(&run.id)).unwrap();
    disk.make_room();

    assert_has_no_result(&run);
    world.restart(Signal::SIGKILL);
    assert_has_no_result(&run);
    assert_eq!(run.files_at(&run.last_checkpoint()).trail(), "one two");
}

#[track_caller]
fn assert_has_no_result(run: &Run) {
    for name in ["changes.patch", "workspace.tar.gz"] {
        assert_contains(&run.download(name).not_found(), "lost");
    }
}
