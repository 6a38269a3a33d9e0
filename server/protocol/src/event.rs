//! What the ledger records about a run. The JSON of these types is a stored format: extend it, never change it.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroshot_graph::{CancelReason, Execution, Name, NodeError, Outcome};

use crate::checks::{Assessment, CheckResult};
use crate::hold::Hold;
use crate::ids::ExecutionRef;
use crate::intervention::{Decision, Intervention, Steer};
use crate::model_wait::ModelWait;
use crate::project::ProjectFile;
use crate::receipt::Approval;
use crate::spending::{Budget, Charge, Tokens};
use crate::wait::Wait;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Event {
    Log(Log),
    PriorOutcome(PriorOutcome),
    /// A stage lasts until the next stage, the graph or the run's ending begins.
    StageStarted(Stage),
    /// The source revision has a project file. A successor takes it over, since agents can change its copy.
    ProjectRead(ProjectFile),
    /// What an admin had stored for the repository when the attempt was admitted.
    AdminProjectRead(ProjectFile),
    Checked(CheckResult),
    /// A result from an earlier attempt, which still holds.
    PriorCheck(CheckResult),
    /// The files may be reviewed, delivered or called a success, until an agent works on them again.
    Assessed(Assessment),
    GraphStarted,
    /// Nothing is running, and the next node or group is about to.
    BoundaryReached(Position),
    CheckpointSaved(Checkpoint),
    /// The run's patch is in the storage. This can come after the run has finished.
    PatchStored(PatchDigest),
    /// The workspace was lost before its last files were saved. This too can come after the run has finished.
    WorkspaceLost,
    ExecutionStarted(Execution),
    /// One agent turn, as its CLI counts. Clients are shown these.
    TokensUsed {
        execution: u64,
        usage: Usage,
    },
    Charged(Charge),
    /// The budget with which the attempt starts. A resume can set another.
    Budgeted(Budget),
    /// An agent is held back, or goes on waiting for another cause.
    ModelWaiting(ModelWait),
    /// The agent is to try again, as soon as the run has a worker.
    ModelRetrying {
        execution: u64,
    },
    /// That try has had an answer.
    ModelAnswered {
        execution: u64,
    },
    ExecutionEnded {
        execution: u64,
        completion: Completion,
    },
    /// The graph has cancelled the execution, which therefore has no outcome.
    ExecutionVoided {
        execution: u64,
        reason: CancelReason,
    },
    /// The run ended before the execution did.
    ExecutionInterrupted {
        execution: u64,
    },
    /// An execution has begun to wait, or now waits for something else.
    Waiting(Wait),
    /// The wait is over, and its execution goes on as soon as the run has a worker.
    Woken,
    /// The run is on hold until an intervention ends that, or its execution ends.
    Held(Hold),
    Intervened(Intervention),
    /// A message from an earlier attempt, which still holds.
    PriorSteer(Steer),
    SteerReceived(SteerReceipt),
    /// The run has given up its worker. Its last checkpoint holds its files.
    Suspended,
    /// A new worker has the files of a suspended run.
    WorkspaceRestored,
    /// The hooks have run again since the run was suspended.
    EnvironmentPrepared,
    #[serde(rename = "remembered")]
    DeliveryStateSaved(Box<DeliveryState>),
    Published(Publication),
    /// Delivery has merged the run's latest pull request.
    Merged,
    StopRequested,
    /// The result is known. It becomes final once the processes are gone and the work is saved.
    Ending(RunResult),
    Finished(RunResult),
}

impl Event {
    /// A line of the server's own about the whole run.
    pub fn log(level: Level, text: impl Into<String>) -> Self {
        Self::Log(Log { execution: None, origin: Origin::Server, level, lines: vec![text.into()] })
    }

    /// How far the event moves the run's cursor.
    pub fn length(&self) -> u64 {
        match self {
            Self::Log(log) => log.lines.len() as u64,
            _ => 1,
        }
    }

    pub fn execution(&self) -> Option<u64> {
        match self {
            Self::Log(log) => log.execution.as_ref().map(|execution| execution.number),
            Self::ExecutionStarted(execution) => Some(execution.number),
            Self::Charged(charge) => Some(charge.execution),
            Self::TokensUsed { execution, .. }
            | Self::ExecutionEnded { execution, .. }
            | Self::ExecutionInterrupted { execution }
            | Self::ExecutionVoided { execution, .. } => Some(*execution),
            _ => None,
        }
    }
}

