//! Labels and comments on Gitea and Forgejo.

use serde::Deserialize;
use serde::de::IgnoredAny;
use zeroshot_protocol::forge::Discussion;

use super::rest::{self, Comment, Label, User};
use super::{Actor, Event, Source, Updates, cannot_write, milliseconds};
use crate::gitea::rights::{check_all_teams_write, may_write};
use crate::http::Api;
use crate::{Gitea, Result};

/// The body of a label's event if the label was added. It is empty if the label was removed.
const ADDED: &str = "1";

#[derive(Deserialize)]
struct Repository {
    permissions: Permissions,
}

#[derive(Deserialize)]
struct Permissions {
    push: bool,
    admin: bool,
}

#[derive(Deserialize)]
struct TimelineItem {
    id: u64,
    #[serde(rename = "type")]
    kind: String,
    body: String,
    user: Option<User>,
    label: Option<Label>,
    #[serde(deserialize_with = "milliseconds")]
    created_at: i64,
}

impl TimelineItem {
    fn into_added_label(self) -> Option<Event> {
        let label = self.label.filter(|_| self.kind == "label" && self.body == ADDED)?;
        Some(Event::labeling(self.id, self.user.and_then(User::into_actor), self.created_at, label.name))
    }
}

impl Source for Gitea {
    fn api(&self) -> &Api {
        &self.api
    }

    async fn check_access(&self) -> Result<()> {
        let permissions = self.api.get::<Repository>(&self.repo).await?.permissions;
        if !permissions.push {
            return Err(cannot_write());
        }
        if !permissions.admin {
            check_all_teams_write(&self.api, &self.repo, "a person").await?;
        }
        // This needs a scope of its own, and without it no status comment could be found again.
        self.api.get::<IgnoredAny>("/user").await.map(drop)
    }

    async fn updates(&self, since: &str) -> Result<Updates> {
        let query = [("state", "all"), ("since", since), ("limit", "50")];
        self.api.list(&format!("{}/issues", self.repo), &query).await.map(rest::updates_in)
    }

    async fn added_labels(&self, issue: u64) -> Result<Vec<Event>> {
        let path = format!("{}/issues/{issue}/timeline", self.repo);
        // An empty page is null.
        let items = self.list(&path, Option::<Vec<Option<TimelineItem>>>::unwrap_or_default).await?;
        Ok(items.into_iter().flatten().filter_map(TimelineItem::into_added_label).collect())
    }

    /// This list has no pages.
    async fn conversation(&self, pull: u64) -> Result<Vec<Event>> {
        let comments: Vec<Comment> = self.api.get(&format!("{}/issues/{pull}/comments", self.repo)).await?;
        Ok(comments.into_iter().map(Comment::into_event).collect())
    }

    async fn has_write_access(&self, actor: &Actor) -> Result<bool> {
        may_write(&self.api, &self.repo, actor.id, &actor.name).await
    }

    async fn edit_comment(&self, _: Discussion, id: u64, body: &str) -> Result<bool> {
        rest::edit_comment(&self.api, &self.repo, id, body).await
    }
}
