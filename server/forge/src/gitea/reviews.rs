//! What people have said on a pull request.

use serde::Deserialize;

use crate::shared::{EMPTY_CHANGE_REQUEST, location};
use crate::{Comment, Feedback};

#[derive(Deserialize)]
pub struct User {
    /// Negative for the user of Actions, and for one who has been deleted.
    id: i64,
    login: String,
}

impl User {
    /// `None` unless it is a person's account.
    fn says(self, id: String, body: String, location: Option<String>) -> Option<(u64, Feedback)> {
        let user = u64::try_from(self.id).ok().filter(|user| *user > 0)?;
        Some((user, Feedback { id, author: self.login, body, location }))
    }
}

/// A comment in the conversation, or on a line.
#[derive(Deserialize)]
pub struct Remark {
    id: u64,
    html_url: String,
    body: String,
    user: Option<User>,
    path: Option<String>,
    /// The line in the new file. It is 0 for a removed line, which `original_position` names.
    position: Option<u64>,
    original_position: Option<u64>,
}

impl Remark {
    pub fn is_by(&self, user: &User) -> bool {
        self.user.as_ref().is_some_and(|author| author.id == user.id)
    }

    pub fn into_comment(self) -> Comment {
        Comment { id: self.id.to_string(), url: self.html_url, body: self.body }
    }

    pub fn into_feedback(self, kind: &str) -> Option<(u64, Feedback)> {
        let line = [self.position, self.original_position].into_iter().flatten().find(|line| *line > 0);
        self.user?.says(format!("{kind}:{}", self.id), self.body, location(self.path, line))
    }
}

#[derive(Deserialize)]
pub struct Review {
    pub id: u64,
    /// A request for a team's review has none.
    user: Option<User>,
    state: String,
    body: String,
    /// Whether it counts for the base's rules. Of one person's verdicts, only the last does.
    official: bool,
    /// Whether the change has been altered since.
    pub stale: bool,
    dismissed: bool,
    pub comments_count: u64,
}

impl Review {
    pub fn is_published(&self) -> bool {
        self.state != "PENDING"
    }

    pub fn counts_as(&self, state: &str) -> bool {
        self.state == state && self.official && !self.dismissed
    }

    pub fn into_feedback(self) -> Option<(u64, Feedback)> {
        let is_bare_request = self.state == "REQUEST_CHANGES" && self.body.trim().is_empty();
        let body = if is_bare_request { EMPTY_CHANGE_REQUEST.to_owned() } else { self.body };
        self.user.filter(|_| !self.dismissed)?.says(format!("review:{}", self.id), body, None)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_persons_remark_is_feedback() {
        let feedback = |user: i64| {
            let remark = json!({
                "id": 7, "html_url": "", "body": "Why?", "user": {"id": user, "login": "a"},
                "path": "a.rs", "position": 0, "original_position": 3,
            });
            from_value::<Remark>(remark).unwrap().into_feedback("review_comment")
        };
        assert_eq!(feedback(5).unwrap().1.location.as_deref(), Some("a.rs:3"));
        assert!([0, -1, -2].into_iter().all(|user| feedback(user).is_none()));
    }
}
