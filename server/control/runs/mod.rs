//! The server's runs: admits them, queues them in order, and knows which are live.

mod downloads;
mod patches;
pub mod ports;
mod resume;
mod retention;
mod submit;
pub mod supervisor;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{anyhow, bail};
use futures_util::future::{OptionFuture, join_all};
use tokio::sync::{RwLock, RwLockWriteGuard, Semaphore, watch};
use tokio_util::sync::CancellationToken;
use tracing::{Instrument, info, info_span, warn};
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::submission::InvalidSubmission;

use self::downloads::Download;
pub use self::patches::{Enough, attempt_without_patch};
pub use self::resume::{Resume, START};
pub use self::retention::{discard, forget};
use crate::body_writer::BodyWriters;
use crate::error::ServiceError;
use crate::locks::{Guard, Locks};
use crate::metrics::Metrics;
use crate::placement::Isolation;
use crate::runs::supervisor::{AdmittedRun, Handle, Services, Stop, Supervisor, Ticket};
use crate::store::{Attempt, CommitPosition, Follower, Journal, Ledger, RunSource, Selection, StoredRun};
use crate::team::{Caller, audit};
use crate::webhook::Webhook;

/// Each holds its submission and secrets in memory.
const MAX_UNFINISHED_RUNS: usize = 10_000;
/// How many downloads may be in preparation, each of which may hold a worker. Others wait.
const MAX_DOWNLOADS: usize = 16;
/// How long a start waits for unfinished runs to be taken over or ended before it serves.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(8);

#[derive(Clone)]
struct LiveRun {
    handle: Handle,
    committed: watch::Receiver<CommitPosition>,
}

impl LiveRun {
    async fn finished(mut self) {
        while self.committed.changed().await.is_ok() {}
    }

    async fn placed_or_finished(self) {
        self.handle.placed.clone().run_until_cancelled(self.finished()).await;
    }

    async fn parked_or_finished(self) {
        self.handle.parked.clone().run_until_cancelled(self.finished()).await;
    }
}

pub struct Runs {
    pub ledger: Ledger,
    pub services: Arc<Services>,
    pub metrics: Metrics,
    webhook: Option<Webhook>,
    slots: Arc<Semaphore>,
    downloads: Arc<Semaphore>,
    /// Taken before one of `downloads`, so that the requests for one slow file cannot take them all.
    download_locks: Locks<(RunId, Download)>,
    outlets: BodyWriters,
    /// Held while a finished run's patch is made. Taken before the chain's lock.
    patch_locks: Locks<RunId>,
    /// Held from the last look at the ledger until the new run is live and has its place in the queue.
    admission: RwLock<()>,
    chain_locks: Locks<RunId>,
    live: Mutex<HashMap<RunId, LiveRun>>,
    shutdown: CancellationToken,
}

impl Runs {
    pub fn new(ledger: Ledger, services: Services, webhook: Option<Webhook>) -> Self {
        Self {
            ledger,
            metrics: Metrics::new(),
            webhook,
            slots: Arc::new(Semaphore::new(services.max_runs.into())),
            downloads: Arc::new(Semaphore::new(MAX_DOWNLOADS)),
            download_locks: Locks::new(),
            outlets: BodyWriters::new(),
            patch_locks: Locks::new(),
            services: Arc::new(services),
            admission: Default::default(),
            chain_locks: Locks::new(),
            live: Default::default(),
            shutdown: CancellationToken::new(),
        }
    }

