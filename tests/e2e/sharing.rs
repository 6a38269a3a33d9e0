//! Checkpoints that share content between steps, attempts and runs, and what frees it.

use std::fs;
use std::process::Command;

use nix::sys::signal::Signal;

use testkit::disk::SmallDisk;
use testkit::job::Job;
use testkit::machine::{size_mib, skipped_without_root};
use testkit::place::{Place, on_every_placement};
use testkit::run::Run;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{World, assert_contains, write_noise};

on_every_placement![
    runs_and_resumes_that_write_the_same_files_take_the_room_of_one,
    a_file_that_grows_is_not_stored_again,
    a_run_resumes_on_content_of_a_run_that_has_been_discarded,
    a_run_does_not_build_on_damaged_content,
    stored_content_takes_no_room_even_for_a_moment,
];

/// Writes the same 4 MiB in every run, which do not compress, and ignores all but the trail.
const INSTALL: &str = r#"printf '*\n!trail\n' >.gitignore; rm -f dependencies
    head -c 4M /dev/zero | openssl enc -aes-128-ctr -K 00 -iv 00 2>/dev/null >dependencies
    sha256sum dependencies >sums"#;

fn installing(world: &World) -> Job {
    world.trail().startup(INSTALL)
}

/// Its startup also writes 3 MiB that no other run has.
fn installing_more(world: &World) -> Job {
    world.trail().startup(format!("{INSTALL}; {}", write_noise("noise", 3)))
}

fn stored_mib(world: &World) -> u64 {
    size_mib(&world.server.storage().join("snapshots"))
}

#[track_caller]
fn assert_has_its_files(run: &Run) {
    let files = run.files();
    assert!(files.path("dependencies").metadata().unwrap().len() >= 4 << 20);
    let checked = Command::new("sha256sum").args(["-c", "sums"]).current_dir(files.root()).output();
    assert!(checked.unwrap().status.success());
}

fn runs_and_resumes_that_write_the_same_files_take_the_room_of_one(place: Place) {
    let world = World::for_trail().placed(place).start();
    let gate = world.gate();
    let together = [(); 2].map(|()| world.trail().startup(format!("{INSTALL}; {gate}")).start());
    gate.wait_for_arrivals(2);
    gate.open();
    let together = together.map(|run| run.wait().succeeded());
    world.fail_next("two");

    let resumed = installing(&world).run().failed_with("two_failed").resume().wait().succeeded();

    assert_eq!(stored_mib(&world), 4);
    for run in together.iter().chain([&resumed]) {
        assert_has_its_files(run);
    }
}

fn a_file_that_grows_is_not_stored_again(place: Place) {
    let world = World::for_trail().placed(place).start();
    let grow = "head -c 100K /dev/urandom >>dependencies; sha256sum dependencies >sums";
    for node in ["one", "two", "three"] {
        world.agent.once(node, turn(node, "accepted", grow));
    }

    let run = installing(&world).run().succeeded();

    assert_eq!(stored_mib(&world), 4);
    assert_has_its_files(&run);
    let earlier = run.files_at(&run.checkpoints()[1]);
    assert_eq!(earlier.path("dependencies").metadata().unwrap().len(), (4 << 20) + (100 << 10));
}

fn a_run_resumes_on_content_of_a_run_that_has_been_discarded(place: Place) {
    let world = World::for_trail().placed(place).start();
    let first = installing_more(&world).run().succeeded();
    world.fail_next("two");
    let job = world.trail().startup(format!("if test -e sums; then sha256sum -c sums; else {INSTALL}; fi"));
    let second = job.run().failed_with("two_failed");
    assert_eq!(stored_mib(&world), 7);

    assert!(first.discard());

    assert_eq!(stored_mib(&world), 4);
    let resumed = second.resume().wait().succeeded();
    assert_eq!(resumed.output_of("startup"), ["dependencies: OK"]);
    assert!(resumed.discard());
    assert_eq!(stored_mib(&world), 0);
}

