//! One run from its admission to its result: the only writer of its history, and its worker's only master.
//!
//! It records, then acts: a command goes down only after the events that call for it are on disk.

mod cause;
mod course;
mod delivery;
mod ending;
mod graph;
mod preparation;
mod recording;
mod saving;
mod signals;
mod takeover;

use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;
use zeroshot_graph::{Outcome, Program};
use zeroshot_protocol::event::{DeliveryState, Event, Failure, Level, Reason};
use zeroshot_protocol::link::{Command, Report, RunSpec};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::{InvalidSubmission, Submission};

pub use self::cause::diagnostic_message;
use self::course::Course;
pub use self::preparation::Budgets;
use self::preparation::Prepared;
use self::recording::{lost_worker, next_decision, stop_processes};
pub use self::saving::{LOSS, Work, new_layer, patch_of_layer, patch_of_workspace, remove_folder, salvage};
pub use self::signals::{Ramp, Stop, Ticket};
pub use self::takeover::take_over;
use crate::link::Requester;
use crate::placement::{LaunchSpec, NoPod, Placement, Worker};
use crate::runs::ports::{Ports, Registration};
use crate::storage::Storage;
use crate::store::{Attempt, Journal};
use crate::team::{Provenance, Team};
use crate::workspaces::Mirrors;

/// What all supervisors share.
pub struct Services {
    pub storage: Storage,
    /// Nothing, on a direct target.
    pub team: Option<Team>,
    pub placement: Arc<dyn Placement>,
    pub mirrors: Mirrors,
    pub budgets: Budgets,
    pub max_runs: u16,
    pub min_free_bytes: u64,
    pub ramp: Ramp,
    /// Setups that share a machine share its package locks, so they take turns.
    pub setup_turn: Option<Arc<Semaphore>>,
    /// `None` where each run has a network of its own.
    pub ports: Option<Ports>,
    /// Cancelled when the server starts no more runs.
    pub closing: CancellationToken,
}

/// How others reach a live run.
#[derive(Clone)]
pub struct Handle {
    pub stop: Stop,
    /// Set once the workspace is the run's own: when its graph starts.
    pub requester: Arc<OnceLock<Requester>>,
    /// Cancelled once the ledger has all that another server would need to take the run over.
    pub placed: CancellationToken,
    /// Cancelled when the run is left in the queue for the next server.
    pub parked: CancellationToken,
}

/// What a run needs beyond what the ledger has of it.
pub struct AdmittedRun {
    pub submission: Submission,
    pub program: Program,
    pub secrets: Secrets,
    /// The outcomes that a resume from a checkpoint takes over.
    pub prior: Vec<(u64, Outcome)>,
    pub memory: DeliveryState,
    /// Nothing, on a direct target.
    pub provenance: Option<Provenance>,
}

impl AdmittedRun {
    pub fn admit(
        submission: Submission,
        secrets: Secrets,
        provenance: Option<Provenance>,
    ) -> Result<Self, InvalidSubmission> {
        let program = zeroshot_agents::admit(&submission, &secrets)?;
        Ok(Self { submission, program, secrets, prior: Vec::new(), memory: DeliveryState::default(), provenance })
    }

    pub fn has_stored_secrets(&self) -> bool {
        self.provenance.as_ref().is_some_and(Provenance::is_all_stored)
    }
}

pub struct Supervisor {
    attempt: Attempt,
    submission: Submission,
    journal: Journal,
    handle: Handle,
    services: Arc<Services>,
    worker: Option<Worker>,
    /// Like the run's slot, this is kept until the processes that it covers are gone.
    setup_turn: Option<OwnedSemaphorePermit>,
    slot: Option<Ticket>,
    ports: Option<Registration>,
}

impl Supervisor {
    fn new(
        attempt: Attempt,
        submission: Submission,
        journal: Journal,
        handle: Handle,
        services: Arc<Services>,
    ) -> Self {
        Self { attempt, submission, journal, handle, services, worker: None, setup_turn: None, slot: None, ports: None }
    }

