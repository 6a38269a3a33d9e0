//! The end of a run, however it came: stop its processes, save its work, and only then record its result.

use std::time::Duration;

use serde_json::Value;
use tracing::{info, warn};
use zeroshot_protocol::event::{Event, Failure, Level, Reason, RunResult, Usage};

use super::recording::{lost_worker, stop_processes};
use super::saving::{LOSS, Work, remove_folder, salvage, save_last};
use super::{Services, Stop, Supervisor};
use crate::placement::Isolation;
use crate::store::{Attempt, Journal};

/// With less than this free, lack of space is the likely cause of whatever failed.
const FULL_DISK_BYTES: u64 = 8 << 20;
/// How long a force-stop waits for the final checkpoint and the patch. What takes longer is done after the run's end.
const SAVE_TIMEOUT_AFTER_STOP: Duration = Duration::from_secs(10);

impl Supervisor {
    pub(super) async fn end(mut self, mut outcome: Result<Value, Failure>) {
        let (attempt, journal, services) = (&self.attempt, &mut self.journal, &*self.services);
        // The placement knows what became of it.
        if let Some(lost) = self.worker.take_if(|_| outcome == Err(lost_worker()))
            && let Err(error) = lost.destroy().await
        {
            outcome = Err(Reason::RuntimeLost.because(format!("{error:#}")));
        }
        if self.handle.stop.is_forced() {
            journal.push(&Event::StopRequested);
        } else if let Err(failure) = &mut outcome
            && !failure.cause.contains("disk space")
            && services.storage.free_bytes().await < FULL_DISK_BYTES
        {
            failure.cause += ". The server's storage is out of disk space";
        }
        let result = outcome.map_or_else(RunResult::Failed, |output| RunResult::Succeeded { output });
        // Saving can take minutes, and a crash meanwhile must not turn a success into a loss.
        if journal.state().ending.is_none() {
            journal.push(&Event::Ending(result.clone()));
        }
        let deadline = || self.handle.stop.forced_for(SAVE_TIMEOUT_AFTER_STOP);
        let mut saved = None;
        if let Some(mut worker) = self.worker {
            let has_stopped = stop_processes(&mut worker.link, journal).await;
            if has_stopped {
                self.setup_turn = None;
                if journal.state().has_unsaved_work() {
                    saved = save_last(attempt, &mut worker.link, journal, services, deadline()).await;
                }
            } else if !worker.link.has_ended() && services.placement.isolation() != Isolation::Container {
                // A worker that has been sent SIGSTOP would be awaited in vain. Removing a container ends its own.
                if let Err(error) = services.placement.clear(&services.storage.run_folder(attempt.chain)).await {
                    warn!("cannot end the run's worker: {error:#}");
                }
            }
            if let Err(error) = worker.destroy().await {
                warn_in_log(journal, format!("{error:#}"));
            }
        }
        let work = match saved {
            Some(Ok(())) => Ok(Work::Whole),
            Some(Err(error)) => Err(error.into()),
            None => salvage(attempt, journal, services, deadline()).await,
        };
        conclude(attempt, journal, services, result, work).await;
    }
}

/// Ends a run that an earlier server left unfinished, and that has no worker to go on with.
pub async fn end_lost(attempt: Attempt, mut journal: Journal, services: &Services, stop: &Stop, lost: Failure) {
    let (placement, folder) = (&services.placement, services.storage.run_folder(attempt.chain));
    if let Err(error) = placement.clear(&folder).await {
        warn_in_log(&mut journal, format!("{error:#}"));
    }
    let result = journal.state().ending.clone().unwrap_or(RunResult::Failed(lost));
    let work = salvage(&attempt, &mut journal, services, stop.forced_for(SAVE_TIMEOUT_AFTER_STOP)).await;
    conclude(&attempt, &mut journal, services, result, work).await;
}

async fn conclude(
    attempt: &Attempt,
    journal: &mut Journal,
    services: &Services,
    mut result: RunResult,
    work: anyhow::Result<Work>,
) {
    // The patch may have been stored just as its worker was ended, or an earlier server was killed.
    if journal.state().patch.is_none()
        && let Err(error) = services.record_patch(attempt, journal).await
    {
        warn!("the run's patch has no digest: {error:#}");
    }
    if work.is_ok()
        && let Err(error) = remove_folder(attempt, journal, services).await
    {
        warn!("the run's folder stays for now: {error:#}");
    }
    for execution in journal.state().active.clone() {
        journal.push(&Event::TokensUsed { execution: execution.number, usage: Usage::default() });
        journal.push(&Event::ExecutionInterrupted { execution: execution.number });
    }
    match work {
        Err(error) => {
            let place = services.placement.location(&services.storage.run_folder(attempt.chain));
            let notice = format!(
                "The workspace could not be put away: {error:#}. It stays in {place} for a resume or a download"
            );
            warn_in_log(journal, notice);
        }
        Ok(Work::Whole) => {}
        Ok(Work::PartlyLost) => {
            warn_in_log(journal, LOSS.to_owned());
            // A success holds only with the files that it came from.
            if matches!(result, RunResult::Succeeded { .. }) {
                let cause = "The graph had succeeded, but its workspace was lost before it could be saved";
                result = RunResult::Failed(Reason::RuntimeLost.because(cause));
            }
        }
    }
    if journal.state().graph_started || attempt.base_layer.is_some() {
        let archive = attempt.url_of("workspace.tar.gz");
        if journal.state().is_workspace_lost {
            journal.push(&Event::log(Level::Info, format!("The run's files at its last checkpoint: {archive}")));
        } else {
            journal.push(&Event::log(Level::Info, format!("The run's changes: {}", attempt.url_of("changes.patch"))));
            journal.push(&Event::log(Level::Info, format!("Its whole workspace: {archive}")));
        }
    }
    match &result {
        RunResult::Succeeded { .. } => info!("succeeded"),
        RunResult::Failed(Failure { reason, cause }) => {
            info!(reason, cause, "failed");
            journal.push(&Event::log(Level::Error, cause));
            journal.push(&Event::log(Level::Error, format!("Run failed: {reason}")));
        }
    }
    journal.push(&Event::Finished(result));
    journal.commit().await;
}

fn warn_in_log(journal: &mut Journal, notice: String) {
    warn!("{notice}");
    journal.push(&Event::log(Level::Warn, notice));
}