/// The outcome of an execution in an earlier attempt, which this attempt takes over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PriorOutcome {
    pub execution: u64,
    /// For checking that a replay gives the outcome to the same node. Releases before 0.9.0 did not record it.
    #[serde(default)]
    pub node: Option<Name>,
    pub outcome: Outcome,
}

/// An agent's CLI has been given a message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SteerReceipt {
    /// The message's ID.
    pub steer: String,
    pub execution: ExecutionRef,
    pub instance: u64,
}

/// The parts of a run's preparation, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    Setup,
    Checkout,
    Restore,
    Install,
    Context,
    Startup,
}

/// Something that delivery has put on the remote. It is there from then on, however the run ends.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Publication {
    Branch { name: String },
    PullRequest { number: u64, url: String },
    Comment { url: String },
}

/// A place in the graph's execution that the interpreter can be brought back to.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    pub node: String,
    pub loop_iterations: Vec<u64>,
    /// How many outcomes, including prior outcomes, lead to this position.
    pub outcomes: usize,
}

/// The position before the first boundary.
impl Default for Position {
    fn default() -> Self {
        Self { node: "start".to_owned(), loop_iterations: Vec::new(), outcomes: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub id: String,
    pub position: Position,
    /// The layer that holds the workspace. Checkpoints with the same files share a layer.
    pub layer: String,
    /// Whether the checkpoint was taken as the run ended.
    pub is_final: bool,
}

/// The last line of a patch that lacks some files. `git apply` skips it.
pub const PARTIAL_PATCH: &str = "# This patch leaves out files that could not be read. The run's archive has them.\n";

/// What a stored patch must match to be complete.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PatchDigest {
    pub bytes: u64,
    /// In hex.
    pub sha256: String,
}

/// What delivery keeps from one round or attempt to the next. It is stored outside the workspace, so that going back
/// to a checkpoint does not undo it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct DeliveryState {
    pub pushed: Option<Pushed>,
    /// A digest of each item of feedback that a round has dealt with.
    pub handled: BTreeSet<String>,
    /// Feedback that was given to the graph, and the execution that gave it. It counts as handled at the next delivery.
    pub offered: Option<(u64, BTreeSet<String>)>,
    /// The digest of a comment that was, or may have been, posted.
    pub comment: Option<String>,
    /// A digest of the tree that this attempt last failed to deliver, and of the reason.
    #[serde(default)]
    pub obstacle: Option<String>,
    /// Git objects that were found to hold a secret, with that secret's name.
    #[serde(default)]
    pub objects_with_secrets: BTreeMap<String, String>,
    /// A person's latest decision. An objection is removed once it has started a round.
    #[serde(default)]
    pub decision: Option<Decision>,
    /// Who made that decision, in team mode.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub decided_by: Option<String>,
    /// The commit of the base branch that was last merged into the change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged_base: Option<String>,
}

impl DeliveryState {
    pub fn approval_of(&self, tree: &str) -> Approval<'_> {
        match &self.decision {
            Some(decision) if decision.is_approved && decision.tree == tree => Approval::By(self.decided_by.as_deref()),
            _ => Approval::None,
        }
    }
}

/// The last commit that delivery put on the run's branch, or had the forge put there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pushed {
    pub head: String,
    /// The trees that count as delivered: the commit's own, and those from before the forge merged the base in.
    pub reviewed: Vec<String>,
}

/// Lines that arrived together. They are as printed, colours and line ends included, with secrets masked.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Log {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub execution: Option<ExecutionRef>,
    pub origin: Origin,
    pub level: Level,
    pub lines: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Server,
    Setup,
    Install,
    Startup,
    Check,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Completion {
    Answer(Value),
    Failure { error: NodeError, cause: String },
}

impl From<Completion> for Outcome {
    fn from(completion: Completion) -> Self {
        match completion {
            Completion::Answer(answer) => Self::Answer(answer),
            Completion::Failure { error, .. } => Self::Error(error),
        }
    }
}

