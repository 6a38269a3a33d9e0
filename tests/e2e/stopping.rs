//! SIGTERM, with and without `--drain`.

use nix::sys::signal::Signal;

use testkit::api::{DISCOVERY, SESSION};
use testkit::rpc::resume_request;
use testkit::trail::turn;
use testkit::wait::wait_until;
use testkit::{Gate, World, assert_contains, json};

#[test]
fn sigterm_ends_agents_and_saves_every_workspace_before_the_server_exits() {
    let mut world = World::for_trail().start();
    let (ready, (plain, _gate)) = (Gate::closed(), world.held_run());
    ready.open();
    let deaf = format!("trap 'echo farewell >>trail' TERM; {ready}; while :; do sleep 0.1; done");
    world.agent.once("two", turn("two", "accepted", &deaf));
    let stubborn = world.trail().start();
    ready.wait_for_arrivals(1);

    world.server.stop(Signal::SIGTERM).succeeded();

    assert_eq!(world.server.survivors().len(), 0);
    assert!(!world.server.workspace(&plain.id).exists() && !world.server.workspace(&stubborn.id).exists());
    world.server.start_again();
    for (run, trail) in [(plain, "one two"), (stubborn, "one two farewell")] {
        let run = run.wait().failed_with("runtime_lost");
        assert_eq!((run.trail().as_str(), run.is_recoverable()), (trail, true));
    }
}

#[test]
fn clients_that_follow_a_run_ride_through_restarts() {
    for signal in [Signal::SIGTERM, Signal::SIGKILL] {
        let mut world = World::for_trail().start();
        let (run, _gate) = world.held_run();
        let [mut logs, mut watch] = ["logs", "watch"].map(|command| world.client.start(&[command, &run.id]));
        wait_until("both to follow", || logs.stdout().contains("from one") && watch.stdout().contains("running"));

        world.restart(signal);

        assert_eq!(logs.finish().succeeded().lines().len(), run.log_events().len());
        assert_eq!(watch.finish().succeeded().lines().pop().unwrap()["status"], run.status());
        assert_contains(&logs.stdout(), "Run failed: runtime_lost");
    }
}

#[test]
fn a_draining_server_serves_reads_takes_no_work_and_exits_once_its_runs_are_done() {
    let mut world = World::for_trail().flag("--drain", "1h").flag("--max-runs", "1").start();
    let failed = world.failed_run();
    let (running, gate) = world.held_run();
    let queued = world.trail().start();

    begin_draining(&mut world);

    assert_eq!(world.api().get(DISCOVERY).send().status, 200);
    assert_eq!(world.api().post(SESSION, json!({})).send().status, 200);
    assert_eq!([running.phase(), running.trail(), failed.trail()], ["running", "one two", "one two"]);
    assert_contains(&world.trail().try_to_start().error_output(), "stopping");
    let error = world.rpc().call("run/resume", resume_request(&failed.id, None)).unwrap_err();
    assert_contains(error["message"].as_str().unwrap(), "stopping");
    assert_eq!(world.client.list().len(), 3);
    let mut follower = world.client.start(&["watch", &running.id]);
    wait_until("the client to follow", || follower.stdout().contains("running"));

    gate.open();
    world.server.wait().succeeded();

    assert_eq!(world.nodes_run(), "one two one two three", "the queued run did not start");
    world.server.start_again();
    assert_eq!(follower.finish().succeeded().lines().pop().unwrap()["status"], running.wait().succeeded().status);
    assert_eq!(running.trail(), "one two three");
    queued.wait().succeeded();
    assert!(failed.is_recoverable());
}

#[test]
fn what_outlasts_the_drain_is_ended_and_saved() {
    check_end_of_drain("500ms", |_| {});
}

#[test]
fn a_second_signal_ends_the_drain() {
    check_end_of_drain("1h", |world| world.server.signal(Signal::SIGTERM));
}

#[test]
fn a_force_stop_works_during_the_drain() {
    let mut world = World::for_trail().flag("--drain", "1h").start();
    let (run, _gate) = world.held_run();
    begin_draining(&mut world);

    let mut rpc = world.rpc();
    rpc.request("run/force", json!({"runId": run.id}));

    world.server.wait().succeeded();
    world.server.start_again();
    assert_eq!(run.wait().failed_with("force_stopped").trail(), "one two");
}

#[test]
fn an_idle_server_does_not_wait_out_its_drain() {
    let mut world = World::with().flag("--drain", "1h").start();
    world.job().run().succeeded();
    let _idle_connection = world.rpc();

    world.server.stop(Signal::SIGTERM).succeeded();
}

fn check_end_of_drain(drain: &str, meanwhile: impl FnOnce(&mut World)) {
    let mut world = World::for_trail().flag("--drain", drain).start();
    let (run, _gate) = world.held_run();
    begin_draining(&mut world);

    meanwhile(&mut world);

    world.server.wait().succeeded();
    assert!(!world.server.workspace(&run.id).exists());
    world.server.start_again();
    assert_eq!(run.wait().failed_with("runtime_lost").trail(), "one two");
}

fn begin_draining(world: &mut World) {
    world.server.signal(Signal::SIGTERM);
    wait_until("the drain to begin", || world.server.log().contains("drain"));
}
