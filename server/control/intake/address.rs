//! Reads a repository's address as people paste it.

use url::Url;
use zeroshot_protocol::forge::{ForgeKind, is_repository};

use super::params::is_commit_id;

const MAX_ADDRESS_BYTES: usize = 2048;
const FORMS: &str = "a repository is an https:// or SSH address, or OWNER/NAME on github.com";

#[derive(Debug, PartialEq)]
pub enum Address {
    /// It may be that of a page in the repository.
    Https(Url),
    Ssh {
        /// As Git is to get it.
        url: String,
        host: String,
        path: String,
    },
}

impl Address {
    /// An error never repeats the text, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim().trim_start_matches("git clone ").trim_matches([' ', '<', '>', '"', '\'', '`']);
        let text = text.split('#').next().unwrap_or_default().trim_end();
        if text.len() > MAX_ADDRESS_BYTES || text.contains(|c: char| c.is_whitespace() || c.is_control() || c == '\\') {
            return Err(FORMS.to_owned());
        }
        if let Some((scheme, _)) = text.split_once("://") {
            return match scheme.to_lowercase().as_str() {
                "https" => Self::https(text),
                "ssh" => Self::ssh(text, text),
                "http" => Err("a repository is reached over HTTPS or SSH, not plain HTTP".to_owned()),
                _ => Err(FORMS.to_owned()),
            };
        }
        let (first, _) = text.split_once('/').unwrap_or((text, ""));
        match first.split_once(':') {
            Some((host, port)) if !host.contains('@') && port.parse::<u16>().is_ok() => {
                Self::https(&format!("https://{text}"))
            }
            Some(_) => Self::ssh(text, &format!("ssh://{}", text.replacen(':', "/", 1))),
            // No owner on github.com has a dot in its name.
            None if first.contains('.') => Self::https(&format!("https://{text}")),
            None if is_repository(bare_path(text), ForgeKind::GitHub) && !text.starts_with('/') => {
                Self::https(&format!("{}/{text}", ForgeKind::GitHub.public_base()))
            }
            None => Err(FORMS.to_owned()),
        }
    }

    fn https(text: &str) -> Result<Self, String> {
        let mut url = Url::parse(text).map_err(|error| format!("{FORMS}, and this has an {error}"))?;
        if url.password().is_some() {
            return Err("the repository's address has a password in it; store that as a connection".to_owned());
        }
        if bare_path(url.path()).is_empty() {
            return Err("the address names a host, but no repository on it".to_owned());
        }
        // Some hosts put the reader's name in the address that they offer for cloning.
        url.set_username("").map_err(|()| FORMS)?;
        if let Some(host @ ("github.com" | "gitlab.com")) = url.host_str().and_then(|host| host.strip_prefix("www.")) {
            let host = host.to_owned();
            url.set_host(Some(&host)).map_err(|_| FORMS)?;
        }
        Ok(Self::Https(url))
    }

    fn ssh(text: &str, as_url: &str) -> Result<Self, String> {
        let url = Url::parse(as_url).ok().filter(|url| url.password().is_none()).ok_or(FORMS)?;
        let path = bare_path(url.path());
        let host = url.host_str().filter(|_| !path.is_empty()).ok_or(FORMS)?;
        Ok(Self::Ssh { url: text.trim_end_matches('/').to_owned(), host: host.to_lowercase(), path: path.to_owned() })
    }
}

/// Without the slashes around it, and without `.git`.
pub fn bare_path(path: &str) -> &str {
    let path = path.trim_matches('/');
    path.strip_suffix(".git").unwrap_or(path)
}

/// What a page in a repository shows.
#[derive(Debug, Default, PartialEq)]
pub struct Page {
    /// A branch's name may have slashes, and a file's path may follow it. So these are all that it can be, longest first.
    pub branches: Vec<String>,
    pub revision: Option<String>,
}

