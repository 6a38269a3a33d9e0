//! The end of a run, however it came: stop its processes, save its work, and only then record its result.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tracing::{info, warn};
use zeroshot_protocol::event::{Event, Failure, Level, Reason, RunResult, Usage};

use super::Driver;
use crate::workspaces::{LOSS, SaveOutcome};

/// With less than this free, lack of space is the likely cause of whatever failed.
const FULL_DISK_BYTES: u64 = 8 << 20;
/// How long a force-stop waits for the final checkpoint and the patch. What takes longer is done after the run's end.
const SAVE_TIMEOUT_AFTER_STOP: Duration = Duration::from_secs(10);

impl Driver {
    pub(super) async fn end(mut self, result: RunResult) {
        self.poll = None;
        if let RunResult::Failed(failure) = &result
            && failure.reason == Reason::SetupFailed.word()
        {
            self.give_up_setup_image(&failure.cause).await;
        }
        // Runs that wait for this one's setup need not wait for its end.
        self.setup_plan = None;
        let mut result = self.record_ending(result).await;
        let has_stopped = self.stop_processes().await;
        if let Some(wait) = self.journal.state().wait.clone() {
            self.leave_merge_queue(&wait.pull).await;
        }
        let saved = self.save_work(has_stopped).await;
        self.finish_with_files(&saved).await;

        for execution in self.journal.state().active.clone() {
            // An agent that was cut off has used tokens that nobody counted. A node that waits has used none.
            if self.journal.state().wait.is_none() && self.journal.state().hold.is_none() {
                self.journal.push(&Event::TokensUsed { execution: execution.number, usage: Usage::default() });
            }
            self.journal.push(&Event::ExecutionInterrupted { execution: execution.number });
        }
        match saved {
            Ok(SaveOutcome::Whole) => {}
            Ok(SaveOutcome::PartlyLost) => {
                self.warn(LOSS.to_owned());
                // A success holds only with the files that it came from.
                if matches!(result, RunResult::Succeeded { .. }) {
                    let cause = "The graph had succeeded, but its workspace was lost before it could be saved";
                    result = RunResult::Failed(Reason::RuntimeLost.because(cause));
                }
            }
            Err(error) => {
                let place = self.services.placement.location(&self.services.workspaces.folder_of(&self.attempt));
                self.warn(format!(
                    "The workspace could not be saved: {error:#}. It stays in {place} for a resume or a download"
                ));
            }
        }
        // A message that came too late is kept for a successor.
        for intervention in self.read_inbox().await {
            self.journal.push(&Event::Intervened(intervention));
        }
        self.log_downloads();
        self.log_result(&result);
        self.journal.push(&Event::Finished(result));
        self.journal.commit().await;
    }

    /// Saving can take minutes, and a crash meanwhile must not turn a success into a loss.
    async fn record_ending(&mut self, mut result: RunResult) -> RunResult {
        if self.handle.stop.is_forced() && !self.journal.state().stop_requested {
            self.journal.push(&Event::StopRequested);
        }
        if let Some(recorded) = &self.journal.state().ending {
            return recorded.clone();
        }
        if let RunResult::Failed(failure) = &mut result
            && !self.handle.stop.is_forced()
            && failure.reason != Reason::DiskSpaceExhausted.word()
            && self.services.storage.free_bytes().await < FULL_DISK_BYTES
        {
            failure.cause += ". The server's storage is out of disk space";
        }
        self.journal.push(&Event::Ending(result.clone()));
        result
    }

    /// Saves with the run's own worker if that can still do it, and otherwise with a helper.
    async fn save_work(&mut self, has_stopped: bool) -> anyhow::Result<SaveOutcome> {
        let services = self.services.clone();
        let handle = self.handle.clone();
        let deadline = || handle.stop.forced_for(SAVE_TIMEOUT_AFTER_STOP);
        let mut saved = None;
        if let Some(worker) = &mut self.worker
            && has_stopped
            && self.journal.state().has_unsaved_work()
        {
            saved = services.workspaces.save_last(&self.attempt, &mut worker.link, &mut self.journal, deadline()).await;
            // The workspace can go only once its checkpoint is on disk, so that is written while the worker exits.
            self.journal.start_commit();
        }
        if let Err(error) = self.destroy_worker().await {
            self.warn(format!("{error:#}"));
        }
        if let Some(saved) = saved {
            saved?;
            return Ok(SaveOutcome::Whole);
        }
        if handle.may_have_leftovers.load(Relaxed)
            && let Err(error) = services.placement.clear(&services.workspaces.folder_of(&self.attempt)).await
        {
            self.warn(format!("{error:#}"));
        }
        services.workspaces.salvage(&self.attempt, &mut self.journal, deadline()).await
    }

    async fn finish_with_files(&mut self, saved: &anyhow::Result<SaveOutcome>) {
        let workspaces = &self.services.workspaces;
        // The patch may have been stored just as its worker was ended, or just before an earlier server was killed.
        if self.journal.state().patch.is_none()
            && let Err(error) = workspaces.record_patch(&self.attempt, &mut self.journal).await
        {
            warn!("the run's patch has no digest: {error:#}");
        }
        if saved.is_ok()
            && let Err(error) = workspaces.remove_folder(&self.attempt, &mut self.journal).await
        {
            warn!("the run's folder stays for now: {error:#}");
        }
    }

    fn log_downloads(&mut self) {
        let state = self.journal.state();
        if !state.graph_started && self.attempt.base_layer.is_none() {
            return;
        }
        let archive = self.attempt.url_of("workspace.tar.gz");
        if state.is_workspace_lost {
            self.log(Level::Info, format!("The run's files at its last checkpoint: {archive}"));
        } else {
            self.log(Level::Info, format!("The run's changes: {}", self.attempt.url_of("changes.patch")));
            self.log(Level::Info, format!("Its whole workspace: {archive}"));
        }
    }

    fn log_result(&mut self, result: &RunResult) {
        match result {
            RunResult::Succeeded { .. } => info!("succeeded"),
            RunResult::Failed(Failure { cause, .. }) if self.journal.state().handed_over.is_some() => {
                self.log(Level::Info, cause);
            }
            RunResult::Failed(Failure { reason, cause }) => {
                info!(reason, cause, "failed");
                self.log(Level::Error, cause);
                self.log(Level::Error, format!("Run failed: {reason}"));
            }
        }
    }
}
