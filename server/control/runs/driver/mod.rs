//! Does what the machine decides for one run, for as long as the run has something to do.
//!
//! It is the only writer of the run's history. It records, then acts: a command goes to the worker only after the events
//! that call for it are on disk.

mod allowance;
mod cache;
mod ending;
mod inbox;
mod load;
mod mirror;
mod polling;
mod preparation;
mod setup_image;
mod worker;

use std::future::pending;
use std::panic::AssertUnwindSafe;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::OwnedMutexGuard;
use tokio_util::task::AbortOnDropHandle;
use zeroshot_protocol::event::{Event, Failure, Level, Reason, RunResult};
use zeroshot_protocol::link::{Command, Report};

use self::allowance::SharedLimits;
use self::cache::OpenCache;
use self::load::Loaded;
use self::mirror::{MirrorFetch, MirrorUse};
use self::setup_image::SetupPlan;
use super::Services;
use super::machine::{Input, Interruption, Machine, Next};
use super::ports::Registration;
use super::registry::{DriverState, RunHandle};
use super::scheduler::time_until;
use super::slots::Slot;
use crate::link::Link;
use crate::placement::Worker;
use crate::store::{Attempt, Journal, Ledger, now};
use crate::workspaces::LiveWorkspace;
use crate::workspaces::caches::TakenSpare;
use crate::workspaces::recording::{Received, receive};

pub enum Exit {
    Finished,
    /// The run is queued or waiting, and the scheduler starts another driver for it later.
    Unfinished,
}

struct Driver {
    attempt: Attempt,
    ledger: Ledger,
    journal: Journal,
    handle: Arc<RunHandle>,
    services: Arc<Services>,
    /// `None` if the run's submission or history cannot be read, in which case it only ends.
    loaded: Option<Loaded>,
    worker: Option<Worker>,
    /// While this is held, downloads go to the worker.
    live_workspace: Option<LiveWorkspace>,
    shared_limits: SharedLimits,
    poll: Option<AbortOnDropHandle<Input>>,
    mirror_fetch: Option<MirrorFetch>,
    mirror: Option<MirrorUse>,
    cache: Option<OpenCache>,
    /// Taken before the checkout, and adopted by the worker if the run has got beyond that.
    likely_install: Option<TakenSpare>,
    /// Until the worker's setup is over.
    setup_plan: Option<SetupPlan>,
    /// The folders of the cache entries that the run has taken or stored.
    used_caches: Vec<PathBuf>,
    /// The size of the repository's history, if the run has checked it out without the cache.
    whole_pack_bytes: Option<u64>,
    // The last three are kept until the processes that they cover are gone.
    slot: Option<Slot>,
    setup_lock: Option<OwnedMutexGuard<()>>,
    ports: Option<Registration>,
}

/// Loads a run and goes on with it, whether it is new, queued, due for a poll, stopped or left by an earlier server.
pub async fn drive(ledger: Ledger, services: Arc<Services>, handle: Arc<RunHandle>, slot: Option<Slot>) -> Exit {
    let Some(run) = load::read_run(&ledger, handle.id).await else { return Exit::Finished };
    let mut journal = ledger.journal(&run, handle.committed.clone());
    let mut driver = Driver {
        attempt: run.attempt.clone(),
        shared_limits: SharedLimits::new(&services, run.attempt.owner.as_ref(), &mut journal),
        journal,
        ledger,
        handle,
        services,
        loaded: None,
        worker: None,
        live_workspace: None,
        poll: None,
        mirror_fetch: None,
        mirror: None,
        cache: None,
        likely_install: None,
        setup_plan: None,
        used_caches: Vec::new(),
        whole_pack_bytes: None,
        slot,
        setup_lock: None,
        ports: None,
    };
    let working = async {
        match driver.load(&run).await {
            Ok((machine, input)) => driver.run(machine, input).await,
            Err(failure) => Some(RunResult::Failed(failure)),
        }
    };
    let result = AssertUnwindSafe(working).catch_unwind().await;
    match result.unwrap_or_else(|_| Some(RunResult::Failed(internal_fault()))) {
        Some(result) => {
            driver.end(result).await;
            Exit::Finished
        }
        None => {
            driver.journal.commit().await;
            Exit::Unfinished
        }
    }
}

