//! A run that fills the disk, and the runs beside it.

use testkit::disk::SmallDisk;
use testkit::trail::turn;
use testkit::{Gate, World, assert_contains, write_noise};

/// It ignores SIGTERM, and goes on until the disk is full.
const FILL_THE_DISK: &str =
    "echo noise >.gitignore; trap '' TERM; while head -c 1M /dev/urandom >>noise; do sleep 0.05; done";

fn world_on(disk: &SmallDisk) -> World {
    World::for_trail().flag("--storage", disk.storage()).flag("--min-free-mib", "80").start()
}

#[test]
fn a_run_that_fills_the_disk_is_ended_with_its_work_kept_and_its_neighbour_finishes() {
    let Some(disk) = SmallDisk::mount() else { return };
    let (world, gate) = (world_on(&disk), Gate::closed());
    world.agent.once("two", turn("two", "accepted", &format!("{gate}; {}", write_noise("own", 4))));
    let neighbour = world.trail().start();
    gate.wait_for_arrivals(1);
    world.agent.once("one", turn("one", "accepted", FILL_THE_DISK));

    let filler = world.trail().run().failed_with("disk_space_exhausted");

    assert_contains(filler.cause(), "--min-free-mib");
    gate.open();
    assert_eq!(neighbour.wait().succeeded().trail(), "one two three");
    assert_eq!(filler.trail(), "one");
    world.trail().run().succeeded();
    assert!(filler.discard());
    assert_contains(&filler.patch(), "+one\n");
}

#[test]
fn a_hook_that_fills_the_disk_is_ended_too() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);

    let run = world.trail().startup(FILL_THE_DISK).run().failed_with("disk_space_exhausted");

    assert_contains(run.cause(), "--min-free-mib");
    world.trail().run().succeeded();
}

#[test]
fn a_file_that_is_deleted_and_still_open_counts() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);
    let fill = "exec 3>noise; rm noise; while head -c 1M /dev/urandom >&3; do sleep 0.05; done";

    let run = world.trail().startup(fill).run().failed_with("disk_space_exhausted");

    assert_contains(run.cause(), "--min-free-mib");
}

#[test]
fn a_checkpoint_does_not_take_the_last_room_though_it_would_fit() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().flag("--storage", disk.storage()).flag("--min-free-mib", "56").start();
    world.agent.once("one", turn("one", "accepted", &format!("echo noise >.gitignore; {}", write_noise("noise", 56))));

    let run = world.trail().run().failed_with("disk_space_exhausted");

    assert_contains(run.cause(), "checkpoint");
    assert_eq!(run.files().path("noise").metadata().unwrap().len(), 56 << 20);
}

#[test]
fn a_large_run_is_not_ended_for_what_something_else_writes() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = world_on(&disk);
    let gate = Gate::closed();
    // The pauses only give the worker time to look at the disk, before and after it fills.
    let script = format!("{}; sleep 2; {gate}; echo more >>~/cache; sleep 0.5", write_noise("~/cache", 36));
    world.agent.once("one", turn("one", "accepted", &script));
    let run = world.trail().start();
    gate.wait_for_arrivals(1);

    disk.fill_but_for(24);
    gate.open();

    run.wait().succeeded();
}
