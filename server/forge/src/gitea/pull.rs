//! A pull request, and the repository's settings for merging it.

use serde::Deserialize;
use zeroshot_protocol::forge::ReviewScope;

use crate::{Pull, PullState};

pub const FAST_FORWARD_ONLY: &str = "fast-forward-only";

#[derive(Deserialize)]
pub struct PullRequest {
    pub number: u64,
    html_url: String,
    pub title: String,
    body: String,
    state: String,
    /// Whether the title begins with a prefix such as `WIP:`.
    pub draft: bool,
    /// False for a conflict, but also for a draft and while Gitea is still looking for conflicts.
    pub mergeable: bool,
    pub merged: bool,
    merge_commit_sha: Option<String>,
    pub base: Side,
    pub head: Side,
}

#[derive(Deserialize)]
pub struct Side {
    label: String,
    #[serde(rename = "ref")]
    reference: String,
    pub sha: String,
    repo: Option<Repository>,
}

#[derive(Deserialize, PartialEq)]
struct Repository {
    full_name: String,
}

impl Side {
    pub fn branch(&self) -> &str {
        // Once the branch is deleted, only the label has its name.
        if self.reference.starts_with("refs/pull/") { &self.label } else { &self.reference }
    }
}

impl PullRequest {
    /// A fork's branch of the same name does not count.
    pub fn is_from(&self, branch: &str) -> bool {
        self.head.branch() == branch && self.head.repo == self.base.repo
    }

    pub fn pull_state(&self) -> PullState {
        if self.merged {
            PullState::Merged(self.merge_commit_sha.clone().unwrap_or_else(|| self.head.sha.clone()))
        } else if self.state == "open" {
            PullState::Open
        } else {
            PullState::Closed
        }
    }

    pub fn into_pull(self) -> Pull {
        let state = self.pull_state();
        Pull { number: self.number, url: self.html_url, title: self.title, body: self.body, head: self.head.sha, state }
    }

    pub fn into_scope(self) -> Option<ReviewScope> {
        Some(ReviewScope {
            base_branch: self.base.branch().to_owned(),
            base_repository: self.base.repo?.full_name,
            base_revision: self.base.sha,
            head_branch: self.head.branch().to_owned(),
            head_repository: self.head.repo?.full_name,
            head_revision: self.head.sha,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    default_merge_style: String,
    allow_merge_commits: bool,
    allow_squash_merge: bool,
    allow_rebase: bool,
    allow_rebase_explicit: bool,
    allow_fast_forward_only_merge: bool,
}

impl Settings {
    /// The repository's default, which it need not allow, or else the first that it allows.
    pub fn merge_style(&self) -> Option<&'static str> {
        let styles = [
            ("merge", self.allow_merge_commits),
            ("squash", self.allow_squash_merge),
            ("rebase", self.allow_rebase),
            ("rebase-merge", self.allow_rebase_explicit),
            (FAST_FORWARD_ONLY, self.allow_fast_forward_only_merge),
        ];
        let mut allowed = styles.into_iter().filter(|(_, is_allowed)| *is_allowed).map(|(style, _)| style);
        allowed.clone().find(|style| *style == self.default_merge_style).or_else(|| allowed.next())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn merges_in_the_default_style_only_if_that_is_allowed() {
        let style = |default: &str| {
            let default_merge_style = default.to_owned();
            Settings { default_merge_style, allow_squash_merge: true, allow_rebase: true, ..Settings::default() }
                .merge_style()
        };
        assert_eq!([style("rebase"), style("merge")], [Some("rebase"), Some("squash")]);
        assert_eq!(Settings::default().merge_style(), None);
    }
}