/// Splits a path below a host's base into that of the repository, and the page in it.
pub fn split_page(path: &str, forge: Option<ForgeKind>) -> (String, Page) {
    let parts = Vec::from_iter(path.split('/').filter(|part| !part.is_empty()));
    let is_page_at = |index: &usize| {
        matches!(parts[*index..], ["-", ..] | ["tree" | "blob" | "commit", _, ..] | ["src", "branch" | "commit", _, ..])
    };
    let length = match forge {
        Some(ForgeKind::GitHub | ForgeKind::Gitea) => parts.len().min(2),
        _ if parts.last().is_some_and(|last| last.ends_with(".git")) => parts.len(),
        _ => (2..parts.len()).find(is_page_at).unwrap_or(parts.len()),
    };
    let (repository, page) = parts.split_at(length);
    let page = match page.strip_prefix(&["-"]).unwrap_or(page) {
        ["commit", id, ..] | ["src", "commit", id, ..] if is_commit_id(id) => Page::of_commit(id),
        ["tree" | "blob", id, ..] if is_commit_id(id) && id.len() >= 40 => Page::of_commit(id),
        ["src" | "commits", "branch", rest @ ..] | ["tree" | "blob" | "commits", rest @ ..] => Page::of_branch(rest),
        _ => Page::default(),
    };
    (repository.join("/"), page)
}

impl Page {
    fn of_commit(id: &str) -> Self {
        Self { branches: Vec::new(), revision: Some(id.to_lowercase()) }
    }

    fn of_branch(parts: &[&str]) -> Self {
        let branches = (1..=parts.len()).rev().map(|length| decoded(&parts[..length].join("/")));
        Self { branches: branches.collect(), revision: None }
    }
}

fn decoded(path: &str) -> String {
    // In a path, unlike in a form, these three stand for themselves.
    let as_form = path.replace('+', "%2B").replace('&', "%26").replace('=', "%3D");
    url::form_urlencoded::parse(as_form.as_bytes()).map(|(name, _)| name).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_each_form_of_address() {
        for (text, url) in [
            (" acme/app\n", "https://github.com/acme/app"),
            ("acme/app.js.git/", "https://github.com/acme/app.js.git/"),
            ("www.github.com/acme/app#readme", "https://github.com/acme/app"),
            ("git clone https://me@Git.test/acme/app.git", "https://git.test/acme/app.git"),
            ("<git.test:8443/acme/app>", "https://git.test:8443/acme/app"),
        ] {
            assert_eq!(Address::parse(text), Ok(Address::Https(url.parse().unwrap())), "{text}");
        }
        for url in ["git@git.test:acme/app.git", "ssh://git@git.test:2222/acme/app"] {
            let ssh = Address::Ssh { url: url.to_owned(), host: "git.test".to_owned(), path: "acme/app".to_owned() };
            assert_eq!(Address::parse(&format!("{url}/ ")), Ok(ssh));
        }
    }

    #[test]
    fn refuses_what_is_no_repository_without_repeating_it() {
        for text in [
            "app",
            "/srv/app",
            "a/b/c",
            "two words",
            "http://git.test/a/b",
            "file:///srv/app",
            "https://git.test/",
            "https://me:hunter2@git.test/a/b",
            "ssh://me:hunter2@git.test/a/b",
        ] {
            assert!(Address::parse(text).is_err_and(|problem| !problem.contains("hunter2")), "{text}");
        }
    }

    #[test]
    fn finds_the_repository_in_a_pages_address() {
        let (github, gitlab, gitea) = (Some(ForgeKind::GitHub), Some(ForgeKind::GitLab), Some(ForgeKind::Gitea));
        for (path, forge, repository, branches, revision) in [
            ("/a/b/pulls", github, "a/b", "", None),
            ("/a/b/tree/fix/c%2B+/", github, "a/b", "fix/c++ fix", None),
            ("/a/b/commit/ABCDEF1", github, "a/b", "", Some("abcdef1")),
            ("/a/b/c/-/tree/dev", gitlab, "a/b/c", "dev", None),
            ("/a/b/src/branch/dev", gitea, "a/b", "dev", None),
            ("/a/b/tree/dev", None, "a/b", "dev", None),
            ("/srv/git/tree/b.git", None, "srv/git/tree/b.git", "", None),
        ] {
            let (found, page) = split_page(path, forge);
            assert_eq!(
                (&*found, &*page.branches.join(" "), page.revision.as_deref()),
                (repository, branches, revision)
            );
        }
    }
}
