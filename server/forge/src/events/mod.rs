//! What people have done in a repository, for triggers: labels put on issues, and commands on pull requests.
//!
//! Every time here is in Unix milliseconds, by the forge's own clock.

mod command;
mod gitea;
mod github;
mod gitlab;
mod rest;

use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use serde::{Deserialize, Deserializer};
use zeroshot_protocol::forge::{Discussion, ForgeKind, Project};

pub use self::command::{COMMAND, is_for_triggers};
use self::command::{STATUS_MARKER, command_in};
use crate::http::Api;
use crate::{Access, Error, Forge, GitHub, GitLab, Gitea, Result};

#[derive(Clone, Debug, PartialEq)]
pub struct Actor {
    pub id: u64,
    pub name: String,
    /// False where only a look-up can tell.
    is_bot: bool,
}

/// What has changed since some time.
#[derive(Default)]
pub struct Updates {
    pub open_issues: Vec<UpdatedIssue>,
    /// In any state, each with its number and its address.
    pub pulls: Vec<(u64, String)>,
}

pub struct UpdatedIssue {
    pub number: u64,
    pub url: String,
    labels: Vec<String>,
}

impl UpdatedIssue {
    pub fn has_label(&self, label: &str) -> bool {
        self.labels.iter().any(|name| is_same_label(name, label))
    }
}

/// Something that someone did.
#[derive(Debug)]
pub struct Event {
    /// Unique among the repository's labelings, or among its comments.
    pub id: u64,
    /// `None` once the account is deleted.
    pub actor: Option<Actor>,
    pub at: i64,
    /// The label that was added, or what a comment says.
    pub text: String,
    pub is_edited: bool,
}

impl Event {
    fn labeling(id: u64, actor: Option<Actor>, at: i64, label: String) -> Self {
        Self { id, actor, at, text: label, is_edited: false }
    }

    fn comment(id: u64, actor: Option<Actor>, at: i64, updated_at: i64, text: String) -> Self {
        // A forge may take the two times of a new comment a moment apart.
        Self { id, actor, at, text, is_edited: updated_at > at + 1000 }
    }
}

/// The calls in which the forges differ.
trait Source: Forge {
    fn api(&self) -> &Api;

    /// Fails unless the token can see the repository, and if it is known that it cannot write to it.
    async fn check_access(&self) -> Result<()>;

    /// `since` is in RFC 3339.
    async fn updates(&self, since: &str) -> Result<Updates>;

    async fn added_labels(&self, issue: u64) -> Result<Vec<Event>>;

    /// Those in the conversation, without reviews and comments on lines.
    async fn conversation(&self, pull: u64) -> Result<Vec<Event>>;

    async fn has_write_access(&self, actor: &Actor) -> Result<bool>;

    /// Returns false if the comment is gone.
    async fn edit_comment(&self, discussion: Discussion, id: u64, body: &str) -> Result<bool>;
}

/// Reads one repository with one token. Keep it between polls, since it caches the forge's answers.
pub struct EventFeed(Client);

enum Client {
    GitHub(GitHub),
    GitLab(GitLab),
    Gitea(Gitea),
}

macro_rules! on_forge {
    ($feed:expr, $forge:ident => $call:expr) => {
        match &$feed.0 {
            Client::GitHub($forge) => $call,
            Client::GitLab($forge) => $call,
            Client::Gitea($forge) => $call,
        }
    };
}

impl EventFeed {
    /// Makes no request, but reads the trusted certificates from disk.
    pub fn connect(project: &Project, access: &Access) -> Result<Self> {
        Ok(Self(match project.kind {
            ForgeKind::GitHub => Client::GitHub(GitHub::connect(project, access)?),
            ForgeKind::GitLab => Client::GitLab(GitLab::connect(project, access)?),
            ForgeKind::Gitea => Client::Gitea(Gitea::connect(project, access)?),
        }))
    }

    /// Fails unless the token can see the repository, and if it is known that it cannot write to it.
    pub async fn check_access(&self) -> Result<()> {
        on_forge!(self, forge => forge.check_access().await)
    }

