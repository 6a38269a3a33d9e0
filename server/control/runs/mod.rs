//! The server's runs, from admission to their results.
//!
//! `admit`, `resume` and `follow_up` store a run. The `scheduler` starts a `driver` whenever the run has something to do.
//! The driver loads it, asks the `machine` what comes next, and does that. What people ask of it meanwhile comes through
//! `intervene`.

mod admit;
mod backoffs;
mod budgets;
mod driver;
mod follow_up;
mod forges;
mod intervene;
mod machine;
mod ports;
mod pull_requests;
mod rate_limit;
mod registry;
mod resume;
mod scheduler;
mod secrets;
mod services;
mod slots;
mod stop;
mod successor;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use tokio::sync::{Mutex, Notify, watch};
use tokio_util::sync::CancellationToken;
use tracing::warn;
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::submission::InvalidSubmission;

pub use self::admit::{NewRun, owned_key};
pub use self::budgets::Budgets;
pub use self::forges::ForgeAccess;
pub use self::intervene::{History, Request};
pub use self::machine::{TimeLimits, diagnostic_message};
pub use self::rate_limit::{Rate, RateLimiter};
use self::registry::{DriverState, Registry};
pub use self::resume::{Resume, ResumePoint, START};
pub use self::services::{Limits, Services};
pub use self::successor::{Requester, new_run_id};
use crate::error::ServiceError;
use crate::metrics::Metrics;
use crate::store::{CommitPosition, Follower, InboxItem, Ledger, Selection, StoredRun};
use crate::team::{Caller, audit};
use crate::webhook::Webhook;
use crate::workspaces::{Workspaces, detached};

pub struct Runs {
    pub ledger: Ledger,
    pub services: Arc<Services>,
    pub metrics: Metrics,
    webhook: Option<Webhook>,
    registry: Registry,
    /// Held from the last look at the ledger until the new run is stored.
    admission_lock: Mutex<()>,
    queue_changed: Notify,
    timers_changed: Notify,
    shutdown: CancellationToken,
}

impl Runs {
    pub fn new(ledger: Ledger, services: Services, webhook: Option<Webhook>) -> Self {
        Self {
            ledger,
            metrics: Metrics::new(services.max_runs),
            services: Arc::new(services),
            webhook,
            registry: Registry::default(),
            admission_lock: Mutex::default(),
            queue_changed: Notify::new(),
            timers_changed: Notify::new(),
            shutdown: CancellationToken::new(),
        }
    }

    pub fn workspaces(&self) -> &Arc<Workspaces> {
        &self.services.workspaces
    }

    /// `id` is as a client typed it.
    pub async fn find(&self, id: &str) -> Result<StoredRun, ServiceError> {
        self.get(id.trim().parse().map_err(|_| not_found())?).await
    }

    pub async fn get(&self, id: RunId) -> Result<StoredRun, ServiceError> {
        self.ledger.run(id).await?.ok_or_else(not_found)
    }

    pub async fn last_attempt(&self, chain: RunId) -> Result<StoredRun, ServiceError> {
        self.ledger.last_attempt(chain).await?.ok_or_else(not_found)
    }

    pub fn follow(&self, run: &StoredRun, selection: Selection, cursor: Cursor) -> Follower {
        self.ledger.follower(run.number, selection, cursor, self.commits(run.attempt.id()))
    }

    /// Tells of each commit until the run has finished. `None` if it has.
    pub fn commits(&self, id: RunId) -> Option<watch::Receiver<CommitPosition>> {
        self.registry.get(id).map(|run| run.committed.subscribe())
    }

    pub async fn finished(&self, id: RunId) {
        if let Some(run) = self.registry.get(id) {
            run.wait_for(|state| state == DriverState::Finished).await;
        }
    }

    /// Tells a run to stop.
    pub async fn force_stop(self: &Arc<Self>, caller: &Caller, run: &StoredRun) -> Result<(), ServiceError> {
        check_may_change(caller, run)?;
        let Some(handle) = self.registry.get(run.attempt.id()) else { return Ok(()) };
        // The stop does not wait for the ledger, so that a run can be stopped on a full disk.
        handle.stop.force();
        self.attend_to(&handle);
        if let Err(error) = self.ledger.add_to_inbox(run.number, &InboxItem::Stop).await {
            warn!(id = %run.attempt.id(), "the stop would not outlast a crash of the server: {error:#}");
        }
        audit(&self.ledger, caller, "stopped the run", run.attempt.id()).await;
        Ok(())
    }

    /// Returns whether anything was kept.
    pub async fn discard_workspace(self: &Arc<Self>, caller: &Caller, run: StoredRun) -> Result<bool, ServiceError> {
        check_may_change(caller, &run)?;
        if !run.is_discardable() {
            return Ok(false);
        }
        let runs = self.clone();
        let caller = caller.clone();
        detached(async move {
            let was_kept = runs.workspaces().discard(&run).await?;
            if was_kept {
                audit(&runs.ledger, &caller, "discarded the workspace of the run", run.attempt.id()).await;
            }
            Ok(was_kept)
        })
        .await
    }

    /// Removes all that is stored of the chain that `last` ends.
    pub async fn delete(self: &Arc<Self>, caller: &Caller, last: StoredRun) -> Result<(), ServiceError> {
        check_may_change(caller, &last)?;
        let runs = self.clone();
        let caller = caller.clone();
        detached(async move {
            runs.workspaces().delete(&last).await?;
            let id = last.attempt.id();
            tracing::info!(%id, "deleted");
            audit(&runs.ledger, &caller, "deleted the run", format!("{id} ({})", last.attempt.meta.title)).await;
            Ok(())
        })
        .await
    }

    /// For one run, or for all that are unfinished. A failure to queue the webhook must not fail a submission.
    async fn enqueue_webhook(&self, run: Option<RunId>) {
        if self.webhook.is_some()
            && let Err(error) = self.ledger.enqueue_webhook(run).await
        {
            warn!("the webhook will not hear of a run: {error:#}");
        }
    }
}

fn not_found() -> ServiceError {
    ServiceError::NotFound("run was not found".to_owned())
}

fn check_may_change(caller: &Caller, run: &StoredRun) -> Result<(), ServiceError> {
    if caller.may_change(&run.attempt) {
        return Ok(());
    }
    Err(ServiceError::Forbidden(
        "only a run's owner or an admin may stop, steer, answer, resume or remove it".to_owned(),
    ))
}

/// Parsing and admission can take a while on a graph at the limits.
pub async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, InvalidSubmission> + Send + 'static,
) -> Result<T, ServiceError> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(anyhow::Error::from)??)
}
