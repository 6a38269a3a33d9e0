//! Labels and comments on GitHub.

use serde::Deserialize;
use zeroshot_protocol::forge::Discussion;

use super::rest::{self, Comment, Label, User};
use super::{Actor, Event, Source, Updates, milliseconds};
use crate::http::Api;
use crate::{GitHub, Result};

#[derive(Deserialize)]
struct Repository {
    owner: User,
}

#[derive(Deserialize)]
struct IssueEvent {
    id: u64,
    event: String,
    actor: Option<User>,
    label: Option<Label>,
    #[serde(deserialize_with = "milliseconds")]
    created_at: i64,
}

impl IssueEvent {
    fn into_added_label(self) -> Option<Event> {
        let label = self.label.filter(|_| self.event == "labeled")?;
        Some(Event::labeling(self.id, self.actor.and_then(User::into_actor), self.created_at, label.name))
    }
}

impl Source for GitHub {
    fn api(&self) -> &Api {
        &self.api
    }

    /// A repository's `permissions` say nothing of an app's token, so this tries the look-up that triggers need.
    async fn check_access(&self) -> Result<()> {
        let repository: Repository = self.api.get(&self.repo).await?;
        if let Some(owner) = repository.owner.into_actor() {
            self.has_write_access(&owner).await?;
        }
        Ok(())
    }

    async fn updates(&self, since: &str) -> Result<Updates> {
        let path = format!("{}/issues", self.repo);
        self.api.list(&path, &[("state", "all"), ("since", since)]).await.map(rest::updates_in)
    }

    async fn added_labels(&self, issue: u64) -> Result<Vec<Event>> {
        let events: Vec<IssueEvent> = self.api.list(&format!("{}/issues/{issue}/events", self.repo), &[]).await?;
        Ok(events.into_iter().filter_map(IssueEvent::into_added_label).collect())
    }

    async fn conversation(&self, pull: u64) -> Result<Vec<Event>> {
        let comments: Vec<Comment> = self.api.list(&format!("{}/issues/{pull}/comments", self.repo), &[]).await?;
        Ok(comments.into_iter().map(Comment::into_event).collect())
    }

    async fn has_write_access(&self, actor: &Actor) -> Result<bool> {
        self.may_write(actor.id, actor.name.clone()).await
    }

    async fn edit_comment(&self, _: Discussion, id: u64, body: &str) -> Result<bool> {
        rest::edit_comment(&self.api, &self.repo, id, body).await
    }
}
