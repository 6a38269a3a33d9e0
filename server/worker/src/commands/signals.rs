//! Signals every process below the worker, for a stop that cannot wait for the reapers or rely on them.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

use crate::run::blocking;

/// A reaper that works has killed its processes by then.
const KILL_AFTER: Duration = Duration::from_secs(4);
const KILL_INTERVAL: Duration = Duration::from_millis(200);

/// Runs from a stop until the run's work has ended, and never returns. An agent may have sent SIGSTOP to its reaper,
/// and may do so again and again.
pub async fn enforce_stop() {
    signal_descendants(Signal::SIGCONT).await;
    sleep(KILL_AFTER).await;
    loop {
        signal_descendants(Signal::SIGKILL).await;
        sleep(KILL_INTERVAL).await;
    }
}

pub async fn signal_descendants(signal: Signal) {
    let signalling = blocking(move || {
        let mut descendants = Vec::new();
        let mut parents = vec![Pid::this()];
        while let Some(parent) = parents.pop() {
            let children = children_of(parent);
            descendants.extend(&children);
            parents.extend(children);
        }
        // Children go first, so that a reaper does not leave its own behind.
        for pid in descendants.into_iter().rev() {
            // It may have exited since it was listed.
            let _ = kill(pid, signal);
        }
        Ok(())
    });
    // Control ends whatever a worker cannot.
    let _ = signalling.await;
}

fn children_of(parent: Pid) -> Vec<Pid> {
    let mut children = Vec::new();
    for thread in fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten() {
        let list = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
        children.extend(list.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw));
    }
    children
}
