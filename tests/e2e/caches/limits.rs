//! The caches' size and age, a full disk, and their page.

use std::fs::File;
use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;
use testkit::disk::SmallDisk;
use testkit::wait::wait_until;
use testkit::{World, assert_contains, assert_lacks, json, write_noise};

use super::{INSTALL, assert_hit, assert_miss, cache_lines, commit_install, entries, page_at, wait_for_spare};

fn install_of(mib: u64) -> String {
    format!("echo installing; mkdir deps; {}", write_noise("deps/noise", mib))
}

#[test]
fn the_entry_that_was_used_longest_ago_makes_room() {
    let world = World::with().flag("--cache-mib", "5").start();
    commit_install(&world, &install_of(2));
    let run_as = |variant: &str| world.job().variable("VARIANT", variant).run().succeeded();
    run_as("a");
    run_as("b");
    assert_hit(&run_as("a"));

    run_as("c");

    assert_hit(&run_as("a"));
    assert_miss(&run_as("b"), "the variable VARIANT has changed");
    commit_install(&world, &install_of(6));
    assert_contains(&cache_lines(&run_as("a"))[1], "are more than the caches may have (--cache-mib)");
}

#[test]
fn an_entry_that_has_been_idle_for_a_day_makes_room_for_a_spare() {
    let mut world = World::with().flag("--cache-mib", "5").start();
    commit_install(&world, &install_of(2));
    world.job().variable("VARIANT", "idle").run().succeeded();
    world.server.stop(Signal::SIGTERM);
    let idle = entries(&world).remove(0);
    let two_days_ago = SystemTime::now() - Duration::from_hours(48);
    File::open(idle.join("entry.json")).unwrap().set_modified(two_days_ago).unwrap();
    world.server.start_again();

    world.job().run().succeeded();

    wait_for_spare(&world);
    assert!(!idle.exists());
}

#[test]
fn an_entry_goes_when_it_is_too_old() {
    let world = World::with().flag("--keep-caches", "1s").start();
    commit_install(&world, INSTALL);
    assert_contains(&cache_lines(&world.job().run().succeeded())[1], "stored");

    wait_until("the entry to go", || entries(&world).is_empty());

    assert_miss(&world.job().run().succeeded(), "no run of the last 1s");
}

#[test]
fn without_caches_the_install_runs_each_time() {
    let world = World::with().flag("--cache-mib", "0").start();
    commit_install(&world, INSTALL);

    for run in [world.job().run().succeeded(), world.job().run().succeeded()] {
        assert_eq!((run.output_of("install"), cache_lines(&run)), (vec!["installing".to_owned()], vec![]));
    }
}

#[test]
fn caches_go_before_the_disk_is_too_full_for_a_run() {
    let Some(disk) = SmallDisk::mount() else { return };
    let world = World::with().flag("--storage", disk.storage()).flag("--min-free-mib", "8").start();
    commit_install(&world, &install_of(1));
    world.job().run().succeeded();
    assert_eq!(entries(&world).len(), 1);

    disk.fill_but_for(9);

    wait_until("the entry to go", || entries(&world).is_empty());
    assert_miss(&world.job().run().succeeded(), "This run stores none, since the disk is short of room");
}

#[test]
fn the_page_lists_the_entries_and_clears_them() {
    let world = World::start();
    commit_install(&world, INSTALL);
    let runs = ["a", "b", "c"].map(|variant| world.job().variable("VARIANT", variant).run().succeeded());
    let page = || page_at(&world, "/ui/caches", None);
    assert_contains(&page(), &world.repository.url);
    assert!(runs.iter().all(|run| page().contains(&run.id)));

    let oldest = entries(&world).into_iter().min().unwrap();
    let path = format!("/ui/caches/{}/clear", oldest.file_name().unwrap().display());
    assert_eq!(world.api().post(&path, json!({})).send().status, 200);
    assert_lacks(&page(), &runs[0].id);
    assert_eq!(entries(&world).len(), 2);

    assert_eq!(world.api().post("/ui/caches/clear", json!({})).send().status, 200);
    assert_contains(&page(), "There is no entry yet");
    assert_miss(&world.job().variable("VARIANT", "c").run(), "no run");
}
