//! Which connection is for which host. One belongs to the host in its `ZEROSHOT_FORGE_URL`, or else to the public host of
//! its token's field.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use url::Url;
use zeroshot_protocol::forge::{ForgeKind, Project};
use zeroshot_protocol::secrets::{Declared, Secret, Secrets};

use super::connections::provides;
use super::shared_credentials::FORGE_FIELD;
use super::{Caller, Connections, Scope};
use crate::error::ServiceError;
use crate::store::Owner;

const JIRA_EMAIL: &str = "JIRA_EMAIL";
/// Runs on github.com get this connection without declaring it.
pub const GITHUB_KEY: &str = "github";

/// What a connection holds, as its fields' names tell.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CredentialKind {
    GitHub,
    GitLab,
    Gitea,
    Jira,
    AzureDevOps,
    GitLogin,
    SshKey,
}

impl CredentialKind {
    pub const ALL: [Self; 7] =
        [Self::GitHub, Self::GitLab, Self::Gitea, Self::Jira, Self::AzureDevOps, Self::GitLogin, Self::SshKey];

    pub fn forge(self) -> Option<ForgeKind> {
        match self {
            Self::GitHub => Some(ForgeKind::GitHub),
            Self::GitLab => Some(ForgeKind::GitLab),
            Self::Gitea => Some(ForgeKind::Gitea),
            Self::Jira | Self::AzureDevOps | Self::GitLogin | Self::SshKey => None,
        }
    }

    pub fn secret_field(self) -> &'static str {
        match self {
            Self::GitHub => ForgeKind::GitHub.token_field(),
            Self::GitLab => ForgeKind::GitLab.token_field(),
            Self::Gitea => ForgeKind::Gitea.token_field(),
            Self::Jira => "JIRA_TOKEN",
            Self::AzureDevOps => "AZURE_DEVOPS_TOKEN",
            Self::GitLogin => "GIT_PASSWORD",
            Self::SshKey => "GIT_SSH_PRIVATE_KEY",
        }
    }

    fn user_field(self) -> Option<&'static str> {
        match self {
            Self::Jira => Some(JIRA_EMAIL),
            Self::GitLogin => Some("GIT_USERNAME"),
            _ => None,
        }
    }

    pub fn public_address(self) -> Option<Url> {
        let base = match self {
            Self::AzureDevOps => "https://dev.azure.com",
            other => other.forge()?.public_base(),
        };
        base.parse().ok()
    }
}

/// A connection with a credential for a forge, a tracker or another Git host.
#[derive(Clone)]
pub struct HostConnection {
    pub key: String,
    pub kind: CredentialKind,
    /// `None` for one that came with the request.
    pub scope: Option<Scope>,
    /// `None` if it names no host, and its kind has no public one.
    pub address: Option<Url>,
    has_user: bool,
}

impl HostConnection {
    pub fn is_at(&self, url: &Url) -> bool {
        self.address.as_ref().is_some_and(|own| own.origin() == url.origin())
    }
}

pub struct HostLogin {
    pub user: Option<String>,
    pub token: Secret,
}

impl Connections {
    /// Those that a run of `owner` can get: the ones in `sent`, then the owner's, then the organization's.
    pub async fn hosts(&self, owner: Option<&Owner>, sent: &Secrets) -> Result<Vec<HostConnection>, ServiceError> {
        let mut hosts = Vec::new();
        for (key, fields) in &sent.connections {
            let address = sent.field(key, FORGE_FIELD).map(parse_address).transpose()?;
            add_connection(&mut hosts, key, None, &Vec::from_iter(fields.keys().cloned()), address);
        }
        let own = owner.filter(|owner| owner.user_id().is_some()).map(|owner| (owner.clone(), Scope::User));
        for (store, scope) in own.into_iter().chain([(Owner::organization(), Scope::Org)]) {
            for (key, names) in self.ledger.connections(&store).await? {
                let mut address = None;
                if names.iter().any(|name| name == FORGE_FIELD) {
                    let fields = self.read(&store, &key).await?.unwrap_or_default();
                    address = fields.get(FORGE_FIELD).map(|text| parse_address(text.expose())).transpose()?;
                }
                add_connection(&mut hosts, &key, Some(scope), &names, address);
            }
        }
        Ok(hosts)
    }

    /// For the server's own requests to the connection's host, and to no other. A GitHub App's token is for `project`.
    pub async fn login_of(
        &self,
        host: &HostConnection,
        project: Option<&Project>,
        owner: Option<&Owner>,
        sent: &Secrets,
    ) -> Result<HostLogin, ServiceError> {
        let secret_field = host.kind.secret_field();
        let user_field = host.kind.user_field().filter(|_| host.has_user);
        let names = user_field.into_iter().chain([secret_field]);
        let fields = match (host.scope, owner) {
            (None, _) => sent.connections.get(&host.key).cloned().unwrap_or_default(),
            (Some(Scope::User), Some(owner)) => self.stored_fields(owner, host, names, project).await?,
            _ => self.stored_fields(&Owner::organization(), host, names, project).await?,
        };
        let value_of = |name: &str| fields.get(name).map(|value| value.expose().trim().to_owned());
        let gone = || ServiceError::NoConnection(format!("the connection {} has just been changed", host.key));
        Ok(HostLogin { user: user_field.and_then(value_of), token: value_of(secret_field).ok_or_else(gone)?.into() })
    }

