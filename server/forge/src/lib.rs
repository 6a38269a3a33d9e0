//! GitHub, GitLab and Gitea behind one trait, over their HTTP APIs.
//!
//! Each method makes one try. Its caller decides whether to wait and call again, so every method but
//! [`Forge::post_comment`] and [`Forge::merge`] is safe to repeat.

mod events;
mod gitea;
mod github;
mod gitlab;
mod http;
mod poll;
mod shared;
mod tasks;

use std::collections::BTreeMap;
use std::time::Duration;

use sha2::{Digest, Sha256};
use zeroshot_protocol::forge::{Discussion, Project, ReviewScope};

pub use events::{Actor, COMMAND, Event, EventFeed, UpdatedIssue, Updates};
pub use gitea::Gitea;
pub use github::{GitHub, GitHubApp, InstallationToken, resolve_task};
pub use gitlab::GitLab;
pub use http::client;
pub use poll::{PullPoller, REQUESTS_PER_POLL, STALLED_LIMIT, new_feedback, new_removal, passive_wait};
pub use tasks::{Task, TaskAddress, TrackerLogin, read_task};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A retry may succeed: a network failure, a 5xx, a rate limit, or something that the forge has not caught up with.
    /// A request that changes something may have taken effect, unless it was rejected or never arrived.
    #[error("{cause}")]
    Transient { cause: String, retry_after: Option<Duration>, had_no_effect: bool },
    /// The token is wrong, or lacks the right.
    #[error("{0}")]
    Denied(String),
    /// The forge has clearly refused, or has said something that we cannot use.
    #[error("{0}")]
    Refused(String),
}

impl Error {
    fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), retry_after: None, had_no_effect: false }
    }

    /// The forge has rejected the request because something had just changed.
    fn outdated(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), retry_after: None, had_no_effect: true }
    }

    /// The same kind of error, with another text.
    fn reworded(mut self, reword: impl FnOnce(&str) -> String) -> Self {
        let (Self::Transient { cause, .. } | Self::Denied(cause) | Self::Refused(cause)) = &mut self;
        *cause = reword(cause);
        self
    }
}

pub type Result<T> = std::result::Result<T, Error>;

/// What a client needs beside its [`Project`].
pub struct Access {
    pub token: String,
    /// The operator's `https_proxy`, `all_proxy`, `no_proxy` and `SSL_CERT_FILE`, where set. Without that file, the
    /// system's certificates are trusted.
    pub network: BTreeMap<String, String>,
}

#[derive(Clone, Debug)]
pub struct Pull {
    pub number: u64,
    pub url: String,
    pub title: String,
    pub body: String,
    pub head: String,
    pub state: PullState,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PullState {
    Open,
    Closed,
    /// Holds the commit that brought the change into the base branch.
    Merged(String),
}

/// A pull request's status at the commit `head`.
#[derive(Debug)]
pub struct Status {
    pub head: String,
    /// The target branch, which a person can change.
    pub base: Option<String>,
    pub state: PullState,
    pub readiness: Readiness,
    pub more_checks: MoreChecks,
    /// Whether [`Forge::merge`] would ask for a place in a merge queue.
    pub has_queue: bool,
    /// The last time that a merge queue removed the pull request without merging it.
    pub last_removal: Option<Removal>,
}

/// Each text says what is awaited, and follows the words "Waiting for".
#[derive(Debug)]
pub enum Readiness {
    /// Waits for something that is not known to be under way, and may never come.
    Waiting(String),
    ChecksRunning(String),
    Conflict,
    /// The forge says the same of a conflict and of a pull request that it has not finished checking. Git can tell.
    PossibleConflict,
    /// A check that counts has failed. Optional ones that failed are listed too.
    ChecksFailed(Vec<FailedCheck>),
    /// The branch must have the base's tip, and [`Forge::update_branch`] can bring that.
    Behind,
    /// The forge made it a draft because of a commit's title in the last push. [`Forge::mark_ready`] undoes that.
    DraftFromCommit,
    /// The checks have passed, and a person must act: approve it, resolve threads or mark it as ready.
    NeedsPeople(String),
    /// The checks have passed, but a rule bars the merge and nobody is known to be asked for anything.
    Blocked(String),
    Ready,
    Queued,
}

/// Whether a check that counts could still appear without having been announced.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MoreChecks {
    /// The base branch names the checks that count.
    No,
    Possible,
    /// The commit has no checks, though the repository shows signs of CI.
    Likely,
}

