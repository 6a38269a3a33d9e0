//! Cases from `tests/cases/graphs` that depend on the client's templates or on real processes.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;

use testkit::agent::{Call, opening};
use testkit::client::template;
use testkit::graph::executables;
use testkit::machine::project_file;
use testkit::wait::{Recorder, wait_until};
use testkit::{Turn, Value, World, assert_contains, json};

#[test]
fn the_template_single_worker() {
    check("run-template-single-worker");
}

#[test]
fn the_template_software_change() {
    check("run-template-software-change-repair");
}

#[test]
fn the_template_auto_research() {
    check("run-template-auto-research-two");
}

#[test]
fn a_race_cancels_the_loser() {
    check("run-par-any-cancels");
}

#[test]
fn a_map_item_that_ends_the_run_cancels_the_others() {
    check("run-map-terminal-item");
}

#[test]
fn map_items_run_at_once_and_keep_their_order() {
    check("run-map-input-order");
}

#[test]
fn a_node_times_out() {
    check("run-error-timeout");
}

#[test]
fn a_crash_gets_a_second_attempt() {
    check("run-error-second-attempt");
}

#[test]
fn a_node_instance_keeps_its_session() {
    check("run-session-node-instance");
}

fn check(name: &str) {
    let text = fs::read_to_string(project_file(&format!("tests/cases/graphs/{name}.json"))).unwrap();
    let case: Value = serde_json::from_str(&text).unwrap();
    let script = Script::new(&case["replies"]);
    let world = World::with_agent(move |call| script.turn(call));
    let (job, graph) = match case["template"].as_str() {
        Some(arguments) => (world.job().template(arguments), template(arguments)),
        None => (world.job().graph(case["graph"].clone()), case["graph"].clone()),
    };

    let run = job.input(case["input"].clone()).plan(case.get("runtime").cloned().unwrap_or(json!({}))).run();

    for field in ["status", "output", "reason"] {
        assert_eq!(run.result()[field], case["result"][field], "{}", run.result());
    }
    world.assert_no_process_of(&run);
    let calls = world.agent.calls();
    for node in executables(&graph).iter().map(|node| node["name"].as_str().unwrap()) {
        let executions: Vec<_> = calls.iter().filter(|call| call.model() == node && call.input().is_some()).collect();
        if let Some(expected) = case["inputs"].get(node).unwrap_or(&json!([])).as_array() {
            let (mut expected, mut inputs) =
                (expected.clone(), Vec::from_iter(executions.iter().flat_map(|call| call.input())));
            if name.starts_with("run-map") {
                expected.sort_by_key(Value::to_string);
                inputs.sort_by_key(Value::to_string);
            }
            assert_eq!(inputs, expected, "the inputs of {node}");
        }
        if let Some(expected) = case["resumed"].get(node) {
            assert_eq!(executions.iter().filter(|call| call.is_resumed).count(), *expected, "{node} resumed");
        }
    }
}

/// Plays a case's `replies`.
struct Script {
    unused: Mutex<HashMap<String, Vec<Value>>>,
    /// The node of each execution so far, and its reply.
    started: Recorder<(String, Value)>,
}

impl Script {
    fn new(replies: &Value) -> Self {
        Self { unused: Mutex::new(serde_json::from_value(replies.clone()).unwrap()), started: Recorder::default() }
    }

    fn turn(&self, call: &Call) -> Turn {
        let node = call.model();
        let reply = match call.input() {
            Some(input) => self.next_reply(node, &input),
            // A correction or a continuation fails as the execution did.
            None => self.replies_of(node).pop().unwrap(),
        };
        for (other, count) in reply["after"].as_object().into_iter().flatten() {
            wait_until(&format!("{other} to start"), || self.replies_of(other).len() as u64 >= count.as_u64().unwrap());
        }
        match (reply.get("response"), reply["text"].as_str(), reply.get("exit")) {
            (Some(response), ..) => Turn::answer(response.clone()),
            (_, Some(text), _) => Turn::text(text),
            (.., Some(status)) => Turn::events(&opening(call)).and_then(&format!("exit {status}")),
            _ => Turn::hang(),
        }
    }

    fn next_reply(&self, node: &str, input: &Value) -> Value {
        let mut unused = self.unused.lock().unwrap();
        let replies = unused.entry(node.to_owned()).or_default();
        let suitable = replies.iter().position(|reply| reply.get("for").is_none_or(|wanted| wanted == input));
        let reply = suitable.map_or(json!({"exit": 1}), |position| replies.remove(position));
        self.started.push((node.to_owned(), reply.clone()));
        reply
    }

    fn replies_of(&self, node: &str) -> Vec<Value> {
        self.started.all().into_iter().filter(|(name, _)| name == node).map(|(_, reply)| reply).collect()
    }
}

#[test]
fn a_pull_request_needs_a_source_on_a_forge() {
    let world = World::start();
    let delivery = json!({"nodes": {"deliver": {"kind": "git_delivery", "model": null}}});
    let request = world.job().template("software-change --delivery pull_request").plan(delivery).request();

    assert_contains(world.api().submit(&request).refused_with(400, "run.rejected"), "github.com");
}
