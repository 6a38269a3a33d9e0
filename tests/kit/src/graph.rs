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
