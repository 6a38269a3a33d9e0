//! Reads a request's JSON so that an error names the field.

use serde::Deserialize;

use crate::text::abridge;

/// What `serde_json` allows; stated here for the message and the manual.
const MAX_DEPTH: usize = 128;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// Parses `text`, which is the part of a request that users know as `name`.
pub fn parse<'a, T: Deserialize<'a>>(name: &str, text: &'a str) -> Result<T, Invalid> {
    let mut reader = serde_json::Deserializer::from_str(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let path = match error.path().to_string().as_str() {
            "." | "?" => name.to_owned(),
            path => format!("{name}.{path}"),
        };
        describe(&path, error.inner())
    })?;
    reader.end().map_err(|error| describe(name, &error))?;
    Ok(value)
}

fn describe(path: &str, error: &serde_json::Error) -> Invalid {
    let path = abridge(path, 400);
    let whole = error.to_string();
    let problem = whole.rsplit_once(" at line ").map_or(whole.as_str(), |(problem, _)| problem);
    Invalid(match problem.rsplit_once(", expected ") {
        // A misplaced string may be a secret, so it is not repeated.
        Some((found, expected)) if found.starts_with("invalid type: string") => {
            format!("{path}: found a string, expected {expected}")
        }
        _ if problem == "recursion limit exceeded" => {
            format!("{path}: JSON may be nested at most {MAX_DEPTH} levels deep")
        }
        _ if error.is_data() => format!("{path}: {problem}"),
        _ => format!("{path} is not valid JSON: {whole}"),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn error_of(text: &str) -> String {
        parse::<BTreeMap<String, Vec<serde_json::Value>>>("body", text).unwrap_err().to_string()
    }

    #[test]
    fn names_the_field_without_repeating_its_value() {
        assert_eq!(error_of(r#"{"key": "sk-secret"}"#), "body.key: found a string, expected a sequence");
    }

    #[test]
    fn tells_depth_from_bad_syntax() {
        assert!(error_of(&format!("{{\"a\":{}", "[".repeat(200))).ends_with("at most 128 levels deep"));
        assert_eq!(error_of("{} x"), "body is not valid JSON: trailing characters at line 1 column 4");
    }
}
