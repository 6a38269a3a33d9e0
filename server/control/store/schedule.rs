//! What each unfinished run is doing, as the scheduler sees it.

use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::state::RunState;

use super::Ledger;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Phase {
    /// It needs a slot, for its start or after a wait.
    Queued,
    Active,
    /// It holds no worker and no slot, and needs none yet.
    Waiting,
    Finished,
}

impl Phase {
    pub fn of(state: &RunState) -> Self {
        let has_started = state.stage.is_some() || state.graph_started;
        if state.result.is_some() {
            Self::Finished
        } else if state.ending.is_some() || (has_started && !state.is_suspended) {
            Self::Active
        } else if state.waiting_for().is_some() {
            Self::Waiting
        } else {
            Self::Queued
        }
    }

    pub(super) fn word(self) -> &'static str {
        match self {
            Self::Queued => "queued",
            Self::Active => "active",
            Self::Waiting => "waiting",
            Self::Finished => "finished",
        }
    }
}

impl Ledger {
    /// The head of the queue: runs that have been woken, then new ones, each in the order of admission.
    pub async fn queued_runs(&self, limit: usize) -> anyhow::Result<Vec<RunId>> {
        let query = sqlx::query_scalar(
            "SELECT id FROM runs WHERE phase = 'queued' ORDER BY (started_at IS NULL), number LIMIT $1",
        );
        let ids: Vec<String> = query.bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        ids.iter().map(|id| Ok(id.parse()?)).collect()
    }

    /// The waiting runs that are due soonest, each with its time.
    pub async fn waiting_runs(&self, limit: usize) -> anyhow::Result<Vec<(RunId, i64)>> {
        let query = sqlx::query_as("SELECT id, wake_at FROM runs WHERE phase = 'waiting' ORDER BY wake_at LIMIT $1");
        let rows: Vec<(String, i64)> = query.bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        rows.into_iter().map(|(id, wake_at)| Ok((id.parse()?, wake_at))).collect()
    }

    /// For any phase but [`Phase::Finished`].
    pub async fn count_in_phase(&self, phase: Phase) -> anyhow::Result<i64> {
        let query = sqlx::query_scalar("SELECT COUNT(*) FROM runs WHERE finished_at IS NULL AND phase = $1");
        Ok(query.bind(phase.word()).fetch_one(&self.readers).await?)
    }
}