/// Token counts. The default is a turn that reported none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub input: u64,
    pub output: u64,
    pub cache_read: Option<u64>,
    pub cache_creation: Option<u64>,
    /// False if some tokens went uncounted.
    pub complete: bool,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        let add = |a: Option<u64>, b: Option<u64>| a.or(b).map(|_| a.unwrap_or(0).saturating_add(b.unwrap_or(0)));
        Self {
            input: self.input.saturating_add(other.input),
            output: self.output.saturating_add(other.output),
            cache_read: add(self.cache_read, other.cache_read),
            cache_creation: add(self.cache_creation, other.cache_creation),
            complete: self.complete && other.complete,
        }
    }

    /// One turn's share of a session's running total. If the total has shrunk, the CLI started counting again from 0.
    pub fn since(self, earlier: Self) -> Self {
        if self.input < earlier.input || self.output < earlier.output {
            return self;
        }
        let less = |now: Option<u64>, then: Option<u64>| now.map(|now| now.saturating_sub(then.unwrap_or(0)));
        Self {
            input: self.input - earlier.input,
            output: self.output - earlier.output,
            cache_read: less(self.cache_read, earlier.cache_read),
            cache_creation: less(self.cache_creation, earlier.cache_creation),
            complete: self.complete,
        }
    }
}

/// Takes a CLI's counts as they are, though some CLIs count cached tokens as input too.
impl From<Usage> for Tokens {
    fn from(usage: Usage) -> Self {
        let Usage { input, output, cache_read, cache_creation, .. } = usage;
        Self { input, cache_read: cache_read.unwrap_or(0), cache_write: cache_creation.unwrap_or(0), output }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RunResult {
    Succeeded { output: Value },
    Failed(Failure),
}

/// A reason for programs and a cause for people. There is no failure without a cause.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    pub cause: String,
}

impl Failure {
    /// In the cause of a hook's failure, the text that comes before the hook's last lines.
    pub const LAST_LINES: &str = ". Its last lines: ";

    /// Whether a person has ended the attempt, which is then not shown as a failure.
    pub fn is_a_stop(&self) -> bool {
        [Reason::ForceStopped, Reason::Continued].map(Reason::word).contains(&self.reason.as_str())
    }
}

/// The server's own reasons. A graph's `fail` nodes give others, and may also give those of these that the graph
/// language does not reserve, such as `force_stopped`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    ForceStopped,
    RuntimeLost,
    RuntimeFailed,
    RuntimeUnavailable,
    SetupFailed,
    InstallFailed,
    StartupFailed,
    PreparationTimeout,
    CheckoutUnavailable,
    DiskSpaceExhausted,
    DeliveryUnconfirmed,
    ProjectFileInvalid,
    ChecksFailed,
    ReviewUnanswered,
    /// A later client has let a run that was on hold go on in a successor.
    Continued,
}

impl Reason {
    pub const ALL: [Self; 15] = [
        Self::ForceStopped,
        Self::RuntimeLost,
        Self::RuntimeFailed,
        Self::RuntimeUnavailable,
        Self::SetupFailed,
        Self::InstallFailed,
        Self::StartupFailed,
        Self::PreparationTimeout,
        Self::CheckoutUnavailable,
        Self::DiskSpaceExhausted,
        Self::DeliveryUnconfirmed,
        Self::ProjectFileInvalid,
        Self::ChecksFailed,
        Self::ReviewUnanswered,
        Self::Continued,
    ];

    pub fn word(self) -> &'static str {
        match self {
            Self::ForceStopped => "force_stopped",
            Self::RuntimeLost => "runtime_lost",
            Self::RuntimeFailed => "runtime_failed",
            Self::RuntimeUnavailable => "runtime_unavailable",
            Self::SetupFailed => "environment_setup_failed",
            Self::InstallFailed => "environment_install_failed",
            Self::StartupFailed => "environment_startup_failed",
            Self::PreparationTimeout => "environment_preparation_timeout",
            Self::CheckoutUnavailable => "source_checkout_unavailable",
            Self::DiskSpaceExhausted => "disk_space_exhausted",
            Self::DeliveryUnconfirmed => "delivery_unconfirmed",
            Self::ProjectFileInvalid => "project_file_invalid",
            Self::ChecksFailed => "checks_failed",
            Self::ReviewUnanswered => "review_unanswered",
            Self::Continued => "continued",
        }
    }

    pub fn because(self, cause: impl Into<String>) -> Failure {
        Failure { reason: self.word().to_owned(), cause: cause.into() }
    }
}
