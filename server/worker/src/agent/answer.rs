//! The answer that a node expects: its JSON Schema for the CLI, and our own check of what comes back.

use serde_json::{Map, Value, json};
use zeroshot_agents::SchemaDialect;
use zeroshot_graph::{Contract, Field, MAX_VALUE_BYTES, Type};
use zeroshot_protocol::text::abridge;

use super::events;
use crate::output::Redactor;

/// In the strict dialect `null` stands for an absent field, so a field whose value is `null` needs another word.
const ABSENT: &str = "__zeroshot_omitted_optional_null__";

pub struct Expected {
    response: Type,
    schema: String,
}

impl Expected {
    pub fn new(contract: &Contract, dialect: SchemaDialect) -> Self {
        let response = contract.response_type();
        // Providers want an object at the top, whatever the node's type.
        let schema = object([("response", schema_of(&response, dialect), true)]).to_string();
        Self { response, schema }
    }

    pub fn schema(&self) -> &str {
        &self.schema
    }

    /// Returns the answer in `text`, masked and checked, or else what is wrong with it.
    pub fn read(&self, text: &str, redactor: &Redactor) -> Result<Value, String> {
        if text.len() > MAX_VALUE_BYTES {
            return Err(format!("the answer is {} bytes long, and the limit is {MAX_VALUE_BYTES}", text.len()));
        }
        let envelope = events::parse(text).map_err(|error| match text.trim() {
            "" => "the answer is empty".to_owned(),
            text => format!("the answer is not bare JSON ({error}): {}", abridge(&redactor.mask(text), 300)),
        })?;
        let mut response = match envelope {
            Value::Object(mut fields) if fields.len() == 1 => fields.remove("response"),
            _ => None,
        }
        .ok_or("the answer is not an object with the single field \"response\"")?;
        normalize(&mut response, &self.response, redactor);
        self.response.check(&response).map_err(|mismatch| format!("the response does not fit its type: {mismatch}"))?;
        // A mask can be longer than its secret, and a number longer than the agent wrote it.
        match response.to_string().len() {
            ..=MAX_VALUE_BYTES => Ok(response),
            bytes => Err(format!("the answer takes {bytes} bytes once stored, and the limit is {MAX_VALUE_BYTES}")),
        }
    }
}

fn schema_of(ty: &Type, dialect: SchemaDialect) -> Value {
    match ty {
        Type::Null => json!({"type": "null"}),
        Type::Boolean => json!({"type": "boolean"}),
        Type::Integer => json!({"type": "integer"}),
        Type::Number => json!({"type": "number"}),
        Type::String => json!({"type": "string"}),
        Type::Enum { values } => json!({"type": "string", "enum": values}),
        Type::Array { items } => json!({"type": "array", "items": schema_of(items, dialect)}),
        Type::Record { fields } => object(fields.iter().map(|(name, Field { ty, required })| {
            let schema = schema_of(ty, dialect);
            match ty {
                _ if *required || dialect == SchemaDialect::Plain => (name.as_str(), schema, *required),
                Type::Null => (name.as_str(), json!({"anyOf": [schema, {"type": "string", "enum": [ABSENT]}]}), true),
                _ => (name.as_str(), json!({"anyOf": [schema, {"type": "null"}]}), true),
            }
        })),
    }
}

fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Value, bool)>) -> Value {
    let mut properties = Map::new();
    let mut required = Vec::new();
    for (name, schema, is_required) in fields {
        properties.insert(name.to_owned(), schema);
        if is_required {
            required.push(name);
        }
    }
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// Removes the optional fields that are spelled as absent, and masks secrets in free text.
fn normalize(value: &mut Value, ty: &Type, redactor: &Redactor) {
    match (value, ty) {
        (Value::String(text), Type::String) => *text = redactor.mask(text),
        (Value::Array(values), Type::Array { items }) => {
            for value in values {
                normalize(value, items, redactor);
            }
        }
        (Value::Object(values), Type::Record { fields }) => {
            // The error for an undeclared field escapes and shortens its name, after which the redactor would miss it.
            let masked = |name: String| if fields.contains_key(name.as_str()) { name } else { redactor.mask(&name) };
            *values = std::mem::take(values).into_iter().map(|(name, value)| (masked(name), value)).collect();
            for (name, Field { ty, required }) in fields {
                let Some(value) = values.get_mut(name.as_str()) else { continue };
                let is_absent = if *ty == Type::Null { *value == ABSENT } else { value.is_null() };
                if is_absent && !required {
                    values.remove(name.as_str());
                } else {
                    normalize(value, ty, redactor);
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expected(dialect: SchemaDialect) -> Expected {
        let output = json!({"kind": "record", "fields": {
            "note": {"type": {"kind": "string"}, "required": false},
            "mark": {"type": {"kind": "null"}, "required": false},
        }});
        Expected::new(&Contract::Step { output: serde_json::from_value(output).unwrap() }, dialect)
    }

    fn read(text: &str) -> Result<Value, String> {
        expected(SchemaDialect::Strict).read(text, &Redactor::new(["sk-secret"]).unwrap())
    }

    #[test]
    fn only_the_strict_dialect_requires_optional_fields() {
        let response = |dialect| events::parse(expected(dialect).schema()).unwrap()["properties"]["response"].take();
        assert_eq!(response(SchemaDialect::Plain)["required"], json!([]));
        assert_eq!(response(SchemaDialect::Strict)["required"], json!(["mark", "note"]));
        assert_eq!(response(SchemaDialect::Strict)["properties"]["note"]["anyOf"][1], json!({"type": "null"}));
    }

    #[test]
    fn null_means_absent_unless_it_is_the_value() {
        assert_eq!(read(r#"{"response": {"note": null, "mark": null}}"#), Ok(json!({"mark": null})));
        assert_eq!(read(&json!({"response": {"mark": ABSENT}}).to_string()), Ok(json!({})));
    }

    #[test]
    fn a_secret_in_an_answer_is_masked() {
        assert_eq!(read(r#"{"response": {"note": "use sk-secret"}}"#), Ok(json!({"note": "use [REDACTED]"})));
    }

    #[test]
    fn a_secret_that_names_a_field_is_masked_in_the_error() {
        let secret = "sk-long".repeat(30);
        let text = json!({"response": {&secret: 1}}).to_string();
        let problem = expected(SchemaDialect::Plain).read(&text, &Redactor::new([secret.as_str()]).unwrap());
        assert!(problem.unwrap_err().ends_with("has the undeclared field [REDACTED]"));
    }

    #[test]
    fn an_answer_must_still_fit_once_it_is_masked() {
        let text = json!({"response": {"note": "sk-secret ".repeat(MAX_VALUE_BYTES / 10 - 10)}}).to_string();
        assert!(read(&text).is_err_and(|problem| problem.contains("once stored")));
    }

    #[test]
    fn says_what_is_wrong() {
        for (text, problem) in [
            ("", "empty"),
            ("```json\n{}\n```", "not bare JSON"),
            (r#"{"response": {}, "more": 1}"#, "single field"),
            (r#"{"response": {"note": 1}}"#, "$.note"),
        ] {
            assert!(read(text).unwrap_err().contains(problem), "{text}");
        }
    }
}
