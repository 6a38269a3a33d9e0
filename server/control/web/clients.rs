//! Which generation of the client is calling.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};

use axum::http::HeaderMap;
use axum::http::header::USER_AGENT;
use zeroshot_protocol::dialect::{Dialects, Rule, Version};

/// Bounds the set, since a caller can claim any version.
const MAX_LOGGED_VERSIONS: usize = 100;

pub struct Clients {
    dialects: Dialects,
    seen: Mutex<BTreeSet<Version>>,
}

impl Clients {
    pub fn new(overrides: Vec<Rule>) -> Self {
        Self { dialects: Dialects::with(overrides), seen: Mutex::default() }
    }

    pub fn rule_for(&self, headers: &HeaderMap) -> &Rule {
        let version = headers.get(USER_AGENT).and_then(|agent| Version::of_user_agent(agent.to_str().ok()?));
        let rule = self.dialects.rule_for(version);
        let mut seen = self.seen.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(version) = version
            && seen.len() < MAX_LOGGED_VERSIONS
            && seen.insert(version)
        {
            tracing::info!(%version, dialect = rule.dialect.name(), kind = rule.kind(), "a new version of the client");
        }
        rule
    }
}
