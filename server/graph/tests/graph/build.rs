//! Short ways to spell a graph. Every group gets the same state.

use serde_json::{Value, json};
use zeroshot_graph::{Outcome, Program};

use crate::support::{admit, default_plan};

pub fn record<'a>(fields: impl IntoIterator<Item = (&'a str, Value)>) -> Value {
    let fields = fields.into_iter().map(|(name, ty)| (name, json!({"type": ty, "required": true})));
    json!({"kind": "record", "fields": Value::from_iter(fields)})
}

pub fn string() -> Value {
    json!({"kind": "string"})
}

pub fn state() -> Value {
    let array = |items| json!({"kind": "array", "items": items});
    record([("items", array(record([]))), ("results", array(string())), ("text", string())])
}

pub fn step(name: &str) -> Value {
    json!({
        "kind": "step", "name": name, "worker": format!("{name}@1"), "instructions": "Work.", "attempts": 1,
        "input": {"kind": "null"}, "output": {"kind": "null"}, "inputBindings": [], "writeBindings": [],
    })
}

/// A verifier with two attempts, whose signal `verdict` is `yes` or `no`.
pub fn verifier(name: &str) -> Value {
    let signals = json!({"verdict": ["no", "yes"]});
    with(step(name), json!({"kind": "verifier", "attempts": 2, "signals": signals, "diagnostic": {"kind": "null"}}))
}

pub fn verdict(label: &str) -> Outcome {
    Outcome::Answer(json!({"output": null, "signals": {"verdict": label}, "diagnostic": null}))
}

/// A step that writes its output `text` to the state.
pub fn writer(name: &str, target: &str) -> Value {
    let write = json!({"target": [target], "value": {"node": name, "channel": "out", "path": ["text"]}});
    with(step(name), json!({"output": record([("text", string())]), "writeBindings": [write]}))
}

/// A step whose input is the state's `text`.
pub fn reader(name: &str) -> Value {
    with(step(name), json!({"input": record([("text", string())]), "inputBindings": bind_text()}))
}

/// Succeeds with the state's `text`.
pub fn succeed(name: &str) -> Value {
    json!({"kind": "succeed", "name": name, "output": record([("text", string())]), "bindings": bind_text()})
}

fn bind_text() -> Value {
    json!([{"target": ["text"], "value": {"source": "state", "path": ["text"]}}])
}

pub fn fail(name: &str) -> Value {
    json!({"kind": "fail", "name": name, "reason": name})
}

fn group(kind: &str, name: &str, fields: Value) -> Value {
    with(json!({"kind": kind, "name": name, "state": state(), "promotedStatePaths": []}), fields)
}

pub fn seq(name: &str, children: impl IntoIterator<Item = Value>) -> Value {
    group("seq", name, Value::from_iter([("children", Value::from_iter(children))]))
}

pub fn choice(name: &str, routes: impl IntoIterator<Item = (Value, Value)>, otherwise: Value) -> Value {
    let branches = routes.into_iter().map(|(when, node)| Value::from_iter([("when", when), ("node", node)]));
    group("choice", name, Value::from_iter([("branches", branches.collect()), ("otherwise", otherwise)]))
}

pub fn par(name: &str, join: Value, branches: impl IntoIterator<Item = Value>) -> Value {
    group("par", name, Value::from_iter([("join", join), ("branches", Value::from_iter(branches))]))
}

pub fn join(kind: &str) -> Value {
    json!({"kind": kind})
}

pub fn repeat(name: &str, max_iterations: u64, body: Value) -> Value {
    group("loop", name, Value::from_iter([("maxIterations", max_iterations.into()), ("body", body)]))
}

/// A map over the state's `items`.
pub fn map(name: &str, max_items: u64, body: Value) -> Value {
    let over = json!({"source": "state", "path": ["items"]});
    group("map", name, Value::from_iter([("over", over), ("maxItems", max_items.into()), ("body", body)]))
}

pub fn promoting(path: &str, group: Value) -> Value {
    with(group, json!({"promotedStatePaths": [[path]]}))
}

pub fn errs(node: &str) -> Value {
    let labels = ["crash", "malformed", "refusal", "timeout"];
    json!({"kind": "in", "value": {"name": node, "source": "error"}, "labels": labels})
}

pub fn says(node: &str, label: &str) -> Value {
    json!({"kind": "in", "value": {"name": node, "source": "signal", "field": "verdict"}, "labels": [label]})
}

/// Turns an `in` guard into a `k_of_map`.
pub fn for_items(count: u64, guard: Value) -> Value {
    with(guard, json!({"kind": "k_of_map", "count": count}))
}

pub fn all(guards: impl IntoIterator<Item = Value>) -> Value {
    json!({"kind": "all", "guards": Value::from_iter(guards)})
}

pub fn any(guards: impl IntoIterator<Item = Value>) -> Value {
    with(all(guards), json!({"kind": "any"}))
}

pub fn not(guard: Value) -> Value {
    Value::from_iter([("kind", "not".into()), ("guard", guard)])
}

pub fn with(mut object: Value, mut fields: Value) -> Value {
    object.as_object_mut().unwrap().append(fields.as_object_mut().unwrap());
    object
}

/// A graph that runs these nodes and then succeeds.
pub fn graph(nodes: impl IntoIterator<Item = Value>) -> Value {
    let policy = json!({"policy": "policy.native-v2@1", "default": "deny"});
    let graph = json!({"profile": "openengine.graph.full/v1", "initialInput": state(), "policy": policy});
    with(graph, Value::from_iter([("root", seq("run", nodes.into_iter().chain([succeed("done")])))]))
}

pub fn input(items: usize, text: &str) -> Value {
    json!({"items": vec![json!({}); items], "results": [], "text": text})
}

pub fn program(nodes: impl IntoIterator<Item = Value>, input: &Value) -> Result<Program, String> {
    let graph = graph(nodes);
    admit(&graph, input, &default_plan(&graph))
}
