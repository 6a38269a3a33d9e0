//! Runs that wait: for a free slot, or for their turn at setup.

use testkit::graph::{patched, sequence, step};
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_lacks, json};

const QUEUED: &str = "Waiting for a free slot";
const SETUP_WAITS: &str = "Waiting for another run's setup";

#[test]
fn eight_runs_go_at_once_by_default() {
    let (world, gate) = (World::start(), Gate::closed());
    let job = world.job().startup(&gate);

    let runs = [(); 9].map(|()| job.start());

    runs[8].wait_for_log(QUEUED);
    gate.wait_for_arrivals(8);
    assert_eq!(gate.arrivals(), 8);
    gate.open();
    for run in &runs {
        run.wait().succeeded();
    }
    assert_lacks(&runs[7].log(), QUEUED);
}

#[test]
fn the_rest_wait_in_order_as_admitted_and_can_be_stopped() {
    let (world, gate) = (World::with().flag("--max-runs", "1").start(), Gate::closed());
    let job = |task: &str| world.job().input(json!({"task": task}));
    let first = job("first").startup(&gate).start();
    let [second, stopped, third, fourth] = ["second", "stopped", "third", "fourth"].map(|task| job(task).start());

    for run in [&second, &stopped, &third, &fourth] {
        run.wait_for_log(QUEUED);
        assert_eq!(run.phase(), "admitted");
    }
    stopped.force_stop().failed_with("force_stopped");
    assert_eq!(world.agent.calls().len(), 0);
    gate.open();

    for run in [first, second, third, fourth] {
        run.wait().succeeded();
    }
    let tasks: Vec<_> = world.agent.calls().iter().map(|call| call.input().unwrap()["task"].take()).collect();
    assert_eq!(tasks, ["first", "second", "third", "fourth"]);
}

#[test]
fn the_followers_of_a_run_that_is_stopped_at_the_head_of_the_queue_are_let_go() {
    let (world, gate) = (World::with().flag("--max-runs", "1").start(), Gate::closed());
    world.job().startup(&gate).start();
    let queued = world.job().start();
    let mut follower = world.client.start(&["logs", &queued.id]);
    wait_until("the client to follow", || follower.stdout().contains(QUEUED));

    queued.force_stop();

    follower.finish().succeeded();
}

#[test]
fn a_slot_is_freed_however_a_run_ends() {
    let (world, gate) = (World::with().flag("--max-runs", "1").start(), Gate::closed());
    let stopped = world.job().setup(&gate).start();
    let failed = world.job().setup("exit 1").start();
    let last = world.job().setup("true").start();
    gate.wait_for_arrivals(1);

    stopped.force_stop();

    failed.wait().failed_with("environment_setup_failed");
    last.wait().succeeded();
}

#[test]
fn setups_take_turns_at_a_lock_and_one_that_waits_can_be_stopped() {
    let (world, gate) = (World::start(), Gate::closed());
    let lock = world.server.folder().join("package-lock");
    let job = world.job().setup(format!("exec 9>{}; flock --nonblock 9; {gate}", lock.display()));
    let first = job.start();
    gate.wait_for_arrivals(1);

    let [stopped, second] = [job.start(), job.start()];
    stopped.wait_for_log(SETUP_WAITS);
    second.wait_for_log(SETUP_WAITS);
    stopped.force_stop().failed_with("force_stopped");
    world.job().startup("true").run().succeeded();
    gate.open();

    assert_lacks(&first.wait().succeeded().log(), SETUP_WAITS);
    second.wait().succeeded();
    assert_eq!(gate.arrivals(), 2);
}

#[test]
fn waiting_for_a_turn_at_setup_is_not_charged_to_the_budget() {
    let (world, gate) = (World::with().flag("--preparation-timeout", "6s").start(), Gate::closed());
    let job = world.job().setup(&gate);
    let first = job.start();
    gate.wait_for_arrivals(1);
    let second = job.start();
    second.wait_for_log(SETUP_WAITS);

    // It waits behind two setups that each use up a whole budget.
    let last = world.job().setup("true").start();

    for run in [first, second] {
        run.wait().failed_with("environment_preparation_timeout");
    }
    last.wait().succeeded();
}

#[test]
fn waiting_for_a_slot_is_not_charged_to_the_budget() {
    let world = World::with()
        .flag("--max-runs", "1")
        .flag("--preparation-timeout", "6s")
        .agent(|call| if call.model() == "slow" { Turn::hang() } else { Turn::agree() })
        .start();
    let slow = patched(step("slow"), &json!({"timeoutMs": 7000}));

    let first = world.job().graph(sequence(vec![slow])).plan(json!({})).start();
    let second = world.job().setup("true").start();

    first.wait().failed_with("timeout");
    second.wait().succeeded();
}
