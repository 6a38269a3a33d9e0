//! Tasks on GitLab, whose system notes tell of each edit but do not keep the earlier text.

use std::collections::BTreeMap;

use serde::Deserialize;
use zeroshot_protocol::forge::Discussion;

use super::address::Place;
use super::issue::head_branch;
use super::{Content, Moment, TaskComment, Tracker, changed_later, check_comment_count};
use crate::gitlab::page;
use crate::{Error, Forge, GitLab, Result};

/// An edit that also ticks a box gets only the note about the box.
const EDIT_NOTES: [&str; 4] =
    ["changed title", "changed the description", "marked the checklist item", "marked the task"];

/// An issue or a merge request.
#[derive(Deserialize)]
struct Issuable {
    title: String,
    description: Option<String>,
    #[serde(default)]
    user_notes_count: usize,
    moved_to_id: Option<u64>,
}

#[derive(Deserialize)]
struct Note {
    body: String,
    author: Author,
    system: bool,
    #[serde(default)]
    internal: bool,
    /// Also moves when GitLab adds another edit to a system note.
    updated_at: Moment,
}

#[derive(Deserialize)]
struct Author {
    id: u64,
    username: String,
}

impl Note {
    fn tells_of_an_edit(&self) -> bool {
        self.system && EDIT_NOTES.iter().any(|words| self.body.trim_start_matches("<p>").starts_with(words))
    }
}

pub struct Issue<'a> {
    forge: GitLab,
    place: &'a Place,
    path: String,
}

impl<'a> Issue<'a> {
    pub fn open(place: &'a Place, token: Option<&str>, network: &BTreeMap<String, String>) -> Result<Self> {
        let forge = GitLab::open(&place.project, token, network)?;
        Ok(Self { path: format!("{}/{}", forge.project, page(place.discussion)), forge, place })
    }

    async fn notes(&self) -> Result<Vec<Note>> {
        self.forge.api.list(&format!("{}/notes", self.path), &[("order_by", "created_at"), ("sort", "asc")]).await
    }
}

impl Tracker for Issue<'_> {
    type User = u64;

    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>> {
        let Some(found) = self.forge.api.find::<Issuable>(&self.path).await? else { return Ok(None) };
        if found.moved_to_id.is_some() {
            return Err(Error::Refused("the issue has moved to another project: use its new address".into()));
        }
        check_comment_count(found.user_notes_count)?;
        let branch = match self.place.discussion {
            Discussion::Pull(number) => Some(head_branch(self.forge.review_scope(number).await?)?),
            Discussion::Issue(_) => None,
        };
        if let Some(moment) = as_of
            && self.notes().await?.iter().any(|note| note.updated_at > moment && note.tells_of_an_edit())
        {
            return Err(changed_later("GitLab does not give its earlier title and description"));
        }
        let body = found.description.unwrap_or_default();
        Ok(Some(Content { link: self.place.link(), title: found.title, body, branch, project: None }))
    }

    async fn comments(&self, _: &Content) -> Result<Vec<TaskComment<u64>>> {
        let notes = self.notes().await?.into_iter().filter(|note| !note.system && !note.internal);
        let comment = |Note { body, author, updated_at, .. }| TaskComment {
            user: author.id,
            author: author.username,
            body,
            changed_at: updated_at,
        };
        Ok(notes.map(comment).collect())
    }

    async fn is_trusted(&self, user: u64, _: String) -> Result<bool> {
        self.forge.is_human_writer(user).await
    }
}
