//! One run from its admission to its result: the only writer of its history, and its worker's only master.
//!
//! It records, then acts: a command goes down only after the events that call for it are on disk.

mod cause;
mod graph;
mod preparation;
mod signals;

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use serde_json::Value;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::{info, warn};
use zeroshot_graph::{Binding, Program};
use zeroshot_protocol::event::{Completion, Event, Failure, Level, Log, Origin, Reason, RunResult, Usage};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::{Command, Report};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::state::NodeFailure;
use zeroshot_protocol::submission::Submission;

pub use self::preparation::Budgets;
pub use self::signals::{Stop, Ticket};
use crate::ledger::Journal;
use crate::placement::{Placement, Worker};

/// How long a worker that has been told to stop may stay silent before it is killed.
const WORKER_PATIENCE: Duration = Duration::from_secs(20);

/// What all supervisors share.
pub struct Facilities {
    pub placement: Placement,
    pub budgets: Budgets,
    pub max_runs: u16,
    /// Setups share the machine's package locks, so they take turns.
    pub setup_turn: Arc<Semaphore>,
}

pub struct Supervisor {
    id: RunId,
    submission: Submission,
    journal: Journal,
    stop: Stop,
    facilities: Arc<Facilities>,
    worker: Option<Worker>,
    /// Like the run's slot, this is kept until the processes that it covers are gone.
    setup_turn: Option<OwnedSemaphorePermit>,
    slot: Option<OwnedSemaphorePermit>,
}

impl Supervisor {
    pub fn new(
        id: RunId,
        submission: Submission,
        journal: Journal,
        stop: Stop,
        facilities: Arc<Facilities>,
    ) -> Self {
        Self { id, submission, journal, stop, facilities, worker: None, setup_turn: None, slot: None }
    }

    pub async fn run(mut self, program: Program, secrets: Secrets, slot: Ticket) {
        let outcome = AssertUnwindSafe(self.drive(program, secrets, slot)).catch_unwind().await;
        let mut outcome = outcome.unwrap_or_else(|_| {
            Err(Reason::RuntimeFailed.because("The server hit a fault of its own. Its log has the details"))
        });
        if self.stop.is_forced() {
            self.journal.push(&Event::StopRequested);
        }
        if let Some(worker) = self.worker.take() {
            let exit = self.dismiss(worker).await;
            if let (Err(failure), Err(error)) = (&mut outcome, exit) {
                failure.cause += &format!(" ({error:#})");
            }
        }
        conclude(self.id, &mut self.journal, &self.facilities, outcome).await;
    }

    async fn drive(&mut self, program: Program, secrets: Secrets, slot: Ticket) -> Result<Value, Failure> {
        self.refuse_the_unsupported()?;
        let waiting =
            format!("Waiting for a free slot: the server works on {} runs at once", self.facilities.max_runs);
        self.slot = Some(self.wait_for(slot, &waiting).await?);

        self.journal.push(&Event::note(Level::Debug, "Preparing execution environment"));
        let starting = self.facilities.placement.start(self.id, &self.submission, secrets, self.stop.token());
        let worker =
            starting.await.map_err(|error| Reason::RuntimeUnavailable.because(format!("{error:#}")))?;
        self.worker = Some(worker);
        self.prepare().await?;
        self.execute(program).await
    }

    /// The language has more than this server can carry out. Say so before any time or money is spent.
    fn refuse_the_unsupported(&self) -> Result<(), Failure> {
        let plan = &self.submission.runtime;
        for (node, binding) in &plan.nodes {
            let cause = match binding {
                Binding::Agent(agent) if zeroshot_worker::can_drive(plan.lane_of(agent).harness) => continue,
                Binding::Agent(agent) => {
                    format!(
                        "Node {node} needs the harness {}, and this server drives only codex and claude",
                        plan.lane_of(agent).harness
                    )
                }
                _ => format!(
                    "Node {node} is a delivery, which this server cannot make. Run with --delivery none"
                ),
            };
            return Err(Reason::RuntimeUnavailable.because(cause));
        }
        Ok(())
    }

    async fn wait_for(&mut self, ticket: Ticket, notice: &str) -> Result<OwnedSemaphorePermit, Failure> {
        if !ticket.is_called() {
            self.journal.push(&Event::note(Level::Info, notice));
            self.journal.commit().await;
        }
        self.stop.unless_stopped(ticket.called()).await
    }

    async fn command(&mut self, commands: Vec<Command>) {
        self.journal.commit().await;
        if let Some(worker) = &self.worker {
            worker.send(commands).await;
        }
    }

