//! Finds out which pull requests people have merged after their runs had ended, for the usage page.

use std::time::Duration;

use anyhow::Context;
use futures_util::future::join_all;
use tracing::warn;
use zeroshot_forge::PullState;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::secrets::Secrets;

use super::forges::ForgeAccess;
use super::{Runs, on_blocking_thread};
use crate::store::{PullRequestState, now};

/// These bound what views of the page can take of a forge's rate limit.
const MAX_AT_ONCE: usize = 20;
const ASK_AGAIN_AFTER: Duration = Duration::from_mins(10);

impl Runs {
    pub async fn update_open_pull_requests(&self) -> anyhow::Result<()> {
        let before = now() - ASK_AGAIN_AFTER.as_millis() as i64;
        let open = self.ledger.open_pull_requests_checked_before(before, MAX_AT_ONCE).await?;
        let updates = open.iter().map(async |(url, chain)| {
            let state = self.state_of_pull_request(*chain).await.unwrap_or_else(|error| {
                warn!("cannot tell whether {url} is merged: {error:#}");
                PullRequestState::Open
            });
            self.ledger.set_pull_request_state(url, state).await
        });
        join_all(updates).await.into_iter().collect()
    }

    /// It counts as open unless a stored token lets the server ask.
    async fn state_of_pull_request(&self, chain: RunId) -> anyhow::Result<PullRequestState> {
        let Some(run) = self.ledger.last_attempt(chain).await? else { return Ok(PullRequestState::Open) };
        let (number, _) = run.state.pull_request().context("its run does not name it")?;
        let stored = self.ledger.submission_of(&run).await?;
        let has_default_environment = stored.has_default_environment();
        let submission = on_blocking_thread(move || stored.parse()).await?;
        let mut secrets = Secrets::default();
        let owner = run.attempt.owner.as_ref();
        self.services.connections.add_stored(owner, &submission, has_default_environment, &mut secrets).await?;
        let project = submission.source.project().context("its source is on no forge")?;
        let Some(token) = secrets.token_for(&project, &submission.delivery_connections()) else {
            return Ok(PullRequestState::Open);
        };
        let access = ForgeAccess { token: token.to_owned().into(), project };
        Ok(match self.services.forges.ending_of(&access, number, &submission.source.branch).await? {
            Some((PullState::Merged(_), _)) => PullRequestState::Merged,
            Some(_) => PullRequestState::Closed,
            None => PullRequestState::Open,
        })
    }
}
