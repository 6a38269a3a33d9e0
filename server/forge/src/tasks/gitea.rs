//! Tasks on Gitea and Forgejo. Their API keeps earlier titles, but does not even tell when a body was edited.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::address::Place;
use super::issue::{self, IssueComment, head_branch};
use super::{Content, Moment, TaskComment, Tracker, changed_later};
use crate::gitea::rights::may_write;
use crate::http::{Api, MAX_PAGES};
use crate::{Error, Forge, Gitea, Result};

#[derive(Deserialize)]
struct Event {
    #[serde(rename = "type")]
    kind: String,
    created_at: Moment,
    #[serde(default)]
    old_title: String,
}

/// The menu behind the word "edited" on an issue's page.
#[derive(Deserialize)]
struct EditMenu {
    /// Null for a body that was never edited. The field must be there, or this is some other answer.
    #[serde(deserialize_with = "Option::deserialize")]
    results: Option<Vec<MenuItem>>,
}

#[derive(Deserialize)]
struct MenuItem {
    /// HTML.
    name: String,
}

impl MenuItem {
    fn time(&self) -> Option<Moment> {
        let (_, rest) = self.name.rsplit_once(" datetime=\"")?;
        Moment::parse(&rest.split_once('"')?.0.replace("&#43;", "+")).ok()
    }
}

pub struct Issue<'a> {
    forge: Gitea,
    place: &'a Place,
    network: &'a BTreeMap<String, String>,
    path: String,
}

impl<'a> Issue<'a> {
    pub fn open(place: &'a Place, token: Option<&str>, network: &'a BTreeMap<String, String>) -> Result<Self> {
        let forge = Gitea::open(&place.project, token, network)?;
        Ok(Self { path: format!("{}/issues/{}", forge.repo, place.number()), forge, place, network })
    }

    /// The web pages take no token, so only a public repository shows its edits. Anything unexpected counts as an edit.
    async fn pages_show_no_edit_after(&self, moment: Moment) -> Result<bool> {
        let pages = Api::open(&self.place.project.base, None, self.network, |_| Vec::new())?;
        let (repository, number) = (&self.place.project.repository, self.place.number());
        match pages.get::<EditMenu>(&format!("/{repository}/issues/{number}/content-history/list?comment_id=0")).await {
            Ok(menu) => Ok(menu.results.iter().flatten().all(|item| item.time().is_some_and(|time| time <= moment))),
            Err(error @ Error::Transient { .. }) => Err(error),
            Err(Error::Denied(_) | Error::Refused(_)) => Ok(false),
        }
    }

    /// The title at `moment`, if it has been changed since.
    async fn earlier_title(&self, moment: Moment) -> Result<Option<String>> {
        // The timeline has no links to its pages, and leaves out what the token may not see.
        for page in 1..=MAX_PAGES {
            let path = format!("{}/timeline?limit=50&page={page}", self.path);
            let events = self.forge.api.get::<Option<Vec<Event>>>(&path).await?.unwrap_or_default();
            if events.is_empty() {
                return Ok(None);
            }
            if let Some(event) = events.into_iter().find(|it| it.kind == "change_title" && it.created_at > moment) {
                return Ok(Some(event.old_title));
            }
        }
        Err(changed_later(&format!("its timeline is over {MAX_PAGES} pages")))
    }
}

impl Tracker for Issue<'_> {
    type User = u64;

    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>> {
        let Some(found) = self.forge.api.find::<issue::Issue>(&self.path).await? else { return Ok(None) };
        let (is_pull, updated_at) = (found.pull_request.is_some(), found.updated_at);
        let was_never_edited = found.content_version == Some(0);
        let mut content = found.into_content(self.place)?;
        if is_pull {
            content.branch = Some(head_branch(self.forge.review_scope(self.place.number()).await?)?);
        }
        // A later comment or label explains a later `updated_at`, but it could also hide an edit before it.
        if let Some(moment) = as_of.filter(|moment| updated_at.is_none_or(|updated| updated > *moment)) {
            if !was_never_edited && !self.pages_show_no_edit_after(moment).await? {
                return Err(changed_later("the forge does not show that its text is still the same"));
            }
            if let Some(title) = self.earlier_title(moment).await? {
                content.title = title;
            }
        }
        Ok(Some(content))
    }

    async fn comments(&self, _: &Content) -> Result<Vec<TaskComment<u64>>> {
        // This list has no pages.
        let comments: Vec<IssueComment> = self.forge.api.get(&format!("{}/comments", self.path)).await?;
        Ok(comments.into_iter().filter_map(IssueComment::by_a_person).collect())
    }

    async fn is_trusted(&self, user: u64, name: String) -> Result<bool> {
        may_write(&self.forge.api, &self.forge.repo, user, &name).await
    }
}
