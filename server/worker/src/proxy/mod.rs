//! The model proxy. An agent gets a loopback address and a token for one execution, and never the key.
//!
//! An `exchange` swaps the key in and passes the bytes on as they come. The `meter` reads the usage on the side. At a
//! budget or a provider's limit the `gate` holds requests back, so a CLI sees only an answer that takes long.

mod exchange;
mod frames;
mod gate;
mod meter;
mod models;
mod refusals;
mod routes;

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use url::Url;
use uuid::Uuid;
use zeroshot_agents::{Harness, Variables, provider_url};
use zeroshot_protocol::link::Job;

use self::exchange::{Credential, Upstream};
pub use self::gate::{Blocker, Gate};
pub use self::models::Models;
pub use self::refusals::Outage;

/// Claude Code has a connection for each of its subagents.
const MAX_CONNECTIONS: usize = 256;
const PROXY_VARIABLES: [&str; 3] = ["http_proxy", "https_proxy", "all_proxy"];

pub struct Proxy {
    /// What the CLI takes for its provider's address. It has the same path.
    pub url: String,
    listener: TcpListener,
    upstream: Arc<Upstream>,
}

impl Proxy {
    /// Takes the keys out of the agent's `variables`, and puts tokens and its own address in.
    pub async fn open(
        gate: Arc<Gate>,
        job: &Job,
        harness: &dyn Harness,
        key_fields: &[&str],
        variables: &mut Variables,
    ) -> anyhow::Result<Self> {
        let provider = job.lane.provider;
        let base = Url::parse(&provider_url(harness, provider, &job.connections, variables)?)?;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.context("cannot start the model proxy")?;
        let url = format!("http://{}{}", listener.local_addr()?, base.path().trim_end_matches('/'));

        let mut credentials = Vec::new();
        for field in key_fields {
            let token = format!("{}-{}", gate.models.token_prefix, Uuid::new_v4().simple());
            let key = variables.insert((*field).to_owned(), token.clone()).unwrap_or_default();
            credentials.push(Credential::new(field, token, key)?);
        }
        let is_declared = |name: &&&str| job.connections.values().any(|names| names.contains(**name));
        for name in harness.address_fields(provider).iter().filter(is_declared) {
            if let Some(address) = variables.get_mut(*name).filter(|value| value.contains("://")) {
                address.clone_from(&url);
            }
        }
        let network = gate.models.network_for(&base, variables);
        bypass_proxies_for_loopback(variables);
        let upstream = Upstream { gate, base, credentials, network, provider };
        Ok(Self { url, listener, upstream: Arc::new(upstream) })
    }

    /// Afterwards, the tokens are of no use, and every request has been charged.
    pub async fn serve_during<T>(&self, work: impl Future<Output = T>) -> T {
        let mut connections = JoinSet::new();
        let outcome = tokio::select! {
            outcome = work => outcome,
            never = self.accept(&mut connections) => match never {},
        };
        connections.shutdown().await;
        outcome
    }

    async fn accept(&self, connections: &mut JoinSet<hyper::Result<()>>) -> Infallible {
        loop {
            let accepted = tokio::select! {
                // An error of a connection concerns only the CLI, which sees it too.
                Some(_) = connections.join_next() => continue,
                accepted = self.listener.accept(), if connections.len() < MAX_CONNECTIONS => accepted,
            };
            let Ok((stream, _)) = accepted.and_then(|(stream, peer)| stream.set_nodelay(true).map(|()| (stream, peer)))
            else {
                // The worker is out of descriptors for now.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let upstream = self.upstream.clone();
            let service = service_fn(move |request| upstream.clone().answer(request));
            connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }
}

/// An outbound proxy would look for our address on its own machine.
fn bypass_proxies_for_loopback(variables: &mut Variables) {
    if PROXY_VARIABLES.iter().all(|name| in_either_case(variables, name).is_none()) {
        return;
    }
    let hosts = match in_either_case(variables, "no_proxy") {
        Some("*") => return,
        Some(hosts) => format!("{hosts},{}", Ipv4Addr::LOCALHOST),
        None => Ipv4Addr::LOCALHOST.to_string(),
    };
    variables.extend(["no_proxy", "NO_PROXY"].map(|name| (name.to_owned(), hosts.clone())));
}

fn in_either_case<'a>(variables: &'a Variables, name: &str) -> Option<&'a str> {
    let value = |name: &str| Some(variables.get(name)?.trim()).filter(|value| !value.is_empty());
    value(name).or_else(|| value(&name.to_uppercase()))
}
