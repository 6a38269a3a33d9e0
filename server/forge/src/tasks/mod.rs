//! Reads a task from an issue tracker: its title, its text and the comments that can be trusted.

mod address;
mod azure;
mod gitea;
mod github;
mod gitlab;
mod html;
pub(crate) mod issue;
mod jira;

use std::collections::{BTreeMap, BTreeSet};

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::{Deserialize, Deserializer};
use zeroshot_protocol::task::{TaskLink, TrackerKind};

use self::address::Item;
pub use self::address::TaskAddress;
use crate::http::bare_token;
use crate::shared::{filter_by_write_access, one_line};
use crate::{Error, Feedback, Result};

const MAX_TEXT_BYTES: usize = 128 << 10;
const MAX_TITLE_CHARS: usize = 256;
const MAX_COMMENTS: usize = 1000;
/// Each author costs a request or two.
const MAX_AUTHORS: usize = 100;
/// Each comment that we write has a line that starts with this. Its author tells nothing, since the token is often a
/// person's own.
const OWN_MARKER: &str = "<!-- zeroshot-";

pub struct TrackerLogin {
    /// The e-mail address that goes with a token for Jira Cloud.
    pub user: Option<String>,
    pub token: String,
}

impl TrackerLogin {
    fn user(&self) -> Option<&str> {
        self.user.as_deref().map(str::trim).filter(|user| !user.is_empty())
    }

    /// What follows `Basic` in the header.
    fn basic(&self) -> String {
        STANDARD.encode(format!("{}:{}", self.user().unwrap_or_default(), bare_token(&self.token)))
    }
}

#[derive(Debug)]
pub struct Task {
    pub link: TaskLink,
    pub title: String,
    /// Markdown with the title, the body and the trusted comments.
    pub text: String,
    /// A pull request's head.
    pub branch: Option<String>,
}

/// One task on one tracker.
trait Tracker {
    /// What identifies the author of a comment.
    type User: Ord + Clone;

    /// The task as it was at `as_of`, or an error if that cannot be known. `None` if the tracker shows no such task.
    async fn content(&self, as_of: Option<Moment>) -> Result<Option<Content>>;

    /// Oldest first, without those that the tracker marks as a bot's, as its own, or as restricted.
    async fn comments(&self, content: &Content) -> Result<Vec<TaskComment<Self::User>>>;

    async fn is_trusted(&self, user: Self::User, name: String) -> Result<bool>;
}

struct Content {
    link: TaskLink,
    title: String,
    body: String,
    branch: Option<String>,
    /// Azure DevOps serves comments only below the work item's project.
    project: Option<String>,
}

struct TaskComment<User> {
    user: User,
    author: String,
    body: String,
    /// When it was written or last edited.
    changed_at: Moment,
}

/// Unix milliseconds, which trackers give in ISO 8601.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Moment(i64);

impl Moment {
    fn parse(text: &str) -> std::result::Result<Self, jiff::Error> {
        Ok(Self(text.parse::<jiff::Timestamp>()?.as_millisecond()))
    }
}

impl<'de> Deserialize<'de> for Moment {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        Self::parse(&String::deserialize(deserializer)?).map_err(serde::de::Error::custom)
    }
}

/// With `as_of`, in Unix milliseconds, nothing that was written or edited later is in the result.
pub async fn read_task(
    address: &TaskAddress,
    login: Option<&TrackerLogin>,
    network: &BTreeMap<String, String>,
    as_of: Option<i64>,
) -> Result<Task> {
    let token = login.map(|login| login.token.as_str());
    let request = Request { address, has_token: login.is_some(), as_of: as_of.map(Moment) };
    let reading = async {
        match (&address.item, address.tracker) {
            (Item::Jira(key), _) => request.read(jira::Issue::open(&address.base, key, login, network)?).await,
            (Item::Azure(id), _) => request.read(azure::WorkItem::open(&address.base, *id, login, network)?).await,
            (Item::Forge(place), TrackerKind::GitLab) => {
                request.read(gitlab::Issue::open(place, token, network)?).await
            }
            (Item::Forge(place), TrackerKind::Gitea) => request.read(gitea::Issue::open(place, token, network)?).await,
            (Item::Forge(place), _) => request.read(github::Issue::open(place, token, network)?).await,
        }
    };
    // A reply's own masking knows only the token, and not its encoded form.
    reading.await.map_err(|error| match login {
        Some(login) => error.reworded(|cause| cause.replace(&login.basic(), "[REDACTED]")),
        None => error,
    })
}

