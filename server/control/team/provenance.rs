//! What a run may know of its connections, beside their values.

use std::collections::BTreeMap;
use std::time::SystemTime;

use zeroshot_protocol::secrets::Declared;
use zeroshot_protocol::source::Source;

use super::github_apps::is_due_for_renewal;
use super::{GITHUB_KEY, Scope};

/// Where each of a run's connections came from.
#[derive(Default)]
pub struct Provenance {
    /// `None` for one that came with the request.
    pub(super) scopes: BTreeMap<String, Option<Scope>>,
    pub(super) is_team: bool,
    /// Of the first token to expire, if a GitHub App has given any.
    pub(super) token_expires_at: Option<SystemTime>,
}

impl Provenance {
    pub fn has_expiring_token(&self) -> bool {
        self.token_expires_at.is_some()
    }

    /// Whether the connections should be read again, for a new token.
    pub fn is_due_for_renewal(&self) -> bool {
        self.token_expires_at.is_some_and(is_due_for_renewal)
    }

    /// Whether the run has this connection, and not from the organization.
    pub fn is_personal(&self, key: &str) -> bool {
        self.scopes.get(key).is_some_and(|scope| *scope != Some(Scope::Org))
    }

    /// Whether the checkout may fetch what only the run's owner can read.
    pub fn has_personal_login_for(&self, source: &Source, delivery_connections: &Declared) -> bool {
        let mut keys = delivery_connections.keys().map(String::as_str).chain(source.connection()).chain([GITHUB_KEY]);
        keys.any(|key| self.is_personal(key))
    }

    /// For the run's log, since it decides who pays.
    pub fn notice(&self) -> Option<String> {
        let origins = self.scopes.iter().map(|(key, scope)| match scope {
            None => format!("{key} from the client"),
            Some(_) if !self.is_team => format!("{key} of the server"),
            Some(Scope::User) => format!("{key} of the run's owner"),
            Some(Scope::Org) => format!("{key} of the organization"),
        });
        let is_news = self.scopes.values().any(|scope| self.is_team || scope.is_some());
        is_news.then(|| format!("Connections: {}", Vec::from_iter(origins).join(", ")))
    }
}
