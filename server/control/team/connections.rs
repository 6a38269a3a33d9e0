//! Stored connections. Their values are write-only for callers, and only runs receive them.
//!
//! A direct target has only those of the organization.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::{Context, ensure};
use zeroshot_graph::VariableName;
use zeroshot_protocol::forge::{ForgeKind, Project};
use zeroshot_protocol::secrets::{Declared, Secret, Secrets};
use zeroshot_protocol::submission::Submission;

use super::github_apps::{self, AppLogin, AppTokens};
use super::shared_credentials::Policy;
use super::{Caller, GITHUB_KEY, LazyVault, Provenance, Scope, TrustLevel, Vault, audit};
use crate::error::ServiceError;
use crate::storage::Storage;
use crate::store::{Ledger, Owner};

const MAX_KEY_BYTES: usize = 128;
const MAX_FIELDS: usize = 64;
const MAX_BYTES: usize = 256 << 10;

type Fields = BTreeMap<String, Secret>;

/// What a run takes from a stored connection.
pub(super) struct StoredConnection {
    scope: Scope,
    pub fields: Fields,
    pub policy: Policy,
    /// If its token is a GitHub App's.
    expires_at: Option<SystemTime>,
}

pub(super) enum Found {
    Connection(StoredConnection),
    /// A GitHub App, and why it has no token for the run.
    AppWithoutToken(String),
    Nothing,
}

impl Found {
    pub fn or_refusal(self, key: &str) -> Result<Option<StoredConnection>, ServiceError> {
        match self {
            Self::Connection(connection) => Ok(Some(connection)),
            Self::AppWithoutToken(why) => {
                Err(ServiceError::NoConnection(format!("the connection {key} is a GitHub App, and {why}")))
            }
            Self::Nothing => Ok(None),
        }
    }
}

pub struct Connections {
    pub(super) ledger: Ledger,
    vault: LazyVault,
    /// `None` on a direct target.
    trust_level: Option<TrustLevel>,
    app_tokens: AppTokens,
}

impl Connections {
    pub fn new(
        ledger: Ledger,
        vault: LazyVault,
        trust_level: Option<TrustLevel>,
        network: BTreeMap<String, String>,
    ) -> Self {
        Self { ledger, vault, trust_level, app_tokens: AppTokens::new(network) }
    }

    /// Replaces the whole connection. Returns the names of its fields.
    pub async fn set(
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
        if let Some(app) = AppLogin::of(&values) {
            app.check()?;
        }
        let bytes = serde_json::to_vec(&values).context("cannot write its values")?;
        let sealed = self.vault.get().await?.seal(&associated_data(&owner, key), bytes)?;
        self.ledger.set_connection(&owner, key, &Vec::from_iter(values.keys().map(String::as_str)), &sealed).await?;
        audit(&self.ledger, caller, "set the connection", format!("{}:{key}", owner.scope())).await;
        Ok(values.into_keys().collect())
    }

    pub async fn delete(&self, caller: &Caller, scope: Scope, key: &str) -> Result<bool, ServiceError> {
        let owner = caller.store_to_write(scope, "connections")?;
        let existed = self.ledger.delete_connection(&owner, key).await?;
        if existed {
            audit(&self.ledger, caller, "deleted the connection", format!("{}:{key}", owner.scope())).await;
        }
        Ok(existed)
    }

    /// Those of `needed` that a request for a run of `owner` must bring, since no stored connection has all their fields.
    pub async fn missing(&self, owner: Option<&Owner>, mut needed: Declared) -> anyhow::Result<Declared> {
        for store in owner.into_iter().chain([&Owner::organization()]) {
            for (key, fields) in self.ledger.connections(store).await? {
                if needed.get(&key).is_some_and(|names| names.iter().all(|name| provides(&fields, name))) {
                    needed.remove(&key);
                }
            }
        }
        Ok(needed)
    }

