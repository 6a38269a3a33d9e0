//! The link between control and a run's worker: one JSON value a line, commands down and reports up.
//!
//! The first line down is a [`Handshake`]. Each line up is `[NUMBER, REPORT]`, numbered from 1, and the worker keeps
//! the report until control says that the ledger has it. Commands are not numbered, but may be repeated: a control that
//! takes over a worker sends again whatever the ledger shows as unanswered.
//!
//! A worker that is control's child process inherits the link, and exits when the link closes. A worker in a container
//! connects to control with a [`Hello`], and connects again after each break. A worker in a pod does the same over TLS,
//! and [`Handshake::Reconnect`] continues its session on the new connection.
//!
//! A `#[serde(rename)]` here keeps the name that a message has on the wire.

mod cache;
mod lookup;
mod min_free;
mod mirror_pack;
mod settings;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroshot_graph::{Contract, Effort, Lane, Name, Tuning};

pub use self::cache::{CacheKind, CacheOffer, CacheOutcome, CacheUse, OfferedSpare, SetupImageUse, SourceFacts};
pub use self::lookup::{Lookup, LookupOutcome};
pub use self::min_free::MinFree;
pub use self::mirror_pack::{BaseUse, CachedCheckout, MirrorPack};
pub use self::settings::{Confinement, Settings};
use crate::authorship::Authorship;
use crate::checks::{Assessment, CheckPlan, CheckResult};
use crate::context::Context;
use crate::environment::Environment;
use crate::event::{Completion, DeliveryState, Log, Publication, Stage, SteerReceipt, Usage};
use crate::forge::{Destination, Project};
use crate::ids::{ExecutionRef, RunId};
use crate::intervention::Steer;
use crate::model_wait::{AgentProgress, Allowance, Blocked};
use crate::project::Install;
use crate::receipt::Receipt;
use crate::secrets::{Declared, Secret, Secrets};
use crate::source::Source;
use crate::spending::Charge;
use crate::task::TaskLink;
use crate::wait::{Awaited, PullWatch};

/// A server takes over only workers of its own version. Raise it with any change that an older worker would misread,
/// or that would make its reports unreadable.
pub const VERSION: u32 = 8;

/// The variable in which a worker in a container or a pod finds its token.
pub const TOKEN_VARIABLE: &str = "ZEROSHOT_TARGET_LINK_TOKEN";
/// The variable in which a worker in a pod finds the only certificate that control may show, in base64.
pub const CERTIFICATE_VARIABLE: &str = "ZEROSHOT_TARGET_LINK_CERTIFICATE";
/// The host name in that certificate.
pub const CONTROL_NAME: &str = "control.invalid";

/// The first line on each connection that a worker opens to control.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub token: String,
    pub purpose: ConnectionKind,
}