    /// Takes over or ends the runs that an earlier server left unfinished. Those that take long go on after this returns.
    pub async fn take_over(self: &Arc<Self>) -> anyhow::Result<()> {
        self.enqueue_webhook(None).await;
        let runs = self.clone();
        tokio::spawn(async move { OptionFuture::from(runs.webhook.as_ref().map(Webhook::keep_posting)).await });
        let mut awaited = Vec::new();
        for run in self.ledger.unfinished_runs().await? {
            awaited.extend((!run.may_wait_on()).then(|| run.attempt.id()));
            let (journal, ledger, services) = (self.ledger.journal(&run), self.ledger.clone(), self.services.clone());
            // One that is at work does not wait for its slot, but has its place in line before any new run.
            let slot = (run.started_at.is_some() || run.may_wait_on()).then(|| Ticket::take(&self.slots));
            self.supervise(run.attempt.id(), journal, |journal, handle| {
                supervisor::take_over(run, journal, handle, slot, ledger, services)
            });
        }
        let waiting = Vec::from_iter(awaited.into_iter().filter_map(|id| self.live().get(&id).cloned()));
        let _ = tokio::time::timeout(RECOVERY_TIMEOUT, join_all(waiting.into_iter().map(LiveRun::placed_or_finished)))
            .await;
        Ok(())
    }

    async fn all_placed_or_finished(&self) {
        let live = Vec::from_iter(self.live().values().cloned());
        join_all(live.into_iter().map(LiveRun::placed_or_finished)).await;
    }

    pub async fn find(&self, id: &str) -> Result<StoredRun, ServiceError> {
        let not_found = || ServiceError::NotFound("run was not found".to_owned());
        self.ledger.run(id.trim().parse().map_err(|_| not_found())?).await?.ok_or_else(not_found)
    }

    pub async fn last_attempt(&self, chain: RunId) -> Result<StoredRun, ServiceError> {
        self.ledger.last_attempt(chain).await?.ok_or_else(|| ServiceError::NotFound("run was not found".to_owned()))
    }

    pub async fn follow(&self, run: &StoredRun, selection: Selection, cursor: Cursor) -> Follower {
        self.ledger.follower(run.number, selection, cursor, self.commits(run.attempt.id()).await)
    }

    /// Tells of each commit until the run has finished. Nothing, if it has.
    pub async fn commits(&self, id: RunId) -> Option<watch::Receiver<CommitPosition>> {
        self.find_live(id).await.map(|live| live.committed)
    }

    /// For a caller who would stop, resume, discard or delete it.
    async fn find_to_change(&self, caller: &Caller, id: &str) -> Result<StoredRun, ServiceError> {
        let run = self.find(id).await?;
        let refusal =
            || ServiceError::Forbidden("only a run's owner or an admin may stop, resume or remove it".to_owned());
        caller.may_change(&run.attempt).then_some(run).ok_or_else(refusal)
    }

    /// Tells a run to stop.
    pub async fn force(&self, caller: &Caller, id: &str) -> Result<RunId, ServiceError> {
        let id = self.find_to_change(caller, id).await?.attempt.id();
        if let Some(live) = self.find_live(id).await {
            live.handle.stop.force();
            audit(&self.ledger, caller, "stopped the run", id).await;
        }
        Ok(id)
    }

    pub async fn finished(&self, id: RunId) {
        if let Some(live) = self.find_live(id).await {
            live.finished().await;
        }
    }

    /// Takes and starts no more runs, and returns when those at work have finished.
    pub async fn drain(&self) {
        self.stop_admitting().await;
        let live = Vec::from_iter(self.live().values().cloned());
        join_all(live.into_iter().map(LiveRun::parked_or_finished)).await;
    }

    /// Ends every run that would not outlive the server, and returns when its work is saved and that is recorded.
    pub async fn shut_down(&self) {
        if self.services.placement.isolation() == Isolation::Container {
            self.stop_admitting().await;
            self.all_placed_or_finished().await;
            if !self.live().is_empty() {
                tracing::info!(
                    "runs that are at work go on in their containers, until the next server takes them over"
                );
            }
        } else {
            self.shutdown.cancel();
            self.drain().await;
        }
        self.services.placement.close().await;
    }

    async fn stop_admitting(&self) {
        self.services.closing.cancel();
        drop(self.admission.read().await);
    }

