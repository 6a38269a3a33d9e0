//! GitHub's GraphQL envelope, which reports failure with the status 200.

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use crate::http::Reply;
use crate::{Error, Result};

/// Fields that a delivery or a task can do without. GitHub refuses some of them to a token or a plan, such as the
/// rules of a private repository on the free plan, or an issue in another repository.
const OPTIONAL_FIELDS: [&str; 5] = ["annotations", "baseRef", "closingIssuesReferences", "object", "reviewRequests"];

#[derive(Deserialize)]
#[serde(bound = "T: Deserialize<'de>")]
pub struct Nodes<T> {
    #[serde(default, deserialize_with = "without_nulls")]
    pub nodes: Vec<T>,
}

/// Any list may be null, and so may each item that the token cannot see.
fn without_nulls<'de, D: Deserializer<'de>, T: Deserialize<'de>>(list: D) -> std::result::Result<Vec<T>, D::Error> {
    let items = Option::<Vec<Option<T>>>::deserialize(list)?;
    Ok(items.into_iter().flatten().flatten().collect())
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(default)]
    data: Value,
    errors: Option<Vec<QueryError>>,
}

#[derive(Deserialize)]
struct QueryError {
    #[serde(rename = "type")]
    kind: Option<String>,
    message: String,
    path: Option<Vec<Value>>,
}

impl QueryError {
    fn is_in_optional_field(&self) -> bool {
        self.path.iter().flatten().filter_map(Value::as_str).any(|field| OPTIONAL_FIELDS.contains(&field))
    }
}

/// The part of the answer's data at a JSON pointer. Data that comes with errors is incomplete, and is used only if
/// all the errors are in optional fields.
pub fn data<T: DeserializeOwned>(reply: &Reply, pointer: &str) -> Result<T> {
    let envelope: Envelope = reply.json()?;
    let Some(error) = envelope.errors.iter().flatten().find(|error| !error.is_in_optional_field()) else {
        let part = envelope.data.pointer(pointer).unwrap_or(&Value::Null);
        return T::deserialize(part).map_err(|error| reply.unreadable(&error));
    };
    let mentions = |text| error.message.contains(text);
    Err(match error.kind.as_deref() {
        Some("RATE_LIMITED" | "RATE_LIMIT") => reply.rate_limited(),
        Some("FORBIDDEN" | "INSUFFICIENT_SCOPES") => Error::Denied(reply.error_message()),
        Some("INTERNAL" | "SERVICE_UNAVAILABLE") => Error::transient(reply.error_message()),
        Some("STALE_DATA") => Error::outdated(reply.error_message()),
        // GitHub gives these errors no type, so only their messages identify them.
        _ if mentions("branch was modified") => Error::outdated(reply.error_message()),
        _ if mentions("Something went wrong") || mentions("in time") || mentions("already in progress") => {
            Error::transient(reply.error_message())
        }
        _ => Error::Refused(reply.error_message()),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_error_outweighs_the_data_beside_it() {
        let answer = |kind: &str, message: &str| {
            let body = json!({"data": {"n": 1}, "errors": [{"type": kind, "message": message}]});
            data::<u64>(&Reply::example(200, &[], &body.to_string()), "/n").unwrap_err()
        };
        assert!(matches!(answer("RATE_LIMITED", "Slow down"), Error::Transient { retry_after: Some(_), .. }));
        assert!(matches!(answer("FORBIDDEN", "Not yours"), Error::Denied(text) if text.ends_with("Not yours")));
        assert!(matches!(answer("UNPROCESSABLE", "Base branch was modified."), Error::Transient { .. }));
        assert!(matches!(answer("UNPROCESSABLE", "Pull Request is not mergeable"), Error::Refused(_)));
        assert_eq!(data::<u64>(&Reply::example(200, &[], r#"{"data":{"n":1}}"#), "/n").unwrap(), 1);
    }

    #[test]
    fn only_an_optional_field_may_have_an_error() {
        let answer = |paths: &[&[&str]]| {
            let errors = paths.iter().map(|path| json!({"type": "FORBIDDEN", "message": "No", "path": path}));
            let body = json!({"data": {"nodes": [null, 1]}, "errors": Vec::from_iter(errors)});
            data::<Nodes<u64>>(&Reply::example(200, &[], &body.to_string()), "").map(|list| list.nodes).ok()
        };
        assert_eq!(answer(&[&["pullRequest", "baseRef", "rules"]]), Some(vec![1]));
        assert_eq!(answer(&[&["pullRequest", "baseRef"], &["pullRequest", "commits"]]), None);
    }
}
