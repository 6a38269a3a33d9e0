//! A run as the official client sees it. The client refuses unknown fields and values, so these shapes are closed.

mod abridge;
pub mod steering;

use std::borrow::Cow;

use serde::Serialize;
use serde_json::Value;
use zeroshot_graph::{Name, Size};

use self::steering::{Request, SteerSummaries};
use crate::dialect::Dialect;
use crate::event::{Level, Log, Origin, RunResult, Usage};
use crate::ids::{Cursor, ExecutionRef, PartCursor, RunId};
use crate::secrets::Declared;
use crate::source::Source;
use crate::state::RunState;
use crate::text::plain;

const MAX_TEXT_BYTES: usize = 16_384;
/// The largest integer that JSON carries everywhere.
const MAX_COUNT: u64 = (1 << 53) - 1;

/// What never changes about an attempt.
#[derive(Clone, Debug)]
pub struct RunMeta {
    pub run_id: RunId,
    pub title: String,
    pub source: Source,
    pub size: Size,
}

/// An attempt, as a dialect names it: as a run of its own, or as a part of its chain.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Identity {
    pub run_id: RunId,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_id: Option<RunId>,
}

impl Identity {
    pub fn new(dialect: Dialect, chain: RunId, attempt: RunId) -> Self {
        if dialect.has_parts() {
            Self { run_id: chain, part_id: Some(attempt) }
        } else {
            Self { run_id: attempt, part_id: None }
        }
    }

    pub fn part_cursor(self, cursor: Cursor) -> PartCursor {
        PartCursor { cursor, part: self.part_id }
    }
}

/// A [`RunMeta`] in a dialect.
#[derive(Clone, Serialize)]
pub struct RunMetaView<'a> {
    #[serde(flatten)]
    pub identity: Identity,
    title: &'a str,
    source: Source,
    size: &'a str,
}

impl<'a> RunMetaView<'a> {
    pub fn new(dialect: Dialect, chain: RunId, meta: &'a RunMeta) -> Self {
        Self {
            identity: Identity::new(dialect, chain, meta.run_id),
            title: &meta.title,
            source: meta.source.for_client(),
            size: dialect.size(&meta.size),
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Run<'a> {
    #[serde(flatten)]
    pub label: RunMetaView<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub current_part_id: Option<RunId>,
    pub at_cursor: PartCursor,
    pub status: Status<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub workspace_recovery: Option<Recovery<'a>>,
    #[serde(flatten)]
    pub steers: SteerSummaries,
}

#[derive(Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Recovery<'a> {
    pub recoverable: bool,
    /// The client resumes only if this equals its own record.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub connection_requirements: Option<&'a Declared>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub successor_run_id: Option<RunId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resumed_from: Option<RunId>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedCheckpoint<'a> {
    pub checkpoint_id: &'a str,
    pub sequence: usize,
    pub node: &'a str,
    /// Always empty, since no checkpoint is taken inside a map.
    pub map_indices: [u64; 0],
    pub loop_iterations: &'a [u64],
    pub created_at: i64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WatchEvent<'a> {
    pub subscription_id: &'a str,
    #[serde(flatten)]
    pub label: &'a RunMetaView<'a>,
    pub cursor: PartCursor,
    pub status: Status<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct LogEvent<'a> {
    pub subscription_id: &'a str,
    pub run_id: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub part_id: Option<&'a str>,
    pub cursor: PartCursor,
    pub timestamp: i64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub execution: Option<&'a str>,
    pub record: Record<'a>,
}

#[derive(Serialize)]
pub struct Record<'a> {
    level: Level,
    target: &'static str,
    pub message: Cow<'a, str>,
}

impl<'a> Record<'a> {
    pub fn new(log: &Log, line: &'a str) -> Self {
        let labelled =
            |label: &str, line: &str| Cow::Owned(plain(&format!("{label} {line}"), MAX_TEXT_BYTES).into_owned());
        let message = match log.origin {
            Origin::Setup => labelled("[setup]", line.trim_end_matches(['\r', '\n'])),
            Origin::Install => labelled("[install]", line.trim_end_matches(['\r', '\n'])),
            Origin::Startup => labelled("[startup]", line.trim_end_matches(['\r', '\n'])),
            Origin::Check => labelled("[check]", line.trim_end_matches(['\r', '\n'])),
            Origin::Server | Origin::Agent if log.level == Level::Warn => labelled("Warning:", line),
            Origin::Server | Origin::Agent => plain(line, MAX_TEXT_BYTES),
        };
        // The Python SDK raises on `warn`, and the server cannot tell the SDK from the client, which the SDK runs.
        let level = if log.level == Level::Warn { Level::Info } else { log.level };
        Self { level, target: "agent", message }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AttachEvent<'a> {
    pub subscription_id: &'a str,
    #[serde(flatten)]
    pub identity: Identity,
    pub execution: &'a str,
    pub event: Activity,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "camelCase")]