    /// Stores a run and queues it. Returns false if the run that it resumes can no longer be resumed.
    async fn start(
        self: &Arc<Self>,
        _admission: RwLockWriteGuard<'_, ()>,
        attempt: Attempt,
        basis: RunSource,
        admitted: AdmittedRun,
    ) -> Result<bool, ServiceError> {
        let id = attempt.id();
        if self.ledger.run(id).await?.is_some() {
            return Err(ServiceError::IdInUse(id));
        }
        self.check_room()?;
        let Some(journal) = self.ledger.insert(&attempt, basis).await? else { return Ok(false) };
        let (meta, resumed_from) = (&attempt.meta, attempt.resumed_from.map(String::from));
        info!(%id, title = meta.title, repository = meta.source.repository, resumed_from, "admitted");
        self.enqueue_webhook(Some(id)).await;
        let (slot, services) = (Ticket::take(&self.slots), self.services.clone());
        self.supervise(id, journal, |journal, handle| {
            Supervisor::run(attempt, admitted, journal, handle, slot, services)
        });
        Ok(true)
    }

    /// A run is worth more than the news of it.
    async fn enqueue_webhook(&self, run: Option<RunId>) {
        if self.webhook.is_some()
            && let Err(error) = self.ledger.enqueue_webhook(run).await
        {
            warn!("the webhook will not hear of a run: {error:#}");
        }
    }

    async fn tell_of_end(&self, id: RunId) -> anyhow::Result<()> {
        self.webhook.iter().for_each(|webhook| webhook.ending.notify_one());
        match self.ledger.run(id).await? {
            Some(run) => self.metrics.count(&run, &self.ledger).await,
            None => Ok(()),
        }
    }

    fn check_room(&self) -> anyhow::Result<()> {
        if self.services.closing.is_cancelled() {
            bail!("the server is stopping, and takes no new work");
        }
        if self.live().len() >= MAX_UNFINISHED_RUNS {
            bail!("{MAX_UNFINISHED_RUNS} runs are unfinished; try again when some have ended");
        }
        Ok(())
    }

    fn supervise<F>(self: &Arc<Self>, id: RunId, journal: Journal, work: impl FnOnce(Journal, Handle) -> F)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        let handle = Handle {
            stop: Stop::new(&self.shutdown),
            requester: Arc::default(),
            placed: CancellationToken::new(),
            parked: CancellationToken::new(),
        };
        self.live().insert(id, LiveRun { handle: handle.clone(), committed: journal.subscribe() });
        let stop = handle.stop.clone();
        let (work, runs) = (work(journal, handle), self.clone());
        let supervising = async move {
            work.await;
            runs.live().remove(&id);
            if let Err(error) = runs.tell_of_end(id).await {
                warn!("the run is missing from the metrics: {error:#}");
            }
            if stop.is_forced()
                && let Err(error) = runs.finish_saving(id).await
            {
                warn!("cannot finish saving the stopped run: {error}");
            }
        };
        tokio::spawn(supervising.instrument(info_span!("run", %id)));
    }

    /// Held while a finished chain's folder is saved, read by a worker, removed, or passed to a successor.
    async fn lock_chain(&self, chain: RunId) -> Guard {
        self.chain_locks.lock(chain).await
    }

    /// A stored run that this does not find has finished.
    async fn find_live(&self, id: RunId) -> Option<LiveRun> {
        if let Some(live) = self.live().get(&id) {
            return Some(live.clone());
        }
        // It may be the one that is being admitted at this moment.
        let _admitted = self.admission.read().await;
        self.live().get(&id).cloned()
    }

    fn live(&self) -> MutexGuard<'_, HashMap<RunId, LiveRun>> {
        self.live.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Runs `work` to its end even if the client hangs up, which could otherwise leave a run stored but never started.
async fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T, ServiceError>> + Send + 'static,
) -> Result<T, ServiceError> {
    tokio::spawn(work).await.map_err(|error| anyhow!(error))?
}

/// Parsing and admission can take a while on a graph at the limits.
async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, InvalidSubmission> + Send + 'static,
) -> Result<T, ServiceError> {
    Ok(tokio::task::spawn_blocking(work).await.map_err(|error| anyhow!(error))??)
}
