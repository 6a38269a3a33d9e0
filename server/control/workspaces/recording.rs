//! Reads a worker's reports, and records the routine ones: logs, token counts, charges and publications.

use std::time::Duration;

use tokio::time::timeout;
use zeroshot_protocol::event::Event;
use zeroshot_protocol::link::{Report, RequestError, WorkerRequest};

use crate::link::Link;
use crate::store::Journal;

/// A request that takes long logs its progress, so a worker that is silent for this long is stuck.
const REQUEST_SILENCE: Duration = Duration::from_secs(300);

pub enum Received {
    /// A routine report.
    Recorded,
    /// The caller must push the events that come of it before it next commits, since that commit says that the
    /// report has been taken.
    Report(Report),
    /// The worker has gone, or has been silent for too long.
    End,
}

/// Commits whenever the worker pauses, so that reports which arrive together share a sync. Safe to cancel.
pub async fn receive(link: &mut Link, journal: &mut Journal, max_silence: Duration) -> Received {
    if !link.has_report() || journal.is_full() {
        journal.commit().await;
        link.acknowledge(journal.last_report);
    }
    let Ok(Some((number, report))) = timeout(max_silence, link.next_report()).await else {
        return Received::End;
    };
    journal.last_report = number;
    match report {
        // A log that has ended stays as its readers saw it.
        Report::Log(log) if journal.state().result.is_some() || log.lines.is_empty() => {}
        Report::Log(log) => journal.push(&Event::Log(log)),
        Report::TokensUsed { execution, usage } => journal.push(&Event::TokensUsed { execution, usage }),
        Report::Charged(charge) => journal.push(&Event::Charged(charge)),
        Report::Published(publication) => journal.push(&Event::Published(publication)),
        other => return Received::Report(other),
    }
    Received::Recorded
}

/// Sends a request while no step or execution is running, and records what the worker logs until it answers.
/// `None` if the worker has gone or is stuck.
pub async fn await_request(
    link: &mut Link,
    journal: &mut Journal,
    request: WorkerRequest,
) -> Option<Result<String, RequestError>> {
    let requester = link.requester.clone();
    let mut asking = std::pin::pin!(requester.ask(request));
    let mut answer = None;
    // The answer does not queue with the reports, so it can overtake what the request has logged.
    while answer.is_none() || link.has_report() {
        tokio::select! {
            biased;
            outcome = &mut asking, if answer.is_none() => answer = Some(outcome),
            received = receive(link, journal, REQUEST_SILENCE) => match received {
                Received::End => return None,
                Received::Report(Report::Broken { cause }) => {
                    return Some(Err(RequestError::new(cause)));
                }
                Received::Report(Report::OutOfSpace { cause }) => {
                    return Some(Err(RequestError::out_of_space(cause)));
                }
                // With nothing running, any other report repeats one that an earlier server has acted on.
                Received::Recorded | Received::Report(_) => {}
            },
        }
    }
    answer.flatten()
}
