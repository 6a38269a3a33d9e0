//! What differs between agent CLIs: how one is started, and what its output means.

use std::path::Path;

use anyhow::{Context, bail};
use serde_json::Value;
use zeroshot_protocol::event::{Level, Usage};
use zeroshot_protocol::link::Job;

use super::answer::Dialect;
use super::claude::Claude;
use super::codex::Codex;
use crate::run::Variables;

pub fn harness_for(kind: zeroshot_graph::Harness) -> Option<&'static dyn Harness> {
    match kind {
        zeroshot_graph::Harness::Codex => Some(&Codex),
        zeroshot_graph::Harness::Claude => Some(&Claude),
        zeroshot_graph::Harness::Pi | zeroshot_graph::Harness::Copilot => None,
    }
}

pub fn can_drive(kind: zeroshot_graph::Harness) -> bool {
    harness_for(kind).is_some()
}

/// A CLI that takes one prompt on standard input, and prints one JSON event a line.
pub trait Harness {
    /// What the log calls it.
    fn name(&self) -> &'static str;

    fn program(&self) -> &'static str;

    fn dialect(&self) -> Dialect;

    /// Returns the arguments for a turn, and adds the lane's own to `variables`, which hold the node's connections.
    fn command(&self, turn: &Turn, variables: &mut Variables) -> anyhow::Result<Vec<String>>;

    /// Takes in one event. It must put up with any shape, since the CLIs change faster than we do.
    fn read(&self, event: &Value, transcript: &mut Transcript);

    /// Whether a turn that failed in this way could succeed if it were continued.
    fn may_retry(&self, transcript: &Transcript) -> bool;
}

pub struct Turn<'a> {
    pub job: &'a Job,
    pub home: &'a Path,
    /// The session to resume.
    pub session: Option<&'a str>,
    pub schema: &'a str,
    pub schema_file: &'a Path,
    /// The turn repeats one that ended with [`Ending::KeyRefused`]: the CLI is to give up at once, and say why.
    pub doubt_key: bool,
}

/// What a turn's events have told so far.
#[derive(Default)]
pub struct Transcript {
    pub session: Option<String>,
    /// Messages that have not been logged yet.
    pub unlogged: Vec<(Level, String)>,
    /// The total for the whole session, if the CLI gave it.
    pub session_tokens: Option<Usage>,
    /// Otherwise, what is known of this turn.
    pub turn_tokens: Usage,
    pub has_heard_model: bool,
    pub last_message: Option<String>,
    /// The last trouble with the provider, which the CLI may have got over.
    pub last_error: Option<String>,
    /// Once this is set, later events are ignored.
    pub ending: Option<Ending>,
}

impl Transcript {
    pub fn log(&mut self, level: Level, message: impl Into<String>) {
        self.unlogged.push((level, message.into()));
    }

    /// Notes a message from the agent itself, the last of which may be its answer.
    pub fn say(&mut self, message: String) {
        self.log(Level::Info, &message);
        self.last_message = Some(message);
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The text of an answer that has not been checked yet.
    Answered(String),
    Failed(String),
    /// The provider refused the key, and the CLI would go on trying for minutes without saying why.
    KeyRefused,
}

/// The string at `value`, or an empty one.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Reads the counts with these names: input, output, cache reads and cache writes.
pub fn usage(counts: &Value, [input, output, cache_read, cache_creation]: [&str; 4]) -> Option<Usage> {
    Some(Usage {
        input: counts[input].as_u64()?,
        output: counts[output].as_u64()?,
        cache_read: counts[cache_read].as_u64(),
        cache_creation: counts[cache_creation].as_u64(),
        complete: true,
    })
}

/// Refuses a declared field that would send the lane's key or requests somewhere other than its provider.
pub fn refuse_fields(job: &Job, names: &[&str]) -> anyhow::Result<()> {
    match job.connections.values().flatten().find(|name| names.contains(&name.as_str())) {
        Some(name) => {
            bail!("{name} cannot be used with {} and the provider {}", job.lane.harness, job.lane.provider)
        }
        None => Ok(()),
    }
}

pub fn field(variables: &Variables, name: &str) -> anyhow::Result<String> {
    variables.get(name).cloned().with_context(|| format!("{name} has no value"))
}

pub fn gateway_url(variables: &Variables) -> anyhow::Result<String> {
    let text = field(variables, "GATEWAY_BASE_URL")?;
    let is_plain = url::Url::parse(&text).is_ok_and(|url| {
        let has_login = !url.username().is_empty() || url.password().is_some();
        matches!(url.scheme(), "http" | "https") && !has_login && url.query().is_none() && url.fragment().is_none()
    });
    if !is_plain {
        bail!("GATEWAY_BASE_URL must be an http:// or https:// URL without a login, a query or a fragment");
    }
    Ok(text)
}
