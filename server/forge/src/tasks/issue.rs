//! Issues, comments and pull requests in the form that GitHub and Gitea share.

use serde::Deserialize;
use serde::de::IgnoredAny;
use zeroshot_protocol::forge::{Discussion, ReviewScope};

use super::address::Place;
use super::{Content, Moment, TaskComment, check_comment_count};
use crate::{Error, Result};

/// A pull request is an issue too.
#[derive(Deserialize)]
pub struct Issue {
    pub html_url: String,
    pub title: String,
    pub body: Option<String>,
    pub pull_request: Option<IgnoredAny>,
    #[serde(default)]
    comments: usize,
    pub(super) updated_at: Option<Moment>,
    /// How often the body has been edited, from Gitea 1.26 on.
    pub(super) content_version: Option<u64>,
}

impl Issue {
    /// A forge redirects to an issue that was transferred, and we would pair it with the wrong code.
    pub fn check_is_in(&self, repository: &str) -> Result<()> {
        let home = self.html_url.rsplitn(3, '/').nth(2).unwrap_or_default();
        if !home.to_lowercase().ends_with(&format!("/{}", repository.to_lowercase())) {
            return Err(Error::Refused(format!("the issue has moved: use {}", self.html_url)));
        }
        Ok(())
    }

    /// The forge knows better than the address whether a number is a pull request's.
    pub(super) fn into_content(self, place: &Place) -> Result<Content> {
        self.check_is_in(&place.project.repository)?;
        check_comment_count(self.comments)?;
        let kind = if self.pull_request.is_some() { Discussion::Pull } else { Discussion::Issue };
        let link = Place { project: place.project.clone(), discussion: kind(place.number()) }.link();
        Ok(Content { link, title: self.title, body: self.body.unwrap_or_default(), branch: None, project: None })
    }
}

#[derive(Deserialize)]
pub(super) struct IssueComment {
    /// Absent once the account is deleted.
    user: Option<User>,
    body: Option<String>,
    updated_at: Moment,
}

#[derive(Deserialize)]
struct User {
    /// Gitea's own users, such as that of Actions, have negative IDs.
    id: i64,
    login: String,
    #[serde(rename = "type")]
    kind: Option<String>,
}

impl IssueComment {
    pub fn by_a_person(self) -> Option<TaskComment<u64>> {
        let user = self.user.filter(|user| user.kind.as_deref() != Some("Bot"))?;
        let id = u64::try_from(user.id).ok()?;
        Some(TaskComment { user: id, author: user.login, body: self.body?, changed_at: self.updated_at })
    }
}

/// The branch of a pull request, which must be in the repository that the run checks out.
pub(super) fn head_branch(scope: ReviewScope) -> Result<String> {
    if scope.head_repository != scope.base_repository {
        return Err(Error::Refused(format!(
            "its branch is in the fork {}. Start the run on that repository, and describe the task",
            scope.head_repository
        )));
    }
    Ok(scope.head_branch)
}
