//! What is known of a turn from its events so far.

use std::collections::VecDeque;

use serde_json::Value;
use zeroshot_protocol::event::{Level, Usage};

use crate::claude;

#[derive(Default)]
pub struct Transcript {
    pub session: Option<String>,
    /// The model that the CLI was asked for, if it repeats that.
    pub(crate) model: Option<String>,
    /// Messages that have not been logged yet.
    pub unlogged: Vec<(Level, String)>,
    /// JSON-RPC messages that have not been sent yet.
    pub unsent: Vec<Value>,
    /// JSON-RPC requests that wait for the answer to an earlier request.
    pub(crate) later_calls: VecDeque<Value>,
    /// How often the CLI has been allowed to use a tool.
    pub(crate) approvals: u64,
    /// The total for the whole session, if the CLI gave it.
    pub session_tokens: Option<Usage>,
    /// Otherwise, what is known of this turn.
    pub turn_tokens: Usage,
    /// The CLI has made requests whose counts it does not report.
    pub(crate) has_hidden_tokens: bool,
    /// The model has produced something in this turn.
    pub has_model_output: bool,
    pub is_resumed: bool,
    /// A message is logged whole, so that a secret cannot be split between two lines.
    pub(crate) partial_message: String,
    pub(crate) last_message: Option<String>,
    /// The provider's last error that may be transient, or from which the CLI has recovered.
    pub last_error: Option<String>,
    /// The provider's limit or fault that the last request met, if the CLI tells of one in a way that can be read.
    pub outage: Option<Outage>,
    /// How the turn ends unless a later event says otherwise.
    pub provisional: Option<Ending>,
    /// Once this is set, later events are ignored.
    pub ending: Option<Ending>,
    /// For a CLI that may go on after a result, and so leaves its ending provisional.
    pub(crate) progress: Progress,
    /// How many results such a CLI has given.
    pub results: u64,
    /// The first tool that the CLI's settings kept the agent from using, in words.
    pub first_denial: Option<String>,
    pub(crate) claude: claude::State,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outage {
    pub status: u16,
    /// When the limit ends, in Unix seconds.
    pub ends_at: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Progress {
    #[default]
    Working,
    /// The agent was made to answer while a command of its own runs in the background. It may answer again after that.
    AwaitingCommand,
    /// Nothing is left for the CLI to do but exit.
    Finished,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    /// The text of an answer that has not been checked yet.
    Answered(String),
    Failed(String),
    /// The provider refused the key, and the CLI would go on trying for minutes without saying why.
    KeyRefused,
    /// The worker has ended the turn, to pass on a person's message.
    Interrupted,
}

impl Transcript {
    pub fn opening_with(calls: Vec<Value>) -> Self {
        let mut transcript = Self { later_calls: calls.into(), ..Self::default() };
        transcript.make_next_call();
        transcript
    }

    pub fn progress(&self) -> Progress {
        if self.ending.is_some() { Progress::Finished } else { self.progress }
    }

    pub fn take_ending(&mut self) -> Option<Ending> {
        self.ending.take().or(self.provisional.take())
    }

    pub(crate) fn make_next_call(&mut self) {
        self.unsent.extend(self.later_calls.pop_front());
    }

    pub fn log(&mut self, level: Level, message: impl Into<String>) {
        self.unlogged.push((level, message.into()));
    }

    /// Notes a message from the agent itself, the last of which may be its answer.
    pub(crate) fn add_message(&mut self, message: String) {
        self.has_model_output = true;
        self.log(Level::Info, &message);
        self.last_message = Some(message);
    }

    /// Logs the message that has arrived in parts, if there is one.
    pub fn finish_message(&mut self) {
        if !self.partial_message.is_empty() {
            let message = std::mem::take(&mut self.partial_message);
            self.add_message(message);
        }
    }

    pub(crate) fn take_answer(&mut self) -> Ending {
        Ending::Answered(self.last_message.take().unwrap_or_default())
    }

    pub(crate) fn log_reasoning(&mut self, agent: &str, reasoning: &Value) {
        if !text(reasoning).is_empty() {
            self.log(Level::Debug, format!("{agent} reasoning: {}", text(reasoning)));
        }
    }

    pub(crate) fn log_tool_call(&mut self, agent: &str, tool: &Value, input: &Value) {
        self.has_model_output = true;
        let input = input["command"].as_str().map_or_else(|| input.to_string(), String::from);
        self.log(Level::Debug, format!("{agent} tool started: {}: {input}", text(tool)));
    }

    pub(crate) fn log_tool_result(&mut self, agent: &str, has_failed: bool, output: &str) {
        let outcome = if has_failed { "failed" } else { "completed" };
        self.log(Level::Debug, format!("{agent} tool {outcome}: {output}"));
    }

    pub(crate) fn record_denial(&mut self, agent: &str, tool: &str, why: &str) {
        let denial = format!("{agent} was denied {tool}: {why}");
        self.log(Level::Warn, &denial);
        self.first_denial.get_or_insert(denial);
    }

    /// Notes the status with which a turn's last request failed.
    pub(crate) fn note_status(&mut self, status: &Value) {
        let ends_at = self.outage.and_then(|outage| outage.ends_at);
        let status = status.as_u64().and_then(|status| u16::try_from(status).ok());
        self.outage = status.filter(|status| matches!(status, 429 | 500..)).map(|status| Outage { status, ends_at });
    }

    /// Adds one request's tokens to the turn's.
    pub(crate) fn add_tokens(&mut self, tokens: Option<Usage>) {
        self.has_hidden_tokens |= tokens.is_none();
        self.turn_tokens = self.turn_tokens.plus(tokens.unwrap_or_default());
    }

    /// Notes that no request is under way whose tokens are still to be reported.
    pub(crate) fn complete_token_count(&mut self) {
        self.turn_tokens.complete = !self.has_hidden_tokens;
    }
}

/// The string at `value`, or an empty one.
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The text of a list of content blocks, or of a plain string.
pub fn text_in(content: &Value) -> String {
    items(content).iter().map(|block| text(&block["text"])).chain(content.as_str()).collect()
}

/// The first candidate that is not empty.
pub fn cause<const N: usize>(candidates: [&str; N]) -> String {
    candidates.into_iter().find(|message_text| !message_text.is_empty()).unwrap_or("it did not say why").to_owned()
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