    /// Records log lines and token counts until a report comes that needs a decision.
    async fn next_report(&mut self) -> Result<Report, Failure> {
        loop {
            let Some(worker) = &mut self.worker else { return Err(lost_worker()) };
            if !worker.has_report() || self.journal.is_full() {
                self.journal.commit().await;
            }
            match self.stop.unless_stopped(worker.next_report()).await? {
                None => return Err(lost_worker()),
                Some(Report::Broken { cause }) if self.journal.state().graph_started => {
                    return Err(Reason::RuntimeFailed.because(cause));
                }
                Some(Report::Broken { cause }) => return Err(Reason::RuntimeUnavailable.because(cause)),
                Some(report) => match record_routine(&mut self.journal, report) {
                    Some(report) => return Ok(report),
                    None => continue,
                },
            }
        }
    }

    /// Stops the worker and records its last reports. Returns when all of the run's processes are gone.
    async fn dismiss(&mut self, mut worker: Worker) -> anyhow::Result<()> {
        worker.stop();
        if self.stop.is_forced() {
            self.journal.commit().await;
        }
        while let Ok(Some(report)) = tokio::time::timeout(WORKER_PATIENCE, worker.next_report()).await {
            match record_routine(&mut self.journal, report) {
                Some(Report::Ended { execution, completion }) => {
                    record_end(&mut self.journal, execution, completion)
                }
                Some(Report::Cancelled { execution }) => {
                    self.journal.push(&Event::ExecutionInterrupted { execution });
                }
                _ => {}
            }
            if self.journal.is_full() {
                self.journal.commit().await;
            }
        }
        worker.destroy().await
    }
}

/// Ends a run that an earlier server left unfinished.
pub async fn end_lost(id: RunId, mut journal: Journal, facilities: &Facilities) {
    if let Err(error) = facilities.placement.end_strays(id).await {
        journal.push(&Event::note(Level::Warn, format!("{error:#}")));
    }
    let failure = match journal.state().stop_requested {
        true => signals::forced(),
        false => Reason::RuntimeLost.because("The server ended unexpectedly while the run was unfinished"),
    };
    conclude(id, &mut journal, facilities, Err(failure)).await;
}

/// Puts the run's files away and records its result. Its processes must be gone.
async fn conclude(
    id: RunId,
    journal: &mut Journal,
    facilities: &Facilities,
    outcome: Result<Value, Failure>,
) {
    for execution in journal.state().active.clone() {
        journal.push(&Event::TokensUsed { execution: execution.number, usage: Usage::default() });
        journal.push(&Event::ExecutionInterrupted { execution: execution.number });
    }
    // Before the graph starts, a workspace holds nothing that the source and the hooks cannot make again.
    match facilities.placement.close(id, journal.state().graph_started).await {
        Ok(None) => {}
        Ok(Some(kept)) => {
            journal.push(&Event::note(Level::Info, format!("The workspace is kept in {}", kept.display())))
        }
        Err(error) => {
            warn!("{error:#}");
            journal.push(&Event::note(Level::Warn, format!("{error:#}")));
        }
    }
    let result = match outcome {
        Ok(output) => {
            info!("succeeded");
            RunResult::Succeeded { output }
        }
        Err(failure) => {
            info!(reason = failure.reason, cause = failure.cause, "failed");
            journal.push(&Event::note(Level::Error, &failure.cause));
            journal.push(&Event::note(Level::Error, format!("Run failed: {}", failure.reason)));
            RunResult::Failed(failure)
        }
    };
    journal.push(&Event::Finished(result));
    journal.commit().await;
}

/// Returns the report if it is not one that only needs recording.
fn record_routine(journal: &mut Journal, report: Report) -> Option<Report> {
    match report {
        Report::Log(log) => journal.push(&Event::Log(log)),
        Report::TokensUsed { execution, usage } => journal.push(&Event::TokensUsed { execution, usage }),
        other => return Some(other),
    }
    None
}

fn record_end(journal: &mut Journal, number: u64, completion: Completion) {
    if let (Some(execution), Completion::Failure { error, cause }) =
        (journal.state().execution(number), &completion)
    {
        let line =
            NodeFailure { execution: execution.clone(), error: *error, cause: cause.clone() }.to_string();
        let log = Log {
            execution: Some(execution.clone()),
            origin: Origin::Server,
            level: Level::Error,
            lines: vec![line],
        };
        journal.push(&Event::Log(log));
    }
    journal.push(&Event::ExecutionEnded { execution: number, completion });
}

fn lost_worker() -> Failure {
    Reason::RuntimeLost.because("The process that worked on the run ended unexpectedly")
}
