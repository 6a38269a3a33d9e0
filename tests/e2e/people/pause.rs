//! A pause holds a run before its next node, and a resume goes on where a run stopped.

use nix::sys::signal::Signal;
use testkit::graph::{sequence, step};
use testkit::place::{Place, assert_nothing_is_left, on_every_placement};
use testkit::rest::openai_connection;
use testkit::run::Run;
use testkit::{Turn, World, assert_contains, assert_lacks, json};

on_every_placement![a_paused_run_outlives_its_server_and_goes_on_with_a_note];

fn two_steps(world: &World) -> Run {
    world.job().graph(sequence(vec![step("one"), step("two")])).plan(json!({})).startup("echo started").start()
}

fn nodes_run(world: &World) -> Vec<String> {
    world.agent.calls().iter().map(|call| call.model().to_owned()).collect()
}

fn a_paused_run_outlives_its_server_and_goes_on_with_a_note(place: Place) {
    let mut world = World::with().placed(place).start();
    let gate = world.gate();
    world.agent.once("one", Turn::agree().after_running(format!("echo one >one.txt; {gate}")));
    let run = two_steps(&world);
    gate.wait_for_arrivals(1);

    let pausing = run.act("pause", json!({}));
    assert_eq!(json!([pausing["state"], pausing["pauseRequested"]]), json!(["running", true]));
    gate.open();
    run.awaiting("paused");
    world.restart(Signal::SIGTERM);
    assert_nothing_is_left(&world);
    assert_eq!((run.phase(), nodes_run(&world)), ("running".to_owned(), vec!["one".to_owned()]));

    let note = json!({"text": "Mind the gap"});
    assert_eq!(run.go_on("resume", note).id, run.id);

    let run = run.wait().succeeded();
    assert_eq!(nodes_run(&world), ["one", "two"]);
    assert_contains(&world.agent.calls()[1].prompt, "Mind the gap");
    assert_eq!(run.paths_in_patch(), ["one.txt"]);
    assert_eq!(run.output_of("startup"), ["started", "started"]);
    assert_contains(&run.log(), &run.page(""));
}

#[test]
fn a_failed_run_is_resumed_once_at_the_node_that_failed() {
    let world = World::start();
    world.agent.once("one", Turn::agree().after_running("echo one >one.txt"));
    let gate = world.gate();
    world.agent.once("two", Turn::agree().after_running(format!("echo half >two.txt; {gate}")));
    let run = two_steps(&world);
    gate.wait_for_arrivals(1);
    assert_contains(run.try_to("resume", json!({})).refused_with(409, "request.conflict"), "not paused");
    run.act("stop", json!({}));
    let run = run.wait().failed_with("force_stopped");
    assert_eq!(run.act("stop", json!({}))["state"], "stopped");
    assert_contains(run.try_to("resume", json!({})).refused_with(400, "run.rejected"), "OPENAI_API_KEY");

    let body = json!({"text": "Finish it", "connections": openai_connection()});
    let sent = [(); 3].map(|()| run.request_to("resume", body.clone()).dispatch());
    let ids = sent.map(|connection| connection.answer().unwrap().body["id"].as_str().unwrap().to_owned());

    assert!(ids.iter().all(|id| *id == ids[0]));
    let successor = world.client.run_with_id(&ids[0]).wait().succeeded();
    assert_eq!(nodes_run(&world), ["one", "two", "two"]);
    assert_contains(&world.agent.calls()[2].prompt, "Finish it");
    assert_eq!(successor.paths_in_patch(), ["one.txt", "two.txt"]);
    assert_eq!([&run.shown()["next"], &successor.shown()["previous"]], [&successor.id, &run.id]);
    let other = run.try_to("resume", json!({"text": "Drop it", "connections": openai_connection()}));
    assert_contains(other.refused_with(409, "request.conflict"), &successor.id);
}

#[test]
fn a_paused_run_can_be_stopped_and_resumed_from_its_beginning() {
    let world = World::start();
    let gate = world.gate();
    world.agent.once("one", Turn::agree().after_running(&gate));
    let run = two_steps(&world);
    gate.wait_for_arrivals(1);
    run.act("pause", json!({}));
    gate.open();
    run.awaiting("paused");

    let run = run.force_stop().failed_with("force_stopped");

    assert_eq!(run.token_usage()["complete"], true);
    let successor = run.go_on("resume", json!({"from": "beginning", "connections": openai_connection()}));
    assert_lacks(&successor.wait().succeeded().log(), "Paused");
    assert_eq!(nodes_run(&world), ["one", "one", "two"]);
}
