//! A repository, with its forge and the connections that are for its host.

use url::Url;
use zeroshot_protocol::forge::{ForgeKind, Project, is_repository};
use zeroshot_protocol::source::{Forge, Remote, Source};

use super::address::{Address, Page, bare_path, split_page};
use crate::error::ServiceError;
use crate::team::{CredentialKind, GITHUB_KEY, HostConnection};

pub struct Repository {
    /// For Git.
    pub url: String,
    /// The host's HTTPS address, also for a repository that is reached over SSH.
    pub host: Url,
    pub project: Option<Project>,
    /// The one with the forge's token.
    pub token: Option<HostConnection>,
    /// The one with a Git login or an SSH key.
    pub login: Option<HostConnection>,
    pub page: Page,
}

impl Repository {
    pub fn find(text: &str, hosts: &[HostConnection]) -> Result<Self, ServiceError> {
        match Address::parse(text).map_err(ServiceError::invalid)? {
            Address::Https(url) => Self::over_https(&url, hosts),
            Address::Ssh { url, host, path } => Self::over_ssh(url, &host, &path, hosts),
        }
    }

    fn over_https(url: &Url, hosts: &[HostConnection]) -> Result<Self, ServiceError> {
        let origin = url.origin().ascii_serialization();
        let forge = find_forge(hosts, |address| address.origin() == url.origin());
        let token = forge.as_ref().and_then(|forge| forge.token.cloned());
        let login = hosts.iter().filter(|host| host.kind == CredentialKind::GitLogin).find(|host| match host.scope {
            // Whoever sends a login along with an address means that address.
            None => host.address.is_none() || host.is_at(url),
            Some(_) => host.is_at(url) && token.is_none(),
        });

        let prefix = forge.as_ref().map_or("", |forge| prefix_in(url, &forge.address));
        let (path, page) = split_page(&url.path()[prefix.len()..], forge.as_ref().map(|forge| forge.kind));
        let project = forge.as_ref().map(|forge| project_at(forge.kind, format!("{origin}{prefix}"), &path));
        let project = project.transpose()?;
        Ok(Self {
            url: match &project {
                Some(project) => format!("{}/{}.git", project.base, project.repository),
                None => format!("{origin}/{path}"),
            },
            host: parse_url(&origin)?,
            project,
            token,
            login: login.cloned(),
            page,
        })
    }

    fn over_ssh(url: String, name: &str, path: &str, hosts: &[HostConnection]) -> Result<Self, ServiceError> {
        let is_here = |address: &Url| address.host_str() == Some(name);
        let forge = find_forge(hosts, is_here);
        let base = forge.as_ref().map(|forge| {
            // An SSH address lacks the path under which its forge is served.
            let prefix = forge.address.path().trim_end_matches('/');
            let is_repositorys = format!("/{path}").starts_with(prefix.trim_end_matches(".git"));
            forge.address.origin().ascii_serialization() + if is_repositorys { "" } else { prefix }
        });
        // SSH never sends its key, so one that names no host may be tried on any.
        let keys = || hosts.iter().filter(|host| host.kind == CredentialKind::SshKey);
        let named_key = keys().find(|key| key.address.as_ref().is_some_and(is_here));
        let has_token = forge.as_ref().is_some_and(|forge| forge.token.is_some());
        let key = named_key.or_else(|| keys().find(|key| key.address.is_none() && (key.scope.is_none() || !has_token)));
        match (key, &base) {
            (Some(key), _) => Ok(Self {
                url,
                host: forge
                    .as_ref()
                    .map_or_else(|| parse_url(&format!("https://{name}")), |at| Ok(at.address.clone()))?,
                token: forge.as_ref().and_then(|forge| forge.token.cloned()),
                project: forge.zip(base).map(|(forge, base)| project_at(forge.kind, base, path)).transpose()?,
                login: Some(key.clone()),
                page: Page::default(),
            }),
            (None, Some(base)) => Self::over_https(&parse_url(&format!("{base}/{path}"))?, hosts),
            (None, None) => Err(ServiceError::NoConnection(format!(
                "SSH to {name} needs a connection with GIT_SSH_PRIVATE_KEY and GIT_SSH_KNOWN_HOSTS. Store one, or give \
                 the repository's HTTPS address"
            ))),
        }
    }

    pub fn source(&self, branch: String, revision: String) -> Source {
        let is_plain = self.login.is_none()
            && self.token.as_ref().is_none_or(|token| token.key == GITHUB_KEY && token.scope.is_some());
        if let Some(project) = &self.project
            && project.base == ForgeKind::GitHub.public_base()
            && is_plain
        {
            // As the client names it, so that the history has one name for the repository.
            return Source { repository: project.repository.clone(), branch, revision, remote: None };
        }
        let forge = self.project.as_ref().map(|project| Forge {
            provider: project.kind,
            repository: project.repository.clone(),
            base_url: Some(project.base.clone()).filter(|base| base != project.kind.public_base()),
            connection: self.token.as_ref().map(|token| token.key.clone()),
        });
        let connection = self.login.as_ref().map(|login| login.key.clone());
        let remote = Some(Remote { url: self.url.clone(), connection, forge });
        Source { repository: self.url.clone(), branch, revision, remote }
    }

    /// A refusal that a token for this host may mend.
    pub fn needs_token(&self, message: String) -> ServiceError {
        let host = match &self.project {
            Some(project) => project.base.clone(),
            None => self.host.origin().ascii_serialization(),
        };
        ServiceError::NeedsToken { host, message }
    }

    /// For a forge that is known, and for which there is no token.
    pub fn lacks_token(&self, purpose: &str, project: &Project) -> ServiceError {
        let (base, field) = (&project.base, project.kind.token_field());
        self.needs_token(format!("{purpose} needs a token for {base}: store a connection with {field}"))
    }
}

struct KnownForge<'a> {
    kind: ForgeKind,
    address: Url,
    token: Option<&'a HostConnection>,
}

/// A forge is known by a connection for its host, or by being public. It is never guessed from a host's name.
fn find_forge(hosts: &[HostConnection], is_here: impl Fn(&Url) -> bool) -> Option<KnownForge<'_>> {
    let connected = hosts.iter().map(|host| (host.kind, host.address.clone(), Some(host)));
    let public = CredentialKind::ALL.map(|kind| (kind, kind.public_address(), None));
    connected.chain(public).find_map(|(kind, address, token)| {
        Some(KnownForge { kind: kind.forge()?, address: address.filter(&is_here)?, token })
    })
}

/// The path under which a forge or a tracker at `address` is served. It is empty if `url` is not well below that, as when
/// a connection has a repository's address in place of its host's.
pub fn prefix_in<'a>(url: &Url, address: &'a Url) -> &'a str {
    let prefix = address.path().trim_end_matches('/');
    let rest = url.path().strip_prefix(prefix).and_then(|rest| rest.strip_prefix('/'));
    if rest.is_some_and(|rest| rest.trim_end_matches('/').contains('/')) { prefix } else { "" }
}

fn project_at(kind: ForgeKind, base: String, path: &str) -> Result<Project, ServiceError> {
    let repository = bare_path(path).to_owned();
    if !is_repository(&repository, kind) {
        return Err(ServiceError::invalid(format!("a repository's address there has the form {base}/OWNER/NAME")));
    }
    Ok(Project { kind, base, repository })
}

fn parse_url(text: &str) -> Result<Url, ServiceError> {
    Url::parse(text).map_err(|error| ServiceError::invalid(format!("the repository's address has an {error}")))
}
