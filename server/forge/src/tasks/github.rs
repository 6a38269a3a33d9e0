//! Tasks on GitHub, whose GraphQL API keeps earlier titles and bodies.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::address::Place;
use super::issue::{self, IssueComment, head_branch};
use super::{Content, Moment, TaskComment, Tracker, changed_later};
use crate::github::Nodes;
use crate::{Forge, GitHub, Result};

/// Edits come newest first, and events oldest first. So both lists hold the latest hundred.
const HISTORY: &str = "query TaskHistory($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) {
    task: KIND(number: $number) {
      lastEditedAt
      userContentEdits(first: 100) { nodes { editedAt deletedAt diff } }
      timelineItems(last: 100, itemTypes: [RENAMED_TITLE_EVENT]) {
        pageInfo { hasPreviousPage }
        nodes { ... on RenamedTitleEvent { createdAt previousTitle } }
      }
    }
  }
}";

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct History {
    last_edited_at: Option<Moment>,
    user_content_edits: Option<Nodes<Edit>>,
    timeline_items: Renamings,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Edit {
    edited_at: Moment,
    deleted_at: Option<Moment>,
    /// Despite its name, the whole body after the edit. The oldest entry is the body as it was first written.
    diff: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Renamings {
    page_info: PageInfo,
    nodes: Vec<Renaming>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageInfo {
    has_previous_page: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Renaming {
    created_at: Moment,
    previous_title: String,
}

impl History {
    fn rewind(self, content: &mut Content, moment: Moment) -> Result<()> {
        let Renamings { page_info, nodes: renamings } = self.timeline_items;
        if let Some((position, first)) = renamings.into_iter().enumerate().find(|(_, it)| it.created_at > moment) {
            if position == 0 && page_info.has_previous_page {
                return Err(changed_later("its title has changed too often since"));
            }
            content.title = first.previous_title;
        }
        if self.last_edited_at.is_some_and(|edited| edited > moment) {
            let mut edits = self.user_content_edits.into_iter().flat_map(|edits| edits.nodes);
            let then = edits.find(|edit| edit.edited_at <= moment).filter(|edit| edit.deleted_at.is_none());
            content.body = then
                .and_then(|edit| edit.diff)
                .ok_or_else(|| changed_later("GitHub no longer has its earlier text"))?;
        }
        Ok(())
    }
}

pub struct Issue<'a> {
    forge: GitHub,
    place: &'a Place,
}

impl<'a> Issue<'a> {
    pub fn open(place: &'a Place, token: Option<&str>, network: &BTreeMap<String, String>) -> Result<Self> {
        Ok(Self { forge: GitHub::open(&place.project, token, network)?, place })
    }
}

impl Tracker for Issue<'_> {
    type User = u64;

    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>> {
        let (forge, number) = (&self.forge, self.place.number());
        let found: Option<issue::Issue> = forge.api.find(&format!("{}/issues/{number}", forge.repo)).await?;
        let Some(found) = found else { return Ok(None) };
        let is_pull = found.pull_request.is_some();
        let mut content = found.into_content(self.place)?;
        if is_pull {
            content.branch = Some(head_branch(forge.review_scope(number).await?)?);
        }
        // The history is read after the text, so it has every edit that is in the text.
        if let Some(moment) = as_of {
            let query = HISTORY.replace("KIND", if is_pull { "pullRequest" } else { "issue" });
            let history: History = forge.graphql(&query, forge.pull_variables(number), "/repository/task").await?;
            history.rewind(&mut content, moment)?;
        }
        Ok(Some(content))
    }

    async fn comments(&self, _: &Content) -> Result<Vec<TaskComment<u64>>> {
        let comments = self.forge.api.list(&self.forge.comments_path(self.place.discussion), &[]).await?;
        Ok(comments.into_iter().filter_map(IssueComment::by_a_person).collect())
    }

    async fn is_trusted(&self, user: u64, name: String) -> Result<bool> {
        self.forge.may_write(user, name).await
    }
}