struct Request<'a> {
    address: &'a TaskAddress,
    has_token: bool,
    as_of: Option<Moment>,
}

impl Request<'_> {
    async fn read(&self, tracker: impl Tracker) -> Result<Task> {
        let content = tracker.content(self.as_of).await?.ok_or_else(|| self.missing())?;
        let title = one_line(&content.title, MAX_TITLE_CHARS);
        let mut text = format!("# {title}\n\n{}", tidy(&content.body)).trim_end().to_owned();
        check_size(&text)?;
        // No tracker tells a stranger who may write.
        if self.has_token {
            for comment in self.trusted_comments(&tracker, &content).await? {
                text += &format!("\n\n## Comment by {}\n\n{}", one_line(&comment.author, 100), tidy(&comment.body));
                check_size(&text)?;
            }
        }
        Ok(Task { link: content.link, title, text, branch: content.branch })
    }

    async fn trusted_comments(&self, tracker: &impl Tracker, content: &Content) -> Result<Vec<Feedback>> {
        let mut comments = tracker.comments(content).await?;
        check_comment_count(comments.len())?;
        comments.retain(|comment| {
            let is_ours = comment.body.lines().any(|line| line.starts_with(OWN_MARKER));
            !is_ours && self.as_of.is_none_or(|moment| comment.changed_at <= moment)
        });
        let authors = BTreeSet::from_iter(comments.iter().map(|comment| &comment.user)).len();
        if authors > MAX_AUTHORS {
            return Err(too_large(&format!("its comments have over {MAX_AUTHORS} authors")));
        }
        let mut items = Vec::new();
        for TaskComment { user, author, body, .. } in comments {
            items.push((user, Feedback { id: String::new(), author, body, location: None }));
        }
        let trusted = filter_by_write_access(items, |user, name| tracker.is_trusted(user, name)).await;
        trusted.map_err(|error| error.reworded(|cause| format!("cannot tell whose comments to trust: {cause}")))
    }

    fn missing(&self) -> Error {
        let url = self.address.link().url;
        Error::Refused(if self.has_token {
            format!("{url} does not exist, or the token may not see it")
        } else {
            format!("{url} does not exist, or it is private and there is no token for this host")
        })
    }
}

/// Text with plain line ends, and without the control characters that a terminal or a database would trip over.
fn tidy(text: &str) -> String {
    let text = text.replace("\r\n", "\n").replace('\r', "\n");
    let text = text.replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "");
    text.trim_start_matches('\n').trim_end().to_owned()
}

fn check_size(text: &str) -> Result<()> {
    if text.len() > MAX_TEXT_BYTES {
        return Err(too_large(&format!("its text and trusted comments are over {} KiB", MAX_TEXT_BYTES >> 10)));
    }
    Ok(())
}

fn check_comment_count(count: usize) -> Result<()> {
    if count > MAX_COMMENTS {
        return Err(too_large(&format!("it has over {MAX_COMMENTS} comments")));
    }
    Ok(())
}

fn too_large(problem: &str) -> Error {
    Error::Refused(format!("{problem}. Describe the task in your own words instead"))
}

/// `problem` says why the text of that moment cannot be had.
fn changed_later(problem: &str) -> Error {
    Error::Refused(format!("it was changed after the run was asked for, and {problem}. Read it, and ask again"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_times_of_every_tracker() {
        for text in ["1970-01-01T00:00:01Z", "1970-01-01T01:00:01.000+0100", "1970-01-01T02:00:01+02:00"] {
            assert_eq!(Moment::parse(text).unwrap(), Moment(1000), "{text}");
        }
    }

    /// A request handler awaits `read_task`, so its future must be `Send`. This test fails by not compiling.
    const _: fn(&TaskAddress) = |address| {
        fn sendable(_: impl Send) {}
        sendable(read_task(address, None, &BTreeMap::new(), None));
    };
}