    /// Checks that the owner may have this run, and adds the connections that its request lacks. All fields of a
    /// connection come from the same source.
    ///
    /// A team's run with no owner is from before team mode, and only an admin can resume it.
    pub async fn add_stored(
        &self,
        owner: Option<&Owner>,
        submission: &Submission,
        has_default_environment: bool,
        secrets: &mut Secrets,
    ) -> Result<Provenance, ServiceError> {
        let environment = &submission.environment;
        let organization = &Owner::organization();
        let project = submission.source.project();
        let mut origins = BTreeMap::new();
        let mut expiries = Vec::new();
        let mut setup_connections = BTreeSet::new();
        let owner_is_member = match owner {
            Some(owner) => !self.ledger.is_admin(owner).await?,
            None => false,
        };
        // The organization's connections in a member's run.
        let mut org_connections = Vec::new();
        if let Some(trust_level) = self.trust_level.filter(|_| owner_is_member) {
            trust_level.check_for_member(environment.setup.is_some() && !has_default_environment)?;
            // A member must not choose what an admin's script gets as root.
            if environment.setup.is_some() && trust_level == TrustLevel::AllFromSetup {
                setup_connections.extend(environment.connections.iter().map(|(key, _)| key));
            }
        }
        let owner = owner.unwrap_or(organization);
        for (key, names) in zeroshot_agents::needed_connections(submission) {
            let is_for_setup = setup_connections.contains(key.as_str());
            if !is_for_setup && names.iter().all(|name| secrets.field(&key, name).is_some()) {
                origins.insert(key, None);
                continue;
            }
            let store = if is_for_setup { organization } else { owner };
            let found = self.find_connection(store, &key, &names, project.as_ref()).await?;
            let Some(StoredConnection { scope, fields, policy, expires_at }) = found.or_refusal(&key)? else {
                // A direct target's client brings its own, and admission tells it what it has left out.
                if self.trust_level.is_none() {
                    continue;
                }
                return Err(missing_connection(&key, &names, is_for_setup));
            };
            if owner_is_member && scope == Scope::Org {
                policy.check_declared(&key, &names, submission)?;
                org_connections.push((key.clone(), names, policy));
            }
            origins.insert(key.clone(), Some(scope));
            expiries.extend(expires_at);
            secrets.connections.insert(key, fields);
        }
        // Whoever chooses what an admin's script gets may be able to make it run anything.
        let has_member_input =
            environment.connections.iter().any(|(key, _)| origins.get(key) != Some(&Some(Scope::Org)));
        let member_controls_setup = environment.setup.is_some() && (!has_default_environment || has_member_input);
        // The client sends its own token whether or not the run has a use for it.
        let github = ForgeKind::GitHub.public_base();
        if project.as_ref().is_some_and(|project| project.base == github) {
            if secrets.github_token.is_some() {
                origins.insert(GITHUB_KEY.to_owned(), None);
            } else if let Found::Connection(StoredConnection { scope, fields, policy, expires_at }) =
                self.find_connection(owner, GITHUB_KEY, &github_field(), project.as_ref()).await?
                && !policy.names_other_host(github)
            {
                expiries.extend(expires_at);
                if owner_is_member && scope == Scope::Org {
                    org_connections.push((GITHUB_KEY.to_owned(), github_field(), policy));
                }
                origins.entry(GITHUB_KEY.to_owned()).or_insert(Some(scope));
                secrets.github_token = fields.into_values().next();
            }
        }
        if member_controls_setup {
            for (key, names, policy) in &org_connections {
                policy.check_for_setup(key, names)?;
            }
        }
        Ok(Provenance {
            scopes: origins,
            is_team: self.trust_level.is_some(),
            token_expires_at: expiries.into_iter().min(),
        })
    }

    /// For the server's own requests to github.com.
    pub async fn github_token(&self, owner: &Owner, project: Option<&Project>) -> Result<Option<Secret>, ServiceError> {
        let found = self.find_connection(owner, GITHUB_KEY, &github_field(), project).await?.or_refusal(GITHUB_KEY)?;
        let found = found.filter(|connection| !connection.policy.names_other_host(ForgeKind::GitHub.public_base()));
        Ok(found.and_then(|connection| connection.fields.into_values().next()))
    }

    /// The fields `names`, from the owner's connection if it has them all, or else from the organization's.
    async fn find_connection(
        &self,
        owner: &Owner,
        key: &str,
        names: &BTreeSet<String>,
        project: Option<&Project>,
    ) -> Result<Found, ServiceError> {
        let own = self.find_in(owner, key, names, project).await?;
        if matches!(own, Found::Connection(_)) || *owner == Owner::organization() {
            return Ok(own);
        }
        Ok(match self.find_in(&Owner::organization(), key, names, project).await? {
            Found::Nothing => own,
            shared => shared,
        })
    }

