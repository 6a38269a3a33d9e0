//! Places on a forge, as a submission names them.

use serde::{Deserialize, Serialize};
use url::Url;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum ForgeKind {
    #[serde(rename = "source.github")]
    GitHub,
    #[serde(rename = "source.gitlab")]
    GitLab,
    /// Also Forgejo.
    #[serde(rename = "source.gitea")]
    Gitea,
}

impl ForgeKind {
    pub const ALL: [Self; 3] = [Self::GitHub, Self::GitLab, Self::Gitea];

    pub fn public_base(self) -> &'static str {
        match self {
            Self::GitHub => "https://github.com",
            Self::GitLab => "https://gitlab.com",
            Self::Gitea => "https://codeberg.org",
        }
    }

    /// The connection field that holds a token for this forge.
    pub fn token_field(self) -> &'static str {
        match self {
            Self::GitHub => "GH_TOKEN",
            Self::GitLab => "GITLAB_TOKEN",
            Self::Gitea => "GITEA_TOKEN",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Project {
    pub kind: ForgeKind,
    /// The HTTPS address of the forge's web pages, without a final slash. GitLab's and Gitea's may have a path.
    pub base: String,
    /// `owner/name`; on GitLab there may be more groups.
    pub repository: String,
}

impl Project {
    /// The address of a page such as `tree` or `commit`.
    pub fn page(&self, kind: &str, name: &str) -> String {
        let separator = if self.kind == ForgeKind::GitLab { "/-" } else { "" };
        let kind = if self.kind == ForgeKind::Gitea && kind == "tree" { "src/branch" } else { kind };
        format!("{}/{}{separator}/{kind}/{name}", self.base, self.repository)
    }
}

/// Something that can be commented on, by its number.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Discussion {
    Issue(u64),
    Pull(u64),
}

impl Discussion {
    /// Reads the address of an issue or a pull request on the forge at `base`, as a browser shows it.
    pub fn parse(text: &str, kind: ForgeKind, base: &str) -> Option<(Project, Self)> {
        let url = Url::parse(text).ok()?;
        let base_url = Url::parse(base).ok()?;
        let path = url.path().strip_prefix(base_url.path().trim_end_matches('/'))?.strip_prefix('/')?;
        let (repository, page) = match kind {
            ForgeKind::GitHub | ForgeKind::Gitea => {
                path.match_indices('/').nth(1).map(|(at, _)| (&path[..at], &path[at + 1..]))?
            }
            ForgeKind::GitLab => path.split_once("/-/")?,
        };
        let mut page = page.split('/');
        let word = page.next()?;
        let number = page.next()?.parse().ok().filter(|number| *number > 0)?;
        let discussion = match (kind, word) {
            (_, "issues") => Self::Issue(number),
            (ForgeKind::GitHub, "pull") | (ForgeKind::GitLab, "merge_requests") | (ForgeKind::Gitea, "pulls") => {
                Self::Pull(number)
            }
            _ => return None,
        };
        let project = Project { kind, base: base.to_owned(), repository: repository.to_owned() };
        (url.origin() == base_url.origin() && url.username().is_empty() && is_repository(repository, kind))
            .then_some((project, discussion))
    }
}

pub fn is_repository(name: &str, kind: ForgeKind) -> bool {
    let is_part = |part: &str| {
        !matches!(part, "" | "." | "..") && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
    };
    let parts = name.split('/').count();
    name.split('/').all(is_part) && (parts == 2 || parts > 2 && kind == ForgeKind::GitLab)
}

/// The two sides of a pull request, as they were when its review began.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ReviewScope {
    pub base_repository: String,
    pub base_branch: String,
    pub base_revision: String,
    pub head_repository: String,
    pub head_branch: String,
    pub head_revision: String,
}

/// Where a run's comment goes. It comes from the submission, so no agent can choose it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Destination {
    pub url: String,
    pub project: Project,
    pub discussion: Discussion,
    /// For a pull request.
    pub scope: Option<ReviewScope>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_addresses_as_browsers_show_them() {
        let on =
            |kind, base, text| Discussion::parse(text, kind, base).map(|(project, found)| (project.repository, found));
        let github = |text| on(ForgeKind::GitHub, "https://github.com", text);
        assert_eq!(
            github(" https://github.com/a/b/pull/7/files?w=1#x\r\n"),
            Some(("a/b".to_owned(), Discussion::Pull(7)))
        );
        for other in [
            "https://github.com.other.test/a/b/pull/7",
            "http://github.com/a/b/pull/7",
            "https://github.com/a/b/issues/0",
        ] {
            assert_eq!(github(other), None, "{other}");
        }
        let gitlab = on(ForgeKind::GitLab, "https://git.test/lab", "https://git.test/lab/a/b/c/-/issues/3");
        assert_eq!(gitlab, Some(("a/b/c".to_owned(), Discussion::Issue(3))));
        let gitea = on(ForgeKind::Gitea, "https://git.test/tea", "https://git.test/tea/a/b/pulls/4/files");
        assert_eq!(gitea, Some(("a/b".to_owned(), Discussion::Pull(4))));
    }
}
