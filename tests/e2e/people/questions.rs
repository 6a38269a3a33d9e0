//! Nodes that ask a person or wait for a time, as client 10.19 submits them.

use nix::sys::signal::Signal;
use testkit::graph::{group, patched, question, record, rooted_at, sequence, step};
use testkit::{Value, World, assert_contains, json};

fn nodes_run(world: &World) -> Vec<String> {
    world.agent.calls().iter().map(|call| call.model().to_owned()).collect()
}

#[test]
fn a_question_outlives_a_kill_and_is_answered_by_a_person() {
    let mut world = World::start();
    let run = world.job().asking("Ship <it>?", json!({})).start();
    let waiting = run.awaiting("question");
    assert_eq!(
        json!([waiting["question"]["text"], waiting["question"]["signals"]]),
        json!(["Ship <it>?", {"decision": ["no", "yes"]}])
    );
    world.restart(Signal::SIGKILL);
    assert_eq!(run.status()["activeExecutions"][0]["node"], "question");

    let incomplete = run.try_to("answer", json!({"signals": {"decision": "yes"}}));
    assert_contains(incomplete.refused_with(400, "request.invalid"), "count");
    assert_contains(
        run.try_to("answer", json!({"approve": true})).refused_with(409, "request.conflict"),
        "an answer to question",
    );
    let answer = json!({"signals": {"decision": "yes"}, "output": {"count": 3}});
    assert_eq!(run.act("answer", answer.clone())["waitingFor"], Value::Null);

    run.wait().succeeded();
    assert_eq!(nodes_run(&world), ["before", "after"]);
    run.act("answer", answer);
}

#[test]
fn a_question_expires_by_the_servers_own_timer_also_when_the_run_is_suspended() {
    let world = World::with().flag("--max-runs", "1").start();
    let run = world.job().asking("Anyone?", json!({"timeoutMs": 3000})).start();
    world.job().run().succeeded();

    let run = run.wait().failed_with("unanswered");

    assert_contains(run.cause(), "nobody answered in time");
    let late = run.try_to("answer", json!({"signals": {"decision": "yes"}, "output": {"count": 3}}));
    assert_contains(late.refused_with(409, "request.conflict"), "expired");
}

#[test]
fn a_wait_for_a_time_outlives_a_stop_and_needs_no_key() {
    let mut world = World::start();
    let state = record(&[("durationMs", json!({"kind": "integer"}), true)]);
    let wait = json!({
        "kind": "verifier", "name": "cool_down", "worker": "builtin.request.wait@1", "instructions": "Wait.",
        "input": state, "inputBindings": [{"target": ["durationMs"], "value": {"source": "state", "path": ["durationMs"]}}],
        "output": {"kind": "null"}, "signals": {"wait": ["elapsed"]},
        "diagnostic": record(&[("message", json!({"kind": "string"}), true)]), "writeBindings": [], "attempts": 1,
    });
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    let graph = patched(
        rooted_at(group("seq", "run", json!({"state": state, "children": [wait, done]}))),
        &json!({"initialInput": state}),
    );
    let run = world.job().graph(graph).input(json!({"durationMs": 3000})).without_secrets().start();
    run.wait_for_log("Waiting until");

    world.restart(Signal::SIGTERM);

    let run = run.wait().succeeded();
    let events = run.log_events();
    let time_of =
        |text: &str| events.iter().find(|it| it.to_string().contains(text)).unwrap()["timestamp"].as_u64().unwrap();
    assert!(time_of("The run's changes") - time_of("Waiting until") >= 2990);
    assert_eq!(nodes_run(&world), [""; 0]);
}

#[test]
fn a_request_that_the_server_cannot_serve_is_refused() {
    let world = World::start();
    let asking = |changes: Value| {
        let plain = json!({"instructions": "Ask.", "input": {"kind": "null", "fields": null}, "inputBindings": []});
        patched(patched(question(), &plain), &changes)
    };
    let beside = group("par", "both", json!({"branches": [step("work"), asking(json!({}))], "join": {"kind": "all"}}));
    let nested = json!({"output": {"fields": {"count": {"type": record(&[])}}}});
    for (node, expected) in [
        (beside, "may not be in a par or map"),
        (asking(nested), "booleans, numbers, strings and enums"),
        (asking(json!({"timeoutMs": 31 * 24 * 3_600_000_u64})), "at most 30 days"),
        (asking(json!({"worker": "builtin.request.wait@1"})), "dueAt"),
    ] {
        let request = world.job().graph(sequence(vec![node, step("last")])).request();
        assert_contains(world.api().submit(&request).refused_with(400, "run.rejected"), expected);
    }
}
