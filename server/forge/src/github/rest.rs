//! The objects of GitHub's REST API, as far as we read them.

use serde::Deserialize;
use zeroshot_protocol::forge::ReviewScope;

use crate::shared::{EMPTY_CHANGE_REQUEST, location};
use crate::{Comment, Error, Feedback, Pull, PullState, Result};

#[derive(Deserialize)]
pub struct PullRequest {
    number: u64,
    html_url: String,
    pub title: String,
    pub body: Option<String>,
    state: String,
    merged_at: Option<String>,
    /// Until the merge, this is a test merge commit.
    merge_commit_sha: Option<String>,
    head: Side,
    base: Side,
}

#[derive(Deserialize)]
struct Side {
    #[serde(rename = "ref")]
    branch: String,
    sha: String,
    /// Absent once a fork is deleted.
    repo: Option<Repository>,
}

#[derive(Deserialize, PartialEq)]
struct Repository {
    full_name: String,
}

impl PullRequest {
    /// GitHub ignores a filter that it cannot resolve, and an owner's fork may have a branch of the same name.
    pub fn has_branches(&self, head: &str, base: Option<&str>) -> bool {
        self.head.branch == head && base.is_none_or(|base| self.base.branch == base) && self.head.repo == self.base.repo
    }

    pub fn into_pull(self) -> Result<Pull> {
        let state = match (self.merged_at, self.merge_commit_sha) {
            (Some(_), Some(commit)) => PullState::Merged(commit),
            (Some(_), None) => return Err(Error::transient("GitHub has not named the merge commit yet")),
            (None, _) if self.state == "closed" => PullState::Closed,
            (None, _) => PullState::Open,
        };
        let body = self.body.unwrap_or_default();
        Ok(Pull { number: self.number, url: self.html_url, title: self.title, body, head: self.head.sha, state })
    }

    pub fn scope(&self) -> Result<ReviewScope> {
        let (Some(base), Some(head)) = (&self.base.repo, &self.head.repo) else {
            return Err(Error::Refused(format!("the repository that {} came from is gone", self.html_url)));
        };
        Ok(ReviewScope {
            base_repository: base.full_name.clone(),
            base_branch: self.base.branch.clone(),
            base_revision: self.base.sha.clone(),
            head_repository: head.full_name.clone(),
            head_branch: self.head.branch.clone(),
            head_revision: self.head.sha.clone(),
        })
    }
}

#[derive(Deserialize)]
pub struct Reference {
    pub object: Object,
}

#[derive(Deserialize)]
pub struct Object {
    pub sha: String,
}

#[derive(Deserialize)]
pub struct Comparison {
    pub ahead_by: u64,
}

#[derive(Deserialize)]
pub struct User {
    pub id: u64,
    /// What GraphQL calls its `id`.
    pub node_id: Option<String>,
    login: String,
    #[serde(rename = "type")]
    kind: Option<String>,
}

#[derive(Deserialize)]
pub struct Permission {
    permission: String,
    user: Option<User>,
}

impl Permission {
    /// The look-up goes by name, and a name can pass to another account. Maintainers are reported as `write`.
    pub fn grants_write(&self, user: u64) -> bool {
        matches!(self.permission.as_str(), "write" | "admin")
            && self.user.as_ref().is_some_and(|found| found.id == user)
    }
}

/// A comment, a review or an inline comment.
#[derive(Deserialize)]
pub struct CommentOrReview {
    pub id: u64,
    /// What GraphQL calls its `id`.
    pub node_id: Option<String>,
    /// Absent once the account is deleted.
    pub user: Option<User>,
    body: Option<String>,
    html_url: Option<String>,
    state: Option<String>,
    pull_request_review_id: Option<u64>,
    path: Option<String>,
    /// Unlike `line`, this does not change when later commits move the code, so the comment does not look edited.
    original_line: Option<u64>,
    line: Option<u64>,
}

impl CommentOrReview {
    pub fn into_comment(self) -> Comment {
        Comment { id: self.id.to_string(), url: self.html_url.unwrap_or_default(), body: self.body.unwrap_or_default() }
    }

    /// An app can comment only where it is installed, but it is no collaborator and has no rights to look up.
    pub fn is_from_bot(&self) -> bool {
        self.user.as_ref().is_some_and(|user| user.kind.as_deref() == Some("Bot"))
    }

    fn into_feedback(self, kind: &str) -> Option<(u64, Feedback)> {
        let mut body = self.body.unwrap_or_default();
        if body.trim().is_empty() && self.state.as_deref() == Some("CHANGES_REQUESTED") {
            body = EMPTY_CHANGE_REQUEST.into();
        }
        let user = self.user?;
        let location = location(self.path, self.original_line.or(self.line));
        Some((user.id, Feedback { id: format!("{kind}:{}", self.id), author: user.login, body, location }))
    }
}

/// The published items, each with its author's ID. GitHub also lists the pending reviews of the token's user.
pub fn published(
    comments: Vec<CommentOrReview>,
    mut reviews: Vec<CommentOrReview>,
    mut inline: Vec<CommentOrReview>,
) -> Vec<(u64, Feedback)> {
    for pending in reviews.extract_if(.., |review| review.state.as_deref() == Some("PENDING")) {
        inline.retain(|comment| comment.pull_request_review_id != Some(pending.id));
    }
    [("issue_comment", comments), ("review", reviews), ("review_comment", inline)]
        .into_iter()
        .flat_map(|(kind, items)| items.into_iter().filter_map(move |item| item.into_feedback(kind)))
        .collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn skips_pending_reviews_and_gives_an_empty_change_request_a_text() {
        let user = json!({"id": 5, "login": "reviewer"});
        let reviews = json!([
            {"id": 1, "user": user, "state": "PENDING", "body": "Unsent"},
            {"id": 2, "user": user, "state": "CHANGES_REQUESTED", "body": ""},
        ]);
        let inline = json!([
            {"id": 3, "user": user, "pull_request_review_id": 1, "body": "Unsent"},
            {"id": 4, "user": user, "pull_request_review_id": 2, "body": "Why?", "path": "a.rs", "original_line": 9},
            {"id": 6, "user": null, "body": "From a deleted account"},
        ]);
        let found = published(Vec::new(), from_value(reviews).unwrap(), from_value(inline).unwrap());
        let found = Vec::from_iter(found.iter().map(|(_, it)| (&*it.id, &*it.body, it.location.as_deref())));
        assert_eq!(found, [("review:2", EMPTY_CHANGE_REQUEST, None), ("review_comment:4", "Why?", Some("a.rs:9"))]);
    }

    #[test]
    fn rights_belong_to_an_id_and_not_to_a_name() {
        let grants_write = |permission, id| {
            let answer = json!({"permission": permission, "user": {"id": id, "login": "reviewer"}});
            from_value::<Permission>(answer).unwrap().grants_write(5)
        };
        assert_eq!([grants_write("write", 5), grants_write("read", 5), grants_write("admin", 6)], [true, false, false]);
    }
}