#[derive(Debug)]
pub struct FailedCheck {
    pub name: String,
    pub url: String,
    pub is_blocking: bool,
    /// What the check itself says, such as its summary and annotations. It may be empty.
    pub details: String,
    /// For [`Forge::job_log`].
    pub job: Option<u64>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Removal {
    pub id: String,
    pub reason: String,
    pub is_by_person: bool,
}

#[derive(Debug)]
pub struct Feedback {
    /// Such as `issue_comment:7`, `review:8` or `review_comment:9`.
    pub id: String,
    pub author: String,
    pub body: String,
    /// Such as `src/main.rs:12`.
    pub location: Option<String>,
}

impl Feedback {
    /// An edit changes the digest, so that the item counts as new. Digests are stored, so this must not change.
    pub fn digest(&self) -> String {
        Sha256::digest(format!("{}\0{}", self.id, self.body)).iter().map(|byte| format!("{byte:02x}")).collect()
    }
}

#[derive(Debug)]
pub struct Comment {
    pub id: String,
    pub url: String,
    pub body: String,
}

#[allow(async_fn_in_trait, reason = "its callers need no bound on the futures")]
pub trait Forge: Sized {
    fn connect(project: &Project, access: &Access) -> Result<Self>;

    /// A title as the forge will keep it, with nothing in it that the forge would act on.
    fn sanitize_title(title: &str) -> String;

    /// Markdown in which the forge finds no command. Applying it twice changes nothing more.
    fn sanitize_text(text: &str) -> String;

    /// The pull request from this project's branch `head` into `base`, or any base, in any state. More than one is an
    /// error.
    async fn find_pull(&self, head: &str, base: Option<&str>) -> Result<Option<Pull>>;

    /// "It exists already" and "there is no such branch" are [`Error::Transient`].
    async fn open_pull(&self, head: &str, base: &str, title: &str, body: &str) -> Result<Pull>;

    async fn update_pull(&self, number: u64, title: &str, body: &str) -> Result<()>;

    async fn status(&self, number: u64) -> Result<Status>;

    /// The commit at which the branch is.
    async fn branch_tip(&self, branch: &str) -> Result<String>;

    /// Whether `commit` is in the history of `branch`.
    async fn branch_contains(&self, branch: &str, commit: &str) -> Result<bool>;

    /// At most the last `bytes` of a job's log.
    async fn job_log(&self, job: u64, bytes: usize) -> Result<String>;

    /// The current text of comments by people with write access, and on GitHub the threads of bots that block the
    /// merge. A failed look-up of rights is an error.
    async fn feedback(&self, number: u64) -> Result<Vec<Feedback>>;

    /// Has the forge merge the base into the branch, if that is still at `head`.
    async fn update_branch(&self, number: u64, head: &str) -> Result<()>;

    /// Takes the pull request out of the draft state.
    async fn mark_ready(&self, number: u64) -> Result<()>;

    /// Asks for the merge of exactly `head`, or for its place in the merge queue. Only [`Forge::status`] tells that it
    /// has happened. A head or base that has just moved is [`Error::Transient`]. After an error that may have had
    /// an effect, the base can have the change while the pull request is still open.
    async fn merge(&self, number: u64, head: &str) -> Result<()>;

    /// Does nothing if the pull request is in no queue.
    async fn leave_queue(&self, number: u64) -> Result<()>;

    /// The comments that the token's own user has made.
    async fn own_comments(&self, discussion: Discussion) -> Result<Vec<Comment>>;

    async fn post_comment(&self, discussion: Discussion, body: &str) -> Result<Comment>;

    async fn review_scope(&self, number: u64) -> Result<ReviewScope>;
}