    pub async fn run(
        attempt: Attempt,
        admitted: AdmittedRun,
        mut journal: Journal,
        handle: Handle,
        slot: Ticket,
        services: Arc<Services>,
    ) {
        let AdmittedRun { submission, program, secrets, prior, memory, provenance } = admitted;
        if let Some(earlier) = attempt.resumed_from {
            journal.push(&Event::log(Level::Info, format!("Resuming run {earlier}")));
        }
        if let Some(notice) = provenance.as_ref().and_then(Provenance::notice) {
            journal.push(&Event::log(Level::Info, notice));
        }
        if submission.runtime.asks_for_memory {
            let notice = "This server keeps no memory between runs: activeMemory does nothing, and no postmortem runs";
            journal.push(&Event::log(Level::Info, notice));
        }
        let this = Self::new(attempt, submission, journal, handle, services);
        this.see_through(async move |this| {
            let course = Course::begin(program, prior, memory, &mut this.journal);
            this.drive(course, secrets, slot).await
        })
        .await;
    }

    /// However `work` ends, the run is brought to its end.
    async fn see_through(mut self, work: impl AsyncFnOnce(&mut Self) -> Result<Value, Failure>) {
        let outcome = AssertUnwindSafe(work(&mut self)).catch_unwind().await.unwrap_or_else(|_| {
            Err(Reason::RuntimeFailed.because("The server hit a fault of its own. Its log has the details"))
        });
        Box::pin(self.end(outcome)).await;
    }

    async fn drive(&mut self, course: Course, secrets: Secrets, slot: Ticket) -> Result<Value, Failure> {
        let spec = RunSpec {
            source: self.submission.source.clone(),
            environment: self.submission.environment.clone(),
            secrets,
            delivery_connections: self.submission.delivery_connections(),
            comment_destination: self.submission.comment_destination(&course.program).and_then(Result::ok),
            context: self.submission.context().unwrap_or_default(),
            authorship: self.attempt.authorship.clone(),
            conversation_key: None,
        };
        delivery::check_token(&course.program, &spec)?;
        let closing = self.services.closing.clone();
        let started = tokio::select! {
            biased;
            () = closing.cancelled() => Err(signals::server_stopped()),
            started = self.wait_to_start(slot) => started,
        };
        if started.is_err() && self.attempt.has_stored_secrets && !self.handle.stop.is_forced() {
            return Err(self.park().await);
        }
        started?;
        // Boxed, or every run in the queue would hold the room for all that it is going to do.
        Box::pin(self.work(course, spec)).await
    }

    async fn work(&mut self, course: Course, spec: RunSpec) -> Result<Value, Failure> {
        let (services, environment) = (self.services.clone(), &self.submission.environment);
        if let Some(ports) = services.ports.as_ref().filter(|_| environment.startup.is_some()) {
            let folder = services.storage.run_folder(self.attempt.chain);
            self.ports = Some(ports.register(self.attempt.id(), spec.source.identity(), folder, environment));
        }
        loop {
            self.wait_for_ports().await?;
            let _ramp = self.handle.stop.unless_stopped(services.ramp.enter()).await?;
            let for_mirror = services.mirrors.are_kept().then(|| spec.for_fetching());
            self.journal.push(&Event::log(Level::Debug, "Preparing execution environment"));
            let order = saving::order(&self.attempt, None, &services);
            let worker = self.place(LaunchSpec { run: Some(self.attempt.id()), spec: spec.clone(), ..order }).await?;
            worker.link.send(vec![Command::WatchDisk(services.min_free())]).await;
            self.worker = Some(worker);
            match self.prepare(for_mirror, None).await? {
                Prepared::Ready => break,
                Prepared::PortTaken(reason) => {
                    self.journal.push(&Event::log(Level::Info, format!("{reason}, so this run is prepared again")));
                    self.discard_worker().await?;
                }
            }
        }
        self.execute(course).await
    }

    /// For a run whose graph has not started, and whose folder therefore holds no work.
    async fn discard_worker(&mut self) -> Result<(), Failure> {
        let mut worker = self.worker.take().ok_or_else(lost_worker)?;
        stop_processes(&mut worker.link, &mut self.journal).await;
        let folder = self.services.storage.run_folder(self.attempt.chain);
        let removed = worker.destroy().await.and(self.services.placement.remove(&folder).await);
        self.journal.last_report = 0;
        removed.map_err(|error| Reason::RuntimeUnavailable.because(format!("{error:#}")))
    }

