//! Graphs at the limits, and just past them. Each test has the 2 MiB of stack that a tokio worker has.

use serde_json::{Value, json};
use zeroshot_graph::{Ending, MAX_VALUE_BYTES, Outcome};

use crate::build::*;
use crate::support::{Run, admit, default_plan};

fn names(prefix: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |index| format!("{prefix}{index}"))
}

fn assert_admitted(nodes: impl IntoIterator<Item = Value>) {
    program(nodes, &input(0, "")).unwrap();
}

#[track_caller]
fn assert_refused(nodes: impl IntoIterator<Item = Value>, expected: &str) {
    let message = program(nodes, &input(0, "")).map(drop).unwrap_err();
    assert!(message.contains(expected), "{message}");
}

fn run_to_end(run: &mut Run, answer: &Value) {
    while let Some(&execution) = run.running.keys().next() {
        run.settle(execution, Outcome::Answer(answer.clone()));
    }
}

#[test]
fn a_graph_has_at_most_4096_nodes() {
    let steps = |count| names("w", count).map(|name| step(&name));

    assert_admitted(steps(4094));
    assert_refused(steps(4095), "the graph has 4097 nodes");
}

#[test]
fn a_graph_has_at_most_4096_guards() {
    let nodes = |count| [step("w"), choice("c", [(any(vec![errs("w"); count]), fail("f"))], step("x"))];

    assert_admitted(nodes(4095));
    assert_refused(nodes(4096), "the graph has 4097 guards");
}

#[test]
fn nodes_nest_64_deep() {
    let nest = |groups| {
        names("g", groups).zip([map, repeat].iter().cycle()).fold(step("w"), |body, (name, wrap)| wrap(&name, 1, body))
    };
    let mut run = Run::start(program([nest(62)], &input(1, "deep")).unwrap());
    run_to_end(&mut run, &Value::Null);

    assert_eq!(run.ending, Some(Ending::Succeeded { output: json!({"text": "deep"}) }));
    assert_refused([nest(63)], "node w: it is nested more than 64 nodes deep");
    assert_refused([nest(116)], "nested more than 64 nodes deep");
    assert_refused([nest(130)], "recursion limit exceeded");
}

#[test]
fn guards_and_types_nest_as_deep_as_json_does() {
    let guard = (0..118).fold(errs("w"), |guard, _| not(guard));
    let ty = (0..120).fold(string(), |items, _| json!({"kind": "array", "items": items}));

    assert_admitted([with(step("w"), json!({"output": ty})), choice("c", [(guard, fail("f"))], step("x"))]);
}

#[test]
fn a_choice_may_read_the_errors_of_any_number_of_nodes() {
    let steps = || names("w", 200).map(|name| step(&name));
    let some_error = || any(names("w", 200).map(|name| errs(&name)));
    let covered = [(some_error(), fail("f")), (not(some_error()), step("x"))];
    let shadowed = [(some_error(), fail("f")), (errs("w199"), fail("g"))];

    assert_admitted(steps().chain([choice("c", covered, Value::Null)]));
    assert_refused(steps().chain([choice("c", shadowed, step("x"))]), "no outcome leads to g");
}

#[test]
fn a_long_chain_of_checked_steps_is_analysed_to_its_end() {
    let check = |name: &str| {
        choice(&format!("{name}.c"), [(errs(name), fail(&format!("{name}.f")))], step(&format!("{name}.x")))
    };
    let chain = names("w", 300).flat_map(|name| [writer(&name, "text"), check(&name)]);

    assert_refused(chain.chain([fail("last")]), "node done: it can never run");
}

#[test]
fn counts_over_1024_items_are_exact() {
    let nodes = |noes| {
        let guard = all([for_items(600, says("v", "yes")), for_items(noes, says("v", "no")), for_items(24, errs("v"))]);
        [map("each", 1024, verifier("v")), choice("c", [(guard, fail("f"))], step("x"))]
    };

    assert_admitted(nodes(400));
    assert_refused(nodes(401), "no outcome leads to f");
}

