//! A run as the ledger has it.

use sqlx::Row;
use sqlx::any::AnyRow;
use zeroshot_graph::Edition;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::event::{Reason, RunResult};
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::secrets::Declared;
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::task::TaskLink;

use super::{Owner, flag};

/// A run's key in the ledger.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, serde::Serialize, serde::Deserialize)]
pub struct RunNumber(pub(super) i64);

/// What is fixed about a run when it is admitted.
#[derive(Clone)]
pub struct Attempt {
    pub meta: RunMeta,
    /// The ID of the first attempt, under which all of them keep their files.
    pub chain: RunId,
    /// The address by which the client reached the server.
    pub origin: String,
    pub connections: Declared,
    pub resumed_from: Option<RunId>,
    pub from_checkpoint: Option<String>,
    /// The files that it starts on. Without any, it checks out the source.
    pub base_layer: Option<String>,
    /// Whoever submitted the first attempt. A direct target's runs have no owner, and no name for their submitter.
    pub owner: Option<Owner>,
    pub submitted_by: Option<String>,
    /// Whether secrets came with its request. They are sealed in a file until it ends.
    pub has_sealed_secrets: bool,
    pub edition: Edition,
    pub authorship: Authorship,
    /// The run of another chain that this chain follows up.
    pub follows: Option<RunId>,
    /// That run's branch, if this chain adds to it.
    pub branch: Option<String>,
    /// The issue or work item that the first attempt was started from. Resumes and follow-ups keep it.
    pub task: Option<TaskLink>,
}

impl Attempt {
    pub fn id(&self) -> RunId {
        self.meta.run_id
    }

    pub fn page_url(&self) -> String {
        format!("{}/ui/runs/{}", self.origin, self.id())
    }

    /// Where a client downloads `file`.
    pub fn url_of(&self, file: &str) -> String {
        format!("{}/api/runs/{}/{file}", self.origin, self.id())
    }

    /// The layer with the run's latest saved files.
    pub fn last_layer(&self, state: &RunState) -> Option<String> {
        state.checkpoint.as_ref().map(|checkpoint| checkpoint.layer.clone()).or(self.base_layer.clone())
    }
}

pub struct StoredRun {
    pub number: RunNumber,
    pub attempt: Attempt,
    pub head: Cursor,
    pub last_report: u64,
    pub state: RunState,
    /// When the scheduler is to look at it, if it is waiting.
    pub wake_at: i64,
    pub submitted_at: i64,
    /// When it left the queue.
    pub started_at: Option<i64>,
    pub finished_at: Option<i64>,
    pub successor: Option<RunId>,
    pub is_discarded: bool,
}

/// What a run is doing, as the API and the pages tell it.
#[derive(Clone, Copy, PartialEq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum RunStatus {
    Queued,
    Preparing,
    Running,
    Waiting,
    Succeeded,
    Failed,
    Stopped,
}

impl StoredRun {
    pub fn status(&self) -> RunStatus {
        let state = &self.state;
        match &state.result {
            Some(RunResult::Succeeded { .. }) => RunStatus::Succeeded,
            Some(RunResult::Failed(failure)) if failure.is_a_stop() => RunStatus::Stopped,
            Some(RunResult::Failed(_)) => RunStatus::Failed,
            None if state.is_ending() => RunStatus::Running,
            None if state.waiting_for().is_some() => RunStatus::Waiting,
            None if state.is_suspended => RunStatus::Queued,
            None if state.graph_started => RunStatus::Running,
            None if state.stage.is_some() => RunStatus::Preparing,
            None => RunStatus::Queued,
        }
    }

    pub fn has_files(&self) -> bool {
        !self.is_discarded && (self.state.graph_started || self.attempt.base_layer.is_some())
    }

    /// Whether it has finished, and the chain ends with it.
    pub fn ends_its_chain(&self) -> bool {
        self.state.result.is_some() && self.successor.is_none()
    }

    /// Whether it has finished, and its last files are still to be saved.
    pub fn holds_its_workspace(&self) -> bool {
        self.ends_its_chain() && !self.is_discarded && self.state.has_unsaved_work()
    }

    pub fn is_recoverable(&self) -> bool {
        let has_failed = matches!(self.state.result, Some(RunResult::Failed(_)));
        has_failed && self.ends_its_chain() && !self.is_discarded && !self.has_failed_to_prepare()
    }

    /// A first attempt whose own preparation failed has nothing to go on from, and would only fail again.
    pub fn has_failed_to_prepare(&self) -> bool {
        let Some(RunResult::Failed(failure)) = &self.state.result else { return false };
        let was_interrupted = failure.is_a_stop() || failure.reason == Reason::RuntimeLost.word();
        !was_interrupted && !self.state.graph_started && self.attempt.base_layer.is_none()
    }

    /// Whether discarding it would remove files, or the right to resume it.
    pub fn is_discardable(&self) -> bool {
        self.ends_its_chain() && (self.has_files() || self.is_recoverable())
    }

    pub(super) fn from_row(row: AnyRow) -> anyhow::Result<Self> {
        let text = |column: &str| row.try_get::<&str, _>(column);
        let run_in = |column: &str| anyhow::Ok(row.try_get::<Option<&str>, _>(column)?.map(str::parse).transpose()?);
        let meta = RunMeta {
            run_id: text("id")?.parse()?,
            title: row.try_get("title")?,
            source: serde_json::from_str(text("source")?)?,
            size: serde_json::from_value(text("size")?.into())?,
        };
        let attempt = Attempt {
            meta,
            chain: text("chain")?.parse()?,
            origin: row.try_get("origin")?,
            connections: serde_json::from_str(text("connections")?)?,
            resumed_from: run_in("resumed_from")?,
            from_checkpoint: row.try_get("from_checkpoint")?,
            base_layer: row.try_get("base_layer")?,
            owner: row.try_get::<Option<String>, _>("owner")?.map(Owner),
            submitted_by: row.try_get("submitted_by")?,
            has_sealed_secrets: flag(&row, "has_sealed_secrets")?,
            edition: serde_json::from_str(text("edition")?)?,
            authorship: serde_json::from_str(text("authorship")?)?,
            follows: run_in("follows")?,
            branch: row.try_get("branch")?,
            task: row.try_get::<Option<&str>, _>("task")?.map(serde_json::from_str).transpose()?,
        };
        Ok(Self {
            number: RunNumber(row.try_get("number")?),
            attempt,
            head: Cursor(row.try_get::<i64, _>("head")?.try_into()?),
            last_report: row.try_get::<i64, _>("last_report")?.try_into()?,
            state: serde_json::from_str(text("state")?)?,
            wake_at: row.try_get("wake_at")?,
            submitted_at: row.try_get("submitted_at")?,
            started_at: row.try_get("started_at")?,
            finished_at: row.try_get("finished_at")?,
            successor: run_in("successor")?,
            is_discarded: flag(&row, "is_discarded")?,
        })
    }
}
