//! A run's history as the official viewer, `zeroshot ui --target`, reads it.
//!
//! The viewer accepts no gap between cursors, so each of the ledger's cursors becomes exactly one event. An event for
//! which the viewer has no kind becomes a log line, since an unknown kind would show as a step on the timeline.

use std::collections::{HashMap, HashSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};
use zeroshot_graph::NodeError;

use crate::client::{RunMeta, Status, TerminalResult};
use crate::dialect::Dialect;
use crate::event::{Completion, Event, Level, Log, Origin, Position, Publication, RunResult, Usage};
use crate::ids::{Cursor, RunId};
use crate::source::Source;
use crate::state::{RunState, WaitingFor};
use crate::text::{abridge, plain};

pub const MAX_LISTED_RUNS: usize = 50;
pub const MAX_PAGE_EVENTS: usize = 256;
/// A larger event gets a page of its own. The client accepts 8 MiB, which is twice the largest input or answer.
pub const MAX_PAGE_BYTES: usize = 1 << 20;
/// The most that a page takes without its events.
const ENVELOPE_BYTES: usize = 256;
const MAX_LINE_BYTES: usize = 16_384;

/// A run, and its history up to `head`.
#[derive(Clone, Copy)]
pub struct RunHistory<'a> {
    pub meta: &'a RunMeta,
    pub head: Cursor,
    pub state: &'a RunState,
}

impl<'a> RunHistory<'a> {
    fn has_finished(self) -> bool {
        self.state.result.is_some()
    }

    fn observation(self) -> Observation {
        if self.has_finished() { Observation::Complete } else { Observation::Active }
    }

    fn summary<T>(self, terminal: Option<T>) -> Summary<'a, T> {
        Summary {
            run_id: self.meta.run_id,
            title: &self.meta.title,
            source: self.meta.source.for_client(),
            created_at: self.meta.run_id.unix_millis(),
            phase: match Status::new(self.state, Dialect::A10) {
                Status::Admitted => "admitted",
                Status::Running { .. } | Status::Suspended { .. } => "running",
                Status::Stopping { .. } => "stopping",
                Status::Finished { .. } => "finished",
            },
            cursor: self.head,
            terminal,
            history_available: true,
        }
    }
}

#[derive(Serialize)]
#[serde(tag = "state", rename_all = "snake_case")]
enum Observation {
    Active,
    Complete,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Summary<'a, Terminal> {
    run_id: RunId,
    title: &'a str,
    source: Source,
    created_at: u64,
    phase: &'static str,
    cursor: Cursor,
    terminal: Option<Terminal>,
    history_available: bool,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum ListedResult<'a> {
    Succeeded,
    Failed { reason: &'a str },
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct List<'a> {
    runs: Vec<Summary<'a, ListedResult<'a>>>,
    next_cursor: Option<RunId>,
}

impl<'a> List<'a> {
    /// Lists up to [`MAX_LISTED_RUNS`] of `runs`. If there are more, the list has a cursor for the next page.
    pub fn new(mut runs: impl Iterator<Item = RunHistory<'a>>) -> Self {
        let listed_result = |result: &'a RunResult| match result {
            RunResult::Succeeded { .. } => ListedResult::Succeeded,
            RunResult::Failed(failure) => ListedResult::Failed { reason: &failure.reason },
        };
        let listed = runs.by_ref().take(MAX_LISTED_RUNS);
        let listed: Vec<_> = listed.map(|run| run.summary(run.state.result.as_ref().map(listed_result))).collect();
        Self { next_cursor: runs.next().and(listed.last()).map(|last| last.run_id), runs: listed }
    }
}

