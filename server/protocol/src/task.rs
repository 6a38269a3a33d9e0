//! The issue or work item that a run was started from.

use serde::{Deserialize, Serialize};

use crate::forge::{Discussion, ForgeKind, Project};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TrackerKind {
    GitHub,
    GitLab,
    /// Also Forgejo.
    Gitea,
    Jira,
    AzureDevOps,
}

impl TrackerKind {
    pub fn name(self) -> &'static str {
        match self {
            Self::GitHub => "GitHub",
            Self::GitLab => "GitLab",
            Self::Gitea => "Gitea",
            Self::Jira => "Jira",
            Self::AzureDevOps => "Azure DevOps",
        }
    }

    pub fn forge(self) -> Option<ForgeKind> {
        match self {
            Self::GitHub => Some(ForgeKind::GitHub),
            Self::GitLab => Some(ForgeKind::GitLab),
            Self::Gitea => Some(ForgeKind::Gitea),
            Self::Jira | Self::AzureDevOps => None,
        }
    }
}

impl From<ForgeKind> for TrackerKind {
    fn from(kind: ForgeKind) -> Self {
        match kind {
            ForgeKind::GitHub => Self::GitHub,
            ForgeKind::GitLab => Self::GitLab,
            ForgeKind::Gitea => Self::Gitea,
        }
    }
}

/// Both texts are built from checked names and numbers, so nothing that the task's author wrote is in them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskLink {
    pub tracker: TrackerKind,
    /// The task's web page.
    pub url: String,
    /// Such as `acme/app#7`, `APP-7` or `AB#7`.
    pub key: String,
}

impl TaskLink {
    /// The line by which a pull request in `project` refers to the task, and closes it if that forge can.
    pub fn reference_in(&self, project: &Project) -> String {
        let Self { tracker, url, key } = self;
        let on_same_forge = Discussion::parse(url, project.kind, &project.base);
        match (on_same_forge.filter(|_| tracker.forge() == Some(project.kind)), tracker, project.kind) {
            (Some((home, Discussion::Issue(number))), ..) => {
                let is_here = home.repository.eq_ignore_ascii_case(&project.repository);
                format!("Closes {}#{number}", if is_here { "" } else { &home.repository })
            }
            (_, TrackerKind::Jira, ForgeKind::GitLab) => format!("Closes {key} (<{url}>)"),
            (_, TrackerKind::AzureDevOps, ForgeKind::GitHub) => format!("Fixes {key} (<{url}>)"),
            (_, TrackerKind::Jira | TrackerKind::AzureDevOps, _) => format!("Refers to {key} (<{url}>)"),
            // Another forge's key would name one of this forge's own issues.
            _ => format!("Refers to <{url}>"),
        }
    }
}

/// Whether `text` has the form of `APP-7`.
pub fn is_jira_key(text: &str) -> bool {
    text.split_once('-').is_some_and(|(project, number)| {
        project.starts_with(|c: char| c.is_ascii_uppercase())
            && project.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
            && !number.is_empty()
            && number.chars().all(|c| c.is_ascii_digit())
    })
}

#[cfg(test)]
mod tests {
    use super::TrackerKind::{AzureDevOps, GitHub, GitLab, Gitea, Jira};
    use super::*;

    #[test]
    fn a_pull_request_closes_its_task_only_where_the_forge_can() {
        for (forge, tracker, url, key, line) in [
            (GitHub, GitHub, "https://git.test/Acme/App/issues/7", "", "Closes #7"),
            (Gitea, Gitea, "https://git.test/acme/plans/issues/7", "", "Closes acme/plans#7"),
            (GitLab, GitLab, "https://git.test/acme/a/b/-/issues/7", "", "Closes acme/a/b#7"),
            (GitHub, GitHub, "https://git.test/acme/app/pull/7", "", "Refers to <URL>"),
            (GitHub, GitHub, "https://github.com/acme/app/issues/7", "", "Refers to <URL>"),
            (GitLab, Jira, "https://jira.test/browse/APP-7", "APP-7", "Closes APP-7 (<URL>)"),
            (GitHub, Jira, "https://jira.test/browse/APP-7", "APP-7", "Refers to APP-7 (<URL>)"),
            (GitHub, AzureDevOps, "https://dev.azure.com/acme/_workitems/edit/7", "AB#7", "Fixes AB#7 (<URL>)"),
            (Gitea, AzureDevOps, "https://dev.azure.com/acme/_workitems/edit/7", "AB#7", "Refers to AB#7 (<URL>)"),
        ] {
            let kind = forge.forge().unwrap();
            let project = Project { kind, base: "https://git.test".into(), repository: "acme/app".into() };
            let link = TaskLink { tracker, url: url.into(), key: key.into() };
            assert_eq!(link.reference_in(&project), line.replace("URL", url));
        }
    }
}