#[test]
fn a_guard_that_is_too_hard_to_judge_is_admitted() {
    let nodes = |count: usize| {
        let controls: Vec<_> = names("w", count).map(|name| errs(&name)["value"].take()).collect();
        let half = json!({"kind": "k_of_n", "count": count / 2, "values": controls, "labels": ["crash"]});
        let choice = choice("c", [(all([half.clone(), not(half)]), fail("f"))], step("x"));
        names("w", count).map(|name| step(&name)).chain([choice])
    };

    assert_refused(nodes(8), "no outcome leads to f");
    assert_admitted(nodes(60));
}

#[test]
fn a_rejection_lists_its_first_problems() {
    let steps = names("w", 100).map(|name| with(step(&name), json!({"attempts": 2})));
    let message = program(steps, &input(0, "")).map(drop).unwrap_err();

    assert!(message.starts_with("node w0: a step has exactly 1 attempt; node w1: "), "{message}");
    assert!(message.ends_with("; node w19: a step has exactly 1 attempt; and more"), "{message}");
}

#[test]
fn a_run_takes_65536_executions_over_a_large_state() {
    let each = promoting("results", map("each", 1024, writer("w", "results")));
    let input = input(1024, &"x".repeat(3 << 20));
    let mut run = Run::start(program([repeat("rounds", 64, each)], &input).unwrap());

    run_to_end(&mut run, &json!({"text": "result"}));

    assert_eq!(run.executions().count(), 65_536);
    assert!(matches!(run.ending, Some(Ending::Succeeded { .. })));
}

#[test]
fn a_map_of_1024_items_writes_to_a_state_of_20000_fields() {
    let fields: Vec<_> = names("f", 20_000).collect();
    let mut graph = graph([promoting("results", map("each", 1024, writer("w", "results")))]);
    let mut input = input(1024, "");
    for field in &fields {
        graph["initialInput"]["fields"][field] = json!({"type": string(), "required": true});
        input[field] = json!("");
    }
    let mut run = Run::start(admit(&graph, &input, &default_plan(&graph)).unwrap());

    run_to_end(&mut run, &json!({"text": "result"}));

    assert!(matches!(run.ending, Some(Ending::Succeeded { .. })));
}

#[test]
fn the_output_has_at_most_4_mib() {
    let run = |bytes: usize| {
        let text = "x".repeat(bytes - r#"{"text":""}"#.len());
        Run::start(program([], &input(0, &text)).unwrap())
    };

    assert!(matches!(run(MAX_VALUE_BYTES).ending, Some(Ending::Succeeded { .. })));
    assert_eq!(run(MAX_VALUE_BYTES + 1).cause(), "the output of node done exceeds 4 MiB as JSON");
}

#[test]
fn the_inputs_that_start_together_have_at_most_256_mib() {
    let run = Run::start(program([map("each", 1024, reader("r"))], &input(1024, &"x".repeat(1 << 20))).unwrap());

    assert_eq!(run.cause(), "the inputs that start with that of r exceed 256 MiB in all");
}

#[test]
fn groups_that_multiply_without_starting_anything_are_stopped() {
    let idle = par("idle", join("any"), [fail("out")]);
    let maps = names("m", 3).fold(idle, |body, name| map(&name, 1024, body));

    let run = Run::start(program([maps], &input(1024, "")).unwrap());

    assert!(run.cause().ends_with("steps without waiting for any node"), "{}", run.cause());
}

#[test]
fn the_output_nests_at_most_120_levels_deep() {
    let run = |arrays: usize| {
        let ty = (0..arrays).fold(string(), |items, _| json!({"kind": "array", "items": items}));
        let value = (0..arrays).fold(json!(""), |item, _| json!([item]));
        // The output's own type leaves the depth out, but values are copied whole.
        let state = record([("deep", record([("items", ty)]))]);
        let binding = json!({"target": ["a", "b", "c", "deep"], "value": {"source": "state", "path": ["deep"]}});
        let output = ["deep", "c", "b", "a"].into_iter().fold(record([]), |inner, name| record([(name, inner)]));
        let done = with(succeed("done"), json!({"output": output, "bindings": [binding]}));
        let root = with(seq("run", [done]), json!({"state": state}));
        let graph = with(graph([]), json!({"initialInput": state, "root": root}));
        Run::start(admit(&graph, &json!({"deep": {"items": value}}), &default_plan(&graph)).unwrap())
    };

    assert!(matches!(run(115).ending, Some(Ending::Succeeded { .. })));
    assert_eq!(run(116).cause(), "the output of node done is nested more than 120 levels deep");
}
