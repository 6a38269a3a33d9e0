//! What a cache entry depends on, and whom it serves.

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use zeroshot_protocol::link::{CacheKind, RunSpec, SourceFacts};
use zeroshot_protocol::project::Install;
use zeroshot_protocol::source::Source;
use zeroshot_protocol::spending::BUDGET_VARIABLE;

use crate::readable;
use crate::team::Vault;

/// How many changes a miss names.
const MAX_NAMED_CHANGES: usize = 5;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct CacheKey {
    pub kind: CacheKind,
    pub repository: String,
    /// The branch whose code the hook ran on. A setup sees none.
    pub branch: Option<String>,
    /// The only user whom the entry serves.
    pub owner: Option<String>,
    /// A keyed digest of each thing that the hook gets, by its name in the log.
    settings: BTreeMap<String, String>,
    inputs: BTreeMap<String, String>,
}

/// A run's search for an entry.
pub struct Lookup {
    /// What the run's own entry would have.
    pub key: CacheKey,
    default_branch: Option<String>,
}

/// What one of a run's hooks depends on.
pub struct HookContext<'a> {
    pub kind: CacheKind,
    pub spec: &'a RunSpec,
    pub install: Option<&'a Install>,
    pub image: &'a str,
    pub source: SourceFacts,
    /// The user whose own choices or secrets the hook's files may show.
    pub owner: Option<String>,
}

impl Lookup {
    pub fn new(hook: HookContext, vault: &Vault) -> anyhow::Result<Self> {
        let HookContext { kind, spec, install, image, source, owner } = hook;
        let environment = &spec.environment;
        let script = match kind {
            CacheKind::Setup | CacheKind::Checkout => String::new(),
            CacheKind::Install => install.map(|install| install.run.clone()).unwrap_or_default(),
            CacheKind::Startup => serde_json::to_string(&(&environment.startup, &environment.context_repositories))?,
        };
        let settings = [
            ("the script", script),
            ("the setup", environment.setup.clone().unwrap_or_default()),
            ("the image", image.to_owned()),
            ("the server's version", env!("CARGO_PKG_VERSION").to_owned()),
        ];
        let key = CacheKey {
            kind,
            repository: spec.source.url(),
            branch: (kind != CacheKind::Setup).then(|| spec.source.branch.to_string()),
            owner,
            settings: settings.map(|(name, text)| (name.to_owned(), digest(&text, vault))).into(),
            inputs: source.inputs,
        };
        let mut lookup = Self { key, default_branch: source.default_branch };
        for (name, value) in environment.variables.iter().filter(|(name, _)| name.as_str() != BUDGET_VARIABLE) {
            lookup.depend_on(&format!("the variable {name}"), value, vault);
        }
        for (key, names) in environment.connections.iter() {
            for name in names.iter() {
                let value = spec.secrets.field(key, name.as_str()).unwrap_or_default();
                lookup.depend_on(&format!("the secret {name}"), value, vault);
            }
        }
        Ok(lookup)
    }

    /// The checkout is made by a worker of the server's own, so it depends on nothing that a run chooses.
    pub fn for_checkout(source: &Source) -> Self {
        let key = CacheKey {
            kind: CacheKind::Checkout,
            repository: source.url(),
            branch: None,
            owner: None,
            settings: [("the server's version".to_owned(), env!("CARGO_PKG_VERSION").to_owned())].into(),
            inputs: BTreeMap::new(),
        };
        Self { key, default_branch: None }
    }

    /// Adds a thing that the hook gets, by its name in the log.
    pub fn depend_on(&mut self, name: &str, text: &str, vault: &Vault) {
        self.key.settings.insert(name.to_owned(), digest(text, vault));
    }

    /// Why none of `entries` serves the run. Of those that are equally close, it names what differs from the first.
    pub fn explain_miss<'a>(&'a self, entries: impl Iterator<Item = &'a CacheKey>, max_age: Duration) -> String {
        let related = entries.filter(|entry| self.may_use(entry));
        match related.map(|entry| self.changes_since(entry)).min_by_key(Vec::len) {
            Some(changes) if !changes.is_empty() => describe_changes(&changes),
            _ => format!("no run of the last {} has left an entry that this one may use", readable::setting(max_age)),
        }
    }

    /// Whether the run may trust the entry's maker: its own branch or the default one, and the team or its own user.
    pub fn may_use(&self, entry: &CacheKey) -> bool {
        let own = &self.key;
        entry.kind == own.kind
            && entry.repository == own.repository
            && (entry.branch == own.branch || (entry.branch.is_some() && entry.branch == self.default_branch))
            && (entry.owner.is_none() || entry.owner == own.owner)
    }

    /// The same for all runs that an entry fits.
    pub fn fingerprint(&self, vault: &Vault) -> anyhow::Result<String> {
        Ok(digest(&serde_json::to_string(&(&self.key.settings, &self.key.inputs))?, vault))
    }

    pub fn fits(&self, entry: &CacheKey) -> bool {
        self.may_use(entry) && entry.settings == self.key.settings && entry.inputs == self.key.inputs
    }

    /// The names of what differs from the entry.
    fn changes_since<'a>(&'a self, entry: &'a CacheKey) -> Vec<&'a str> {
        let mut changes = Vec::new();
        for (own, other) in [(&self.key.settings, &entry.settings), (&self.key.inputs, &entry.inputs)] {
            changes.extend(own.keys().filter(|name| own.get(*name) != other.get(*name)).map(String::as_str));
            changes.extend(other.keys().filter(|name| !own.contains_key(*name)).map(String::as_str));
        }
        changes
    }
}

fn digest(text: &str, vault: &Vault) -> String {
    BASE64_STANDARD.encode(vault.sign(&["cache", text]))
}

fn describe_changes(changes: &[&str]) -> String {
    match changes {
        [] => "nothing has changed".to_owned(),
        [only] => format!("{only} has changed"),
        _ if changes.len() > MAX_NAMED_CHANGES => {
            let more = changes.len() - MAX_NAMED_CHANGES;
            format!("{} and {more} more have changed", changes[..MAX_NAMED_CHANGES].join(", "))
        }
        [others @ .., last] => format!("{} and {last} have changed", others.join(", ")),
    }
}
