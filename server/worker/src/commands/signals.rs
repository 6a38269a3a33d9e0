//! Signals every process below the worker, for a stop that cannot wait for the reapers or rely on them.

use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::time::sleep;

use crate::process::orphans::descendants;
use crate::run::blocking;

/// A working reaper has killed its processes within this time.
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
        // Children go first, so that a reaper does not leave its children behind.
        for pid in descendants(Pid::this()).into_iter().rev() {
            // The process may have exited since it was listed.
            let _ = kill(pid, signal);
        }
        Ok(())
    });
    // Control ends whatever a worker cannot.
    let _ = signalling.await;
}
