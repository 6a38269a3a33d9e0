//! Tells when the kernel has killed one of the run's processes for memory. The victim itself leaves only a signal 9.

use std::cell::Cell;
use std::time::{Duration, Instant};

use zeroshot_protocol::event::{Completion, Level};
use zeroshot_protocol::link::{Report, StepError};

use crate::run::Run;

/// Of control groups in version 2, and in version 1.
const COUNTERS: [&str; 2] = ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"];
/// A failure this soon after a kill is put down to it.
const AFTERMATH: Duration = Duration::from_secs(15);

pub struct Memory {
    notice: String,
    kills: Cell<u64>,
    last_kill: Cell<Option<Instant>>,
}

impl Memory {
    pub fn watch(limit: String) -> Self {
        let notice = format!("The run was out of memory, and the kernel killed one of its processes. It has {limit}");
        Self { notice, kills: kills().into(), last_kill: None.into() }
    }

    /// Adds to the cause in a report of a failure.
    pub fn explain(&self, mut report: Report) -> Report {
        let is_to_blame =
            || self.has_new_kills() || self.last_kill.get().is_some_and(|kill| kill.elapsed() < AFTERMATH);
        match &mut report {
            Report::Ended { completion: Completion::Failure { cause, .. }, .. } if is_to_blame() => {
                *cause = format!("{}. {cause}", self.notice);
            }
            Report::Prepared { outcome: Err(error), .. } => {
                if let StepError::Failed { cause } = error
                    && is_to_blame()
                {
                    *error = StepError::OutOfMemory { cause: format!("{}. {cause}", self.notice) };
                }
            }
            _ => {}
        }
        report
    }

    fn has_new_kills(&self) -> bool {
        let has_any = self.kills.replace(kills()) < self.kills.get();
        self.last_kill.update(|last| has_any.then(Instant::now).or(last));
        has_any
    }
}

/// Never ends. An agent may survive the death of its compiler, and only the log can then say what happened.
pub async fn log_kills(run: &Run) {
    let Some(memory) = &run.memory else { return std::future::pending().await };
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        if memory.has_new_kills() {
            run.note(Level::Warn, &memory.notice).await;
        }
    }
}

/// The kernel answers from its memory, so this does not wait.
fn kills() -> u64 {
    let counters = COUNTERS.iter().find_map(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
    counters.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok()).unwrap_or(0)
}
