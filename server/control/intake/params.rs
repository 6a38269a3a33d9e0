//! What somebody asks for when they start a run with no client.

use std::collections::BTreeMap;

use anyhow::Context;
use ring::digest::{SHA256, digest};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use zeroshot_protocol::environment::Environment;
use zeroshot_protocol::secrets::Secret;
use zeroshot_protocol::text::{plain, without_terminal_sequences};

use super::Agent;
use super::workflows::{Delivery, Workflow};
use crate::error::ServiceError;

const MAX_TASK_BYTES: usize = 256 << 10;
const MAX_KEY_CHARACTERS: usize = 256;
/// A title becomes the subject of a commit.
const MAX_TITLE_CHARACTERS: usize = 72;
/// Git completes no shorter ID.
const MIN_REVISION_DIGITS: usize = 4;

/// It needs `task` and `repository`, or `taskFrom`.
#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct NewRunParams {
    /// A clone address, a repository's web address, or `OWNER/NAME` on github.com. By default that of `taskFrom`.
    pub repository: Option<String>,
    /// By default the remote's default branch.
    pub branch: Option<String>,
    /// A commit ID, or its first digits. By default the branch's tip.
    pub revision: Option<String>,
    /// What is to be done. At most 256 KiB.
    pub task: Option<String>,
    /// The address of an issue, a work item or a pull request.
    pub task_from: Option<String>,
    /// By default `auto`.
    pub workflow: Option<Workflow>,
    /// A stored profile whose input is `{task}`, in place of `workflow`, `delivery` and `agent`.
    pub profile: Option<String>,
    /// By default `pr` where the forge is known, and else `push`.
    pub delivery: Option<Delivery>,
    /// By default the stored one.
    pub agent: Option<Agent>,
    /// Any text. The same key gives the same run.
    #[serde(skip_serializing)]
    pub key: Option<String>,
    /// By default the task's first line.
    pub title: Option<String>,
    /// Hooks and variables, as in a submission.
    #[schema(value_type = Option<Object>)]
    pub environment: Option<Environment>,
    /// The values that the run needs and that are not stored, by connection and field.
    #[serde(skip_serializing)]
    #[schema(value_type = Option<BTreeMap<String, BTreeMap<String, String>>>)]
    pub connections: Option<BTreeMap<String, BTreeMap<String, Secret>>>,
    /// What the run may spend before it waits, up to the server's `--run-budget`.
    pub budget_usd: Option<f64>,
}

impl NewRunParams {
    /// Without stray spaces, and with a blank field taken as absent. Fails if the fields do not fit together.
    pub(super) fn normalized(self) -> Result<Self, ServiceError> {
        let params = Self {
            repository: trimmed(self.repository),
            branch: trimmed(self.branch),
            revision: trimmed(self.revision).map(|digits| digits.to_lowercase()),
            task: trimmed(self.task.map(|text| without_terminal_sequences(&text.replace("\r\n", "\n")))),
            task_from: trimmed(self.task_from),
            profile: trimmed(self.profile),
            key: self.key.filter(|key| !key.is_empty()),
            title: trimmed(self.title),
            ..self
        };
        params.check().map_err(ServiceError::invalid)?;
        Ok(params)
    }

    fn check(&self) -> Result<(), String> {
        if self.task.is_some() == self.task_from.is_some() {
            return Err("give either a task, or in taskFrom the address of an issue".to_owned());
        }
        if self.task.as_ref().is_some_and(|task| task.len() > MAX_TASK_BYTES) {
            return Err(format!("a task may take {} KiB", MAX_TASK_BYTES >> 10));
        }
        if self.profile.is_some() && (self.workflow.is_some() || self.delivery.is_some() || self.agent.is_some()) {
            return Err("a profile has its own graph and agents, so give no workflow, delivery or agent".to_owned());
        }
        if self.revision.as_deref().is_some_and(|digits| !is_commit_id(digits)) {
            return Err(format!("a revision is a commit ID, or at least its first {MIN_REVISION_DIGITS} digits"));
        }
        Ok(())
    }

    /// The same for a repeat, also if that comes with other secrets or none.
    pub(super) fn digest(&self) -> anyhow::Result<String> {
        let mut fields = serde_json::to_value(self).context("cannot write the request")?;
        // A field that a later release adds must not change the digest of a request that lacks it.
        if let Some(fields) = fields.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        Ok(sha256(&fields.to_string()))
    }

    /// The key, or its hash where a submission could not hold it.
    pub(super) fn submission_key(&self) -> Option<String> {
        let key = self.key.as_ref()?;
        let fits = key.chars().count() <= MAX_KEY_CHARACTERS && !key.contains(char::is_control);
        Some(if fits { key.clone() } else { format!("sha256:{}", sha256(key)) })
    }
}

pub(super) fn is_commit_id(text: &str) -> bool {
    (MIN_REVISION_DIGITS..=64).contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The first line that has words, cut at a space if it is long.
pub(super) fn title_of(text: &str) -> String {
    let mut lines = text.lines().map(|line| plain(line.trim_start_matches(['#', ' ']), usize::MAX));
    let line = lines.find(|line| line.contains(char::is_alphanumeric)).unwrap_or("A task".into());
    let line = line.trim();
    let Some((limit, _)) = line.char_indices().nth(MAX_TITLE_CHARACTERS) else { return line.to_owned() };
    let end = line[..limit].rfind(' ').filter(|space| *space > limit / 2).unwrap_or(limit);
    format!("{}…", line[..end].trim_end())
}

fn trimmed(text: Option<String>) -> Option<String> {
    let is_stray = |character: char| character.is_whitespace() || ['\u{feff}', '\u{200b}'].contains(&character);
    Some(text?.trim_matches(is_stray).to_owned()).filter(|text| !text.is_empty())
}

fn sha256(text: &str) -> String {
    digest(&SHA256, text.as_bytes()).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_the_first_line_that_has_words() {
        assert_eq!(title_of("\n---\n## Add a flag \nMore."), "Add a flag");
        assert_eq!(title_of(&"word ".repeat(40)), format!("{}word…", "word ".repeat(13)));
        assert_eq!(title_of(&"語".repeat(100)), format!("{}…", "語".repeat(72)));
        assert_eq!(title_of("?!"), "A task");
    }
}