pub enum Activity {
    Working,
    Output { text: String },
    Settled,
}

#[derive(Serialize)]
#[serde(tag = "phase", rename_all = "camelCase", rename_all_fields = "camelCase")]
pub enum Status<'a> {
    /// Also for a queued run: the Python SDK raises on the phase `queued`, which a hosted target could send.
    Admitted,
    Running {
        active_executions: Vec<Execution<'a>>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        suspend_requested: bool,
    },
    Suspended {
        reason: &'static str,
        node: &'a str,
        created_at: i64,
        metadata: Metadata,
        #[serde(skip_serializing_if = "Option::is_none")]
        request: Option<Request<'a>>,
    },
    Stopping {
        active_executions: Vec<Execution<'a>>,
    },
    Finished {
        terminal_result: TerminalResult<'a>,
        metadata: Metadata,
    },
}

impl<'a> Status<'a> {
    pub fn new(state: &'a RunState, dialect: Dialect) -> Self {
        let metadata = Metadata { token_usage: state.usage.map(TokenUsage::from) };
        if let Some(hold) = state.suspension().filter(|_| dialect.has_suspension()) {
            let reason = steering::suspension_reason(hold);
            let request = Request::of(hold);
            return Self::Suspended { reason, node: &hold.node, created_at: hold.since, metadata, request };
        }
        let active_executions = state.active.iter().map(Execution::from).collect();
        let suspend_requested = state.is_pause_requested && dialect.has_suspension();
        match &state.result {
            Some(result) => Self::Finished { terminal_result: TerminalResult::new(result, state), metadata },
            None if state.stop_requested => Self::Stopping { active_executions },
            None if state.graph_started => Self::Running { active_executions, suspend_requested },
            None => Self::Admitted,
        }
    }
}

#[derive(Serialize)]
pub struct Execution<'a> {
    execution: String,
    node: &'a Name,
}

impl<'a> From<&'a ExecutionRef> for Execution<'a> {
    fn from(reference: &'a ExecutionRef) -> Self {
        Self { execution: reference.to_string(), node: &reference.node }
    }
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "camelCase")]
pub enum TerminalResult<'a> {
    Succeeded { output: &'a Value },
    Failed { reason: &'a str, context: Context<'a> },
}

impl<'a> TerminalResult<'a> {
    pub(crate) fn new(result: &'a RunResult, state: &'a RunState) -> Self {
        let failure = match result {
            RunResult::Succeeded { output } => return Self::Succeeded { output },
            RunResult::Failed(failure) => failure,
        };
        let recorded = state
            .failures
            .iter()
            .map(|node| Cause::new(&format!("{}: {}", node.error, node.cause), Some(&node.execution)));
        let context = Context { primary: Cause::new(&failure.cause, None), recorded: recorded.collect() };
        Self::Failed { reason: &failure.reason, context }
    }
}

#[derive(Serialize)]
pub struct Context<'a> {
    primary: Cause<'a>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    recorded: Vec<Cause<'a>>,
}

#[derive(Serialize)]
struct Cause<'a> {
    message: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    execution: Option<Execution<'a>>,
}

impl<'a> Cause<'a> {
    fn new(message: &str, execution: Option<&'a ExecutionRef>) -> Self {
        Self { message: plain(message, MAX_TEXT_BYTES).into_owned(), execution: execution.map(Execution::from) }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Metadata {
    #[serde(skip_serializing_if = "Option::is_none")]
    token_usage: Option<TokenUsage>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TokenUsage {
    input_tokens: u64,
    output_tokens: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_read_input_tokens: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cache_creation_input_tokens: Option<u64>,
    complete: bool,
}

impl From<Usage> for TokenUsage {
    fn from(usage: Usage) -> Self {
        let capped = |count: u64| count.min(MAX_COUNT);
        Self {
            input_tokens: capped(usage.input),
            output_tokens: capped(usage.output),
            cache_read_input_tokens: usage.cache_read.map(capped),
            cache_creation_input_tokens: usage.cache_creation.map(capped),
            complete: usage.complete,
        }
    }
}
