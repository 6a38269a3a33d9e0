//! The secret values that come with a run. They live in memory and on the link, never in the ledger.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};
use zeroshot_graph::Connections;

use crate::forge::{ForgeKind, Project};

const MAX_SECRET_BYTES: usize = 64 << 10;
/// Appended to each message that advises setting `GH_TOKEN`.
pub const FORWARDING: &str = " (clients after 10.19 also need --forward-gh-token)";

#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn expose(&self) -> &str {
        &self.0
    }

    pub fn check(&self, name: &str) -> Result<(), String> {
        if !(1..=MAX_SECRET_BYTES).contains(&self.0.len()) || self.0.contains('\0') {
            return Err(format!("{name} must be 1 to {MAX_SECRET_BYTES} bytes long, without a NUL character"));
        }
        Ok(())
    }
}

impl From<String> for Secret {
    fn from(value: String) -> Self {
        Self(value)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[REDACTED]")
    }
}

/// Names of variables, by the key of their connection.
pub type Declared = BTreeMap<String, BTreeSet<String>>;

pub fn declared(connections: &Connections) -> Declared {
    connections.iter().map(|(key, names)| (key.to_owned(), names.iter().map(ToString::to_string).collect())).collect()
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Secrets {
    pub connections: BTreeMap<String, BTreeMap<String, Secret>>,
    pub github_token: Option<Secret>,
}

impl Secrets {
    pub fn field(&self, connection: &str, name: &str) -> Option<&str> {
        Some(self.connections.get(connection)?.get(name)?.expose())
    }

    /// The token in the delivery node's connections, or else the client's own token, which is for github.com alone.
    pub fn token_for(&self, project: &Project, delivery_connections: &Declared) -> Option<&str> {
        let name = project.kind.token_field();
        let declared = delivery_connections
            .iter()
            .filter(|(_, names)| names.contains(name))
            .find_map(|(key, _)| self.field(key, name));
        let own = self.github_token.as_ref().filter(|_| project.base == ForgeKind::GitHub.public_base());
        declared.or(own.map(Secret::expose)).map(str::trim)
    }

    /// There must be a value for all that the run needs, and for nothing that it does not declare.
    pub fn check(&self, needed: &Declared, declared: &Declared) -> Result<(), String> {
        for (key, names) in needed {
            if let Some(name) = names.iter().find(|name| self.field(key, name).is_none()) {
                let hint = if name == ForgeKind::GitHub.token_field() { FORWARDING } else { "" };
                return Err(format!(
                    "declared connection {key} is unavailable: set {name} where you run the client{hint}, or store it \
                     on the server's page /ui/connections"
                ));
            }
        }
        for (key, fields) in &self.connections {
            let names = declared.get(key).ok_or_else(|| format!("connection {key} is not declared by the run"))?;
            for (name, value) in fields {
                if !names.contains(name) {
                    return Err(format!("field {name} of connection {key} is not declared by the run"));
                }
                value.check(&format!("field {name} of connection {key}"))?;
            }
        }
        self.github_token.as_ref().map_or(Ok(()), |token| token.check("githubToken"))
    }
}