    /// The fields `names`, if the store's connection has them all. A GitHub App has a token for `project`.
    pub(super) async fn find_in(
        &self,
        store: &Owner,
        key: &str,
        names: &BTreeSet<String>,
        project: Option<&Project>,
    ) -> Result<Found, ServiceError> {
        let Some(mut fields) = self.read(store, key).await? else { return Ok(Found::Nothing) };
        let stored_names = Vec::from_iter(fields.keys().cloned());
        if !names.iter().all(|name| provides(&stored_names, name)) {
            return Ok(Found::Nothing);
        }
        let policy = Policy::of(&fields)?;
        let mut expires_at = None;
        if let Some(app) = AppLogin::of(&fields).filter(|_| names.iter().any(|name| !fields.contains_key(name))) {
            let Some(project) = project.filter(|project| project.kind == ForgeKind::GitHub && policy.is_for(project))
            else {
                return Ok(Found::AppWithoutToken("the run's repository is not on its host".to_owned()));
            };
            let Some(minted) = self.app_tokens.token_for(&app, project).await? else {
                return Ok(Found::AppWithoutToken(format!("it is not installed on {}", project.repository)));
            };
            fields.insert(ForgeKind::GitHub.token_field().to_owned(), minted.token.into());
            expires_at = Some(minted.expires_at);
        }
        fields.retain(|name, _| names.contains(name));
        let scope = store.user_id().map_or(Scope::Org, |_| Scope::User);
        Ok(Found::Connection(StoredConnection { scope, fields, policy, expires_at }))
    }

    pub(super) async fn read(&self, store: &Owner, key: &str) -> anyhow::Result<Option<Fields>> {
        let Some(mut sealed) = self.ledger.sealed_connection(store, key).await? else { return Ok(None) };
        let bytes = self.vault.get().await?.unseal(&associated_data(store, key), &mut sealed);
        let fields = bytes.and_then(|bytes| serde_json::from_slice(bytes).ok());
        let damaged = || format!("the connection {key} is damaged, or was sealed with another key; set it again");
        fields.with_context(damaged).map(Some)
    }
}

/// Whether a connection with these fields gives a run the field `name`. A GitHub App gives tokens, and never its key.
pub(super) fn provides(fields: &[String], name: &str) -> bool {
    let has = |wanted: &str| fields.iter().any(|field| field == wanted);
    if has(github_apps::ID_FIELD) && has(github_apps::KEY_FIELD) {
        return name == ForgeKind::GitHub.token_field() || (has(name) && name != github_apps::KEY_FIELD);
    }
    has(name)
}

/// When a direct target becomes a team's, its connections become the organization's, under the team's key.
pub(super) async fn take_over_from_direct_target(
    ledger: &Ledger,
    storage: &Storage,
    vault: &Vault,
) -> anyhow::Result<()> {
    let direct_vault = LazyVault::new(storage, None);
    let owner = Owner::organization();
    for (key, fields) in ledger.connections(&owner).await? {
        let place = associated_data(&owner, &key);
        let mut sealed = ledger.sealed_connection(&owner, &key).await?.unwrap_or_default();
        let Some(bytes) = direct_vault.get().await?.unseal(&place, &mut sealed) else { continue };
        let fields = Vec::from_iter(fields.iter().map(String::as_str));
        ledger.set_connection(&owner, &key, &fields, &vault.seal(&place, bytes.to_vec())?).await?;
        tracing::warn!("the stored connection {key} is now the organization's, and its members' runs can use it");
    }
    Ok(())
}

/// With the wrong key, the server would end every queued run, and then store new connections under a second key.
pub(super) async fn check_secret_key(ledger: &Ledger, vault: &Vault, may_forget: bool) -> anyhow::Result<()> {
    for (owner, key, mut sealed) in ledger.sealed_connections().await? {
        if vault.unseal(&associated_data(&owner, &key), &mut sealed).is_none() {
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

fn missing_connection(key: &str, names: &BTreeSet<String>, needs_org_scope: bool) -> ServiceError {
    let names = Vec::from_iter(names.iter().map(String::as_str));
    let scope = if needs_org_scope { "--scope org " } else { "" };
    let is_github = names.contains(&ForgeKind::GitHub.token_field());
    let alternative = if is_github { ", or send your own with --forward-gh-token" } else { "" };
    ServiceError::NoConnection(format!(
        "the run needs the connection {key} with {}. Store it: zeroshot connection set {key} --field {} \
         {scope}--target NAME{alternative}",
        names.join(" and "),
        names.join(" --field "),
    ))
}

fn github_field() -> BTreeSet<String> {
    [ForgeKind::GitHub.token_field().to_owned()].into()
}

/// The associated data of a sealed connection, which binds it to its owner and key.
fn associated_data(owner: &Owner, key: &str) -> String {
    format!("{}\n{key}", owner.as_str())
}