/// A worker that connects shares no file with control, so layers and patches travel on connections of their own.
#[derive(Debug, Serialize, Deserialize)]
pub enum ConnectionKind {
    Link {
        has_assignment: bool,
    },
    /// The link of a worker in a pod. It is the same in every version, as are `Dismiss` and `Print`.
    PodLink {
        version: u32,
        has_assignment: bool,
        /// How the pod's previous worker ended. `None` for the first worker, which is the one that executes the run.
        predecessor: Option<String>,
    },
    /// Answered by a line with a `Result<u64, String>`, and that many bytes.
    Fetch {
        layer: String,
    },
    /// The stored chunks that a save of so many may use. Answered like `Fetch`, while control waits for that save.
    Catalog {
        request: u64,
        chunks: u64,
    },
    /// One file of the [`MirrorPack`] that control has offered, by its extension. Answered like `Fetch`.
    #[serde(rename = "Seed")]
    MirrorPack {
        extension: String,
    },
    /// The cache entry that control has offered. Answered like `Fetch`.
    CacheEntry,
    /// The file that a request has made follows. Answered, once it is on disk, by a `Result<(), RequestError>`.
    Store {
        #[serde(rename = "chore")]
        request: u64,
        bytes: u64,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Handshake {
    Assign(Box<WorkerConfig>),
    /// From a control that takes over. Its ledger has the reports up to this number.
    Rejoin {
        last_report: u64,
    },
    /// Control's lines of this session follow, starting with line number `first`. Line 0 is `Assign` or `Rejoin`. The
    /// worker skips the lines that it has already received.
    #[serde(rename = "Tether")]
    Reconnect {
        session: u64,
        first: u64,
    },
    /// The worker is to exit, so that its pod starts a new worker.
    Dismiss,
    /// The answer is what this command prints. The connection is closed properly only if the command succeeds.
    Print {
        command: Vec<String>,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerConfig {
    pub folder: PathBuf,
    /// Where that folder is mounted too, for every run alike. The worker and its programs then use this path.
    pub fixed_path: Option<PathBuf>,
    /// The folder of the chain's layers.
    pub layers: PathBuf,
    /// The folder through which the chain shares chunks with others. A worker that connects has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<PathBuf>,
    /// The last layer that is known to hold the workspace.
    pub base_layer: Option<String>,
    /// If `None`, everything runs as the worker's user.
    pub user: Option<User>,
    pub spec: RunSpec,
    pub settings: Settings,
}

/// What a worker needs of its run's submission.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RunSpec {
    pub source: Source,
    pub environment: Environment,
    pub secrets: Secrets,
    pub delivery_connections: Declared,
    pub comment_destination: Option<Destination>,
    pub context: Vec<Context>,
    pub authorship: Authorship,
    /// Seals the agents' conversations while the run is suspended. Every worker of a run gets the same key.
    pub conversation_key: Option<Secret>,
    /// An earlier run's branch, whose tip the checkout starts at and to which delivery adds.
    pub branch: Option<String>,
    /// What the pull request refers to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub task: Option<TaskLink>,
}

impl RunSpec {
    /// For a worker that runs none of the run's own code.
    pub fn source_only(source: Source) -> Self {
        Self {
            source,
            environment: Environment::default(),
            secrets: Secrets::default(),
            delivery_connections: Declared::new(),
            comment_destination: None,
            context: Vec::new(),
            authorship: Authorship::default(),
            conversation_key: None,
            branch: None,
            task: None,
        }
    }

    /// For a worker that only fetches the source.
    pub fn for_fetching(&self) -> Self {
        Self {
            secrets: self.secrets.clone(),
            delivery_connections: self.delivery_connections.clone(),
            ..Self::source_only(self.source.clone())
        }
    }

    pub fn token_for(&self, project: &Project) -> Option<&str> {
        self.secrets.token_for(project, &self.delivery_connections)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Command {
    /// Answered by [`Report::Prepared`].
    Prepare {
        step: Step,
        budget: Duration,
        cache: CacheUse,
    },
    /// Answered by [`Report::Ended`] or [`Report::Cancelled`]. After [`Report::Blocked`], it is sent again to let the
    /// agent go on.
    Execute(Box<Job>),
    Allow(Allowance),
    /// Replaces the token for the source's forge, in the deliveries that follow.
    UseToken(Secret),
    /// Answered like `Execute`, or by [`Report::Waiting`] or [`Report::Unapproved`].
    Deliver(Box<Delivery>),
    /// Has every check pass on the files as they are. Answered by [`Report::Assessed`] with the same number.
    Assess {
        number: usize,
        plan: Box<CheckPlan>,
    },
    /// For an agent that is at work. It is dropped if the execution has ended.
    Steer {
        execution: u64,
        steer: Steer,
    },
    /// The ledger has the reports up to this number.
    Acknowledge(u64),
    Cancel {
        execution: u64,
    },
    /// Answered by [`Report::Response`] with the same number.
    #[serde(rename = "Do")]
    Request {
        number: u64,
        #[serde(rename = "chore")]
        request: WorkerRequest,
    },
    /// From now on, a run that violates the disk's [`MinFree`] is stopped, with [`Report::OutOfSpace`].
    WatchDisk(MinFree),
    /// Ends every step, execution and service, but no request. Answered by [`Report::Stopped`].
    Stop,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerRequest {
    /// Returns the layer that holds the workspace: `layer`, or an earlier layer if nothing has changed.
    Save {
        layer: String,
        min_free: MinFree,
    },
    Patch {
        file: PathBuf,
        min_free: MinFree,
    },
    /// Puts the conversations that later executions would continue where the next save includes them.
    StoreConversations,
    /// Returns the [`SourceFacts`], as JSON.
    InspectSource {
        install: Option<Install>,
    },
    /// Writes the cache entry that the last step has made, if any, to `file`. Returns the [`CacheOutcome`], as JSON.
    StoreCacheEntry {
        file: PathBuf,
        min_free: MinFree,
    },
    /// Fails if no image may be made of the container, whose setup has just run. Returns `null`.
    CheckSetupImage,
    /// Fetches the source's branch into the mirror, and makes a [`MirrorPack`] of it in the workspace, which builds on
    /// `base` if it can. Returns the pack, as JSON.
    MirrorPack {
        mirror: PathBuf,
        base: Option<CachedCheckout>,
    },
    /// Checks out the mirror's default branch, and writes that to `file` as a cache entry. Returns the
    /// [`CachedCheckout`] and the room that its files take, as JSON.
    PackCheckout {
        mirror: PathBuf,
        file: PathBuf,
    },
    /// Checks an unpacked copy of a checkout's or an install's entry, and gives it to the run's user. It stays where the
    /// run cannot reach it. Returns `null`.
    AdoptSpare {
        kind: CacheKind,
        folder: PathBuf,
        unpacked_at: SystemTime,
    },
    /// Returns the [`LookupOutcome`], as JSON.
    LookUp(Lookup),
}

#[derive(Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{}{cause}", if *.is_out_of_space { "the storage is out of disk space: " } else { "" })]
pub struct RequestError {
    pub cause: String,
    pub is_out_of_space: bool,
    /// Whether the cause may pass: the network for a fetch, or for a layer a stored chunk that has just gone.
    pub is_transient: bool,
}

impl RequestError {
    pub fn new(cause: String) -> Self {
        Self { cause, is_out_of_space: false, is_transient: false }
    }

    pub fn out_of_space(cause: String) -> Self {
        Self { is_out_of_space: true, ..Self::new(cause) }
    }

    /// For a file whose writing would violate [`MinFree`].
    pub fn too_little_room() -> Self {
        Self::out_of_space("it would take the room that is kept for other runs (--min-free-mib)".to_owned())
    }
}

impl From<anyhow::Error> for RequestError {
    fn from(error: anyhow::Error) -> Self {
        let is_full = |cause: &(dyn std::error::Error + 'static)| {
            let kind = cause.downcast_ref().map(std::io::Error::kind);
            matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded))
        };
        match error.downcast() {
            Ok(error) => error,
            Err(error) if error.chain().any(is_full) => Self::out_of_space(format!("{error:#}")),
            Err(error) => Self::new(format!("{error:#}")),
        }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    Setup,
    Checkout,
    CheckoutFrom(MirrorPack),
    Restore { layer: String },
    Install { script: String },
    Context,
    Startup,
    FindAgents(Vec<Name>),
}

impl Step {
    pub fn stage(&self) -> Option<Stage> {
        match self {
            Self::Setup => Some(Stage::Setup),
            Self::Checkout | Self::CheckoutFrom(_) => Some(Stage::Checkout),
            Self::Restore { .. } => Some(Stage::Restore),
            Self::Install { .. } => Some(Stage::Install),
            Self::Context => Some(Stage::Context),
            Self::Startup => Some(Stage::Startup),
            Self::FindAgents(_) => None,
        }
    }

    pub fn cache_kind(&self) -> Option<CacheKind> {
        match self {
            Self::Setup => Some(CacheKind::Setup),
            Self::Install { .. } => Some(CacheKind::Install),
            Self::Startup => Some(CacheKind::Startup),
            _ => None,
        }
    }
}

/// One execution of an agent node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    pub execution: ExecutionRef,
    pub instance: u64,
    pub instructions: String,
    pub contract: Contract,
    /// What a review writes is no part of the change.
    pub is_review: bool,
    pub timeout: Option<Duration>,
    pub input: Value,
    pub lane: Lane,
    pub model: String,
    pub effort: Option<Effort>,
    pub tuning: Tuning,
    pub connections: Declared,
    /// The variables that tell the agent where in the run it is.
    pub variables: BTreeMap<String, String>,
    /// Whether the executions of the node instance share one session.
    pub shares_session: bool,
    pub steers: Vec<Steer>,
    pub check_plan: CheckPlan,
    /// Whether its files may be judged next, so that it must leave the checks passing.
    pub must_pass_checks: bool,
    /// For an execution that has waited for its model.
    pub resumed: Option<AgentProgress>,
}

/// One execution of a delivery node.
#[derive(Debug, Serialize, Deserialize)]
pub struct Delivery {
    pub execution: ExecutionRef,
    /// The Git worker's reference. If `None`, the node posts a comment.
    pub git_worker: Option<String>,
    pub may_ask_for_repair: bool,
    pub ignores_feedback: bool,
    pub timeout: Option<Duration>,
    pub input: Value,
    pub chain: RunId,
    /// How often the run has been followed up. Each time may post a comment.
    pub follow_ups: usize,
    pub needs_approval: bool,
    pub check_plan: CheckPlan,
    /// False if this worker has only restored the files, and so can run no check.
    pub has_run_hooks: bool,
    pub receipt: Receipt,
    /// A person's message came after the last agent, so the delivery is to ask for another round.
    pub has_unheard_message: bool,
    /// How often the execution has been handed to control, for a decision or a wait. A worker does each round once.
    pub round: u32,
    #[serde(rename = "memory")]
    pub state: DeliveryState,
    /// For an execution that has waited for its forge, perhaps on another worker. `timeout` is then the time that is left.
    pub resumed: Option<PullWatch>,
}

/// A step or an execution is reported as over only when its processes are gone, except for startup's services.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    Log(Log),
    Prepared {
        stage: Option<Stage>,
        outcome: Result<(), StepError>,
    },
    TokensUsed {
        execution: u64,
        usage: Usage,
    },
    Charged(Charge),
    /// The agent's requests are held, none is in flight, and its conversation is stored in the workspace. Control takes
    /// over the waiting.
    Blocked {
        execution: u64,
        blocked: Blocked,
        progress: AgentProgress,
    },
    /// The model has answered for the first time since then.
    Unblocked {
        execution: u64,
    },
    Ended {
        execution: u64,
        completion: Completion,
    },
    Cancelled {
        execution: u64,
    },
    #[serde(rename = "Done")]
    Response {
        number: u64,
        outcome: Result<String, RequestError>,
    },
    /// The delivery has nothing to do until the forge shows a change. Control takes over the waiting.
    Waiting {
        execution: u64,
        pull: Box<PullWatch>,
        awaited: Awaited,
        /// What is left of the node's timeout.
        time_left: Option<Duration>,
    },
    /// The delivery is ready to push this tree, and nobody has decided on it. Control takes over the waiting.
    Unapproved {
        execution: u64,
        tree: String,
    },
    SteerReceived(SteerReceipt),
    Checked(CheckResult),
    /// The error says which checks have not passed, with their output.
    Assessed {
        number: usize,
        outcome: Result<Assessment, String>,
    },
    /// Delivery has had the checks pass on a merge of the base, which is now the run's change.
    Reassessed(Assessment),
    /// The text of the source revision's project file, or why it cannot be read. It comes during the checkout.
    ProjectFile(Result<String, String>),
    #[serde(rename = "Remember")]
    DeliveryState(Box<DeliveryState>),
    Published(Publication),
    Stopped,
    /// The run was filling the disk, so the worker has killed its processes.
    OutOfSpace {
        cause: String,
    },
    /// The worker's pod has been asked to end, and there is little time to save the workspace.
    Leaving,
    /// The worker itself cannot go on.
    Broken {
        cause: String,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum StepError {
    Failed { cause: String },
    OutOfMemory { cause: String },
    OutOfTime { last_lines: String },
}

impl<E: Into<anyhow::Error>> From<E> for StepError {
    fn from(error: E) -> Self {
        Self::Failed { cause: format!("{:#}", error.into()) }
    }
}
