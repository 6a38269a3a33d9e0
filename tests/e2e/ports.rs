//! Runs that share the machine's network do not use each other's services.

use testkit::download::Download;
use testkit::server::reserve_port;
use testkit::service::LOOPBACK;
use testkit::wait::wait_until;
use testkit::world::Builder;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

/// A world whose agents wait at `gate`, and then say whose service answers on `$PORT`.
fn with_services(world: Builder, gate: &Gate) -> World {
    let ask =
        format!("{gate}; curl -sS --retry 100 --retry-delay 1 --retry-connrefused 127.0.0.1:$PORT/who 2>/dev/null");
    world.agent(move |_| Turn::agree().after_running(&ask)).start()
}

const SERVE: &str = "echo $WHO >who; python3 -m http.server $PORT --bind 127.0.0.1 >/dev/null 2>&1 &";
const AWAIT_THE_PORT: &str = "until curl -s 127.0.0.1:$PORT >/dev/null; do sleep 0.1; done";

fn answers(world: &World) -> Vec<(String, String)> {
    let mut answers =
        Vec::from_iter(world.agent.calls().into_iter().map(|call| (call.env["WHO"].clone(), call.output)));
    answers.sort();
    answers
}

fn own(names: &[&str]) -> Vec<(String, String)> {
    names.iter().map(|name| (name.to_string(), format!("{name}\n"))).collect()
}

#[test]
fn a_second_run_waits_for_the_port_and_says_why() {
    for world in [World::with(), World::with().by_ordinary_user()] {
        let (gate, reserved) = (Gate::closed(), reserve_port(LOOPBACK));
        let world = world.flag("--max-runs", "2");
        let (world, port) = (with_services(world, &gate), reserved.local_addr().unwrap().port().to_string());
        let job = |who| {
            world.job().variable("WHO", who).variable("PORT", &port).startup(format!("{SERVE}\n{AWAIT_THE_PORT}"))
        };
        let first = job("first").start();
        gate.wait_for_arrivals(1);

        let (second, stopped) = (job("second").start(), job("stopped").start());
        second.wait_for_log(&format!("run {} of the same project, which listens on port {port}", first.id));
        world.agent.once("unrelated", Turn::agree());
        world.job().runtime(json!({"model": "unrelated"})).variable("WHO", "unrelated").run().succeeded();
        stopped.force_stop().failed_with("force_stopped");
        gate.open();

        second.wait().succeeded();
        assert_eq!(answers(&world)[..2], own(&["first", "second"]));
    }
}

#[test]
fn of_runs_that_start_together_those_without_the_port_are_prepared_again() {
    let (together, gate, reserved) = (Gate::closed(), Gate::closed(), reserve_port(LOOPBACK));
    let (world, port) = (with_services(World::with(), &gate), reserved.local_addr().unwrap().port().to_string());
    let startup = format!("{together}; {SERVE}\n{AWAIT_THE_PORT}");
    let runs =
        ["a", "b", "c"].map(|who| world.job().variable("WHO", who).variable("PORT", &port).startup(&startup).start());
    together.wait_for_arrivals(3);

    together.open();
    wait_until("two runs to give way", || {
        runs.iter()
            .filter(|run| {
                Download::of(&(world.server.origin() + &run.page("/log.txt"))).text().contains("prepared again")
            })
            .count()
            == 2
    });
    gate.open();

    for run in runs {
        run.wait().succeeded();
    }
    assert_eq!(answers(&world), own(&["a", "b", "c"]));
}

#[test]
fn a_second_run_waits_for_a_service_that_is_slow_to_listen() {
    let (gate, reserved) = (Gate::closed(), reserve_port(LOOPBACK));
    let world = with_services(World::with(), &gate);
    let port = reserved.local_addr().unwrap().port().to_string();
    let job = |who| world.job().variable("WHO", who).variable("PORT", &port);
    let first = job("first").startup(format!("(sleep 12; {SERVE}) &")).start();
    gate.wait_for_arrivals(1);

    let second = job("second").startup(SERVE).start();
    second.wait_for_log(&format!("run {} of the same project, which listens on port {port}", first.id));
    gate.open();

    second.wait().succeeded();
    assert_eq!(answers(&world), own(&["first", "second"]));
}

#[test]
fn runs_with_ports_of_their_own_do_not_wait() {
    let (gate, reserved) = (Gate::closed(), [reserve_port(LOOPBACK), reserve_port(LOOPBACK)]);
    let world = with_services(World::with(), &gate);
    let mut runs = Vec::new();

    for (who, socket) in ["a", "b"].into_iter().zip(&reserved) {
        let job = world.job().variable("WHO", who).variable("PORT", &socket.local_addr().unwrap().port().to_string());
        runs.push(job.startup(format!("{SERVE}\n{AWAIT_THE_PORT}")).start());
        gate.wait_for_arrivals(runs.len());
    }
    gate.open();

    for run in runs {
        let log = run.wait().succeeded().log();
        assert_contains(&log, "Environment startup completed");
        assert_lacks(&log, "Waiting for");
    }
    assert_eq!(answers(&world), own(&["a", "b"]));
}
