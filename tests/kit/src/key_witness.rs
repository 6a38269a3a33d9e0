//! Tells which key a run has. An agent has only a token, so this asks the run's proxy, and stands in for OpenAI.

use std::net::SocketAddr;

use axum::http::StatusCode;
use axum::response::IntoResponse;

use super::agent::Call;
use super::api::Api;
use super::proxy::Tunnel;
use super::service::{LOOPBACK, Service, header};
use super::tls::Authority;
use super::wait::Recorder;

pub struct KeyWitness {
    keys: Recorder<String>,
    front: Tunnel,
    _provider: Service,
}

impl KeyWitness {
    pub fn start(authority: &Authority) -> Self {
        let keys = Recorder::default();
        let record = keys.clone();
        let provider = Service::http(LOOPBACK, move |request| {
            record.push(header(&request, "authorization").trim_start_matches("Bearer ").to_owned());
            StatusCode::NO_CONTENT.into_response()
        });
        let front = Tunnel::with_tls(authority, LOOPBACK);
        front.forward_to(provider.address);
        Self { keys, front, _provider: provider }
    }

    pub fn address(&self) -> SocketAddr {
        self.front.address()
    }

    pub fn last_key(&self) -> String {
        self.keys.all().pop().expect("an agent has run")
    }
}

/// Makes a request with the token of a Codex that is running.
pub fn use_token_of(call: &Call) {
    let url = call.args.iter().find_map(|arg| arg.split_once("base_url=\"http://")).expect("the proxy's URL").1;
    let proxy = Api(url.split('/').next().unwrap().parse().unwrap());
    assert_eq!(proxy.get("/v1/models").bearer(&call.env["OPENAI_API_KEY"]).send().status, 204);
}
