//! Logic that the forges share.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use crate::{Error, Feedback, Forge, Pull, PullState, Readiness, Result};

/// Stands for a review that asks for changes and has no text.
pub const EMPTY_CHANGE_REQUEST: &str = "The reviewer requested changes and left no summary.";

/// What is awaited when a repair has been pushed and no check runs on it, as after `[skip ci]`.
pub const CHECKS_AFTER_FAILURE: &str = "checks on the last commit, since those on an earlier one failed";

/// The text on one line, of at most `limit` characters.
pub fn one_line(text: &str, limit: usize) -> String {
    let words = text.split(|c: char| c.is_whitespace() || c.is_control() || c == '\u{feff}');
    let line = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
    String::from_iter(line.chars().take(limit)).trim_end().to_owned()
}

/// A title on one line, without the prefixes that would make its pull request a draft.
pub fn title_without(prefixes: &[&str], title: &str, limit: usize) -> String {
    let line = one_line(title, usize::MAX);
    let mut rest = line.as_str();
    while let Some(prefix) =
        prefixes.iter().find(|prefix| rest.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix)))
    {
        rest = rest[prefix.len()..].trim_start();
    }
    one_line(if rest.is_empty() { "Untitled change" } else { rest }, limit)
}

pub fn only_pull(mut pulls: Vec<Pull>) -> Result<Option<Pull>> {
    if let [first, second, ..] = &pulls[..] {
        let both = format!("{} and {}", first.url, second.url);
        return Err(Error::Refused(format!("the branch has more than one pull request: {both}")));
    }
    Ok(pulls.pop())
}

/// Keeps the items that have text and whose author has write access. Each item comes with its author's ID.
/// `may_write` is called once for each author, with the ID and the name.
pub async fn filter_by_write_access<User: Ord + Clone, Answer: Future<Output = Result<bool>>>(
    items: Vec<(User, Feedback)>,
    may_write: impl Fn(User, String) -> Answer,
) -> Result<Vec<Feedback>> {
    let mut rights = BTreeMap::new();
    let mut kept = Vec::new();
    for (user, item) in items {
        if item.body.trim().is_empty() {
            continue;
        }
        let is_writer = match rights.entry(user.clone()) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(unknown) => *unknown.insert(may_write(user, item.author.clone()).await?),
        };
        if is_writer {
            kept.push(item);
        }
    }
    Ok(kept)
}

pub fn location(path: Option<String>, line: Option<u64>) -> Option<String> {
    let path = path?;
    match line {
        Some(line) => Some(format!("{path}:{line}")),
        None => Some(path),
    }
}

/// A forge refuses a merge in the same way whether it never will merge, already has, or has just seen something
/// change. The state of the pull request tells these apart.
pub async fn classify_refused_merge(forge: &impl Forge, number: u64, head: &str, refusal: String) -> Result<()> {
    let status = forge.status(number).await?;
    match (status.state, status.readiness) {
        _ if status.head != head => Err(Error::outdated(refusal)),
        (PullState::Merged(_), _) | (PullState::Open, Readiness::Queued) => Ok(()),
        (PullState::Closed, _) | (PullState::Open, Readiness::Ready) => Err(Error::Refused(refusal)),
        (PullState::Open, _) => Err(Error::outdated(refusal)),
    }
}

pub fn waiting(what: impl Into<String>) -> Readiness {
    Readiness::Waiting(what.into())
}
