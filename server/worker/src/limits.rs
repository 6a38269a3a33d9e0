//! Tells when the run has met a limit of its container. The affected process shows only a signal 9, or a failed `fork`.

use std::cell::Cell;
use std::time::{Duration, Instant};

use tokio::sync::Notify;
use zeroshot_protocol::event::Completion;
use zeroshot_protocol::link::{Report, StepError};

/// A failure this soon after a limit was met is attributed to that limit.
const ATTRIBUTION_WINDOW: Duration = Duration::from_secs(15);

/// A line in a file of the run's control group, whose path differs between cgroup versions 2 and 1.
struct Counter {
    files: [&'static str; 2],
    label: &'static str,
}

const KILLS: Counter =
    Counter { files: ["/sys/fs/cgroup/memory.events", "/sys/fs/cgroup/memory/memory.oom_control"], label: "oom_kill " };
const REFUSED_FORKS: Counter =
    Counter { files: ["/sys/fs/cgroup/pids.events", "/sys/fs/cgroup/pids/pids.events"], label: "max " };

pub struct Limits {
    memory: Limit,
    processes: Limit,
    /// Any report may be among the run's last, so each report triggers a check of the counters.
    reported: Notify,
}

impl Limits {
    pub fn watch(memory: String) -> Self {
        let killed = format!("The run was out of memory, and the kernel killed one of its processes. It has {memory}");
        let refused = "The run had all the processes and threads that it may have (--max-processes, or in a pod its node's limit)".to_owned();
        Self {
            memory: Limit::new(KILLS, killed),
            processes: Limit::new(REFUSED_FORKS, refused),
            reported: Notify::new(),
        }
    }

    /// Returns when the counters are to be read again.
    pub async fn next_check(&self) {
        tokio::select! {
            () = tokio::time::sleep(Duration::from_secs(1)) => {}
            () = self.reported.notified() => {}
        }
    }

    /// The notices of the limits that have been met and not yet logged.
    pub fn new_notices(&self) -> impl Iterator<Item = &str> {
        [&self.memory, &self.processes].into_iter().filter_map(|limit| {
            limit.read_counter();
            limit.is_unlogged.take().then_some(limit.notice.as_str())
        })
    }

    /// If the report is of a failure, adds to its cause any limit that the run has just met.
    pub fn explain(&self, mut report: Report) -> Report {
        self.reported.notify_one();
        match &mut report {
            Report::Ended { completion: Completion::Failure { cause, .. }, .. } => {
                self.processes.add_to_cause(cause);
                self.memory.add_to_cause(cause);
            }
            Report::Prepared { outcome: Err(error), .. } => {
                if let StepError::Failed { cause } = error {
                    self.processes.add_to_cause(cause);
                    if self.memory.add_to_cause(cause) {
                        *error = StepError::OutOfMemory { cause: std::mem::take(cause) };
                    }
                }
            }
            _ => {}
        }
        report
    }
}

struct Limit {
    counter: Counter,
    notice: String,
    count: Cell<u64>,
    last_met: Cell<Option<Instant>>,
    is_unlogged: Cell<bool>,
}

impl Limit {
    fn new(counter: Counter, notice: String) -> Self {
        Self { count: counter.read().into(), counter, notice, last_met: None.into(), is_unlogged: false.into() }
    }

    /// A run that keeps meeting the limit is logged only once.
    fn read_counter(&self) {
        let count = self.counter.read();
        if count > self.count.replace(count) {
            if !self.was_just_met() {
                self.is_unlogged.set(true);
            }
            self.last_met.set(Some(Instant::now()));
        }
    }

    fn was_just_met(&self) -> bool {
        self.last_met.get().is_some_and(|moment| moment.elapsed() < ATTRIBUTION_WINDOW)
    }

    /// Puts the notice before `cause` if the limit was just met, and returns whether it was.
    fn add_to_cause(&self, cause: &mut String) -> bool {
        self.read_counter();
        let was_just_met = self.was_just_met();
        if was_just_met {
            *cause = format!("{}. {cause}", self.notice);
        }
        was_just_met
    }
}

impl Counter {
    /// The kernel answers from its memory, so this does not block.
    fn read(&self) -> u64 {
        let lines = self.files.iter().find_map(|file| std::fs::read_to_string(file).ok()).unwrap_or_default();
        lines.lines().find_map(|line| line.strip_prefix(self.label)?.parse().ok()).unwrap_or(0)
    }
}
