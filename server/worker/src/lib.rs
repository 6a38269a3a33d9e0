//! A run's worker: the process that prepares its workspace and drives its agents, as control commands.
//!
//! It knows one run and no database. Control starts it with one end of the link as its standard input.

mod agent;
mod checkout;
mod delivery;
mod folder;
mod git;
mod hook;
mod output;
mod process;
mod run;
mod workspace;

use std::cell::RefCell;
use std::collections::HashMap;
use std::os::fd::AsFd;
use std::time::Duration;

use anyhow::Context;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::link::{Assignment, Chore, Command, Report, Step, StepError};
use zeroshot_snapshot::Layers;

pub use crate::agent::{agent_programs, can_drive};
pub use crate::folder::{RunFolder, remove_trees};
pub use crate::process::reaper::reap;
pub use crate::process::strays::{KEEPER_MARK, end_strays, users_with_processes};
use crate::run::Run;
use crate::workspace::Workspace;

/// When this many reports wait for control, the programs that print them wait too.
const REPORT_BACKLOG: usize = 16;

/// The worker's `main`.
pub fn work() -> anyhow::Result<()> {
    // Without a terminal, nothing below us can prompt on it, and Ctrl-C reaches control alone.
    nix::unistd::setsid().context("cannot start a session")?;
    nix::sys::prctl::set_name(c"zeroshot-worker")?;
    nix::sys::prctl::set_child_subreaper(true)?;
    if nix::unistd::geteuid().is_root() {
        // Or a thread that acts as the run's user would still have root's groups.
        nix::unistd::setgroups(&[])?;
    }
    let link = std::os::unix::net::UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    link.set_nonblocking(true)?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(async { serve(UnixStream::from_std(link)?).await });
    drop(runtime);
    // Anything that is left has lost its reaper and become our child.
    process::reaper::end_orphans();
    outcome
}

async fn serve(link: UnixStream) -> anyhow::Result<()> {
    let (down, up) = link.into_split();
    let mut lines = BufReader::new(down).lines();
    let Some(line) = lines.next_line().await? else { return Ok(()) };
    let assignment: Assignment = serde_json::from_str(&line).context("cannot read the assignment")?;
    let (reports, backlog) = mpsc::channel(REPORT_BACKLOG);
    let obeying = async move {
        let (layers, base_layer) = (Layers::new(assignment.layers.clone()), assignment.base_layer.clone());
        let outcome = async {
            let run = Run::open(assignment, reports.clone()).await?;
            obey(&run, &Workspace::new(&run, layers, base_layer), lines).await
        };
        if let Err(error) = outcome.await {
            let _ = reports.send(Report::Broken { cause: format!("{error:#}") }).await;
        }
    };
    let _ = tokio::join!(obeying, send_reports(backlog, up));
    Ok(())
}

/// Carries out commands side by side until there are no more, then stops what they started.
async fn obey(
    run: &Run,
    workspace: &Workspace<'_>,
    mut commands: Lines<BufReader<OwnedReadHalf>>,
) -> anyhow::Result<()> {
    let sessions = agent::Sessions::default();
    let (executions, remembered) = (Executions::default(), Notify::new());
    let exit = CancellationToken::new();
    let (stop, mut has_stopped) = (exit.child_token(), false);
    let (mut work, mut chores) = (FuturesUnordered::new(), FuturesUnordered::new());
    let outcome = loop {
        if stop.is_cancelled() && work.is_empty() && !std::mem::replace(&mut has_stopped, true) {
            chores.push(run.report(Report::Stopped).boxed_local());
        }
        let line = tokio::select! {
            line = commands.next_line() => line,
            Some(()) = work.next() => continue,
            Some(()) = chores.next() => continue,
        };
        // A reset is how the link ends when control dies with reports unread.
        let Ok(Some(line)) = line else { break Ok(()) };
        match serde_json::from_str(&line) {
            Ok(Command::Prepare { .. } | Command::Execute(_) | Command::Deliver(_)) if stop.is_cancelled() => {}
            Ok(Command::Prepare { step, budget }) => {
                work.push(prepare(run, workspace, step, budget, stop.child_token()).boxed_local());
            }
            Ok(Command::Execute(job)) => {
                let (sessions, (cancel, forget)) = (&sessions, executions.begin(job.execution.number, &stop));
                work.push(Box::pin(async move {
                    agent::execute(run, sessions, &job, &cancel).await;
                    forget();
                }));
            }
            Ok(Command::Deliver(job)) => {
                let (remembered, (cancel, forget)) = (&remembered, executions.begin(job.execution.number, &stop));
                work.push(Box::pin(async move {
                    delivery::execute(run, &job, remembered, &cancel).await;
                    forget();
                }));
            }
            Ok(Command::Remembered) => remembered.notify_waiters(),
            Ok(Command::Cancel { execution }) => {
                executions.cancel(execution);
            }
            Ok(Command::Do { number, chore }) => {
                // A patch for a download must not hold up the run's end.
                let is_ended_by_stop = matches!(chore, Chore::Patch { .. }) && !stop.is_cancelled();
                let cut_short = if is_ended_by_stop { &stop } else { &exit };
                chores.push(Box::pin(async move {
                    let outcome = workspace.carry_out(chore, cut_short).await;
                    // One that was cut short has not failed: the asker can turn to what is stored.
                    if outcome.is_ok() || !cut_short.is_cancelled() {
                        run.report(Report::Done { number, outcome }).await;
                    }
                }));
            }
            Ok(Command::Stop) => stop.cancel(),
            Err(error) => break Err(error).context("cannot read a command"),
        }
    };
    exit.cancel();
    tokio::join!(work.count(), chores.count());
    outcome
}

/// The executions that are running, each with the token that cancels it.
#[derive(Default)]
struct Executions(RefCell<HashMap<u64, CancellationToken>>);

impl Executions {
    /// Also returns what to call when it has ended.
    fn begin(&self, number: u64, stop: &CancellationToken) -> (CancellationToken, impl FnOnce() + use<'_>) {
        let cancel = stop.child_token();
        self.0.borrow_mut().insert(number, cancel.clone());
        (cancel, move || drop(self.0.borrow_mut().remove(&number)))
    }

    fn cancel(&self, number: u64) {
        self.0.borrow().get(&number).inspect(|cancel| cancel.cancel());
    }
}

async fn prepare(run: &Run, workspace: &Workspace<'_>, step: Step, budget: Duration, stop: CancellationToken) {
    let outcome = match step {
        Step::Restore { layer } => workspace.restore(layer, budget, &stop).await,
        Step::Setup => hook::setup(run, budget, &stop).await,
        Step::Checkout => checkout::check_out(run, budget, &stop).await,
        Step::FindAgents(harnesses) => agent::find(run, &harnesses).await.map_err(StepError::from),
        Step::Startup => match hook::startup(run, budget, &stop).await {
            Ok(services) => {
                run.report(Report::Prepared(Ok(()))).await;
                return services.follow().await;
            }
            Err(error) => Err(error),
        },
    };
    run.report(Report::Prepared(outcome)).await;
}

/// Ends when control is gone. Reports are then dropped, and the end of the commands stops the work.
async fn send_reports(mut backlog: mpsc::Receiver<Report>, mut link: OwnedWriteHalf) -> anyhow::Result<()> {
    let mut reports = Vec::new();
    while backlog.recv_many(&mut reports, REPORT_BACKLOG).await > 0 {
        let mut bytes = Vec::new();
        for report in reports.drain(..) {
            serde_json::to_writer(&mut bytes, &report)?;
            bytes.push(b'\n');
        }
        link.write_all(&bytes).await?;
    }
    Ok(())
}
