//! Patches and layers that the disk has damaged.

use std::fs;

use nix::sys::signal::Signal;

use testkit::run::Run;
use testkit::trail::turn;
use testkit::{World, assert_contains, assert_lacks, write_noise};

#[test]
fn a_cut_patch_is_made_again_or_else_refused() {
    let mut world = World::for_trail().start();
    world.agent.once("three", turn("three", "accepted", "echo first >a"));
    let run = world.trail().run().succeeded();
    let whole = run.patch();
    let first_file = &whole[..whole.rfind("diff --git").unwrap()];

    fs::write(world.stored_patch(&run), first_file).unwrap();
    assert_eq!(run.patch(), whole);

    assert!(run.discard());
    world.restart(Signal::SIGKILL);
    for damaged in [first_file, "", &whole.replace("+three", "+there")] {
        fs::write(world.stored_patch(&run), damaged).unwrap();
        let download = run.download("changes.patch");
        assert_eq!(download.status, 503);
        assert_contains(&download.text(), "damaged");
    }
}

#[test]
fn a_backup_names_each_damaged_patch_and_layer_and_copies_the_rest() {
    let mut world = World::for_trail().start();
    let run = || {
        world.agent.once("two", turn("two", "rejected", &write_noise("noise", 1)));
        world.trail().run().failed_with("two_failed")
    };
    let [sound, cut_patch, no_patch, flipped_bit, no_layer] = [(); 5].map(|()| run());
    let last_layer = |run: &Run| world.server.layers(&run.id).pop().unwrap();
    fs::write(world.stored_patch(&cut_patch), "").unwrap();
    fs::remove_file(world.stored_patch(&no_patch)).unwrap();
    let mut bytes = fs::read(last_layer(&flipped_bit)).unwrap();
    bytes[1 << 19] ^= 1;
    fs::write(last_layer(&flipped_bit), bytes).unwrap();
    fs::remove_file(last_layer(&no_layer)).unwrap();

    let report = world.server.maintain(&["backup", "copy"]).succeeded().stderr;

    for (run, what) in [(&cut_patch, "patch"), (&no_patch, "patch"), (&flipped_bit, "layer"), (&no_layer, "layer")] {
        assert_contains(report.lines().find(|line| line.contains(&run.id)).expect(&report), what);
    }
    assert_lacks(&report, &sound.id);
    world.server.stop(Signal::SIGTERM);
    world.server.start_again_with("--storage", "copy");
    assert_eq!(sound.trail(), "one two");
}
