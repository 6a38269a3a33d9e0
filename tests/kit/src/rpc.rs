//! JSON-RPC by hand, over one WebSocket.

use std::net::SocketAddr;
use std::time::Instant;

use serde_json::{Value, json};
use tungstenite::{ClientRequestBuilder, Message, WebSocket};
use uuid::Uuid;

use super::api::{Connection, SOCKET};
use super::job::OPENAI_KEY;
use super::wait::wait_timeout;

pub struct Rpc {
    pub socket: WebSocket<Connection>,
    last_id: u64,
}

impl Rpc {
    pub fn open(address: SocketAddr) -> Self {
        Self::open_with(address, SOCKET, "")
    }

    /// A direct target takes no notice of the token.
    pub fn open_with(address: SocketAddr, path: &str, token: &str) -> Self {
        let request = ClientRequestBuilder::new(format!("ws://{address}{path}").parse().unwrap());
        let request = request.with_header("Authorization", format!("Bearer {token}"));
        let (socket, _) = tungstenite::client(request, Connection::open(address)).unwrap();
        Self { socket, last_id: 0 }
    }

    pub fn send(&mut self, text: impl ToString) {
        self.socket.send(Message::text(text.to_string())).unwrap();
    }

    #[track_caller]
    pub fn receive(&mut self) -> Value {
        // Pings would keep the socket's own timeout from ever passing.
        let start = Instant::now();
        while start.elapsed() < wait_timeout() {
            if let Message::Text(text) = self.socket.read().expect("a message") {
                return serde_json::from_str(&text).expect("JSON");
            }
        }
        panic!("gave up waiting for a message");
    }

    /// Sends a request and returns its ID.
    pub fn request(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        self.send(json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params}));
        self.last_id
    }

    /// The `result` or the `error`. It must be the next message: the client loses an event that comes first.
    #[track_caller]
    pub fn call(&mut self, method: &str, params: Value) -> Result<Value, Value> {
        let id = self.request(method, params);
        let mut answer = self.receive();
        assert_eq!(answer["id"], id, "expected the answer to {method}, got {answer}");
        answer.get_mut("result").map(Value::take).ok_or_else(|| answer["error"].take())
    }

    /// The subscription's next event; `None` when it closes as `done`.
    #[track_caller]
    pub fn next_event(&mut self) -> Option<Value> {
        let mut message = self.receive();
        if message["method"] == "event" {
            return Some(message["params"].take());
        }
        let closed = message["method"] == "subscription/closed" && message["params"]["reason"] == "done";
        assert!(closed, "expected an event or the end, got {message}");
        None
    }

    /// The subscription's events, up to its end.
    pub fn events(&mut self) -> impl Iterator<Item = Value> {
        std::iter::from_fn(|| self.next_event())
    }

    /// The events that arrived before the server died.
    pub fn remaining_events(&mut self) -> impl Iterator<Item = Value> {
        std::iter::from_fn(|| self.socket.read().ok())
            .filter_map(|message| serde_json::from_slice::<Value>(&message.into_data()).ok())
            .filter(|message| message["method"] == "event")
            .map(|mut message| message["params"].take())
    }
}

/// The parameters of `run/resume`, with a new successor's ID and the OpenAI key.
pub fn resume_request(run_id: &str, checkpoint_id: Option<&str>) -> Value {
    let mut request = json!({
        "runId": run_id, "successorRunId": Uuid::now_v7().to_string(),
        "connections": {"openai": {"OPENAI_API_KEY": OPENAI_KEY}},
    });
    if let Some(id) = checkpoint_id {
        request["from"] = json!({"kind": "checkpoint", "checkpointId": id});
    }
    request
}

/// The message of an answer that must be the error `code`.
#[track_caller]
pub fn refusal(answer: Result<Value, Value>, code: &str) -> String {
    let error = answer.expect_err("a refusal");
    assert_eq!(error["data"]["code"], code, "{error}");
    error["message"].as_str().expect("a message").to_owned()
}
