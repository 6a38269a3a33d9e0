//! Labels and comments on GitLab.

use reqwest::{Method, StatusCode};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use zeroshot_protocol::forge::Discussion;

use super::{Actor, Event, Source, UpdatedIssue, Updates, cannot_write, milliseconds};
use crate::gitlab::page;
use crate::http::Api;
use crate::{GitLab, Result};

#[derive(Deserialize)]
struct User {
    id: u64,
    username: String,
}

impl User {
    fn into_actor(self) -> Actor {
        Actor { id: self.id, name: self.username, is_bot: false }
    }
}

/// An issue or a merge request.
#[derive(Deserialize)]
struct Listed {
    iid: u64,
    web_url: String,
    state: String,
    #[serde(default)]
    labels: Vec<String>,
}

#[derive(Deserialize)]
struct LabelEvent {
    id: u64,
    action: String,
    user: Option<User>,
    /// Absent once the label is deleted.
    label: Option<Label>,
    #[serde(deserialize_with = "milliseconds")]
    created_at: i64,
}

#[derive(Deserialize)]
struct Label {
    name: String,
}

impl LabelEvent {
    fn into_added_label(self) -> Option<Event> {
        let label = self.label.filter(|_| self.action == "add")?;
        Some(Event::labeling(self.id, self.user.map(User::into_actor), self.created_at, label.name))
    }
}

#[derive(Deserialize)]
struct Note {
    id: u64,
    body: String,
    author: Option<User>,
    system: bool,
    position: Option<IgnoredAny>,
    #[serde(deserialize_with = "milliseconds")]
    created_at: i64,
    #[serde(deserialize_with = "milliseconds")]
    updated_at: i64,
}

impl Note {
    fn into_comment(self) -> Option<Event> {
        let event =
            Event::comment(self.id, self.author.map(User::into_actor), self.created_at, self.updated_at, self.body);
        (!self.system && self.position.is_none()).then_some(event)
    }
}

impl Source for GitLab {
    fn api(&self) -> &Api {
        &self.api
    }

    async fn check_access(&self) -> Result<()> {
        self.api.get::<IgnoredAny>(&self.project).await?;
        let me: User = self.api.get("/user").await?;
        if self.is_writer(me.id).await? { Ok(()) } else { Err(cannot_write()) }
    }

    async fn updates(&self, since: &str) -> Result<Updates> {
        // Closed issues are listed too, since one that left the list between two pages would hide another.
        let query = [("updated_after", since)];
        let issues: Vec<Listed> = self.api.list(&format!("{}/issues", self.project), &query).await?;
        let requests: Vec<Listed> = self.api.list(&format!("{}/merge_requests", self.project), &query).await?;
        let open_issues = issues.into_iter().filter(|issue| issue.state == "opened").map(|issue| UpdatedIssue {
            number: issue.iid,
            url: issue.web_url,
            labels: issue.labels,
        });
        let pulls = requests.into_iter().map(|request| (request.iid, request.web_url));
        Ok(Updates { open_issues: open_issues.collect(), pulls: pulls.collect() })
    }

    async fn added_labels(&self, issue: u64) -> Result<Vec<Event>> {
        let path = format!("{}/issues/{issue}/resource_label_events", self.project);
        let events: Vec<LabelEvent> = self.api.list(&path, &[]).await?;
        Ok(events.into_iter().filter_map(LabelEvent::into_added_label).collect())
    }

    async fn conversation(&self, pull: u64) -> Result<Vec<Event>> {
        let path = format!("{}/merge_requests/{pull}/notes", self.project);
        let notes: Vec<Note> = self.api.list(&path, &[("sort", "asc")]).await?;
        Ok(notes.into_iter().filter_map(Note::into_comment).collect())
    }

    async fn has_write_access(&self, actor: &Actor) -> Result<bool> {
        self.is_human_writer(actor.id).await
    }

    async fn edit_comment(&self, discussion: Discussion, id: u64, body: &str) -> Result<bool> {
        let path = format!("{}/{}/notes/{id}", self.project, page(discussion));
        let reply = self.api.send(Method::PUT, &path, &json!({"body": body})).await?;
        if reply.status == StatusCode::NOT_FOUND { Ok(false) } else { reply.success().map(|()| true) }
    }
}
