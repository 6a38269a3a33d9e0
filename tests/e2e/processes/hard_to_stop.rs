//! A stop stops, whatever the workspace holds and whatever an agent has signalled.

use std::fs;

use nix::sys::signal::Signal;

use testkit::machine::{SYSTEM_PATH, set_mode};
use testkit::process::Process;
use testkit::run::Run;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks};

/// A run whose only agent has written `kept`, has run `script`, and waits.
fn run_after(world: &World, script: &str) -> (Run, Gate) {
    let gate = Gate::closed();
    world.agent.once("scripted", Turn::agree().after_running(format!("echo work >kept; {script}; {gate}")));
    let run = world.job().start();
    gate.wait_for_arrivals(1);
    (run, gate)
}

/// Has the server's Git wait at the gate whenever its arguments contain `word`.
fn hold_git_at(world: &World, word: &str) -> Gate {
    let gate = Gate::closed();
    let git = world.agent.folder().join("git");
    fs::write(&git, format!("#!/bin/bash\n[[ $* != *{word}* ]] || {gate}\nPATH={SYSTEM_PATH} exec git \"$@\"\n"))
        .unwrap();
    set_mode(&git, 0o755);
    gate
}

#[test]
fn a_change_that_is_too_large_for_a_patch_says_so_and_points_to_the_archive() {
    let world = World::start();
    let (run, _gate) = run_after(&world, "touch was-empty; git add was-empty; truncate -s 200G was-empty disk.img");
    let assert_says_so = |text: &str| {
        assert_contains(text, "too large");
        assert_contains(text, &run.url_of("workspace.tar.gz"));
    };

    assert_says_so(&run.download("changes.patch").text());
    run.force_stop().failed_with("force_stopped");

    assert_says_so(&run.download("changes.patch").text());
    assert_eq!(run.files().read("kept"), "work\n");
}

#[test]
fn a_sparse_file_holds_up_no_review() {
    let world = World::for_trail().start();
    world.agent.once("one", turn("one", "accepted", "truncate -s 200G disk.img"));

    let run = world.trail().run().succeeded();

    assert_contains(&run.log(), "too large");
    assert_eq!(run.trail(), "one two three");
}

#[test]
fn a_named_pipe_in_place_of_one_of_gits_files_counts_as_empty() {
    let world = World::start();
    let pipes = ".gitignore deep/.gitattributes .git/info/exclude";
    let (run, gate) =
        run_after(&world, &format!("mkdir -p deep .git/info; touch deep/file; rm -f {pipes}; mkfifo {pipes}"));

    gate.open();

    assert_eq!(run.wait().succeeded().paths_in_patch(), ["deep/file", "kept"]);
}

#[test]
fn a_stop_does_not_wait_for_the_patch_which_comes_later() {
    let world = World::start();
    let git = hold_git_at(&world, "--binary");
    let (run, _gate) = run_after(&world, "true");

    let run = run.force_stop().failed_with("force_stopped");

    assert!(!world.stored_patch(&run).exists());
    git.open();
    wait_until("the patch", || world.stored_patch(&run).exists());
    assert_contains(&run.patch(), "+work");
}

#[test]
fn a_stop_cuts_short_the_patch_of_a_run_that_has_already_succeeded() {
    let world = World::start();
    let git = hold_git_at(&world, "--binary");
    let (run, gate) = run_after(&world, "true");
    gate.open();
    git.wait_for_arrivals(1);

    let run = run.force_stop().succeeded();

    git.open();
    assert_contains(&run.patch(), "+work");
}

#[test]
fn the_worker_ends_an_agent_whose_reaper_is_stopped_again_and_again() {
    let world = World::start();
    let (run, _gate) = run_after(&world, "trap '' TERM");
    let mut reapers = world.server.descendants();
    reapers.retain(|process| process.name == "zeroshot-reaper");
    assert!(!reapers.is_empty());
    let stop_reapers = || reapers.iter().for_each(|reaper| reaper.signal(Signal::SIGSTOP));
    stop_reapers();

    let mut force = world.client.start(&["force-stop", &run.id]);
    wait_until("the stop", || {
        stop_reapers();
        force.exit_status().is_some()
    });

    let run = run.wait().failed_with("force_stopped");
    assert_lacks(&run.log(), "worker ended");
    assert_contains(&run.patch(), "+work");
    assert!(reapers.iter().all(|reaper| !reaper.is_alive()));
}

#[test]
fn a_run_whose_worker_is_stopped_too_ends_with_its_work_kept() {
    let world = World::start();
    let (run, _gate) = run_after(&world, "true");
    let worker = world.server.worker_of(&run.id);
    let mut family = Process::descendants_of(worker.pid);
    family.push(worker);
    for process in &family {
        process.signal(Signal::SIGSTOP);
    }

    let run = run.force_stop().failed_with("force_stopped");

    assert!(family.iter().all(|process| !process.is_alive()));
    assert_contains(&run.patch(), "+work");
}