    /// When the forge gave its latest answer, in whole seconds.
    pub fn time(&self) -> Result<i64> {
        let date = on_forge!(self, forge => forge.api().last_date());
        let date = date.ok_or_else(|| Error::Refused("the forge's answers have no Date header".into()))?;
        let time = DateTimeParser::new().parse_timestamp(&date);
        time.map(Timestamp::as_millisecond)
            .map_err(|error| Error::Refused(format!("the forge's Date header is no time: {error}")))
    }

    /// How many requests since the last call got more than "not modified" for an answer.
    pub fn take_request_count(&self) -> u32 {
        on_forge!(self, forge => forge.api().take_request_count())
    }

    /// The requests are conditional for as long as `since` stays the same.
    pub async fn updates(&self, since: i64) -> Result<Updates> {
        // The forges differ on whether the very second is included.
        let since = Timestamp::from_second(since.div_euclid(1000) - 1)
            .map_err(|error| Error::Refused(format!("the forge's time is out of range: {error}")))?
            .to_string();
        on_forge!(self, forge => forge.updates(&since).await)
    }

    /// The last time that the label was put on the issue.
    pub async fn last_labeling(&self, issue: u64, label: &str) -> Result<Option<Event>> {
        let added = on_forge!(self, forge => forge.added_labels(issue).await)?;
        Ok(added.into_iter().filter(|event| is_same_label(&event.text, label)).max_by_key(|event| event.id))
    }

    /// The pull request's comments that are commands, oldest first. Each has the text after the command's name.
    pub async fn commands(&self, pull: u64) -> Result<Vec<Event>> {
        let mut commands = Vec::new();
        for comment in on_forge!(self, forge => forge.conversation(pull).await)? {
            if let Some(text) = command_in(&comment.text).map(str::to_owned) {
                commands.push(Event { text, ..comment });
            }
        }
        commands.sort_by_key(|command| command.id);
        Ok(commands)
    }

    /// The token's own user counts too, since a token is often a person's. A failed look-up is an error.
    pub async fn is_person_with_write_access(&self, actor: &Actor) -> Result<bool> {
        Ok(!actor.is_bot && on_forge!(self, forge => forge.has_write_access(actor).await)?)
    }

    /// Makes the discussion's one status comment say `text`, and returns its ID. `known` is the ID that an earlier call
    /// has returned. It is safe to repeat.
    pub async fn show_status(&self, discussion: Discussion, known: Option<u64>, text: &str) -> Result<u64> {
        on_forge!(self, forge => show_status(forge, discussion, known, text).await)
    }
}

async fn show_status<S: Source>(forge: &S, discussion: Discussion, known: Option<u64>, text: &str) -> Result<u64> {
    let body = format!("{STATUS_MARKER}\n{}", S::sanitize_text(text));
    if let Some(id) = known
        && forge.edit_comment(discussion, id, &body).await?
    {
        return Ok(id);
    }
    let number = |id: &str| id.parse().map_err(|_| Error::Refused(format!("the comment's ID {id} is no number")));
    // Anyone can copy the marker, so only the token's own comments are searched.
    let own = forge.own_comments(discussion).await?;
    if let Some(comment) = own.iter().find(|comment| comment.body.starts_with(STATUS_MARKER)) {
        let id = number(&comment.id)?;
        if forge.edit_comment(discussion, id, &body).await? {
            return Ok(id);
        }
        return Err(Error::transient("the status comment has just been deleted"));
    }
    number(&forge.post_comment(discussion, &body).await?.id)
}

fn is_same_label(one: &str, other: &str) -> bool {
    one.to_lowercase() == other.to_lowercase()
}

fn cannot_write() -> Error {
    Error::Denied("the token's user has no write access to the repository".into())
}

/// Reads a time in RFC 3339.
fn milliseconds<'de, D: Deserializer<'de>>(time: D) -> std::result::Result<i64, D::Error> {
    let time: Timestamp = String::deserialize(time)?.parse().map_err(serde::de::Error::custom)?;
    Ok(time.as_millisecond())
}
