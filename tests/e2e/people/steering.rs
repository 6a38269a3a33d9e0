//! A message reaches the agent at work in its own conversation, and every later one.

use std::sync::Arc;

use nix::sys::signal::Signal;
use testkit::agent::Call;
use testkit::forge::Site;
use testkit::forge::model::FIRST_PULL;
use testkit::forge::project::Project;
use testkit::graph::{sequence, step};
use testkit::model::{Model, Reply};
use testkit::place::{Place, on_every_placement};
use testkit::service::LOOPBACK;
use testkit::wait::wait_until;
use testkit::{Gate, Turn, World, assert_contains, assert_lacks, json};

on_every_placement![a_message_interrupts_the_worker_and_reaches_the_reviewers];

const MESSAGE: &str = "Use \"tabs\" & not $(spaces)\r\n<b>é</b>";

fn a_message_interrupts_the_worker_and_reaches_the_reviewers(place: Place) {
    let world = World::with().placed(place).start();
    let gate = world.gate();
    world.agent.once("worker", Turn::agree().after_running(format!("echo begun >notes.txt; {gate}")));
    let run = world.job().template("software-change --delivery none").plan(json!({})).start();
    gate.wait_for_arrivals(1);

    let steered = run.act("steer", json!({"text": MESSAGE}));
    run.act("steer", json!({"text": MESSAGE}));

    assert_eq!(steered["messages"][0]["text"], MESSAGE);
    assert_eq!(run.wait().succeeded().paths_in_patch(), ["notes.txt"]);
    let calls = world.agent.calls();
    assert_eq!(calls.len(), 4);
    assert!(calls[1].is_resumed && calls[1].session == calls[0].session);
    assert!(calls[1..].iter().all(|call| call.prompt.matches(MESSAGE).count() == 1));
    let mut receivers: Vec<String> = serde_json::from_value(run.shown()["messages"][0]["receivedBy"].take()).unwrap();
    receivers.sort();
    assert_eq!(receivers, ["acceptance-2", "code-3", "worker-1"]);
    assert_contains(
        run.try_to("steer", json!({"text": "Late"})).refused_with(409, "request.conflict"),
        "Follow the run up",
    );
}

#[test]
fn the_real_codex_is_steered_in_mid_turn() {
    steer_the_real("codex");
}

#[test]
fn the_real_claude_is_steered_in_mid_turn() {
    steer_the_real("claude");
}

fn steer_the_real(harness: &str) {
    let world = World::with().real_agents().start();
    let gate = Gate::closed();
    let endless = format!("echo helo >greeting.txt; {gate}");
    let model = Model::start(LOOPBACK, move |prompt| {
        let command = if prompt.text().contains("Spell it right") { "echo hello >greeting.txt" } else { &endless };
        Reply::agree(prompt).after_running(command)
    });
    let run = world.job().through_gateway(harness, &model).start();
    gate.wait_for_arrivals(1);
    run.wait_for_log("echo helo");

    run.act("steer", json!({"text": "Spell it right"}));

    let run = run.wait().succeeded();
    assert_eq!(run.files().read("greeting.txt"), "hello\n");
    let last = model.prompts().pop().unwrap();
    // The task is not said again, so the CLI has brought it and its own command from the first turn.
    assert_lacks(last.text(), "Say hello");
    assert_contains(&last.history[0], "Say hello");
    assert_contains(&last.body.to_string(), "echo helo");
    assert_lacks(&run.log(), "starts afresh");
    let requests: usize = model.prompts().iter().map(|prompt| prompt.requests).sum();
    // Codex never reports the request whose command was cut short. Claude does, and again in its next total.
    let reported = if harness == "codex" { requests - 1 } else { requests };
    assert_eq!(run.token_usage()["outputTokens"], reported * testkit::model_streams::OUTPUT);
    assert_eq!(run.token_usage()["complete"], false);
    world.assert_no_process_of(&run);
}

#[test]
fn the_real_clis_are_steered_while_their_model_is_silent() {
    let world = World::with().real_agents().start();
    for harness in ["codex", "claude"] {
        let (release, released) = std::sync::mpsc::channel::<()>();
        let released = Arc::new(std::sync::Mutex::new(released));
        let asked = testkit::wait::Recorder::default();
        let seen = asked.clone();
        let model = Model::start(LOOPBACK, move |prompt| {
            if !prompt.text().contains("Hurry up") {
                seen.push(());
                let _ = released.lock().unwrap().recv();
            }
            Reply::agree(prompt)
        });
        let run = world.job().through_gateway(harness, &model).start();
        wait_until("the first request", || !asked.all().is_empty());

        run.act("steer", json!({"text": "Hurry up"}));

        run.wait().succeeded();
        assert_contains(model.prompts()[0].text(), "Say hello");
        drop(release);
    }
}

#[test]
fn a_message_for_a_queued_run_outlives_a_kill_and_holds_in_a_follow_up() {
    let mut world = World::with().flag("--max-runs", "1").start();
    world.agent.once("busy", Turn::hang());
    world.job().graph(sequence(vec![step("busy")])).plan(json!({})).start();
    let run = world.job().graph(sequence(vec![step("work")])).plan(json!({})).start();
    wait_until("the slot to be taken", || world.agent.calls().len() == 1);

    assert_eq!(run.act("steer", json!({"text": MESSAGE}))["state"], "queued");
    assert_contains(
        run.try_to("steer", json!({"text": "x", "node": "busy"})).refused_with(400, "request.invalid"),
        "no agent named busy",
    );
    world.restart(Signal::SIGKILL);

    let first = run.wait();
    let successor =
        first.go_on("follow-up", json!({"text": "More", "connections": testkit::rest::openai_connection()}));
    successor.wait().succeeded();
    let is_told = |call: &Call| call.prompt.contains(MESSAGE);
    assert_eq!(Vec::from_iter(world.agent.calls().iter().map(is_told)), [false, true, true]);
}

#[test]
fn a_message_for_a_run_that_awaits_its_forge_starts_a_round_before_the_merge() {
    let project = Project::on(Site::GitHub);
    project.forge.model().rules.approval = true;
    let run = project.change("--ship");
    run.awaiting("forge");
    project.work_once("echo goodbye >farewell.txt");

    let shown = run.act("steer", json!({"text": "Say \u{1b}[1;31mgoodbye\u{1b}[0m too"}));

    assert_eq!(shown["messages"][0]["text"], "Say goodbye too");
    let branch = project.forge.only_pull().branch;
    wait_until("the next push", || project.forge.model().file(&branch, "farewell.txt").is_some());
    project.forge.model().pull_mut(FIRST_PULL).is_approved = true;
    project.assert_merged(&run);
    assert_contains(&project.only_repair("repair_required"), "message");
    assert_contains(&project.world.agent.calls()[3].prompt, "Say goodbye too");
}
