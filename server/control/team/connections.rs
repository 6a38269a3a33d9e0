//! Stored connections. Their values go in, and come out only into a run.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, ensure};
use zeroshot_graph::VariableName;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::secrets::{Secret, Secrets};
use zeroshot_protocol::submission::Submission;

use super::forge_credentials::Policy;
use super::{Caller, Scope, Team, TrustLevel, Vault, audit};
use crate::error::ServiceError;
use crate::store::{Ledger, Owner};

const MAX_KEY_BYTES: usize = 128;
const MAX_FIELDS: usize = 64;
const MAX_BYTES: usize = 256 << 10;
const GITHUB: &str = "github";

type Fields = BTreeMap<String, Secret>;

/// What a run takes from a stored connection.
struct Stored {
    scope: Scope,
    fields: Fields,
    policy: Policy,
}

/// Where each of a run's connections came from.
#[derive(Default)]
pub struct Provenance(BTreeMap<String, Option<Scope>>);

impl Provenance {
    /// Whether the run needs nothing that came with its request.
    pub fn is_all_stored(&self) -> bool {
        self.0.values().all(Option::is_some)
    }

    /// For the run's log, since it decides who pays.
    pub fn notice(&self) -> Option<String> {
        let origins = self.0.iter().map(|(key, scope)| match scope {
            None => format!("{key} from the client"),
            Some(Scope::User) => format!("{key} of the run's owner"),
            Some(Scope::Org) => format!("{key} of the organization"),
        });
        (!self.0.is_empty()).then(|| format!("Connections: {}", Vec::from_iter(origins).join(", ")))
    }
}

