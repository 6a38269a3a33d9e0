//! Stands in for a release of the client that cannot be had here. It follows published material, by hand.

use serde_json::{Value, json};
use uuid::Uuid;

use super::api::{Answer, Request, SESSION, SUBMIT};
use super::job::OPENAI_KEY;
use super::rpc::Rpc;
use super::run::Run;
use super::world::World;

pub const DIALECT_A: &str = "16.2.0";
pub const DIALECT_B: &str = "17.1.1";
pub const DIALECT_D: &str = "18.3.3";

#[derive(Clone, Copy)]
pub struct LaterClient<'a> {
    world: &'a World,
    version: &'a str,
}

impl World {
    pub fn later_client<'a>(&'a self, version: &'a str) -> LaterClient<'a> {
        LaterClient { world: self, version }
    }
}

impl LaterClient<'_> {
    pub fn get(self, path: &str) -> Answer {
        self.send(self.world.api().get(path))
    }

    pub fn post(self, path: &str, body: &Value) -> Answer {
        self.send(self.world.api().post(path, body))
    }

    fn send(self, request: Request) -> Answer {
        let key = self.world.client.api_key.as_deref().unwrap_or_default();
        request.header("User-Agent", &format!("zeroshot/{}", self.version)).bearer(key).send()
    }

    /// The run, as client 10.19 then sees it.
    #[track_caller]
    pub fn submit(self, request: &Value) -> Run {
        self.world.client.run_with_id(&self.post(SUBMIT, request).accepted())
    }

    /// On a new socket, at the address that its session gives.
    #[track_caller]
    pub fn socket(self, run: Option<&str>) -> Rpc {
        let session = self.post(SESSION, &json!({"runId": run})).body;
        let address = self.world.server.address;
        let path = session["endpoint"].as_str().unwrap().strip_prefix(&format!("ws://{address}")).unwrap();
        Rpc::open_with(address, path, session["bearerToken"].as_str().unwrap_or_default())
    }

    #[track_caller]
    pub fn call(self, method: &str, params: Value) -> Result<Value, Value> {
        self.socket(params["runId"].as_str()).call(method, params)
    }

    /// Up to the subscription's end.
    #[track_caller]
    pub fn events(self, method: &str, params: Value) -> Vec<Value> {
        let mut socket = self.socket(params["runId"].as_str());
        socket.call(method, params).expect("the subscription is accepted");
        socket.events().collect()
    }

    /// The parameters of `run/resume` for an attempt, and the successor that they name.
    pub fn resume_of(self, chain: &Run, attempt: &Run) -> (Value, Run) {
        let successor = self.world.client.run_with_id(&Uuid::now_v7().to_string());
        let mut params = match self.version {
            DIALECT_D => json!({"runId": chain.id, "partId": attempt.id, "successorPartId": successor.id}),
            _ => json!({"runId": attempt.id, "successorRunId": successor.id}),
        };
        params["connections"] = json!({"openai": {"OPENAI_API_KEY": OPENAI_KEY}});
        (params, successor)
    }
}
