//! JSON-RPC's envelopes and errors.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use zeroshot_protocol::submission::InvalidSubmission;
use zeroshot_protocol::text::plain;

use crate::error::ServiceError;
use crate::web::ApiError;

pub enum Incoming {
    Request { id: Value, method: String, params: Value },
    Cancel { subscription: String },
    Ignored,
}

impl Incoming {
    pub fn parse(text: &str) -> Result<Self, Error> {
        let invalid = |message: &str| Error::new(-32600, None, message);
        let mut message: Value =
            serde_json::from_str(text).map_err(|error| Error::new(-32700, None, format!("not JSON: {error}")))?;
        let method = match message["method"].as_str() {
            Some(method) if message["jsonrpc"] == "2.0" => method.to_owned(),
            _ => return Err(invalid("a message is one JSON-RPC 2.0 object with a method")),
        };
        match (message["id"].take(), method.as_str()) {
            (id, _) if id.is_string() || id.is_i64() || id.is_u64() => {
                Ok(Self::Request { id, method, params: message["params"].take() })
            }
            (Value::Null, "subscription/cancel") => match message["params"]["subscriptionId"].as_str() {
                Some(subscription) => Ok(Self::Cancel { subscription: subscription.to_owned() }),
                None => Err(invalid("subscription/cancel needs a subscriptionId")),
            },
            (Value::Null, "$/cancelRequest") => Ok(Self::Ignored),
            _ => Err(invalid("a request needs an id that is a string or an integer")),
        }
    }
}

#[derive(Serialize)]
pub struct Error {
    code: i32,
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<Value>,
}

impl Error {
    pub fn new(code: i32, name: Option<&str>, message: impl ToString) -> Self {
        let message = plain(&message.to_string(), 1024).into_owned();
        Self { code, message, data: name.map(|name| json!({"code": name})) }
    }

    pub fn refused(name: &str, message: impl ToString) -> Self {
        Self::new(-32000, Some(name), message)
    }

    pub fn bad_params(message: impl ToString) -> Self {
        Self::new(-32602, Some("SCHEMA_VIOLATION"), message)
    }

    /// Later clients expect this one code when a run will not take a steer, a suspension or an answer.
    pub fn from_intervention(error: ServiceError) -> Self {
        match error {
            ServiceError::Conflict(_) | ServiceError::Refused(InvalidSubmission::Invalid(_)) => {
                Self::refused("invalid_request", error)
            }
            other => other.into(),
        }
    }

    pub fn with_details(mut self, details: Value) -> Self {
        self.data.get_or_insert_default()["details"] = details;
        self
    }

    pub fn reply(&self, id: &Value) -> String {
        json!({"jsonrpc": "2.0", "id": id, "error": self}).to_string()
    }
}

impl From<ServiceError> for Error {
    fn from(error: ServiceError) -> Self {
        let name = match error {
            ServiceError::Forbidden(_) | ServiceError::TooMany(_) => "FORBIDDEN",
            ServiceError::Refused(InvalidSubmission::Connections(_))
            | ServiceError::NoConnection(_)
            | ServiceError::NeedsToken { .. } => "CONNECTION_UNAVAILABLE",
            ServiceError::Refused(_) => "RUN_REJECTED",
            ServiceError::NotFound(_) => "NOT_FOUND",
            ServiceError::Conflict(_) => "RUN_CONFLICT",
            ServiceError::IdInUse(_) => "IDEMPOTENCY_REUSE",
            ServiceError::Unavailable(_) => "TARGET_UNAVAILABLE",
        };
        Self::refused(name, error)
    }
}

/// For the server's own faults only.
impl From<anyhow::Error> for Error {
    fn from(error: anyhow::Error) -> Self {
        tracing::error!("cannot answer a call: {error:#}");
        Self::new(-32603, Some("INTERNAL_ERROR"), format!("{error:#}"))
    }
}

impl From<Error> for ApiError {
    fn from(Error { message, data, .. }: Error) -> Self {
        let error = match data.as_ref().and_then(|data| data["code"].as_str()) {
            // Only with this code does the Python SDK raise its `RunNotFoundError`.
            Some("NOT_FOUND") => return Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message),
            Some("FORBIDDEN") => ServiceError::Forbidden(message),
            Some("CONNECTION_UNAVAILABLE") => ServiceError::NoConnection(message),
            Some("RUN_CONFLICT" | "IDEMPOTENCY_REUSE") => ServiceError::Conflict(message),
            Some("TARGET_UNAVAILABLE" | "INTERNAL_ERROR") => ServiceError::Unavailable(anyhow::anyhow!(message)),
            _ => ServiceError::invalid(message),
        };
        let details = data.and_then(|data| data.get("details").cloned()).map(Box::new);
        Self { details, ..error.into() }
    }
}

/// How a subscription's events are wrapped.
#[derive(Clone, Copy, PartialEq)]
pub enum Framing {
    JsonRpc,
    /// For a hosted target's HTTP routes: one JSON object on each line.
    Lines,
}

impl Framing {
    pub fn event(self, params: &impl Serialize) -> String {
        match self {
            Self::JsonRpc => wrap_json(r#"{"jsonrpc":"2.0","method":"event","params":"#, params, "}"),
            Self::Lines => wrap_json(r#"{"type":"event","event":"#, params, "}\n"),
        }
    }

    pub fn closed(self, params: &Value) -> String {
        match self {
            Self::JsonRpc => wrap_json(r#"{"jsonrpc":"2.0","method":"subscription/closed","params":"#, params, "}"),
            Self::Lines => wrap_json(r#"{"type":"closed","reason":"#, &params["reason"], "}\n"),
        }
    }
}

pub fn result_message(id: &Value, result: &impl Serialize) -> String {
    wrap_json(&format!(r#"{{"jsonrpc":"2.0","id":{id},"result":"#), result, "}")
}

fn wrap_json(before: &str, value: &impl Serialize, after: &str) -> String {
    [before, &serde_json::to_string(value).expect("replies have only string keys"), after].concat()
}

/// The queue of messages to a peer. It is bounded, so a peer that does not read blocks only its own calls.
#[derive(Clone)]
pub struct Outbox {
    sender: mpsc::Sender<Vec<String>>,
    pub framing: Framing,
}

impl Outbox {
    pub fn new(framing: Framing) -> (Self, mpsc::Receiver<Vec<String>>) {
        let (sender, receiver) = mpsc::channel(2);
        (Self { sender, framing }, receiver)
    }

    /// Returns when all queued messages have been written. The writer takes the empty batch only after that.
    pub async fn flush(&self) {
        self.send(Vec::new()).await;
        let _ = self.sender.reserve_many(self.sender.max_capacity()).await;
    }

    /// Ignores a closed queue, since the sending task is aborted when the peer has gone.
    pub async fn send(&self, messages: Vec<String>) {
        let _ = self.sender.send(messages).await;
    }
}