impl Driver {
    /// Feeds the machine one input after another. Returns the run's result, or `None` if the run is left to the scheduler.
    async fn run(&mut self, mut machine: Machine, mut input: Input) -> Option<RunResult> {
        loop {
            if let Err(failure) = self.update_user_limit(&mut machine, &input).await {
                return Some(RunResult::Failed(failure));
            }
            let inbox = if input.takes_interventions() { self.read_inbox().await } else { Vec::new() };
            let wait = self.journal.state().forge_wait().cloned();
            self.share_backoff(&input);
            let mut output = machine.handle(self.journal.state(), inbox, input, now());
            for event in &output.events {
                self.journal.push(event);
                self.end_backoff_on_resume(event);
            }
            if matches!(output.next, Next::Listen { .. }) || !output.commands.is_empty() {
                output.commands.splice(..0, self.next_allowance());
            }
            // A wait that has ended with no worker to see to it must not leave a pull request in a merge queue.
            if let Some(wait) = wait.filter(|_| self.journal.state().wait.is_none()) {
                self.leave_merge_queue(&wait.pull).await;
            }
            if output.commands.iter().any(|command| matches!(command, Command::Deliver(_))) {
                output.commands.splice(..0, self.renewed_token().await);
            }
            self.offer_workspace();
            if !output.commands.is_empty() {
                let starts_agent = output.commands.iter().any(|command| matches!(command, Command::Execute(_)));
                self.commit_and_send(output.commands).await;
                if starts_agent {
                    self.make_spares();
                }
            }
            if let Some(poll) = output.poll
                && let Err(failure) = self.start_poll(poll).await
            {
                return Some(RunResult::Failed(failure));
            }

            let outcome = match output.next {
                Next::Listen { until, may_suspend } => self.listen(until, may_suspend).await,
                Next::StartWorker { .. } if self.slot.is_none() && !self.handle.stop.is_forced() => {
                    self.log_wait_for_slot();
                    return None;
                }
                Next::StartWorker { runs_hooks } => {
                    let fetches_mirror = machine.needs_mirror_fetch(self.journal.state());
                    self.start_worker(runs_hooks, fetches_mirror).await
                }
                Next::Prepare(step) => self.prepare(step).await,
                Next::Checkpoint => self.checkpoint().await,
                Next::ReleaseWorker => self.release_worker().await,
                Next::Expire { execution } => self.post_expiry(execution).await,
                Next::Sleep { until } => match self.handle.stop.check() {
                    Err(forced @ Interruption::Failed(_)) => Err(forced),
                    _ => {
                        self.journal.wake_at(until);
                        return None;
                    }
                },
                Next::End(result) => return Some(result),
            };
            input = outcome.unwrap_or_else(Input::Interrupted);
        }
    }

    async fn commit_and_send(&mut self, commands: Vec<Command>) {
        self.journal.commit().await;
        if let Some(worker) = &self.worker {
            // A worker that does not read must not hold off a stop.
            self.handle.stop.token().run_until_cancelled(worker.link.send(commands)).await;
            self.handle.driver.send_replace(DriverState::Detachable);
        }
    }

