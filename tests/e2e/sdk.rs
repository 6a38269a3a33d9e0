//! The official Python SDK as a client. `sdk.py` has its side of each test.

use testkit::agent::{Call, closing, opening};
use testkit::graph::patched;
use testkit::machine::{project_file, tools};
use testkit::{Turn, World, json, quoted};

/// Does as its task says.
fn agent(call: &Call) -> Turn {
    let Some(input) = call.input() else { return Turn::agree() };
    match input["task"].as_str() {
        Some("Hang") => Turn::hang(),
        Some("Chat") => Turn::text(&"A \"long\" answer in prose. ".repeat(4000)),
        Some("Fail") => {
            let words = "\"".repeat(100_000) + "Out of credit";
            let result = patched(closing(call, &words, 1).remove(0), &json!({"is_error": true}));
            Turn::events(&[opening(call), vec![result]].concat())
        }
        _ => Turn::agree(),
    }
}

/// Runs a function of `sdk.py` against a direct target and a hosted one, each with one slot.
fn check(function: &str) {
    for is_hosted in [false, true] {
        let builder = World::with().agent(agent).flag("--max-runs", "1");
        let world = if is_hosted { builder.hosted().start() } else { builder.start() };
        let target = if is_hosted { "mine".to_owned() } else { world.server.origin() };
        let [wheels, script] = [tools().with_file_name("wheels"), project_file("tests/e2e/sdk.py")]
            .map(|path| quoted(&path.to_string_lossy()));
        let (url, revision) = (&world.repository.url, world.repository.head());

        let command = format!("PYTHONPATH={wheels} python3 -B {script} {function} {target} {url} {revision}");
        world.client.shell(&command, &world.repository.checkout).succeeded();
    }
}

#[test]
fn it_runs_a_task_and_reads_a_log_that_has_a_warning() {
    check("read_log");
}

#[test]
fn it_follows_lists_and_stops_runs_in_the_queue() {
    check("follow_queue");
}

#[test]
fn it_reads_a_failure_with_long_causes() {
    check("read_failure");
}

#[test]
fn it_submits_an_exact_request_once() {
    check("submit_exact");
}

#[test]
fn it_gets_its_own_errors_for_what_the_server_lacks() {
    check("get_errors");
}
