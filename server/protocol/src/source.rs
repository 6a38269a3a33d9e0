//! Where a run's code comes from.

use serde::{Deserialize, Serialize};
use url::Url;

use crate::forge::{ForgeKind, Project, is_repository};
use crate::text::abridge;

const MAX_REPOSITORY_BYTES: usize = 255;
const MAX_CONNECTION_BYTES: usize = 128;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    /// `owner/name` on github.com, or else the remote's URL.
    pub repository: String,
    pub branch: String,
    pub revision: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub remote: Option<Remote>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Remote {
    pub url: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub forge: Option<Forge>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Forge {
    pub provider: ForgeKind,
    pub repository: String,
    #[serde(rename = "baseUrl", skip_serializing_if = "Option::is_none")]
    pub base_url: Option<String>,
    /// The connection with the forge's token, for a run that has no delivery to declare it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection: Option<String>,
}

/// The one place to which a source's credential may go.
#[derive(Debug, PartialEq)]
pub enum Host {
    Https { origin: String, name: String },
    Ssh { name: String },
}

impl Host {
    /// Git is told to fetch an HTTPS host's SSH addresses over HTTPS.
    pub(crate) fn reaches(&self, other: &Self) -> bool {
        self == other || matches!((self, other), (Self::Https { name, .. }, Self::Ssh { name: same }) if name == same)
    }
}

impl Source {
    pub fn url(&self) -> String {
        match &self.remote {
            Some(remote) => remote.url.clone(),
            None => format!("https://github.com/{}.git", self.repository),
        }
    }

    /// The host and the path, which are the same for a repository's HTTPS and SSH addresses.
    pub fn identity(&self) -> String {
        let Some(url) = self.parsed_url() else { return self.url() };
        let path = url.path().trim_matches('/').trim_end_matches(".git");
        format!("{}/{path}", url.host_str().unwrap_or_default()).to_lowercase()
    }

    pub fn connection(&self) -> Option<&str> {
        self.remote.as_ref()?.connection.as_deref()
    }

    /// The connection and the field that hold the forge's token, if the source names them.
    pub fn token_connection(&self) -> Option<(&str, &'static str)> {
        let forge = self.remote.as_ref()?.forge.as_ref()?;
        Some((forge.connection.as_deref()?, forge.provider.token_field()))
    }

    /// The forge that the client says the source is on. It is never guessed from the address.
    pub fn project(&self) -> Option<Project> {
        let (kind, repository, base) = match &self.remote {
            None => (ForgeKind::GitHub, &self.repository, None),
            Some(remote) => {
                remote.forge.as_ref().map(|forge| (forge.provider, &forge.repository, forge.base_url.as_deref()))?
            }
        };
        let base = base.unwrap_or(kind.public_base()).trim_end_matches('/').to_owned();
        Some(Project { kind, base, repository: repository.clone() })
    }

    /// The source without what client 10.19.1 refuses. One such run would otherwise break the client's whole list.
    pub fn for_client(&self) -> Self {
        let mut source = self.clone();
        source.branch = self.branch.replace(|c: char| !c.is_ascii(), "_");
        if let Some(remote) = &mut source.remote {
            remote.connection.take_if(|key| !is_plain_within(key, MAX_CONNECTION_BYTES));
            remote.forge.take_if(|forge| forge.provider != ForgeKind::GitHub || forge.base_url.is_some());
            match &mut remote.forge {
                Some(forge) => forge.connection = None,
                None => source.repository = abridge(&remote.url, MAX_REPOSITORY_BYTES).into_owned(),
            }
        }
        source
    }

    /// Whether the remote is that project, so that the project's token goes nowhere else.
    fn is_at(&self, project: &Project) -> bool {
        let Ok(base) = Url::parse(&project.base) else { return false };
        let url = self.url().to_lowercase();
        let url = url.trim_end_matches('/').trim_end_matches(".git");
        let rest = url.strip_suffix(&project.repository.to_lowercase()).unwrap_or_default();
        let is_plain = base.scheme() == "https"
            && base.as_str().trim_end_matches('/') == project.base
            && !project.base.contains(['@', '?', '#']);
        is_plain
            && is_repository(&project.repository, project.kind)
            && match self.host() {
                Some(Host::Https { .. }) => rest == project.base.to_lowercase() + "/",
                Some(Host::Ssh { name }) => base.host_str() == Some(&name) && rest.ends_with(['/', ':']),
                None => false,
            }
    }

    /// `None` unless the URL is HTTPS or SSH and free of credentials.
    pub fn host(&self) -> Option<Host> {
        let url = self.parsed_url()?;
        let name = url.host_str()?.trim_matches(['[', ']']).to_owned();
        let is_name = |text: &str| !text.starts_with('-') && is_made_of(text, "._-:");
        if !is_name(&name) || url.password().is_some() || url.query().is_some() || url.fragment().is_some() {
            return None;
        }
        match (url.scheme(), url.username()) {
            ("https", "") => Some(Host::Https { origin: url.origin().ascii_serialization(), name }),
            ("ssh", user) if !user.starts_with('-') => Some(Host::Ssh { name }),
            _ => None,
        }
    }

    fn parsed_url(&self) -> Option<Url> {
        let text = self.url();
        // Git and `Url` read a backslash differently, and so could disagree on the host.
        if text.len() > 2048 || text.contains(|c: char| c.is_whitespace() || c.is_control() || c == '\\') {
            return None;
        }
        let parsed = match text.split_once(':')? {
            ("https" | "ssh", rest) if rest.starts_with("//") => Url::parse(&text),
            (login, path) if !path.starts_with([':', '-']) && !path.starts_with("//") && !login.contains('/') => {
                Url::parse(&format!("ssh://{login}/{path}"))
            }
            _ => return None,
        };
        parsed.ok()
    }

    /// Everything here ends up in Git's arguments or the client's output. The error starts with the field.
    pub(crate) fn check(&self) -> Result<(), &'static str> {
        if !is_plain_within(&self.repository, MAX_REPOSITORY_BYTES) {
            Err("repository: must be 1 to 255 bytes of plain text")
        } else if self.remote.is_none() && !is_repository(&self.repository, ForgeKind::GitHub) {
            Err("repository: must be OWNER/NAME on github.com, since there is no remote")
        } else if self.host().is_none() {
            Err("remote.url: must be an https://, ssh:// or user@host:path address without credentials")
        } else if self.project().is_some_and(|project| !self.is_at(&project)) {
            Err(
                "remote.forge: its baseUrl must be HTTPS, and with its repository must name the same place as remote.url",
            )
        } else if !is_branch(&self.branch) {
            Err("branch: is not a name that Git allows for a branch")
        } else if ![40, 64].contains(&self.revision.len())
            || !self.revision.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
        {
            Err("revision: must be a whole commit ID, 40 or 64 hexadecimal digits in lower case")
        } else {
            Ok(())
        }
    }
}