/// The parts of a stored submission that the viewer is shown, as they arrived.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Submitted<'a> {
    #[serde(borrow)]
    graph: &'a RawValue,
    #[serde(borrow)]
    runtime: &'a RawValue,
    #[serde(borrow)]
    initial_input: &'a RawValue,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Definition<'a> {
    version: u8,
    projection_version: u8,
    #[serde(flatten)]
    summary: Summary<'a, TerminalResult<'a>>,
    #[serde(flatten)]
    submitted: Submitted<'a>,
    history: Extent,
    observation: Observation,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Extent {
    initial_cursor: Cursor,
    cursor: Cursor,
    complete: bool,
    limitations: [&'static str; 1],
}

impl<'a> Definition<'a> {
    pub fn new(run: RunHistory<'a>, submission: &'a str) -> serde_json::Result<Self> {
        Ok(Self {
            version: 1,
            projection_version: 1,
            summary: run.summary(run.state.result.as_ref().map(|result| TerminalResult::new(result, run.state))),
            submitted: serde_json::from_str(submission)?,
            history: Extent {
                initial_cursor: Cursor(0),
                cursor: run.head,
                complete: run.has_finished(),
                limitations: ["retained_provider_output_only"],
            },
            observation: run.observation(),
        })
    }
}

/// The names of a submission's verifiers. An answer alone does not tell, since a step's output may have any shape.
pub fn verifiers_of(submission: &str) -> serde_json::Result<HashSet<String>> {
    let graph: Value = serde_json::from_str(serde_json::from_str::<Submitted>(submission)?.graph.get())?;
    let mut verifiers = HashSet::new();
    let mut unseen = vec![&graph["root"]];
    while let Some(value) = unseen.pop() {
        match value {
            Value::Object(_) if value["kind"] == "verifier" => {
                verifiers.extend(value["name"].as_str().map(str::to_owned));
            }
            Value::Object(fields) => unseen.extend(fields.values()),
            Value::Array(items) => unseen.extend(items),
            _ => {}
        }
    }
    Ok(verifiers)
}

/// The viewer matches an execution's end to its start by these fields, which the ledger has only in the start.
pub struct NodeInstance {
    pub node: String,
    pub number: u64,
}

/// Turns a range of the ledger's rows into a page.
pub struct Projection<'a> {
    pub run: RunHistory<'a>,
    /// The instance of each execution that ends in the range.
    pub instances: &'a HashMap<u64, NodeInstance>,
    pub verifiers: &'a HashSet<String>,
}

/// One row of the ledger.
pub struct Row<'a> {
    /// For a log, the cursor of its last line.
    pub cursor: Cursor,
    pub recorded_at: i64,
    pub event: &'a Event,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Page {
    events: Vec<Box<RawValue>>,
    next_cursor: Cursor,
    head_cursor: Cursor,
    complete: bool,
    finished: bool,
    observation: Observation,
}

impl<'a> Projection<'a> {
    /// As many of the events that follow `after` as fit. The first row may be a log that begins before `after`.
    pub fn page(&self, after: Cursor, rows: impl Iterator<Item = Row<'a>>) -> serde_json::Result<Page> {
        let mut events = Vec::new();
        let mut bytes = ENVELOPE_BYTES;
        let mut next_cursor = after;
        for entry in rows.flat_map(|row| self.entries(row, after)).take(MAX_PAGE_EVENTS) {
            let json = to_raw_value(&entry)?;
            bytes += json.get().len() + ",".len();
            if bytes > MAX_PAGE_BYTES && !events.is_empty() {
                break;
            }
            events.push(json);
            next_cursor = entry.cursor;
        }
        Ok(Page {
            events,
            next_cursor,
            head_cursor: self.run.head,
            complete: next_cursor == self.run.head,
            finished: self.run.has_finished(),
            observation: self.run.observation(),
        })
    }

