//! A disk that is full, or nearly.

mod neighbours;

use nix::sys::signal::Signal;

use testkit::disk::SmallDisk;
use testkit::job::OPENAI_KEY;
use testkit::run::{Ended, Run};
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Gate, World, assert_contains, write_noise};

const WAITING: &str = "Waiting for disk space";

#[test]
fn a_checkpoint_that_does_not_fit_fails_the_run_which_resumes_on_its_last_files_once_there_is_room() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);

    let run = run_out_of_space(&world, &disk);

    assert_contains(run.cause(), "disk space");
    assert_contains(&run.log(), "Run failed: disk_space_exhausted");
    assert_eq!(world.client.list().len(), 1);
    assert_eq!(run.files_at(&run.checkpoints()[1]).trail(), "one");
    world.assert_no_process_of(&run);

    disk.make_room();
    assert_has_all_its_work(&run.resume().wait().succeeded());
    assert_eq!(world.trail().run().succeeded().trail(), "one two three");
}

#[test]
fn files_that_could_not_be_saved_outlast_a_restart_and_a_resume_that_finds_no_room() {
    let Some(disk) = SmallDisk::mount() else { return };
    let mut world = world_on(&disk);
    let run = run_out_of_space(&world, &disk);

    world.restart(Signal::SIGKILL);
    assert_contains(&run.try_to_resume(&[], &[("OPENAI_API_KEY", OPENAI_KEY)]).error_output(), "disk space");

    disk.make_room();
    assert_has_all_its_work(&run.resume().wait().succeeded());
}

#[test]
fn files_that_could_not_be_saved_can_still_be_downloaded_or_discarded() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);
    let run = run_out_of_space(&world, &disk);

    assert_eq!(run.trail(), "one two");
    disk.fill_but_for(1);
    assert!(run.discard());

    assert!(!world.server.workspace(&run.id).exists());
    assert_contains(&run.patch(), "+one\n+two\n");
    assert_eq!(world.trail().run().succeeded().trail(), "one two three");
}

#[test]
fn files_whose_patch_finds_no_room_are_neither_discarded_nor_pruned() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);
    world.agent.once("one", turn("one", "accepted", &write_noise("in-the-patch", 8)));
    let run = run_out_of_space(&world, &disk);

    assert_contains(&world.client.call(&["discard-workspace", &run.id]).error_output(), "no stored patch");
    world.server.maintain(&["prune", "--state", "failed"]).succeeded();

    assert_eq!(run.trail(), "one two");
    world.server.maintain(&["prune", "--state", "failed", "--history"]).succeeded();
    assert!(!world.server.workspace(&run.id).exists());
}

#[test]
fn a_full_disk_acknowledges_only_what_is_stored_and_serves_reads() {
    let Some(disk) = SmallDisk::mount() else { return };
    let mut world = World::for_trail().flag("--storage", disk.storage()).flag("--min-free-mib", "32").start();
    let earlier = world.failed_run();
    let history = || (earlier.status(), earlier.log(), earlier.checkpoints(), earlier.patch(), earlier.trail());
    let before = history();
    // Large, so that they soon use up whatever slack the ledger has.
    let job = world.trail().variable("A", &"a".repeat(120_000)).variable("B", &"b".repeat(120_000));
    disk.fill();

    let mut acknowledged = vec![earlier.id.clone()];
    let refused = loop {
        let request = job.request();
        let answer = world.api().submit(&request);
        if answer.status == 503 {
            assert_contains(answer.body["message"].as_str().unwrap(), "disk space");
            break request;
        }
        acknowledged.push(answer.accepted());
        disk.fill();
    };

    assert_eq!(history(), before);
    assert_eq!(run_ids(&world), acknowledged);
    disk.make_room();
    acknowledged.push(world.submit(&refused).wait().succeeded().id.clone());
    world.restart(Signal::SIGKILL);
    assert_eq!(run_ids(&world), acknowledged);
}

#[test]
fn prune_makes_room_on_a_full_disk_with_no_server() {
    let Some(disk) = SmallDisk::mount() else { return };
    let mut world = world_on(&disk);
    let run = world.trail().startup(format!("echo noise >.gitignore; {}", write_noise("noise", 24))).run();
    world.server.stop(Signal::SIGTERM).succeeded();
    disk.fill();

    world.server.maintain(&["prune", "--state", "succeeded"]).succeeded();

    world.server.start_again();
    run.download("workspace.tar.gz").not_found();
    assert_contains(&run.patch(), "+three");
    world.trail().run().succeeded();
}

#[test]
fn a_log_that_does_not_fit_ends_with_every_line_or_with_disk_space_as_the_cause() {
    const LINES: usize = 4000;
    let Some(disk) = SmallDisk::mount() else { return };
    let (world, begin) = (world_on(&disk), Gate::closed());
    let run = world.trail().startup(format!("{begin}; seq -f '%04000.0f' {LINES}")).start();
    begin.wait_for_arrivals(1);

    disk.fill();
    begin.open();
    wait_until("the server to notice", || world.server.log().contains("disk") || run.phase() == "finished");
    assert_eq!(world.client.list().len(), 1);
    disk.make_room();

    let run = run.wait();
    let numbers: Vec<usize> = run.output_of("startup").iter().map(|line| line.parse().unwrap()).collect();
    if run.result()["status"] == "succeeded" {
        assert!(numbers.into_iter().eq(1..=LINES));
    } else {
        assert_contains(run.cause(), "disk space");
    }
    world.trail().run().succeeded();
}

#[test]
fn below_the_reserve_new_runs_wait_and_say_why_while_running_ones_go_on() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().flag("--storage", disk.storage()).flag("--min-free-mib", "48").start();
    let (running, gate) = world.held_run();
    disk.fill_but_for(32);

    let waiting = world.trail().start();

    waiting.wait_for_log(WAITING);
    gate.open();
    running.wait().succeeded();
    assert_eq!([waiting.phase(), world.nodes_run()], ["admitted", "one two three"]);
    disk.make_room();
    assert_eq!(waiting.wait().succeeded().log().matches(WAITING).count(), 1);
}

#[test]
fn there_is_a_reserve_by_default_and_a_run_that_waits_for_it_can_be_stopped() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::with().flag("--storage", disk.storage()).launch(|launch| launch.without_flag("--min-free-mib"));
    let world = world.start();
    let run = world.job().start();

    run.wait_for_log(WAITING);

    assert_contains(&run.force_stop().failed_with("force_stopped").log(), "512");
    assert_eq!(world.git.requests().len(), 0);
}

fn world_on(disk: &SmallDisk) -> World {
    World::for_trail().flag("--storage", disk.storage()).start()
}

/// The second node writes a large file, and then the disk fills up.
fn run_out_of_space(world: &World, disk: &SmallDisk) -> Ended {
    let gate = Gate::closed();
    let script = format!("echo noise >.gitignore; {}; {gate}", write_noise("noise", 24));
    world.agent.once("two", turn("two", "accepted", &script));
    let run = world.trail().start();
    gate.wait_for_arrivals(1);
    disk.fill();
    gate.open();
    run.wait().failed_with("disk_space_exhausted")
}

#[track_caller]
fn assert_has_all_its_work(successor: &Run) {
    let files = successor.files();
    assert_eq!(files.trail(), "one two one two three");
    assert_eq!(files.path("noise").metadata().unwrap().len(), 24 << 20);
}

fn run_ids(world: &World) -> Vec<String> {
    world.client.list().iter().map(|run| run["runId"].as_str().unwrap().to_owned()).collect()
}
