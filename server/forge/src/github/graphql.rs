//! GitHub's GraphQL envelope, which reports failure with the status 200.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::http::Reply;
use crate::{Error, Result};

#[derive(Deserialize)]
pub struct Nodes<T> {
    pub nodes: Vec<T>,
}

#[derive(Deserialize)]
struct Envelope {
    #[serde(default)]
    data: Value,
    errors: Option<Vec<Problem>>,
}

#[derive(Deserialize)]
struct Problem {
    #[serde(rename = "type")]
    kind: Option<String>,
    message: String,
}

/// The part of the answer's data at a JSON pointer. Data that comes with an error has holes, and is not used.
pub fn data<T: DeserializeOwned>(reply: &Reply, pointer: &str) -> Result<T> {
    let envelope: Envelope = reply.json()?;
    let Some(problem) = envelope.errors.iter().flatten().next() else {
        let part = envelope.data.pointer(pointer).unwrap_or(&Value::Null);
        return T::deserialize(part).map_err(|error| reply.unreadable(&error));
    };
    let says = |words| problem.message.contains(words);
    Err(match problem.kind.as_deref() {
        Some("RATE_LIMITED" | "RATE_LIMIT") => reply.rate_limited(),
        Some("FORBIDDEN" | "INSUFFICIENT_SCOPES") => Error::Denied(reply.complaint()),
        Some("INTERNAL" | "SERVICE_UNAVAILABLE" | "STALE_DATA") => Error::passing(reply.complaint()),
        // A fault or timeout at GitHub, and a branch that moved during a merge, have no type of their own.
        _ if says("Something went wrong") || says("in time") || says("branch was modified") => {
            Error::passing(reply.complaint())
        }
        _ => Error::Refused(reply.complaint()),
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
        assert!(matches!(answer("RATE_LIMITED", "Slow down"), Error::Passing { retry_after: Some(_), .. }));
        assert!(matches!(answer("FORBIDDEN", "Not yours"), Error::Denied(words) if words.ends_with("Not yours")));
        assert!(matches!(answer("UNPROCESSABLE", "Base branch was modified."), Error::Passing { .. }));
        assert!(matches!(answer("UNPROCESSABLE", "Pull Request is not mergeable"), Error::Refused(_)));
        assert_eq!(data::<u64>(&Reply::example(200, &[], r#"{"data":{"n":1}}"#), "/n").unwrap(), 1);
    }
}
