//! The first process of a pod. A pod's files are lost when this process exits. So it outlives its worker, and starts a
//! new worker through which control can still save the files.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use anyhow::{Context, ensure};
use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, WaitStatus, wait, waitpid};
use nix::unistd::Pid;
use tokio::signal::unix::{SignalKind, signal};

use crate::dialer::{Dialer, PREDECESSOR_VARIABLE, REDIAL_PAUSE};

const EVERY_OTHER_PROCESS: Pid = Pid::from_raw(-1);

/// The init process's `main`.
pub fn run_init(address: String) -> anyhow::Result<()> {
    ensure!(std::process::id() == 1, "it must be the first process of its container");
    Dialer::of(address.clone())?;
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(supervise_workers(&address))
}

async fn supervise_workers(address: &str) -> anyhow::Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut child_ended = signal(SignalKind::child())?;
    let mut is_leaving = false;
    let mut command = Command::new("/proc/self/exe");
    command.arg0("zeroshot-worker").args(["work", "--dial", address]);
    while !is_leaving {
        let worker = Pid::from_raw(command.spawn().context("cannot start a worker")?.id().try_into()?);
        let status = loop {
            tokio::select! {
                _ = terminate.recv() => {
                    is_leaving = true;
                    kill(worker, Signal::SIGTERM)?;
                }
                _ = child_ended.recv() => if let Some(status) = reap_until(worker) { break status },
            }
        };
        // When the next worker dials, control can thus be sure that the run has no process left.
        let _ = kill(EVERY_OTHER_PROCESS, Signal::SIGKILL);
        while wait() != Err(Errno::ECHILD) {}
        command.env(PREDECESSOR_VARIABLE, status.to_string());
        if !status.success() {
            tokio::time::sleep(REDIAL_PAUSE).await;
        }
    }
    Ok(())
}

/// Reaps the children that have ended. Returns the worker's status if the worker is among them.
fn reap_until(worker: Pid) -> Option<ExitStatus> {
    loop {
        match waitpid(None, Some(WaitPidFlag::WNOHANG)) {
            Ok(WaitStatus::Exited(pid, code)) if pid == worker => return Some(ExitStatus::from_raw(code << 8)),
            Ok(WaitStatus::Signaled(pid, signal, _)) if pid == worker => {
                return Some(ExitStatus::from_raw(signal as _));
            }
            Ok(WaitStatus::StillAlive) => return None,
            // nix cannot report a death by a real-time signal.
            Err(Errno::ECHILD) => return Some(ExitStatus::from_raw(Signal::SIGKILL as _)),
            _ => {}
        }
    }
}
