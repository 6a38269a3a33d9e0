//! Small graphs, written briefly. Their state is empty; `tests/cases/graphs` covers the language.

use serde_json::{Map, Value, json};

/// A record type from `(name, type, is required)`.
pub fn record(fields: &[(&str, Value, bool)]) -> Value {
    let fields: Map<_, _> = fields
        .iter()
        .map(|(name, kind, required)| (name.to_string(), json!({"type": kind, "required": required})))
        .collect();
    json!({"kind": "record", "fields": fields})
}

/// A step with no input and no output.
pub fn step(name: &str) -> Value {
    json!({
        "kind": "step", "name": name, "worker": format!("test.{name}@1"), "instructions": format!("Be {name}."),
        "input": {"kind": "null"}, "output": {"kind": "null"},
        "inputBindings": [], "writeBindings": [], "attempts": 1,
    })
}

/// A graph that runs `steps` in order. An error in the last fails the run, with the error as its reason.
pub fn sequence(mut steps: Vec<Value>) -> Value {
    let last = steps.last().expect("a step")["name"].clone();
    let branches = ["crash", "malformed", "refusal", "timeout"].map(|error| {
        json!({
            "when": {"kind": "in", "value": {"name": last, "source": "error"}, "labels": [error]},
            "node": {"kind": "fail", "name": error, "reason": error},
        })
    });
    steps.push(json!({
        "kind": "choice", "name": "outcome", "state": record(&[]), "promotedStatePaths": [],
        "branches": branches,
        "otherwise": {"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []},
    }));
    rooted_at(group("seq", "run", json!({"children": steps})))
}

/// A `seq`, `par`, `loop` or `map`, with the `fields` of its kind.
pub fn group(kind: &str, name: &str, fields: Value) -> Value {
    patched(json!({"kind": kind, "name": name, "state": record(&[]), "promotedStatePaths": []}), &fields)
}

/// A graph whose input is an empty record.
pub fn rooted_at(root: Value) -> Value {
    json!({
        "profile": "openengine.graph.full/v1", "initialInput": record(&[]),
        "policy": {"policy": "policy.native-v2@1", "default": "deny"}, "root": root,
    })
}

/// The steps and verifiers of a graph.
pub fn executables(value: &Value) -> Vec<&Value> {
    match value {
        Value::Object(_) if value["kind"] == "step" || value["kind"] == "verifier" => vec![value],
        Value::Object(fields) => fields.values().flat_map(executables).collect(),
        Value::Array(items) => items.iter().flat_map(executables).collect(),
        _ => vec![],
    }
}

/// `value` under a JSON merge patch: objects merge, `null` removes, anything else replaces.
pub fn patched(value: Value, patch: &Value) -> Value {
    let Value::Object(changes) = patch else { return patch.clone() };
    let mut fields = if let Value::Object(fields) = value { fields } else { Map::new() };
    for (name, change) in changes {
        let old = fields.remove(name).unwrap_or_default();
        if !change.is_null() {
            fields.insert(name.clone(), patched(old, change));
        }
    }
    Value::Object(fields)
}

/// The node `question`, which asks the state's `text` for a `decision`, a `count` and perhaps a `remark`.
pub fn question() -> Value {
    let output = record(&[("count", json!({"kind": "integer"}), true), ("remark", json!({"kind": "string"}), false)]);
    let text = json!({"target": ["text"], "value": {"source": "state", "path": ["text"]}});
    json!({
        "kind": "verifier", "name": "question", "worker": "builtin.request.ask@1",
        "input": record(&[("text", json!({"kind": "string"}), true)]), "inputBindings": [text],
        "output": output, "signals": {"decision": ["no", "yes"]},
        "diagnostic": record(&[("message", json!({"kind": "string"}), true)]), "writeBindings": [], "attempts": 1,
    })
}

/// The step `before`, then `question`, and after a yes the step `after`. A no fails the run as `declined`, and an error
/// as `unanswered`. Its input is `{text}`.
pub fn asking(question: Value) -> Value {
    let state = record(&[("text", json!({"kind": "string"}), true)]);
    let fail =
        |when: Value, reason: &str| json!({"when": when, "node": {"kind": "fail", "name": reason, "reason": reason}});
    let error = json!({"kind": "in", "value": {"name": "question", "source": "error"}, "labels": ["crash", "malformed", "refusal", "timeout"]});
    let no =
        json!({"kind": "in", "value": {"name": "question", "source": "signal", "field": "decision"}, "labels": ["no"]});
    let done = json!({"kind": "succeed", "name": "done", "output": {"kind": "null"}, "bindings": []});
    let go_on = group("seq", "go_on", json!({"state": state, "children": [step("after"), done]}));
    let branches = [fail(error, "unanswered"), fail(no, "declined")];
    let outcome = group("choice", "outcome", json!({"state": state, "branches": branches, "otherwise": go_on}));
    let root = group("seq", "run", json!({"state": state, "children": [step("before"), question, outcome]}));
    patched(rooted_at(root), &json!({"initialInput": state}))
}
