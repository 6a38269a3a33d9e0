//! Malformed graphs and plans, and the paths that their messages name.

use serde_json::{Value, json};
use zeroshot_graph::{Binding, Graph, Lane, Provider, RuntimePlan, Size, Type};

use crate::build::*;
use crate::support::{default_plan, read};

fn changed(mut value: Value, pointer: &str, fields: Value) -> Value {
    let place = value.pointer_mut(pointer).unwrap();
    *place = with(place.take(), fields);
    value
}

#[track_caller]
fn assert_starts_with(message: &str, expected: &str) {
    assert!(message.starts_with(expected), "{message:?} does not start with {expected:?}");
}

#[test]
fn a_fault_in_a_graph_is_named_by_its_full_path() {
    let routes = [(all([not(says("v", "yes"))]), par("p", join("any"), [writer("w", "text")]))];
    let graph = graph([verifier("v"), choice("c", routes, Value::Null)]);
    read::<Graph>(&graph).unwrap();
    let guard = "/branches/0/when/guards/0/guard";
    let par = "/branches/0/node";
    let writer = "/branches/0/node/branches/0";
    let faults = [
        (guard, json!({"labels": []}), ".branches[0].when.guards[0].guard.labels: the list must not be empty"),
        (guard, json!({"labels": ["a", "a"]}), ".branches[0].when.guards[0].guard.labels: the label a is listed"),
        (guard, json!({"count": 1}), ".branches[0].when.guards[0].guard: field `count` does not belong here"),
        (par, json!({"join": {"kind": "quorum"}}), ".branches[0].node.join: missing field `count`"),
        (par, json!({"kind": "choice"}), ".branches[0].node: branches[0] of a choice must have `when`"),
        (writer, json!({"colour": 1}), ".branches[0].node.branches[0].colour: unknown field `colour`"),
        (writer, json!({"name": "a b"}), ".branches[0].node.branches[0].name: \"a b\" is not a name"),
        (writer, json!({"worker": "w@01"}), ".branches[0].node.branches[0].worker: \"w@01\" is not of the form"),
        (writer, json!({"attempts": 1.5}), ".branches[0].node.branches[0].attempts: 1.5 is not a whole number"),
        (writer, json!({"instructions": " \n"}), ".branches[0].node.branches[0].instructions: instructions must"),
        ("/state/fields/items/type/items", json!({"kind": "map"}), ".state.fields.items.type.items.kind: unknown"),
        ("", json!({"promotedStatePaths": [[]]}), ".promotedStatePaths[0]: a path has 1 to 64 fields"),
        ("", json!({"otherwise": fail("unhandled")}), ".otherwise.reason: the reason unhandled is reserved"),
    ];

    for (pointer, fields, expected) in faults {
        let faulty = changed(graph.clone(), &format!("/root/children/1{pointer}"), fields);
        assert_starts_with(&read::<Graph>(&faulty).unwrap_err(), &format!("root.children[1]{expected}"));
    }
}

#[test]
fn graphs_that_differ_only_in_spelling_are_equal() {
    let plain = graph([verifier("v")]);
    let respelled = json!({"attempts": 2.0, "timeoutMs": null, "signals": {"verdict": ["yes", "no"]}});

    assert_eq!(read::<Graph>(&changed(plain.clone(), "/root/children/0", respelled)), read(&plain));
}

#[test]
fn a_fault_in_a_plan_is_named_by_its_full_path() {
    let plan = default_plan(&graph([step("w")]));
    let many: Vec<_> = (0..65).map(|index| format!("V{index}")).collect();
    let faults = [
        ("", json!({"activeMemory": {"budgetBytes": 0}}), "activeMemory.budgetBytes: 0 is not from 1 to 16384"),
        ("", json!({"globalAgents": {"postmortem": {"on": 1}}}), "globalAgents.postmortem.on: unknown field"),
        ("/nodes/w", json!({"model": ""}), "nodes.w: `model` must have 1 to 2048 characters"),
        ("/nodes/w", json!({"effort": "most"}), "nodes.w.effort: unknown variant `most`"),
        ("/nodes/w", json!({"kind": "git_delivery"}), "nodes.w: field `model` does not belong here"),
        ("/nodes/w", json!({"lane": {"harness": "pi", "provider": "own"}}), "nodes.w.lane.provider: unknown variant"),
        ("/nodes/w", json!({"maxTokens": 0}), "nodes.w.maxTokens: 0 is not from 1 to 10000000"),
        ("/nodes/w", json!({"harnessConfig": {"env": {}}}), "nodes.w.harnessConfig.env: unknown field"),
        ("/nodes/w", json!({"harnessConfig": {"args": ["\0"]}}), "nodes.w: `harnessConfig.args` may hold no NUL"),
        ("/nodes/w", json!({"harnessConfig": {"args": ["-".repeat(1 << 16)]}}), "nodes.w: `harnessConfig` may take"),
        ("/nodes/w/connections", json!({"a": []}), "nodes.w.connections: the connection \"a\" names no"),
        ("/nodes/w/connections", json!({"a": ["1A"]}), "nodes.w.connections.a[0]: a variable's name"),
        ("/nodes/w/connections", json!({"a": ["OPENAI_API_KEY"]}), "nodes.w.connections: the variable OPENAI"),
        ("/nodes/w/connections", json!({"a": many}), "nodes.w.connections: at most 64 variables"),
    ];

    for (pointer, fields, expected) in faults {
        assert_starts_with(&read::<RuntimePlan>(&changed(plan.clone(), pointer, fields)).unwrap_err(), expected);
    }
}

#[test]
fn a_node_may_have_a_lane_of_its_own() {
    let plan = with(default_plan(&graph([step("a"), step("b")])), json!({"size": "tiny"}));
    let lane = json!({"lane": {"harness": "claude", "provider": "bedrock"}});
    let plan: RuntimePlan = read(&changed(plan, "/nodes/b", lane)).unwrap();
    let lane_of = |node| match &plan.nodes[node] {
        Binding::Agent(agent) => plan.lane_of(agent),
        other => panic!("{other:?}"),
    };

    assert_eq!(plan.size, Some(Size::known("small")));
    assert_eq!(lane_of("a"), &Lane { harness: "codex".parse().unwrap(), provider: Provider::OpenAi });
    assert_eq!(lane_of("b"), &Lane { harness: "claude".parse().unwrap(), provider: Provider::Bedrock });
}

#[test]
fn a_mismatch_says_where_and_what() {
    let mut item = record([("n", json!({"kind": "integer"}))]);
    item["fields"]["e"] = json!({"type": {"kind": "enum", "values": ["x", "y"]}, "required": false});
    let wire = record([("a", json!({"kind": "array", "items": item}))]);
    let ty: Type = read(&wire).unwrap();
    let check = |item| ty.check(&json!({"a": [{"n": 2.0}, item]})).map_err(|mismatch| mismatch.to_string());

    assert_eq!(json!(ty), wire);
    assert_eq!(check(json!({"n": -1, "e": "y"})), Ok(()));
    assert_eq!(check(json!({"n": 0.5})).unwrap_err(), "$.a[1].n must be an integer");
    assert_eq!(check(json!({"n": 1, "e": null})).unwrap_err(), "$.a[1].e must be one of x, y");
    assert_eq!(check(json!({})).unwrap_err(), "$.a[1] lacks the required field n");
    assert_eq!(check(json!({"n": 1, "m": 1})).unwrap_err(), "$.a[1] has the undeclared field m");
}