    fn entries(&self, row: Row<'a>, after: Cursor) -> impl Iterator<Item = Entry<'a>> {
        let cursors = (row.cursor.0 + 1).saturating_sub(row.event.length())..=row.cursor.0;
        let unread = cursors.map(Cursor).enumerate().filter(move |(_, cursor)| *cursor > after);
        unread.map(move |(line, cursor)| Entry { cursor, event: self.viewer_event(row.event, line, row.recorded_at) })
    }

    fn viewer_event(&self, event: &'a Event, line: usize, timestamp: i64) -> ViewerEvent<'a> {
        let system_log =
            |line: String| ViewerEvent::SafeLog { execution: None, timestamp, stream: Stream::System, line };
        match event {
            Event::Log(log) => ViewerEvent::line_of(log, &log.lines[line], timestamp),
            Event::GraphStarted => ViewerEvent::RunStarted,
            Event::ExecutionStarted(started) => ViewerEvent::NodeStarted {
                reference: self.reference(started.number, started.node.as_str(), started.instance),
                occurrence: Occurrence { node: started.node.as_str(), map_indices: &started.map_indices },
                attempt: started.attempt,
                input: &started.input,
            },
            Event::TokensUsed { execution, usage } => {
                ViewerEvent::TokenUsageObserved { execution: execution.to_string(), usage: TokenCounts::of(*usage) }
            }
            Event::ExecutionEnded { execution, completion } => {
                let reference = self.reference_to_ended(*execution);
                let outcome = Outcome::new(completion, self.verifiers.contains(reference.node));
                ViewerEvent::NodeCompleted { completion: Completed { reference, outcome } }
            }
            Event::ExecutionVoided { execution, reason } => {
                ViewerEvent::ExecutionVoided { reference: self.reference_to_ended(*execution), reason: reason.as_str() }
            }
            Event::ExecutionInterrupted { execution } => {
                ViewerEvent::ExecutionVoided { reference: self.reference_to_ended(*execution), reason: "run_ended" }
            }
            Event::StopRequested => ViewerEvent::ForceStopRequested,
            Event::Finished(result) => ViewerEvent::Terminal { result: TerminalResult::new(result, self.run.state) },
            Event::PriorOutcome(crate::event::PriorOutcome { execution, .. }) => {
                system_log(format!("Took over the outcome of execution {execution} from an earlier attempt"))
            }
            Event::Waiting(wait) => system_log(format!("Waiting for {}", wait.awaited.what)),
            Event::Held(hold) => system_log(format!("Waiting for {}", WaitingFor::Hold(hold).what())),
            Event::Intervened(intervention) => system_log(format!("Recorded intervention {}", intervention.number)),
            Event::PriorSteer(_) => system_log("Took over a message from an earlier attempt".to_owned()),
            Event::SteerReceived(receipt) => system_log(format!("{} has received a message", receipt.execution)),
            Event::ProjectRead(_) => system_log("Read the project file".to_owned()),
            Event::AdminProjectRead(_) => system_log("Read the admin's project file".to_owned()),
            Event::Checked(result) => {
                system_log(format!("Recorded that {} {}", result.name, result.outcome.in_words()))
            }
            Event::PriorCheck(result) => system_log(format!("Took over a result of {}", result.name)),
            Event::Assessed(assessment) => system_log(format!("The tree {} may go on", assessment.tree)),
            Event::Charged(charge) => system_log(format!("Counted a request to {}", charge.model)),
            Event::Budgeted(_) => system_log("Recorded the budget".to_owned()),
            Event::ModelWaiting(wait) => system_log(format!("Waiting for {}", wait.obstacle.what())),
            Event::ModelRetrying { .. } => system_log("Trying the model again".to_owned()),
            Event::ModelAnswered { .. } => system_log("The model has answered".to_owned()),
            Event::Merged => system_log("Merged the pull request".to_owned()),
            Event::Woken => system_log("The wait is over".to_owned()),
            Event::Suspended => system_log("Saved the workspace, and gave up the worker".to_owned()),
            Event::WorkspaceRestored => system_log("Restored the workspace".to_owned()),
            Event::EnvironmentPrepared => system_log("Prepared the environment again".to_owned()),
            Event::BoundaryReached(position) => system_log(format!("Next: {}", place(position))),
            Event::CheckpointSaved(checkpoint) if checkpoint.is_final => {
                system_log(format!("Saved the final checkpoint {}", checkpoint.id))
            }
            Event::CheckpointSaved(checkpoint) => {
                system_log(format!("Saved checkpoint {} before {}", checkpoint.id, place(&checkpoint.position)))
            }
            Event::PatchStored(digest) => system_log(format!("Stored the patch: {} bytes", digest.bytes)),
            Event::WorkspaceLost => system_log("The workspace was lost before it could be saved".to_owned()),
            Event::StageStarted(stage) => system_log(format!("Next: {stage:?}")),
            Event::Published(
                Publication::Branch { name: place }
                | Publication::PullRequest { url: place, .. }
                | Publication::Comment { url: place },
            ) => system_log(format!("Delivered to {place}")),
            Event::DeliveryStateSaved(_) => system_log("Recorded how far delivery has come".to_owned()),
            Event::Ending(_) => system_log("Ending the run".to_owned()),
        }
    }

    fn reference(&self, execution: u64, node: &'a str, instance: u64) -> Reference<'a> {
        let run_id = self.run.meta.run_id;
        Reference { run_id, node, node_instance: instance.to_string(), execution: execution.to_string() }
    }

    /// The viewer ignores an end that matches no start, so a missing start need not fail the page.
    fn reference_to_ended(&self, execution: u64) -> Reference<'a> {
        match self.instances.get(&execution) {
            Some(instance) => self.reference(execution, &instance.node, instance.number),
            None => self.reference(execution, "unknown", 0),
        }
    }
}

fn place(position: &Position) -> String {
    let rounds: Vec<_> = position.loop_iterations.iter().map(u64::to_string).collect();
    if rounds.is_empty() { position.node.clone() } else { format!("{} in round {}", position.node, rounds.join(".")) }
}

#[derive(Serialize)]
struct Entry<'a> {
    cursor: Cursor,
    event: ViewerEvent<'a>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
enum ViewerEvent<'a> {
    SafeLog { execution: Option<String>, timestamp: i64, stream: Stream, line: String },
    RunStarted,
    NodeStarted { reference: Reference<'a>, occurrence: Occurrence<'a>, attempt: u64, input: &'a Value },
    TokenUsageObserved { execution: String, usage: Option<TokenCounts> },
    NodeCompleted { completion: Completed<'a> },
    ExecutionVoided { reference: Reference<'a>, reason: &'static str },
    ForceStopRequested,
    Terminal { result: TerminalResult<'a> },
}

impl ViewerEvent<'_> {
    fn line_of(log: &Log, line: &str, timestamp: i64) -> Self {
        let stream = match log.level {
            // The viewer labels these lines "Agent".
            Level::Info if log.origin == Origin::Agent => Stream::Output,
            Level::Debug | Level::Info => Stream::System,
            Level::Warn | Level::Error => Stream::Error,
        };
        let execution = log.execution.as_ref().map(|execution| execution.number.to_string());
        let label = match log.origin {
            Origin::Setup => "[setup] ",
            Origin::Install => "[install] ",
            Origin::Startup => "[startup] ",
            Origin::Check => "[check] ",
            Origin::Server | Origin::Agent => "",
        };
        Self::SafeLog { execution, timestamp, stream, line: label.to_owned() + &preformatted(line) }
    }
}

/// Plain text that keeps its tabs and inner line breaks. The viewer lays those out, where `zeroshot logs` refuses them.
fn preformatted(text: &str) -> String {
    const LAYOUT: [char; 2] = ['\n', '\t'];
    let mut kept = String::with_capacity(text.len());
    for piece in text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n").split_inclusive(LAYOUT) {
        let (words, layout) = piece.split_at(piece.trim_end_matches(LAYOUT).len());
        kept.extend([&plain(words, MAX_LINE_BYTES), layout]);
    }
    abridge(&kept, MAX_LINE_BYTES).into_owned()
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Stream {
    System,
    Output,
    Error,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reference<'a> {
    run_id: RunId,
    node: &'a str,
    node_instance: String,
    execution: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Occurrence<'a> {
    node: &'a str,
    map_indices: &'a [u64],
}

#[derive(Serialize)]
struct Completed<'a> {
    reference: Reference<'a>,
    outcome: Outcome<'a>,
}

#[derive(Serialize)]
#[serde(tag = "status", rename_all = "snake_case")]
enum Outcome<'a> {
    #[serde(rename = "verified")]
    Step {
        output: &'a Value,
        artifacts: [Value; 0],
    },
    Verifier {
        output: &'a Value,
        signals: &'a Value,
        diagnostic: &'a Value,
        artifacts: [Value; 0],
    },
    Error {
        code: NodeError,
        reason: &'static str,
    },
}

impl<'a> Outcome<'a> {
    fn new(completion: &'a Completion, is_verifier: bool) -> Self {
        match completion {
            Completion::Answer(answer) if is_verifier => Self::Verifier {
                output: &answer["output"],
                signals: &answer["signals"],
                diagnostic: &answer["diagnostic"],
                artifacts: [],
            },
            Completion::Answer(output) => Self::Step { output, artifacts: [] },
            // The cause is in the execution's log.
            Completion::Failure { error, .. } => Self::Error { code: *error, reason: "declared_failure" },
        }
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TokenCounts {
    input_tokens: u64,
    output_tokens: u64,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
}

impl TokenCounts {
    /// `None` for a turn that reported no counts, which is not the same as a turn that used no tokens.
    fn of(usage: Usage) -> Option<Self> {
        (usage != Usage::default()).then_some(Self {
            input_tokens: usage.input,
            output_tokens: usage.output,
            cache_read_input_tokens: usage.cache_read,
            cache_creation_input_tokens: usage.cache_creation,
        })
    }
}
