//! Carries out control's commands concurrently. A control that takes over may repeat a command, which is not run twice.

mod assessments;
mod signals;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::pin::pin;
use std::rc::Rc;

use futures_util::future::{Fuse, FusedFuture};
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Stage;
use zeroshot_protocol::intervention::Steer;
use zeroshot_protocol::link::{Command, Report, Step, StepError, WorkerRequest};

use self::assessments::Assessments;
use self::signals::{enforce_stop, signal_descendants};
use crate::agent::Mailbox;
use crate::checks::Checks;
use crate::home::Homes;
use crate::hook::Hooks;
use crate::run::Run;
use crate::workspace::{Workspace, disk};
use crate::{agent, checkout, delivery};

/// Runs commands until there are no more, and then stops what they started.
pub async fn run_commands(
    run: &Run,
    workspace: &Workspace<'_>,
    mut commands: mpsc::Receiver<anyhow::Result<Command>>,
) -> anyhow::Result<()> {
    let steps = Steps::default();
    let executions = Executions::default();
    let homes = &Homes::new(run);
    let checks = &Checks::new(run, homes, &workspace.reviews);
    let assessments = Assessments::default();
    let exit = CancellationToken::new();
    let stop = exit.child_token();
    let mut must_report_stopped = false;
    // Steps and executions, which a stop ends.
    let mut work = FuturesUnordered::new();
    // These go on after a stop.
    let mut requests = FuturesUnordered::new();
    let mut disk_watch = pin!(Fuse::terminated());
    let mut stopping = pin!(enforce_stop());
    let outcome = loop {
        if work.is_empty() && std::mem::take(&mut must_report_stopped) {
            let stopped = async {
                // The final patch needs the fork server, to which an agent may have sent SIGSTOP too.
                signal_descendants(Signal::SIGCONT).await;
                run.report(Report::Stopped).await;
            };
            requests.push(stopped.boxed_local());
        }
        let command = tokio::select! {
            command = commands.recv() => command,
            Some(()) = work.next() => continue,
            Some(()) = requests.next() => continue,
            () = &mut stopping, if stop.is_cancelled() && !work.is_empty() => continue,
            cause = &mut disk_watch, if !stop.is_cancelled() => {
                stop.cancel();
                // In the seconds between SIGTERM and SIGKILL, a fast writer would take the rest of the disk.
                signal_descendants(Signal::SIGKILL).await;
                work.push(run.report(Report::OutOfSpace { cause }).boxed_local());
                continue;
            }
        };
        let command = match command {
            Some(Ok(command)) => command,
            Some(Err(error)) => break Err(error),
            None => break Ok(()),
        };
        match command {
            // Control stopped the run, and died before it had recorded that.
            Command::Prepare { .. } | Command::Execute(_) | Command::Deliver(_) | Command::Assess { .. }
                if stop.is_cancelled() =>
            {
                must_report_stopped = true;
            }
            Command::Prepare { step, budget, cache } => {
                // The step's own time limit cancels only this token.
                let hooks = Hooks { run, homes, workspace, cache, budget, stop: stop.child_token() };
                work.push(steps.run_once(step, hooks, &stop).boxed_local());
            }
            Command::Execute(mut job) => {
                let key = (job.execution.number, 0);
                let begun = executions.begin(key, &stop);
                // A control that takes over repeats the command, with the messages that have come meanwhile.
                for steer in std::mem::take(&mut job.steers) {
                    executions.steer(job.execution.number, steer);
                }
                if let Some(progress) = job.resumed {
                    executions.release(job.execution.number, progress.round);
                }
                let Some(Running { cancel, mailbox }) = begun else { continue };
                let finish = executions.finisher(key);
                let at_work = checks.count_agent();
                let stop = &stop;
                let execution = async move {
                    let shared = agent::Shared { run, homes, sessions: &workspace.sessions, checks, stop };
                    let executing = agent::execute(shared, &job, at_work, &mailbox, &cancel);
                    workspace.reviews.around(&job, &cancel, executing).await;
                };
                work.push(execution.map(finish).boxed_local());
            }
            Command::Steer { execution, steer } => executions.steer(execution, steer),
            Command::Deliver(job) => {
                let key = (job.execution.number, job.round);
                let Some(Running { cancel, .. }) = executions.begin(key, &stop) else { continue };
                let finish = executions.finisher(key);
                let execution = async move { delivery::execute(run, &workspace.reviews, checks, &job, &cancel).await };
                work.push(execution.map(finish).boxed_local());
            }
            Command::Assess { number, plan } => {
                work.push(assessments.run_once(run, checks, number, *plan, &stop).boxed_local());
            }
            Command::Allow(allowance) => run.models.allow(allowance),
            Command::UseToken(token) => run.use_token(token),
            Command::Cancel { execution } => {
                // An execution that waits for its model may have begun on an earlier worker.
                if !executions.cancel(execution) {
                    work.push(run.report(Report::Cancelled { execution }).boxed_local());
                }
            }
            Command::Request { number, request } => {
                // A patch for a download must not hold up the run's end.
                let is_ended_by_stop = matches!(request, WorkerRequest::Patch { .. }) && !stop.is_cancelled();
                let cancel_request = if is_ended_by_stop { &stop } else { &exit };
                requests.push(Box::pin(async move {
                    let outcome = workspace.handle_request(number, request, cancel_request).await;
                    // A request that was cancelled has not failed: control can use what is stored.
                    if outcome.is_ok() || !cancel_request.is_cancelled() {
                        run.report(Report::Response { number, outcome }).await;
                    }
                }));
            }
            Command::WatchDisk(min_free) => {
                if disk_watch.is_terminated() {
                    disk_watch.set(disk::until_run_fills_it(run, min_free).fuse());
                }
            }
            Command::Stop => {
                stop.cancel();
                must_report_stopped = true;
            }
            Command::Acknowledge(_) => {}
        }
    };
    exit.cancel();
    tokio::select! {
        biased;
        _ = async { tokio::join!(work.count(), requests.count()) } => {}
        () = enforce_stop() => {}
    }
    outcome
}