    /// Waits for the next input: a stop, a report, an intervention, a change of the shared limits, the answer to a poll, a
    /// demand for the slot, or the time `until`.
    async fn listen(&mut self, until: Option<i64>, may_suspend: bool) -> Result<Input, Interruption> {
        if self.worker.is_none() {
            self.slot = None;
        }
        if may_suspend {
            // A server that stops waits for the suspension, since the next one may be unable to use this worker.
            self.handle.driver.send_replace(DriverState::Working);
        }
        let Self { worker, journal, poll, services, handle, shared_limits, .. } = self;
        let leaving = worker.as_ref().map(|worker| worker.link.leaving.clone()).unwrap_or_default();
        let listening = async {
            tokio::select! {
                biased;
                () = leaving.cancelled() => None,
                polled = next_poll(poll) => Some(polled),
                () = handle.mail() => Some(Input::Continue),
                () = shared_limits.changed() => Some(Input::Continue),
                () = services.slots.wanted(), if may_suspend => Some(Input::SuspendRequested),
                () = services.closing.cancelled(), if may_suspend => Some(Input::SuspendRequested),
                () = tokio::time::sleep(until.map_or(Duration::ZERO, time_until)), if until.is_some() => {
                    Some(Input::Continue)
                }
                report = next_report(worker.as_mut().map(|worker| &mut worker.link), journal) => report.map(Input::Report),
            }
        };
        match handle.stop.unless_stopped(listening).await? {
            Some(input) => Ok(input),
            None => Err(self.explain_lost_worker().await),
        }
    }

    /// Downloads go to the worker once its workspace has the run's latest files.
    fn offer_workspace(&mut self) {
        let state = self.journal.state();
        if let Some(worker) = &self.worker
            && self.live_workspace.is_none()
            && state.graph_started
            && !state.is_suspended
        {
            let requester = worker.link.requester.clone();
            self.live_workspace = Some(self.services.workspaces.serve_from(self.attempt.id(), requester));
        }
    }

    /// An agent cannot work on a full disk. Any other trouble with a checkpoint does not end the run.
    async fn checkpoint(&mut self) -> Result<Input, Interruption> {
        let workspaces = &self.services.workspaces;
        let Some(worker) = &mut self.worker else {
            workspaces.repeat_checkpoint(&mut self.journal);
            return Ok(Input::Continue);
        };
        let saving = workspaces.checkpoint(&self.attempt, &mut worker.link, &mut self.journal);
        let error = match self.handle.stop.unless_stopped(saving).await? {
            Some(Ok(())) => return Ok(Input::Continue),
            Some(Err(error)) => error,
            None => return Err(self.explain_lost_worker().await),
        };
        let cause = format!("The checkpoint before {} failed: {error}", self.journal.state().position.node);
        if error.is_out_of_space {
            return Err(Reason::DiskSpaceExhausted.because(cause).into());
        }
        self.log(Level::Warn, cause);
        Ok(Input::Continue)
    }

    /// For a run that has been woken. A new run's admission has said the same.
    fn log_wait_for_slot(&mut self) {
        if self.services.slots.are_all_taken() {
            self.log(Level::Info, self.services.slot_notice());
        }
    }

    fn log(&mut self, level: Level, text: impl Into<String>) {
        self.journal.push(&Event::log(level, text));
    }

    /// Logs a line and commits it, before a wait during which nothing else would.
    async fn log_and_commit(&mut self, level: Level, text: impl Into<String>) {
        self.log(level, text);
        self.journal.commit().await;
    }

    /// For the server's log and the run's.
    fn warn(&mut self, text: String) {
        tracing::warn!("{text}");
        self.log(Level::Warn, text);
    }
}

/// The answer to the poll that is under way. Without one, it never returns. Safe to cancel.
async fn next_poll(poll: &mut Option<AbortOnDropHandle<Input>>) -> Input {
    let Some(task) = poll else { return pending().await };
    let answer = task.await;
    *poll = None;
    answer.unwrap_or_else(|_| Input::Interrupted(internal_fault().into()))
}

fn internal_fault() -> Failure {
    Reason::RuntimeFailed.because("The server hit a fault of its own. Its log has the details")
}

/// The next report that needs a decision. `None` once the worker has gone. Without a worker, it never returns.
async fn next_report(link: Option<&mut Link>, journal: &mut Journal) -> Option<Report> {
    let Some(link) = link else {
        journal.commit().await;
        return pending().await;
    };
    loop {
        match receive(link, journal, Duration::MAX).await {
            Received::Recorded => {}
            Received::Report(report) => return Some(report),
            Received::End => return None,
        }
    }
}