fn is_plain_within(text: &str, bytes: usize) -> bool {
    (1..=bytes).contains(&text.len()) && !text.contains(char::is_control)
}

fn is_made_of(text: &str, punctuation: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
}

/// The rules of `git check-ref-format --branch`.
pub fn is_branch(name: &str) -> bool {
    name.len() <= 255
        && !name.starts_with('-')
        && !name.ends_with('.')
        && !name.contains("..")
        && !name.contains("@{")
        && !name.contains(|c: char| c.is_control() || " ~^:?*[\\".contains(c))
        && name.split('/').all(|part| !part.is_empty() && !part.starts_with('.') && !part.ends_with(".lock"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn source_at(url: &str) -> Source {
        let remote = Some(Remote { url: url.to_owned(), connection: None, forge: None });
        Source { repository: url.to_owned(), branch: "main".to_owned(), revision: "a".repeat(40), remote }
    }

    fn host_of(url: &str) -> Option<Host> {
        source_at(url).host()
    }

    #[test]
    fn a_repository_has_one_identity_under_all_its_addresses() {
        for url in
            ["https://Git.test/a/b.git", "https://git.test/A/b/", "git@git.test:a/b", "ssh://git.test:22/a/b.git"]
        {
            assert_eq!(source_at(url).identity(), "git.test/a/b", "{url}");
        }
    }

    #[test]
    fn finds_the_host_in_each_form_of_address() {
        let https = Host::Https { origin: "https://git.test:8443".to_owned(), name: "git.test".to_owned() };
        assert_eq!(host_of("https://Git.test:8443/a/b.git"), Some(https));
        for url in ["git@git.test:a/b.git", "git.test:/srv/b.git", "ssh://git@git.test:2222/a/b.git"] {
            assert_eq!(host_of(url), Some(Host::Ssh { name: "git.test".to_owned() }), "{url}");
        }
    }

    #[test]
    fn refuses_other_transports_options_and_credentials() {
        for url in [
            "http://git.test/a",
            "file:///etc",
            "/srv/a:b",
            "ext::sh",
            "-oProxyCommand=x:a",
            "ssh://-oProxyCommand=x/a",
            "https://me:secret@git.test/a",
            "https://token@git.test/a",
            "https://git.test\\@other.test/a",
        ] {
            assert_eq!(host_of(url), None, "{url}");
        }
    }

    #[test]
    fn a_branch_cannot_pass_for_an_option_or_a_refspec() {
        assert!(is_branch("release/1.2-é"));
        for name in ["", "-x", "a:b", "a*", "a..b", "a/", "a/.b", "a.lock"] {
            assert!(!is_branch(name), "{name}");
        }
    }
}
