//! Starts a run's worker, and lets go of it again.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tracing::warn;
use zeroshot_protocol::event::{Event, Failure, Level, Reason};
use zeroshot_protocol::link::{Command, Report, RequestError, RunSpec, WorkerRequest};

use super::Driver;
use crate::placement::{Isolation, LaunchSpec, NoPod, RunImage, Worker};
use crate::runs::machine::{Input, Interruption, check_token, events_after_stop};
use crate::store::now;
use crate::workspaces::recording::{Received, await_request, receive};

/// How long a worker that has been told to stop may be silent.
const STOP_SILENCE: Duration = Duration::from_secs(10);
/// How long it may take in all.
const STOP_TIMEOUT: Duration = Duration::from_secs(120);
const DISK_POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Driver {
    pub(super) async fn start_worker(&mut self, runs_hooks: bool, fetches_mirror: bool) -> Result<Input, Interruption> {
        self.handle.stop.check()?;
        let spec = self.spec().await?;
        check_token(&self.loaded()?.program, &spec)?;
        let closing = self.services.closing.clone();
        tokio::select! {
            biased;
            () = closing.cancelled() => return Err(Interruption::ServerStopping),
            ready = self.wait_until_ready(runs_hooks) => ready?,
        }
        if self.handle.may_have_leftovers.swap(false, Relaxed) {
            self.clear_and_remove_folder().await.map_err(unavailable)?;
        }
        let image = self.choose_image(&spec).await?;

        self.log(Level::Debug, "Preparing execution environment");
        if fetches_mirror {
            self.start_mirror_fetch().await?;
        }
        let min_free = self.services.workspaces.min_free;
        let mut placed = self.place(spec, image).await;
        if let Err(Interruption::Failed(failure)) = &placed
            && self.handle.stop.check().is_ok()
            && self.give_up_setup_image(&failure.cause).await
        {
            let spec = self.spec().await?;
            placed = self.place(spec, None).await;
        }
        let worker = placed?;
        worker.link.send(vec![Command::WatchDisk(min_free)]).await;
        self.worker = Some(worker);
        self.shared_limits.sent = None;
        self.journal.last_report = 0;
        Ok(Input::WorkerStarted)
    }

    async fn wait_until_ready(&mut self, runs_hooks: bool) -> Result<(), Interruption> {
        let services = self.services.clone();
        if runs_hooks {
            self.wait_for_ports().await?;
        }
        // The run has given its slot away if it had to wait for a port.
        if self.slot.is_none() {
            self.log_wait_for_slot();
            self.journal.commit().await;
            self.slot = Some(self.handle.stop.unless_stopped(services.slots.acquire()).await?);
        }

        let storage = &services.storage;
        if storage.free_bytes().await < services.min_free_bytes {
            services.workspaces.caches.keep_within_limits().await;
            if storage.free_bytes().await < services.min_free_bytes
                && let Err(error) = services.workspaces.mirrors.remove_all().await
            {
                warn!("cannot remove the mirrors: {error:#}");
            }
        }
        if !storage.has_room_for_a_run(services.min_free_bytes).await {
            let free_mib = storage.free_bytes().await >> 20;
            let needed_mib = services.min_free_bytes >> 20;
            self.warn(format!(
                "Waiting for disk space: {free_mib} MiB are free, and a run starts with {needed_mib} (--min-free-mib)"
            ));
            self.journal.commit().await;
            while !storage.has_room_for_a_run(services.min_free_bytes).await {
                self.handle.stop.unless_stopped(tokio::time::sleep(DISK_POLL_INTERVAL)).await?;
            }
        }
        Ok(())
    }

    async fn place(&mut self, spec: RunSpec, image: Option<RunImage>) -> Result<Worker, Interruption> {
        let services = self.services.clone();
        let launch =
            LaunchSpec { run: Some(self.attempt.id()), spec, image, ..services.workspaces.launch_spec(&self.attempt) };
        let handle = self.handle.clone();
        let mut delays = launch.delays.subscribe();
        let mut starting = services.placement.start(launch, handle.stop.token());
        let error = loop {
            tokio::select! {
                started = &mut starting => match started {
                    Ok(worker) => return Ok(worker),
                    Err(error) => break error,
                },
                Ok(()) = delays.changed() => {
                    let delay = delays.borrow().clone();
                    self.log_and_commit(Level::Info, delay).await;
                }
            }
        };
        handle.stop.check()?;
        let reason = if error.is::<NoPod>() { Reason::RuntimeLost } else { Reason::RuntimeUnavailable };
        Err(reason.because(format!("{error:#}")).into())
    }

    /// Asks the placement what has become of a worker that is leaving, or whose link has ended.
    pub(super) async fn explain_lost_worker(&mut self) -> Interruption {
        // A worker that is leaving is kept, since it can still save the workspace.
        if self.worker.as_ref().is_some_and(|worker| worker.link.leaving.is_cancelled() && !worker.link.has_ended()) {
            let folder = self.services.workspaces.folder_of(&self.attempt);
            return Interruption::WorkerLost(self.services.placement.why_leaving(&folder).await);
        }
        match self.destroy_worker().await {
            Ok(()) => Interruption::WorkerLost("The run's worker ended unexpectedly".to_owned()),
            Err(error) => Interruption::WorkerLost(format!("{error:#}")),
        }
    }

    /// Ends the run's processes, saves its files if its graph has started, and removes its worker and its folder.
    pub(super) async fn release_worker(&mut self) -> Result<Input, Interruption> {
        if let Some(error) = self.try_saving().await? {
            self.warn(format!("The run keeps its worker and its slot, since its workspace cannot be saved: {error}"));
            return Ok(Input::SaveFailed);
        }
        let has_stopped = self.stop_processes().await;
        if self.journal.state().has_unsaved_work() {
            self.save_for_later(has_stopped).await?;
            self.journal.push(&Event::Suspended);
            self.log(Level::Info, "The workspace is saved, and the run holds no worker until it has work again");
        }
        // The checkpoint is on disk before the workspace goes.
        self.journal.commit().await;
        let removing = async {
            self.destroy_worker().await?;
            self.services.workspaces.remove_folder(&self.attempt, &mut self.journal).await
        };
        if let Err(error) = removing.await {
            warn!("the run's folder stays for now: {error:#}");
            self.handle.may_have_leftovers.store(true, Relaxed);
        }
        Ok(Input::WorkerReleased)
    }

    /// A worker that has been stopped cannot go on with a wait, so a waiting run first finds out whether its files fit.
    /// The save that follows the stop then has little left to do.
    async fn try_saving(&mut self) -> Result<Option<RequestError>, Interruption> {
        let Some(worker) = &mut self.worker else { return Ok(None) };
        let must_go = self.services.closing.is_cancelled() || worker.link.leaving.is_cancelled();
        if must_go || self.journal.state().waiting_for().is_none() {
            return Ok(None);
        }
        let request = self.services.workspaces.save_request(&self.attempt);
        let saved =
            self.handle.stop.unless_stopped(await_request(&mut worker.link, &mut self.journal, request)).await?;
        Ok(saved.and_then(Result::err))
    }

    async fn save_for_later(&mut self, has_stopped: bool) -> Result<(), Interruption> {
        let services = self.services.clone();
        let handle = self.handle.clone();
        let saving = async {
            if has_stopped && let Some(saved) = self.save_with_own_worker().await {
                return saved.map_err(anyhow::Error::from);
            }
            if let Err(error) = self.destroy_worker().await {
                self.warn(format!("{error:#}"));
            }
            let folder = services.workspaces.folder_of(&self.attempt);
            services.placement.clear(&folder).await?;
            anyhow::ensure!(services.placement.has_workspace(&folder).await?, "its workspace is gone");
            services.workspaces.checkpoint_with_helper(&self.attempt, &mut self.journal).await
        };
        // The server's own stop is a reason to save, so only a force-stop cuts this short.
        let saved = tokio::select! {
            saved = saving => saved,
            () = handle.stop.forced_for(Duration::ZERO) => return handle.stop.check(),
        };
        saved.map_err(|error| {
            let is_out_of_space = error.downcast_ref().is_some_and(|error: &RequestError| error.is_out_of_space);
            let reason = if is_out_of_space { Reason::DiskSpaceExhausted } else { Reason::RuntimeLost };
            reason.because(format!("The run cannot be saved for its wait: {error:#}")).into()
        })
    }

    /// `None` if the worker has gone.
    async fn save_with_own_worker(&mut self) -> Option<Result<(), RequestError>> {
        let link = &mut self.worker.as_mut()?.link;
        if let Err(error) = await_request(link, &mut self.journal, WorkerRequest::StoreConversations).await? {
            let notice = format!("The agents' conversations could not be saved, and will start afresh: {error}");
            self.journal.push(&Event::log(Level::Warn, notice));
        }
        self.services.workspaces.checkpoint(&self.attempt, link, &mut self.journal).await
    }

    /// Stops the run's processes, and records how its executions ended. Returns whether the worker says that all are
    /// gone.
    pub(super) async fn stop_processes(&mut self) -> bool {
        let Some(worker) = &mut self.worker else { return false };
        if worker.link.has_stopped {
            return true;
        }
        worker.link.stop();
        let began = Instant::now();
        while began.elapsed() < STOP_TIMEOUT {
            match receive(&mut worker.link, &mut self.journal, STOP_SILENCE).await {
                Received::Recorded => {}
                Received::Report(Report::Stopped) => {
                    worker.link.has_stopped = true;
                    self.setup_lock = None;
                    return true;
                }
                Received::Report(report) => {
                    for event in events_after_stop(self.journal.state(), report, now()) {
                        self.journal.push(&event);
                    }
                }
                Received::End => break,
            }
        }
        // A worker that has been sent SIGSTOP would be awaited in vain. Removing a container ends its worker anyway.
        if !worker.link.has_ended()
            && self.services.placement.isolation() != Isolation::Container
            && let Err(error) = self.services.placement.clear(&self.services.workspaces.folder_of(&self.attempt)).await
        {
            warn!("cannot end the run's worker: {error:#}");
        }
        false
    }

    /// The error tells how the worker ended, if not well.
    pub(super) async fn destroy_worker(&mut self) -> anyhow::Result<()> {
        self.live_workspace = None;
        self.cache = None;
        self.setup_plan = None;
        self.make_spares();
        self.cancel_mirror_fetch().await;
        let Some(worker) = self.worker.take() else { return Ok(()) };
        let destroyed = worker.destroy().await;
        self.setup_lock = None;
        destroyed
    }
}

fn unavailable(error: anyhow::Error) -> Failure {
    Reason::RuntimeUnavailable.because(format!("{error:#}"))
}
