//! From a worker's reports to a run's events.

use std::time::{Duration, Instant};

use tokio::time::timeout;
use zeroshot_protocol::event::{Completion, Event, Failure, Level, Log, Origin, Reason};
use zeroshot_protocol::link::{Report, RequestError, WorkerRequest};
use zeroshot_protocol::state::NodeFailure;

use crate::link::Link;
use crate::store::Journal;

/// A chore that takes long tells of its progress, so one that is silent for this long is stuck.
const CHORE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a worker that has been told to stop may be silent.
const STOP_TIMEOUT: Duration = Duration::from_secs(10);
/// And how long it may go on talking.
const LONGEST_STOP: Duration = Duration::from_secs(120);

/// Records routine reports, and returns the next other one; or nothing, once the worker has gone. Safe to cancel.
pub async fn next_decision(link: &mut Link, journal: &mut Journal) -> Option<Report> {
    loop {
        let report = receive(link, journal, Duration::MAX).await?;
        if let Some(report) = record_routine(journal, report) {
            return Some(report);
        }
    }
}

/// Has the worker do a chore while no execution is running. Nothing, if the worker has gone or is stuck.
pub async fn attend(
    link: &mut Link,
    journal: &mut Journal,
    request: WorkerRequest,
) -> Option<Result<String, RequestError>> {
    let requester = link.requester.clone();
    let (mut asking, mut answer) = (std::pin::pin!(requester.ask(request)), None);
    // The answer does not queue with the reports, so it can overtake what the chore has logged.
    while answer.is_none() || link.has_report() {
        tokio::select! {
            biased;
            outcome = &mut asking, if answer.is_none() => answer = Some(outcome),
            report = receive(link, journal, CHORE_TIMEOUT) => {
                match record_routine(journal, report?) {
                    Some(Report::Broken { cause }) => return Some(Err(RequestError { cause, is_out_of_space: false })),
                    Some(Report::OutOfSpace { cause }) => return Some(Err(RequestError { cause, is_out_of_space: true })),
                    _ => {}
                }
            }
        }
    }
    answer.flatten()
}

/// Stops the run's processes, and records how its executions ended. Returns whether the worker says that all are gone.
pub async fn stop_processes(link: &mut Link, journal: &mut Journal) -> bool {
    link.stop();
    let began = Instant::now();
    while began.elapsed() < LONGEST_STOP
        && let Some(report) = receive(link, journal, STOP_TIMEOUT).await
    {
        match record_routine(journal, report) {
            Some(Report::Stopped) => return true,
            Some(Report::DeliveryState(memory)) => journal.push(&Event::DeliveryStateSaved(memory)),
            Some(Report::Ended { execution, completion }) => record_end(journal, execution, completion),
            Some(Report::Cancelled { execution }) => journal.push(&Event::ExecutionInterrupted { execution }),
            _ => {}
        }
    }
    false
}

/// Commits whenever the worker pauses, so that reports which arrive together share a sync. The caller must push the
/// events that come of a report before it next commits, since that commit says that the report has been taken.
async fn receive(link: &mut Link, journal: &mut Journal, time_limit: Duration) -> Option<Report> {
    if !link.has_report() || journal.is_full() {
        journal.commit().await;
        link.acknowledge(journal.last_report);
    }
    let (number, report) = timeout(time_limit, link.next_report()).await.ok()??;
    journal.last_report = number;
    Some(report)
}

/// Returns the report if it is not one that only needs recording.
fn record_routine(journal: &mut Journal, report: Report) -> Option<Report> {
    match report {
        // A log that has ended stays as its readers saw it.
        Report::Log(log) if journal.state().result.is_some() || log.lines.is_empty() => {}
        Report::Log(log) => journal.push(&Event::Log(log)),
        Report::TokensUsed { execution, usage } => journal.push(&Event::TokensUsed { execution, usage }),
        Report::Published(publication) => journal.push(&Event::Published(publication)),
        other => return Some(other),
    }
    None
}

pub fn record_end(journal: &mut Journal, number: u64, completion: Completion) {
    let Some(execution) = journal.state().execution(number).cloned() else { return };
    if let Completion::Failure { error, cause } = &completion {
        let lines = vec![NodeFailure { execution: execution.clone(), error: *error, cause: cause.clone() }.to_string()];
        journal.push(&Event::Log(Log {
            execution: Some(execution),
            origin: Origin::Server,
            level: Level::Error,
            lines,
        }));
    }
    journal.push(&Event::ExecutionEnded { execution: number, completion });
}

pub fn lost_worker() -> Failure {
    Reason::RuntimeLost.because("The run's worker ended unexpectedly")
}