impl Team {
    /// Replaces the whole of it. Returns the names of its fields.
    pub async fn set_connection(
        &self,
        caller: &Caller,
        scope: Scope,
        key: &str,
        values: Fields,
    ) -> Result<Vec<String>, ServiceError> {
        let owner = caller.store_to_write(scope, "connections")?;
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) || key.contains(char::is_control) {
            return Err(ServiceError::invalid(format!(
                "a connection's key has 1 to {MAX_KEY_BYTES} bytes, on one line"
            )));
        }
        let bytes: usize = values.values().map(|value| value.expose().len()).sum();
        if !(1..=MAX_FIELDS).contains(&values.len()) || bytes > MAX_BYTES {
            return Err(ServiceError::invalid(format!(
                "a connection has 1 to {MAX_FIELDS} fields, and {} KiB",
                MAX_BYTES >> 10
            )));
        }
        for (name, value) in &values {
            name.parse::<VariableName>().map_err(ServiceError::invalid)?;
            if value.expose().trim().is_empty() {
                return Err(ServiceError::invalid(format!("{name} has no value")));
            }
            value.check(name).map_err(ServiceError::invalid)?;
        }
        Policy::of(&values)?;
        let sealed =
            self.vault.seal(&place(&owner, key), serde_json::to_vec(&values).context("cannot write its values")?)?;
        self.ledger.set_connection(&owner, key, &Vec::from_iter(values.keys().map(String::as_str)), &sealed).await?;
        audit(&self.ledger, caller, "set the connection", format!("{}:{key}", owner.scope())).await;
        Ok(values.into_keys().collect())
    }

    pub async fn delete_connection(&self, caller: &Caller, scope: Scope, key: &str) -> Result<bool, ServiceError> {
        let owner = caller.store_to_write(scope, "connections")?;
        let was_there = self.ledger.delete_connection(&owner, key).await?;
        if was_there {
            audit(&self.ledger, caller, "deleted the connection", format!("{}:{key}", owner.scope())).await;
        }
        Ok(was_there)
    }

    /// Checks that its owner may have this run, and gives it what its request lacks: each connection whole from one
    /// place.
    ///
    /// A run with no owner is from before team mode, and only an admin can resume it.
    pub async fn provide(
        &self,
        owner: Option<&Owner>,
        submission: &Submission,
        has_default_environment: bool,
        secrets: &mut Secrets,
    ) -> Result<Provenance, ServiceError> {
        let (environment, organization, mut origins) =
            (&submission.environment, &Owner::organization(), BTreeMap::new());
        let mut for_root = BTreeSet::new();
        let is_members = match owner {
            Some(owner) => !self.ledger.is_admin(owner).await?,
            None => false,
        };
        // The organization's connections in a member's run.
        let mut lent = Vec::new();
        if is_members {
            self.reach.check_for_member(environment.setup.is_some() && !has_default_environment)?;
            // A member must not choose what an admin's script gets as root.
            if environment.setup.is_some() && self.reach == TrustLevel::AllFromSetup {
                for_root.extend(environment.connections.iter().map(|(key, _)| key));
            }
        }
        let owner = owner.unwrap_or(organization);
        for (key, names) in zeroshot_agents::declared_connections(submission) {
            let is_for_root = for_root.contains(key.as_str());
            if !is_for_root && names.iter().all(|name| secrets.field(&key, name).is_some()) {
                origins.insert(key, None);
                continue;
            }
            let Some(Stored { scope, fields, policy }) =
                self.stored(if is_for_root { organization } else { owner }, &key, &names).await?
            else {
                let names = Vec::from_iter(names.iter().map(String::as_str));
                return Err(ServiceError::NoConnection(format!(
                    "the run needs the connection {key} with {}. Store it: zeroshot connection set {key} --field {} \
                     {}--target NAME{}",
                    names.join(" and "),
                    names.join(" --field "),
                    if is_for_root { "--scope org " } else { "" },
                    if names.contains(&ForgeKind::GitHub.token_field()) {
                        ", or send your own with --forward-gh-token"
                    } else {
                        ""
                    }
                )));
            };
            if is_members && scope == Scope::Org {
                policy.check_declared(&key, &names, submission)?;
                lent.push((key.clone(), names, policy));
            }
            origins.insert(key.clone(), Some(scope));
            secrets.connections.insert(key, fields);
        }
        // Whoever chooses what an admin's script gets may be able to make it run anything.
        let has_members_input =
            environment.connections.iter().any(|(key, _)| origins.get(key) != Some(&Some(Scope::Org)));
        let member_controls_setup = environment.setup.is_some() && (!has_default_environment || has_members_input);
        // The client sends its own token whether or not the run has a use for it.
        let github = ForgeKind::GitHub.public_base();
        if submission.source.project().is_some_and(|project| project.base == github) {
            if secrets.github_token.is_some() {
                origins.insert(GITHUB.to_owned(), None);
            } else if let Some(Stored { scope, fields, policy }) = self.stored(owner, GITHUB, &github_field()).await? {
                if is_members && scope == Scope::Org {
                    lent.push((GITHUB.to_owned(), github_field(), policy));
                }
                origins.entry(GITHUB.to_owned()).or_insert(Some(scope));
                secrets.github_token = fields.into_values().next();
            }
        }
        if member_controls_setup {
            for (key, names, policy) in &lent {
                policy.check_for_setup(key, names)?;
            }
        }
        Ok(Provenance(origins))
    }

    /// For the server's own requests to github.com.
    pub async fn github_token(&self, owner: &Owner) -> Result<Option<Secret>, ServiceError> {
        let found = self.stored(owner, GITHUB, &github_field()).await?;
        Ok(found.and_then(|stored| stored.fields.into_values().next()))
    }

    /// Just those fields, from the owner's connection if it has them all, or else from the organization's.
    async fn stored(&self, owner: &Owner, key: &str, names: &BTreeSet<String>) -> Result<Option<Stored>, ServiceError> {
        for store in [owner, &Owner::organization()] {
            let Some(mut sealed) = self.ledger.sealed_connection(store, key).await? else { continue };
            let bytes = self.vault.unseal(&place(store, key), &mut sealed);
            let fields = bytes.and_then(|bytes| serde_json::from_slice(bytes).ok());
            let mut fields: Fields =
                fields.with_context(|| format!("the connection {key} is damaged; set it again"))?;
            let policy = Policy::of(&fields)?;
            fields.retain(|name, _| names.contains(name));
            if fields.len() == names.len() {
                let scope = store.user_id().map_or(Scope::Org, |_| Scope::User);
                return Ok(Some(Stored { scope, fields, policy }));
            }
        }
        Ok(None)
    }
}

/// With the wrong key, the server would end every queued run, and go on to store under a second key.
pub(super) async fn check_sealing(ledger: &Ledger, vault: &Vault, may_forget: bool) -> anyhow::Result<()> {
    for (owner, key, mut sealed) in ledger.sealed_connections().await? {
        if vault.unseal(&place(&owner, &key), &mut sealed).is_none() {
            ensure!(
                may_forget,
                "the stored connections were encrypted under another key. Give its file as --secret-key-file, or if it \
                 is lost, start once with --forget-unreadable-connections"
            );
            ledger.delete_connection(&owner, &key).await?;
            audit(ledger, &Caller::Operator, "forgot the unreadable connection", format!("{}:{key}", owner.scope()))
                .await;
        }
    }
    Ok(())
}

fn github_field() -> BTreeSet<String> {
    [ForgeKind::GitHub.token_field().to_owned()].into()
}

fn place(owner: &Owner, key: &str) -> String {
    format!("{}\n{key}", owner.as_str())
}
