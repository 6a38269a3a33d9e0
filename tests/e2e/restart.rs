//! The server, or a run's worker, dies.

mod lost_workspace;

use nix::sys::signal::Signal;

use testkit::run::Run;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_contains, json};

#[test]
fn after_sigkill_unfinished_runs_are_lost_once() {
    check_restart(|world| drop(world.server.stop(Signal::SIGKILL)));
}

#[test]
fn after_sigterm_unfinished_runs_are_lost_once() {
    check_restart(|world| drop(world.server.stop(Signal::SIGTERM).succeeded()));
}

#[test]
fn after_the_workers_die_with_the_server_unfinished_runs_are_lost_once() {
    check_restart(|world| {
        // Frozen, so that it cannot tidy up after them.
        world.server.signal(Signal::SIGSTOP);
        world.server.kill_workers();
        world.server.stop(Signal::SIGKILL);
    });
}

#[test]
fn a_run_whose_worker_dies_fails_and_the_server_carries_on() {
    let gate = Gate::closed();
    let script = format!("setsid sleep 999 & {gate}");
    let world = World::with().flag("--max-runs", "1").agent(move |_| Turn::agree().after_running(&script)).start();
    let run = world.job().startup("setsid sleep 999 &").start();
    gate.wait_for_arrivals(1);

    world.server.kill_workers();

    let run = run.wait();
    world.assert_no_process_of(&run);
    assert!(["runtime_lost", "runtime_failed"].iter().any(|reason| run.result()["reason"] == *reason));
    assert_contains(run.cause(), "worker");
    gate.open();
    world.job().run().succeeded();
}

#[test]
fn the_placement_does_not_change_before_a_run_that_crashed_in_its_setup_has_been_ended() {
    let (mut world, gate) = (World::start(), Gate::closed());
    let run = world.job().setup(&gate).start();
    gate.wait_for_arrivals(1);
    world.server.stop(Signal::SIGKILL);

    let refusal = world.server.refusal_of(|launch| launch.flag("--placement", "kubernetes"));

    assert_contains(&refusal, "only --placement process can reach");
    world.server.start_again();
    run.wait().failed_with("runtime_lost");
}

#[test]
fn a_copied_storage_is_called_a_copy_only_once() {
    let mut world = World::start();
    world.server.stop(Signal::SIGTERM);
    // A note from another storage names another inode than its own.
    std::fs::write(world.server.storage().join("placement"), "docker 0123456789ab\n1\n").unwrap();

    world.server.start_again();
    world.restart(Signal::SIGTERM);

    assert_eq!(world.server.log().matches("this storage is a copy").count(), 1);
}

#[test]
fn a_client_that_follows_a_run_sees_it_through_a_restart() {
    let (mut world, gate) = (World::start(), Gate::closed());
    let run = world.job().startup(format!("echo so far; {gate}")).start();
    let mut logs = world.client.start(&["logs", &run.id]);
    wait_until("the client to follow", || logs.stdout().contains("so far"));

    world.restart(Signal::SIGTERM);

    let followed = logs.finish().succeeded().stdout;
    assert_eq!(followed.matches("so far").count(), 1);
    assert_contains(&followed, "Run failed: runtime_lost");
}

/// Has `die` end the server while it has a run in every phase.
fn check_restart(die: impl FnOnce(&mut World)) {
    let gate = Gate::closed();
    let busy = format!("setsid sleep 999 & {gate}");
    let working = busy.clone();
    let mut world = World::with()
        .flag("--max-runs", "3")
        .agent(move |call| if call.model() == "busy" { Turn::script(&working) } else { Turn::agree() })
        .start();
    let finished = world.job().run().succeeded();
    let finished_log = finished.log();
    let unfinished = [
        (world.job().runtime(json!({"model": "busy"})).startup("echo in a node; sleep 999 &"), "in a node"),
        (world.job().startup(format!("echo in startup; {busy}")), "in startup"),
        (world.job().setup(format!("echo in setup; {busy}")), "in setup"),
    ]
    .map(|(job, line)| (job.start(), line));
    let queued = world.job().start();
    gate.wait_for_arrivals(3);
    queued.wait_for_log("Waiting for a free slot");
    unfinished.iter().for_each(|(run, line)| run.wait_for_log(line));

    die(&mut world);
    world.restart(Signal::SIGKILL);

    for (run, line) in &unfinished {
        let run = run.wait().failed_with("runtime_lost");
        world.assert_no_process_of(&run);
        assert_contains(run.cause(), "server");
        assert_contains(&run.log(), line);
        run.force_stop().failed_with("runtime_lost");
    }
    queued.wait().succeeded();
    assert_eq!(finished.status(), finished.status);
    assert_eq!(finished.log(), finished_log);
    world.job().setup("true").run().succeeded();

    let runs = world.client.list();
    world.restart(Signal::SIGKILL);
    assert_eq!(world.client.list(), runs);
    for (run, _) in &unfinished {
        assert_ended_once(&world, run);
    }
    assert_eq!(gate.arrivals(), 3, "nothing ran again");
}

fn assert_ended_once(world: &World, run: &Run) {
    let mut watch = world.subscribe("run/watch", json!({"runId": run.id}));
    assert_eq!(watch.events().filter(|event| event["status"]["phase"] == "finished").count(), 1);
    assert_eq!(run.log().matches("Run failed: runtime_lost").count(), 1);
}
