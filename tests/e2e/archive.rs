//! `workspace.tar.gz`: a run's whole workspace.

use std::fs;
use std::io::Read;

use uuid::Uuid;

use testkit::job::OPENAI_KEY;
use testkit::process::peak_memory_mib;
use testkit::run::Ended;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{Gate, World, assert_contains, json, write_noise};

#[test]
fn a_live_runs_archive_has_its_newest_edits_and_its_checkpoints_have_theirs() {
    check_live(World::for_trail());
}

#[test]
fn a_live_runs_archive_has_its_newest_edits_under_an_ordinary_user() {
    check_live(World::for_trail().by_ordinary_user());
}

fn check_live(world: Builder) {
    let world = world.start();
    let (run, gate) = world.held_run();

    let files = run.files();

    assert_eq!([files.trail(), files.read("README.md")], ["one two", "The app.\n"]);
    assert_eq!(files.read(".git/HEAD").trim(), world.repository.head());
    assert_contains(&run.patch(), "+one\n+two\n");
    assert_eq!(run.files_at(&run.last_checkpoint()).trail(), "one");
    assert_eq!(run.checkpoint_nodes(), "one two", "a download takes no checkpoint");
    gate.open();
    assert_eq!(run.wait().succeeded().trail(), "one two three");
}

#[test]
fn a_successor_that_has_not_restored_yet_gives_the_files_that_it_will_start_on() {
    let (world, gate) = (World::for_trail().flag("--max-runs", "1").start(), Gate::closed());
    let run = world.failed_run();
    world.job().setup(&gate).start();
    gate.wait_for_arrivals(1);

    let queued = run.resume();

    assert_eq!(queued.trail(), "one two");
    assert_eq!(queued.patch(), run.patch());
}

#[test]
fn downloads_work_at_every_moment_of_a_run_and_never_go_back_in_time() {
    let world = World::for_trail().start();
    let gate = world.hold_next("one");
    let run = world.trail().start();
    gate.wait_for_arrivals(1);

    gate.open();
    let (mut rpc, mut lengths) = (world.rpc(), vec![]);
    loop {
        let status = rpc.call("run/status", json!({"runId": run.id})).unwrap();
        lengths.push(run.patch().lines().filter(|line| line.starts_with('+')).count() - 1);
        lengths.push(run.trail().split(' ').count());
        if status["status"]["phase"] == "finished" {
            break;
        }
    }

    assert!(lengths.is_sorted() && lengths.ends_with(&[3, 3]), "{lengths:?}");
}

#[test]
fn what_does_not_exist_is_named_in_a_404() {
    let world = World::for_trail().start();
    let (run, other) = (world.failed_run(), world.failed_run());
    let without_files = world.job().setup("exit 1").run();

    for id in [&Uuid::now_v7().to_string(), "mistyped", "..%2Fledger"] {
        for name in ["changes.patch", "workspace.tar.gz"] {
            assert_contains(&world.client.run_with_id(id).download(name).not_found(), "run");
        }
    }
    for id in [&Uuid::now_v7().to_string(), &other.last_checkpoint().id, "mistyped"] {
        assert_contains(&run.download(&format!("workspace.tar.gz?checkpoint={id}")).not_found(), "checkpoint");
    }
    without_files.download("workspace.tar.gz").not_found();
}

#[test]
fn a_web_page_gets_neither_download() {
    let world = World::for_trail().start();
    let run = world.failed_run();

    for name in ["changes.patch", "workspace.tar.gz"] {
        let request = world.api().get(&format!("/api/runs/{}/{name}", run.id));
        request.clone().header("Host", "rebound.test").send().refused_with(403, "origin_rejected");
        request.header("Origin", "https://page.test").send().refused_with(403, "origin_rejected");
    }
}

#[test]
fn damage_that_shows_during_the_download_aborts_it() {
    let world = World::for_trail().start();
    let run = run_with_damaged_layer(&world, |bytes| bytes[3 << 19] ^= 1);

    let download = run.download("workspace.tar.gz");

    assert_eq!((download.status, download.is_whole), (200, false));
    assert_eq!(run.files_at(&run.checkpoints()[1]).trail(), "one");
}

