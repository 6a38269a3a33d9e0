//! How an agent reaches its model: through the worker's proxy, which holds the key, or with a login of its own.

use zeroshot_graph::Provider;
use zeroshot_protocol::secrets::Declared;

use crate::{Harness, Variables, address};

/// Logins to a subscription. A CLI that has one talks to other hosts too, and in other ways than with a key.
const LOGIN_FIELDS: [&str; 3] = ["CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN", "COPILOT_GITHUB_TOKEN"];

#[derive(Debug, PartialEq)]
pub enum Access {
    /// The agent gets a token for the proxy in place of each of these fields.
    Proxied { key_fields: Vec<&'static str> },
    /// This field keeps the lane from being proxied.
    Direct { field: &'static str },
}

impl Access {
    /// `connections` are all that the node gets.
    pub fn of(harness: &dyn Harness, provider: Provider, connections: &Declared) -> Self {
        let is_declared = |name: &&str| connections.values().any(|names| names.contains(*name));
        let key_fields = Vec::from_iter(key_fields(harness, provider).iter().copied().filter(is_declared));
        let login = key_fields.iter().copied().find(|name| LOGIN_FIELDS.contains(name));
        match login.or_else(|| harness.rerouting_fields(provider).iter().copied().find(is_declared)) {
            Some(field) => Self::Direct { field },
            None => Self::Proxied { key_fields },
        }
    }
}

/// The names under which the lane takes its key or login.
pub fn key_fields(harness: &dyn Harness, provider: Provider) -> &'static [&'static str] {
    let position = if provider == Provider::Gateway { 1 } else { 0 };
    harness.fields(provider).get(position).copied().unwrap_or_default()
}

/// Whether any lane takes a key or a login under this name.
pub fn is_model_key(name: &str) -> bool {
    crate::ALL.iter().any(|harness| harness.providers().iter().any(|it| key_fields(*harness, *it).contains(&name)))
}

/// A key that is declared beside a login would reach the agent with it.
pub(crate) fn check_one_way(harness: &dyn Harness, provider: Provider, connections: &Declared) -> Result<(), String> {
    let is_declared = |name: &&&str| connections.values().any(|names| names.contains(**name));
    let (logins, keys): (Vec<&str>, Vec<&str>) =
        key_fields(harness, provider).iter().filter(is_declared).partition(|name| LOGIN_FIELDS.contains(name));
    match (logins.first(), keys.first()) {
        (Some(login), Some(key)) => Err(format!("declare {key} or {login}, not both")),
        _ => Ok(()),
    }
}

/// The root of the API to which the lane's key goes, without a slash at its end.
pub fn provider_url(
    harness: &dyn Harness,
    provider: Provider,
    connections: &Declared,
    variables: &Variables,
) -> anyhow::Result<String> {
    match address::declared_url(harness, provider, connections, variables)? {
        Some(url) => Ok(url),
        None => harness.usual_url(provider, variables),
    }
}
