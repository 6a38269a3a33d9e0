//! The objects and calls that Gitea's API has in common with GitHub's.

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use super::{Actor, Event, UpdatedIssue, Updates, milliseconds};
use crate::Result;
use crate::http::Api;

#[derive(Deserialize)]
pub struct User {
    /// Gitea's built-in accounts, such as that of Actions, have an ID below 1.
    id: i64,
    pub login: String,
    #[serde(rename = "type")]
    kind: Option<String>,
}

impl User {
    pub fn into_actor(self) -> Option<Actor> {
        let id = u64::try_from(self.id).ok().filter(|id| *id > 0)?;
        Some(Actor { id, name: self.login, is_bot: self.kind.as_deref() == Some("Bot") })
    }
}

#[derive(Deserialize)]
pub struct Label {
    pub name: String,
}

/// An issue or a pull request.
#[derive(Deserialize)]
pub struct Issue {
    number: u64,
    html_url: String,
    state: String,
    labels: Option<Vec<Label>>,
    pull_request: Option<IgnoredAny>,
}

pub fn updates_in(issues: Vec<Issue>) -> Updates {
    let mut updates = Updates::default();
    for Issue { number, html_url: url, state, labels, pull_request } in issues {
        if pull_request.is_some() {
            updates.pulls.push((number, url));
        } else if state == "open" {
            let labels = labels.into_iter().flatten().map(|label| label.name).collect();
            updates.open_issues.push(UpdatedIssue { number, url, labels });
        }
    }
    updates
}

#[derive(Deserialize)]
pub struct Comment {
    id: u64,
    user: Option<User>,
    body: Option<String>,
    #[serde(deserialize_with = "milliseconds")]
    created_at: i64,
    #[serde(deserialize_with = "milliseconds")]
    updated_at: i64,
}

impl Comment {
    pub fn into_event(self) -> Event {
        let actor = self.user.and_then(User::into_actor);
        Event::comment(self.id, actor, self.created_at, self.updated_at, self.body.unwrap_or_default())
    }
}

/// `repo` is `/repos/OWNER/NAME`. Returns false if the comment is gone.
pub async fn edit_comment(api: &Api, repo: &str, id: u64, body: &str) -> Result<bool> {
    let reply = api.send(Method::PATCH, &format!("{repo}/issues/comments/{id}"), &json!({"body": body})).await?;
    if reply.status == StatusCode::NOT_FOUND { Ok(false) } else { reply.success().map(|()| true) }
}