    async fn place(&mut self, order: LaunchSpec) -> Result<Worker, Failure> {
        let (mut delays, stop) = (order.delays.subscribe(), &self.handle.stop);
        let mut starting = self.services.placement.start(order, stop.token());
        let error = loop {
            tokio::select! {
                started = &mut starting => match started {
                    Ok(worker) => return Ok(worker),
                    Err(error) => break error,
                },
                Ok(()) = delays.changed() => {
                    self.journal.push(&Event::log(Level::Info, delays.borrow().clone()));
                    self.journal.commit().await;
                }
            }
        };
        let reason = if error.is::<NoPod>() { Reason::RuntimeLost } else { Reason::RuntimeUnavailable };
        Err(stop.unless_stopped(async { reason.because(format!("{error:#}")) }).await?)
    }

    /// Leaves the run in the queue for the next server. Returns only if it is force-stopped before this one exits.
    async fn park(&mut self) -> Failure {
        self.journal.commit().await;
        self.handle.placed.cancel();
        self.handle.parked.cancel();
        self.handle.stop.forced().await
    }

    async fn wait_to_start(&mut self, slot: Ticket) -> Result<(), Failure> {
        let services = self.services.clone();
        let notice = format!("Waiting for a free slot: the server has {} (--max-runs)", services.max_runs);
        self.slot = Some(Ticket::Called(self.wait_for(slot, &notice).await?));

        if services.storage.free_bytes().await < services.min_free_bytes
            && let Err(error) = services.mirrors.remove_all().await
        {
            tracing::warn!("cannot remove the mirrors: {error:#}");
        }
        if !services.storage.has_room_for_a_run(services.min_free_bytes).await {
            let (free, needed) = (services.storage.free_bytes().await >> 20, services.min_free_bytes >> 20);
            let notice =
                format!("Waiting for disk space: {free} MiB are free, and a run starts with {needed} (--min-free-mib)");
            tracing::warn!("{notice}");
            self.journal.push(&Event::log(Level::Warn, notice));
            self.journal.commit().await;
            while !services.storage.has_room_for_a_run(services.min_free_bytes).await {
                self.handle.stop.unless_stopped(tokio::time::sleep(Duration::from_millis(500))).await?;
            }
        }
        Ok(())
    }

    async fn wait_for(&mut self, ticket: Ticket, notice: &str) -> Result<OwnedSemaphorePermit, Failure> {
        if !ticket.is_called() {
            self.journal.push(&Event::log(Level::Info, notice));
            self.journal.commit().await;
        }
        self.handle.stop.unless_stopped(ticket.called()).await
    }

    async fn command(&mut self, commands: Vec<Command>) {
        self.journal.commit().await;
        if let Some(worker) = &self.worker {
            // A worker that does not read must not hold off a stop.
            self.handle.stop.token().run_until_cancelled(worker.link.send(commands)).await;
            self.handle.placed.cancel();
        }
    }

    /// Records log lines and token counts until a report comes that needs a decision.
    async fn next_report(&mut self) -> Result<Report, Failure> {
        let link = &mut self.worker.as_mut().ok_or_else(lost_worker)?.link;
        let deciding = link.leaving.clone().run_until_cancelled_owned(next_decision(link, &mut self.journal));
        let Some(report) = self.handle.stop.unless_stopped(deciding).await? else {
            let folder = self.services.storage.run_folder(self.attempt.chain);
            return Err(Reason::RuntimeLost.because(self.services.placement.why_leaving(&folder).await));
        };
        match report {
            None => Err(lost_worker()),
            Some(Report::Broken { cause }) if self.journal.state().graph_started => {
                Err(Reason::RuntimeFailed.because(cause))
            }
            Some(Report::Broken { cause }) => Err(Reason::RuntimeUnavailable.because(cause)),
            Some(Report::OutOfSpace { cause }) => Err(Reason::DiskSpaceExhausted.because(cause)),
            Some(Report::Stopped) => Err(Reason::RuntimeLost.because("The server ended while it was stopping the run")),
            Some(report) => Ok(report),
        }
    }
}
