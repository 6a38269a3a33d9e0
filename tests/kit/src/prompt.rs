//! Reading prompts and answering them, for the stand-in agent and the scripted model alike.

use serde_json::{Deserializer, Value, json};

/// The node's input; `None` in a prompt that only corrects or continues a turn.
pub fn input_of(prompt: &str) -> Option<Value> {
    json_after("Input JSON:\n", prompt)
}

/// The answer's schema, for a CLI that is given it only in the prompt.
pub fn schema_in(prompt: &str) -> Option<Value> {
    json_after("not the schema itself:\n", prompt)
}

fn json_after(marker: &str, prompt: &str) -> Option<Value> {
    let (_, rest) = prompt.split_once(marker)?;
    Deserializer::from_str(rest).into_iter().next()?.ok()
}

/// The simplest response that fits an answer's schema. A review is accepted.
pub fn simplest_response(schema: &Value) -> Value {
    simplest(&schema["properties"]["response"])
}

/// A reviewer's response in the template `software-change`.
pub fn review(verdict: &str, message: &str) -> Value {
    json!({"output": null, "signals": {"verdict": verdict}, "diagnostic": {"message": message}})
}

fn simplest(schema: &Value) -> Value {
    if let Some(choices) = schema["anyOf"].as_array() {
        return simplest(&choices[0]);
    }
    if let Some(labels) = schema["enum"].as_array() {
        return labels.iter().find(|label| *label == "accepted").unwrap_or(&labels[0]).clone();
    }
    match schema["type"].as_str() {
        Some("object") => {
            let fields = schema["properties"].as_object().into_iter().flatten();
            Value::Object(fields.map(|(name, field)| (name.clone(), simplest(field))).collect())
        }
        Some("array") => json!([]),
        Some("string") => json!("ok"),
        Some("integer" | "number") => json!(1),
        Some("boolean") => json!(true),
        _ => Value::Null,
    }
}