/// Every execution that has begun, by its number and round. `None` once it has ended.
#[derive(Default)]
struct Executions(RefCell<HashMap<(u64, u32), Option<Running>>>);

#[derive(Clone)]
struct Running {
    cancel: CancellationToken,
    mailbox: Rc<Mailbox>,
}

impl Executions {
    /// `None` if it has begun before.
    fn begin(&self, key: (u64, u32), stop: &CancellationToken) -> Option<Running> {
        let mut all = self.0.borrow_mut();
        if all.contains_key(&key) {
            return None;
        }
        let running = Running { cancel: stop.child_token(), mailbox: Rc::default() };
        all.insert(key, Some(running.clone()));
        Some(running)
    }

    fn finisher(&self, key: (u64, u32)) -> impl FnOnce(()) + use<'_> {
        move |()| drop(self.0.borrow_mut().insert(key, None))
    }

    /// Returns false if it has never begun.
    fn cancel(&self, number: u64) -> bool {
        let all = self.0.borrow();
        let rounds = Vec::from_iter(all.iter().filter(|((execution, _), _)| *execution == number));
        for running in rounds.iter().filter_map(|(_, running)| running.as_ref()) {
            running.cancel.cancel();
        }
        !rounds.is_empty()
    }

    fn release(&self, number: u64, round: u32) {
        if let Some(Some(running)) = self.0.borrow().get(&(number, 0)) {
            running.mailbox.release(round);
        }
    }

    fn steer(&self, number: u64, steer: Steer) {
        if let Some(Some(running)) = self.0.borrow().get(&(number, 0)) {
            running.mailbox.add(steer);
        }
    }
}

type StepOutcome = Result<(), StepError>;

/// Every step of the preparation that has begun, with its outcome once it has one.
#[derive(Default)]
struct Steps(RefCell<BTreeMap<Option<Stage>, Option<StepOutcome>>>);

impl Steps {
    async fn run_once(&self, step: Step, hooks: Hooks<'_>, run_stop: &CancellationToken) {
        let Hooks { run, workspace, budget, .. } = hooks;
        let stop = hooks.stop.clone();
        let stage = step.stage();
        let report = async |outcome: StepOutcome| {
            self.0.borrow_mut().insert(stage, Some(outcome.clone()));
            run.report(Report::Prepared { stage, outcome }).await;
        };
        let earlier = self.0.borrow_mut().insert(stage, None);
        let outcome = match (earlier, step) {
            (Some(None), _) => return,
            (Some(Some(outcome)), _) => outcome,
            (None, Step::Restore { layer }) => workspace.restore(layer, budget, &stop).await,
            (None, Step::Setup) => hooks.setup().await,
            (None, Step::Install { script }) => hooks.install(&script).await,
            (None, Step::Checkout) => checkout::check_out(run, budget, &stop).await,
            (None, Step::CheckoutFrom(pack)) => {
                let offer = checkout::PackOffer { pack: &pack, control: workspace.remote };
                checkout::check_out_from(run, offer, &workspace.cache, budget, &stop).await
            }
            (None, Step::Context) => checkout::check_out_context(run, budget, &stop).await,
            (None, Step::FindAgents(harnesses)) => agent::find(run, harnesses).await.map_err(StepError::from),
            (None, Step::Startup) => match hooks.startup().await {
                Ok(services) => {
                    report(Ok(())).await;
                    return services.follow().await;
                }
                Err(error) => Err(error),
            },
        };
        // A step that was stopped has not failed.
        if !run_stop.is_cancelled() {
            report(outcome).await;
        }
    }
}