fn a_run_does_not_build_on_damaged_content(place: Place) {
    let world = World::for_trail().placed(place).start();
    let first = installing(&world).run().succeeded();
    let layers = world.server.layers(&first.id);
    let largest = layers.iter().max_by_key(|layer| layer.metadata().unwrap().len()).unwrap();
    let mut bytes = fs::read(largest).unwrap();
    bytes[2 << 20] ^= 1;
    fs::write(largest, bytes).unwrap();

    let second = installing(&world).run().succeeded();

    assert_has_its_files(&second);
}

fn stored_content_takes_no_room_even_for_a_moment(place: Place) {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().placed(place).flag("--storage", disk.storage()).start();
    installing(&world).run().succeeded();
    let gate = world.gate();
    let second = world.trail().startup(format!("{INSTALL}; {gate}")).start();
    gate.wait_for_arrivals(1);

    disk.fill_but_for(3);
    gate.open();

    assert_has_its_files(&second.wait().succeeded());
}

#[test]
fn prune_and_backup_beside_a_live_run_keep_what_it_uses_and_free_the_rest() {
    let mut world = World::for_trail().start();
    installing_more(&world).run().succeeded();
    let gate = world.hold_next("two");
    let live = installing(&world).start();
    gate.wait_for_arrivals(1);

    world.server.maintain(&["backup", "before"]).succeeded();
    let report = world.server.maintain(&["prune", "--state", "succeeded"]).succeeded().stdout;
    let complaints = world.server.maintain(&["backup", "after"]).succeeded().stderr;

    assert_contains(report.lines().last().unwrap(), ": 3");
    assert_eq!(complaints.lines().filter(|line| line.contains("layer")).count(), 0, "{complaints}");
    let copied_mib = ["before", "after"].map(|copy| size_mib(&world.server.folder().join(copy).join("snapshots")));
    assert_eq!((stored_mib(&world), copied_mib), (4, [7, 4]));
    gate.open();
    assert_has_its_files(&live.wait().succeeded());
    world.server.maintain(&["prune", "--state", "succeeded"]).succeeded();
    assert_eq!(stored_mib(&world), 0);
    for copy in ["before", "after"] {
        world.server.stop(Signal::SIGTERM);
        world.server.start_again_with("--storage", copy);
        assert_has_its_files(&live.wait().failed_with("runtime_lost"));
    }
}

#[test]
fn expiry_frees_what_no_other_run_uses() {
    let mut world = World::for_trail().start();
    installing_more(&world).run().succeeded();
    world.fail_next("two");
    let failed = installing(&world).run().failed_with("two_failed");
    world.server.stop(Signal::SIGTERM);

    world.server.start_again_with("--keep-succeeded", "1s");

    wait_until("the room to be freed", || stored_mib(&world) == 4);
    assert_has_its_files(&failed);
}

#[test]
fn a_full_disk_gets_the_room_of_a_removed_run_that_shares_content() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::for_trail().flag("--storage", disk.storage()).start();
    let first = world.trail().startup(format!("{INSTALL}; {}", write_noise("noise", 6))).run().succeeded();
    let second = installing(&world).run().succeeded();
    disk.fill();

    assert!(first.discard());

    assert_eq!(size_mib(&disk.storage().join("snapshots")), 4);
    assert_has_its_files(&second);
}

#[test]
fn members_of_a_team_share_nothing_with_each_other() {
    if skipped_without_root() {
        return;
    }
    let world = World::hosted();
    world.client.store_openai_key("org");
    let [bob, eve] = ["bob", "eve"].map(|name| world.keyed(name));

    let sizes = [&bob, &bob, &eve, &eve].map(|member| {
        assert_has_its_files(&installing(&world).by(member).run().succeeded());
        stored_mib(&world)
    });

    assert_eq!(sizes, [4, 4, 8, 8]);
}