    /// Stores a token for the host at `address`, in place of the one that this scope has for it. Nothing else is lost.
    pub async fn set_for_host(
        &self,
        caller: &Caller,
        scope: Scope,
        address: &str,
        kind: CredentialKind,
        login: HostLogin,
    ) -> Result<(), ServiceError> {
        let store = caller.store_to_write(scope, "connections")?;
        let address = parse_address(address)?;
        let mut fields = BTreeMap::from([(kind.secret_field().to_owned(), login.token)]);
        match (kind.user_field(), login.user) {
            (Some(name), Some(user)) => drop(fields.insert(name.to_owned(), user.into())),
            (_, None) if kind == CredentialKind::GitLogin => {
                return Err(ServiceError::invalid("a Git login needs a user name"));
            }
            _ => {}
        }
        // Each organization on Azure's one host may have a token of its own.
        let has_own_path = kind == CredentialKind::AzureDevOps && address.path() != "/";
        let is_public =
            !has_own_path && kind.public_address().is_some_and(|public| public.origin() == address.origin());
        let url = address.as_str().trim_end_matches('/');

        let hosts = self.hosts(Some(&store), &Secrets::default()).await?;
        let is_same_place = |host: &HostConnection| match &host.address {
            Some(own) if kind == CredentialKind::AzureDevOps => own.as_str().trim_end_matches('/') == url,
            _ => host.is_at(&address),
        };
        if let Some(earlier) =
            hosts.iter().find(|host| host.scope == Some(scope) && host.kind == kind && is_same_place(host))
        {
            let mut all = self.read(&store, &earlier.key).await?.unwrap_or_default();
            all.retain(|name, _| Some(name.as_str()) != kind.user_field());
            all.extend(fields);
            return self.set(caller, scope, &earlier.key, all).await.map(drop);
        }

        if !is_public {
            fields.insert(FORGE_FIELD.to_owned(), url.to_owned().into());
        }
        let host_name = &address[url::Position::BeforeHost..url::Position::AfterPort];
        let name = if is_public && kind == CredentialKind::GitHub { GITHUB_KEY } else { host_name };
        let stored = self.ledger.connections(&store).await?;
        let mut key = name.to_owned();
        let mut number = 1;
        while stored.iter().any(|(taken, _)| *taken == key) {
            number += 1;
            key = format!("{name}-{number}");
        }
        self.set(caller, scope, &key, fields).await.map(drop)
    }

    /// There are none if the connection has been changed since it was listed, and is for another host now.
    async fn stored_fields<'a>(
        &self,
        store: &Owner,
        host: &HostConnection,
        names: impl IntoIterator<Item = &'a str>,
        project: Option<&Project>,
    ) -> Result<BTreeMap<String, Secret>, ServiceError> {
        let names = BTreeSet::from_iter(names.into_iter().map(String::from));
        let Some(found) = self.find_in(store, &host.key, &names, project).await?.or_refusal(&host.key)? else {
            return Ok(BTreeMap::new());
        };
        let address = found.policy.forge().map(parse_address).transpose()?.or_else(|| host.kind.public_address());
        Ok(if address.is_some_and(|address| host.is_at(&address)) { found.fields } else { BTreeMap::new() })
    }
}

fn add_connection(
    hosts: &mut Vec<HostConnection>,
    key: &str,
    scope: Option<Scope>,
    names: &[String],
    address: Option<Url>,
) {
    let has = |field: &str| provides(names, field);
    for kind in CredentialKind::ALL {
        // A run gets the first connection that has the key and the field, so a later one cannot be chosen.
        let is_hidden = hosts.iter().any(|earlier| earlier.key == key && earlier.kind == kind);
        if has(kind.secret_field()) && !is_hidden {
            let address = address.clone().or_else(|| kind.public_address());
            let has_user = kind.user_field().is_some_and(has);
            hosts.push(HostConnection { key: key.to_owned(), kind, scope, address, has_user });
        }
    }
}

fn parse_address(text: &str) -> Result<Url, ServiceError> {
    let url = Url::parse(text.trim()).ok().filter(|url| url.scheme() == "https");
    url.ok_or_else(|| ServiceError::invalid(format!("{FORGE_FIELD} must have the form https://HOST")))
}

/// Drops what a request has sent only for the server's own use, since admission refuses a field that no run declares.
pub fn keep_declared_credentials(sent: &mut Secrets, declared: &Declared) {
    let is_for_a_host = |name: &str| {
        let is_credential = |kind: &CredentialKind| kind.secret_field() == name || kind.user_field() == Some(name);
        name == FORGE_FIELD || CredentialKind::ALL.iter().any(is_credential)
    };
    for (key, fields) in &mut sent.connections {
        fields.retain(|name, _| !is_for_a_host(name) || declared.get(key).is_some_and(|names| names.contains(name)));
    }
    sent.connections.retain(|_, fields| !fields.is_empty());
}