#[test]
fn damage_that_shows_before_the_first_byte_is_named() {
    let world = World::for_trail().start();
    let run = run_with_damaged_layer(&world, |bytes| bytes.truncate(3 << 19));

    let download = run.download("workspace.tar.gz");

    assert_eq!(download.status, 503);
    assert_contains(&download.text(), "damaged");
    assert_eq!(run.files_at(&run.checkpoints()[1]).trail(), "one");
}

#[test]
fn a_damaged_layer_fails_the_resume_and_leaves_earlier_checkpoints_usable() {
    let world = World::for_trail().start();
    let run = run_with_damaged_layer(&world, |bytes| bytes.truncate(bytes.len() / 2));

    let broken = run.resume().wait().failed_with("runtime_unavailable");

    assert_contains(broken.cause(), "restore");
    assert_eq!(world.nodes_run(), "one two");
    let from = ["--from-checkpoint", &run.checkpoints()[1].id];
    let successor = broken.successor(broken.try_to_resume(&from, &[("OPENAI_API_KEY", OPENAI_KEY)]));
    assert_eq!(successor.wait().succeeded().trail(), "one two three");
}

#[test]
fn a_large_archive_is_streamed_and_a_reader_that_stalls_holds_up_no_run() {
    let (world, gate) = (World::for_trail().start(), Gate::closed());
    let script = format!("echo noise >.gitignore; {}; {gate}", write_noise("noise", 64));
    world.agent.once("three", turn("three", "accepted", &script));
    let run = world.trail().start();
    gate.wait_for_arrivals(1);
    let at_rest = peak_memory_mib(world.server.pid());
    let stall = || {
        let mut reader = world.api().get(&format!("/api/runs/{}/workspace.tar.gz", run.id)).dispatch();
        reader.read_exact(&mut [0; 4096]).unwrap();
        reader
    };

    let of_live_run = stall();
    gate.open();
    let run = run.wait().succeeded();
    let of_finished_run = stall();

    assert_eq!(run.files().path("noise").metadata().unwrap().len(), 64 << 20);
    let growth = peak_memory_mib(world.server.pid()) - at_rest;
    assert!(growth < 48, "memory grew by {growth} MiB");
    drop((of_live_run, of_finished_run));
    wait_until("the abandoned downloads to be cleaned up", || {
        let temporary = world.server.storage().join("tmp").read_dir().unwrap();
        temporary.count() == 0 && world.server.descendants().is_empty()
    });
}

#[test]
fn many_downloads_that_nobody_reads_hold_up_no_other() {
    let world = World::for_trail().start();
    world.agent.once("one", turn("one", "rejected", &format!("echo noise >.gitignore; {}", write_noise("noise", 16))));
    let large = world.trail().run().failed_with("one_failed");
    let (live, _gate) = world.held_run();
    let mut idle = Vec::new();
    for _ in 0..17 {
        let mut reader = world.api().get(&format!("/api/runs/{}/workspace.tar.gz", large.id)).dispatch();
        reader.read_exact(&mut [0; 4096]).unwrap();
        idle.push(reader);
    }

    assert_contains(&live.patch(), "+one\n+two\n");
    assert_eq!(live.trail(), "one two");
    assert!(!world.server.log().contains("stopped reading"), "they have waited for an idle one to be given up");
}

/// A failed run whose last layer, which holds 2 MiB, has suffered `damage`.
fn run_with_damaged_layer(world: &World, damage: fn(&mut Vec<u8>)) -> Ended {
    world.agent.once("two", turn("two", "rejected", &write_noise("noise", 2)));
    let run = world.trail().run().failed_with("two_failed");
    let layer = world.server.layers(&run.id).pop().unwrap();
    let mut bytes = fs::read(&layer).unwrap();
    damage(&mut bytes);
    fs::write(&layer, bytes).unwrap();
    run
}
