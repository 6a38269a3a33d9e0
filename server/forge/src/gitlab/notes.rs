//! What people, and GitLab itself, have said on a merge request.

use serde::Deserialize;

use crate::shared::{EMPTY_CHANGE_REQUEST, location};
use crate::{Feedback, Removal};

const DEVELOPER: u64 = 30;

#[derive(Deserialize)]
pub struct Thread {
    pub notes: Vec<Note>,
}

#[derive(Deserialize)]
pub struct Note {
    pub id: u64,
    pub body: String,
    pub author: User,
    pub system: bool,
    position: Option<Position>,
}

#[derive(Deserialize)]
pub struct User {
    pub id: u64,
    username: String,
}

/// Only a user's profile tells a person from the account behind a project's or a group's token.
#[derive(Deserialize)]
pub struct Profile {
    #[serde(default)]
    pub bot: bool,
}

#[derive(Deserialize)]
struct Position {
    new_path: Option<String>,
    old_path: Option<String>,
    new_line: Option<u64>,
    old_line: Option<u64>,
}

impl Note {
    pub fn into_feedback(self) -> Option<(u64, Feedback)> {
        let kind = if self.position.is_some() { "review_comment" } else { "issue_comment" };
        let location = self.position.and_then(|at| location(at.new_path.or(at.old_path), at.new_line.or(at.old_line)));
        let id = format!("{kind}:{}", self.id);
        let author = self.author.username;
        (!self.system).then_some((self.author.id, Feedback { id, author, body: self.body, location }))
    }

    /// A system note is the only record of a merge request that a train has dropped.
    pub fn into_removal(self) -> Option<Removal> {
        let (_, rest) = ["removed", "aborted"]
            .iter()
            .find_map(|verb| self.body.strip_prefix(verb).filter(|_| self.system))?
            .split_once(" this merge request from the merge train")?;
        let cause = rest.strip_prefix(" because ");
        let reason = cause.map_or_else(|| format!("{} removed it", self.author.username), Into::into);
        Some(Removal { id: self.id.to_string(), reason, is_by_person: cause.is_none() })
    }
}

/// Whether the last push made the merge request a draft, by a commit title such as `fixup! …`. GitLab notes a push
/// first and then the draft, so any later push, and any change of the draft state by a person, is a later note.
pub fn is_draft_from_last_push(oldest_first: &[Note]) -> bool {
    let is_push = |body: &str| {
        let words = Vec::from_iter(body.split_whitespace().take(3));
        matches!(words[..], ["added", _, "commit" | "commits"])
    };
    let mut events = oldest_first.iter().rev().filter(|note| note.system).map(|note| note.body.as_str());
    let last = events.find(|body| is_push(body) || body.starts_with("marked this merge request as "));
    last.is_some_and(|body| body.starts_with("marked this merge request as **draft** from "))
}

#[derive(Deserialize)]
pub struct Reviewer {
    user: User,
    state: String,
}

impl Reviewer {
    /// GitLab gives a review no ID, so the author's ID is used.
    pub fn into_feedback(self) -> Option<(u64, Feedback)> {
        let id = format!("review:{}", self.user.id);
        let body = EMPTY_CHANGE_REQUEST.into();
        let feedback = Feedback { id, author: self.user.username, body, location: None };
        (self.state == "requested_changes").then_some((self.user.id, feedback))
    }
}

#[derive(Deserialize)]
pub struct Member {
    id: u64,
    access_level: u64,
    state: String,
    /// `awaiting` until an owner has approved the membership.
    membership_state: Option<String>,
}

impl Member {
    pub fn grants_write(&self, user: u64) -> bool {
        let is_active =
            self.state == "active" && self.membership_state.as_deref().is_none_or(|state| state == "active");
        self.id == user && self.access_level >= DEVELOPER && is_active
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn a_system_note_is_no_feedback_and_a_comment_is_no_removal() {
        let body = "removed this merge request from the merge train because the pipeline did not succeed";
        let note = |system| -> Note {
            from_value(json!({"id": 7, "body": body, "system": system, "author": {"id": 5, "username": "a"}})).unwrap()
        };
        let removal = Removal { id: "7".into(), reason: "the pipeline did not succeed".into(), is_by_person: false };
        assert_eq!((note(true).into_removal(), note(false).into_removal()), (Some(removal), None));
        assert!(note(true).into_feedback().is_none());
        assert_eq!(note(false).into_feedback().unwrap().1.id, "issue_comment:7");
    }

    #[test]
    fn a_draft_is_from_the_last_push_only_if_nothing_has_happened_since() {
        let from_push = |bodies: &[&str]| {
            let note = |body| json!({"id": 7, "body": body, "system": true, "author": {"id": 5, "username": "a"}});
            is_draft_from_last_push(&from_value::<Vec<Note>>(bodies.iter().map(note).collect()).unwrap())
        };
        let (push, by_commit) = ("added 2 commits\n\n<ul>", "marked this merge request as **draft** from 1a2b3c4d");
        assert!(from_push(&[push, by_commit, "changed the description"]));
        assert!(!from_push(&[push, by_commit, push]));
        assert!(!from_push(&[push, by_commit, "marked this merge request as **draft**"]));
        assert!(!from_push(&[]));
    }

    #[test]
    fn only_an_active_developer_or_above_writes() {
        let writes = |level, state| {
            from_value::<Member>(json!({"id": 5, "access_level": level, "state": state})).unwrap().grants_write(5)
        };
        assert_eq!([writes(30, "active"), writes(20, "active"), writes(50, "blocked")], [true, false, false]);
    }
}
