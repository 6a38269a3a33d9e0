//! The server's runs: takes submissions once each, queues them in order, and knows which are live.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_blocking};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tracing::{Instrument, info, info_span};
use zeroshot_graph::Program;
use zeroshot_protocol::client::Heading;
use zeroshot_protocol::ids::{Cursor, RunId};
use zeroshot_protocol::submission::{Refusal, RunRequest, Submission};

use crate::ledger::{Follower, Ledger, NewRun, RunNumber, Selection};
use crate::placement::Placement;
use crate::supervisor::{self, Budgets, Facilities, Stop, Supervisor, Ticket};

/// Each holds its submission and secrets in memory.
const MAX_UNFINISHED_RUNS: usize = 10_000;
/// How long a start waits for lost runs to be ended before it serves.
const RECOVERY_PATIENCE: Duration = Duration::from_secs(8);

#[derive(Debug, thiserror::Error)]
pub enum SubmitError {
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("{0}")]
    Conflict(String),
    #[error("{0:#}")]
    Unavailable(#[from] anyhow::Error),
}

#[derive(Clone)]
struct LiveRun {
    stop: Stop,
    committed: watch::Receiver<Cursor>,
}

pub struct Runs {
    pub ledger: Ledger,
    facilities: Arc<Facilities>,
    slots: Arc<Semaphore>,
    /// Held from the look at a key until the new run is live and has its place in the queue.
    admission: tokio::sync::RwLock<()>,
    live: Mutex<HashMap<RunId, LiveRun>>,
    supervisors: TaskTracker,
    shutdown: CancellationToken,
}

impl Runs {
    pub fn new(ledger: Ledger, placement: Placement, budgets: Budgets, max_runs: u16) -> Self {
        Self {
            ledger,
            facilities: Arc::new(Facilities {
                placement,
                budgets,
                max_runs,
                setup_turn: Arc::new(Semaphore::new(1)),
            }),
            slots: Arc::new(Semaphore::new(max_runs.into())),
            admission: Default::default(),
            live: Default::default(),
            supervisors: TaskTracker::new(),
            shutdown: CancellationToken::new(),
        }
    }

    /// Ends the runs that an earlier server left unfinished. Those that take long go on ending after this returns.
    pub async fn end_lost_runs(self: &Arc<Self>) -> anyhow::Result<()> {
        let endings = self.ledger.unfinished_runs().await?.into_iter().map(|run| {
            let (id, journal, facilities) =
                (run.heading.run_id, self.ledger.journal(run), self.facilities.clone());
            let live = LiveRun { stop: Stop::new(&self.shutdown), committed: journal.subscribe() };
            self.supervise(id, live, async move { supervisor::end_lost(id, journal, &facilities).await })
        });
        let _ = tokio::time::timeout(RECOVERY_PATIENCE, join_all(endings)).await;
        Ok(())
    }

    fn supervise(
        self: &Arc<Self>,
        id: RunId,
        live: LiveRun,
        work: impl Future<Output = ()> + Send + 'static,
    ) -> JoinHandle<()> {
        self.live().insert(id, live);
        let runs = self.clone();
        let supervising = async move {
            work.await;
            runs.live().remove(&id);
        };
        self.supervisors.spawn(supervising.instrument(info_span!("run", %id)))
    }

    /// Returns the ID of the run that has this submission's key, once that run is on disk.
    pub async fn submit(self: Arc<Self>, body: String) -> Result<RunId, SubmitError> {
        // On a task of its own, or a client that hangs up could leave a run stored but never started.
        let submitting = tokio::spawn(async move {
            let (request, program) = off_runtime(move || {
                let request = RunRequest::parse(&body)?;
                let program = request.submission.admit(&request.secrets);
                Ok((request, program))
            })
            .await?;
            self.admit(request, program).await
        });
        submitting.await.map_err(anyhow::Error::from)?
    }

    async fn admit(
        self: &Arc<Self>,
        request: RunRequest,
        program: Result<Program, Refusal>,
    ) -> Result<RunId, SubmitError> {
        let RunRequest { run: id, submission, text, secrets } = request;
        let admission = self.admission.write().await;
        // A repeat gets its answer even if it could not be admitted today, as when it comes without its secrets.
        if let Some((first, stored)) = self.ledger.submission_with_key(&submission.submission_key).await? {
            drop(admission);
            let is_repeat =
                off_runtime(move || Ok(stored == text || Submission::parse(&stored)? == submission)).await?;
            let conflict =
                || format!("this submission key belongs to run {first}, whose submission is different");
            return is_repeat.then_some(first).ok_or_else(|| SubmitError::Conflict(conflict()));
        }
        let program = program?;
        if self.ledger.run(id).await?.is_some() {
            return Err(SubmitError::Conflict(format!(
                "run {id} already exists, with another submission key"
            )));
        }
        if self.live().len() >= MAX_UNFINISHED_RUNS {
            return Err(anyhow::anyhow!(
                "{MAX_UNFINISHED_RUNS} runs are unfinished; submit again when some have ended"
            )
            .into());
        }

        let (title, source) = (submission.title.clone(), submission.source.clone());
        let heading = Heading { run_id: id, title, source, size: submission.runtime.size };
        let submission_key = submission.submission_key.clone();
        let journal = self.ledger.insert(NewRun { heading, submission_key, submission: text }).await?;
        info!(%id, title = submission.title, repository = submission.source.repository, "admitted");

        let stop = Stop::new(&self.shutdown);
        let live = LiveRun { stop: stop.clone(), committed: journal.subscribe() };
        let supervisor = Supervisor::new(id, submission, journal, stop, self.facilities.clone());
        self.supervise(id, live, supervisor.run(program, secrets, Ticket::take(&self.slots)));
        Ok(id)
    }

    pub async fn follow(&self, id: RunId, run: RunNumber, selection: Selection, cursor: Cursor) -> Follower {
        let committed = self.find_live(id).await.map(|live| live.committed);
        Follower { ledger: self.ledger.clone(), run, selection, cursor, committed }
    }

    /// Stops a run, and returns when it has finished.
    pub async fn force(&self, id: RunId) {
        if let Some(LiveRun { stop, mut committed }) = self.find_live(id).await {
            stop.force();
            while committed.changed().await.is_ok() {}
        }
    }

    /// Ends every run as lost, and returns when that is recorded.
    pub async fn shut_down(&self) {
        self.shutdown.cancel();
        self.supervisors.close();
        self.supervisors.wait().await;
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

/// Parsing and admission can take a while on a graph at the limits.
async fn off_runtime<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, SubmitError> {
    Ok(spawn_blocking(work).await.map_err(anyhow::Error::from)??)
}
