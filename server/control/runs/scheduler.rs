//! Takes runs from the ledger and starts their drivers: queued runs as slots come free, and waiting runs when they
//! are due. It is the only queue.

use std::collections::HashMap;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tracing::{Instrument, error, info, info_span, warn};
use zeroshot_protocol::model_wait::Obstacle;

use super::Runs;
use super::driver::{self, Exit};
use super::rate_limit::{Rate, RateLimiter};
use super::registry::{DriverState, RunHandle};
use super::slots::Slot;
use super::stop::Stop;
use crate::placement::Isolation;
use crate::store::{Phase, now};

/// How long a start waits for unfinished runs to be taken over or ended before it serves.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(8);
const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(5);
/// Each look at a waiting run loads it. This bounds the processor time for that, however many tokens there are.
const WAKE_RATE: Rate = Rate { per_hour: 2 * 3600, burst: 200 };

impl Runs {
    /// Goes on with the runs that an earlier server left unfinished, and then with those that come.
    pub async fn start_scheduler(self: &Arc<Self>) -> anyhow::Result<()> {
        self.enqueue_webhook(None).await;
        if self.webhook.is_some() {
            let runs = self.clone();
            tokio::spawn(async move {
                if let Some(webhook) = &runs.webhook {
                    webhook.keep_posting().await;
                }
            });
        }
        let recovering = self.recover().await?;
        tokio::spawn(self.services.closing.clone().run_until_cancelled_owned(self.clone().serve_queue()));
        tokio::spawn(self.services.closing.clone().run_until_cancelled_owned(self.clone().serve_timers()));
        let recovered = recovering.iter().map(|run| run.wait_for(|state| state != DriverState::Working));
        // Those that take longer go on while the server serves.
        let _ = timeout(RECOVERY_TIMEOUT, join_all(recovered)).await;
        Ok(())
    }

    /// Returns the runs that were at work, whose drivers it has started.
    async fn recover(self: &Arc<Self>) -> anyhow::Result<Vec<Arc<RunHandle>>> {
        let inboxes =
            HashMap::<_, _>::from_iter(self.ledger.inboxes().await?.into_iter().map(|inbox| (inbox.run, inbox)));
        let mut unfinished = Vec::new();
        for run in self.ledger.unfinished_runs().await? {
            let handle = self.registry.add(RunHandle::new(run.attempt.id(), Stop::new(&self.shutdown), run.head, true));
            if let Some(inbox) = inboxes.get(&handle.id) {
                handle.has_mail.send_replace(inbox.interventions > run.state.interventions);
                if inbox.has_stop {
                    handle.stop.force();
                }
            }
            // The operator may have raised the budgets.
            if run.state.model_waits.iter().any(|wait| matches!(wait.obstacle, Obstacle::UserBudget(_))) {
                handle.has_mail.send_replace(true);
            }
            unfinished.push((handle, Phase::of(&run.state)));
        }
        let ids = Vec::from_iter(unfinished.iter().map(|(handle, _)| handle.id));
        self.services.secrets.erase_all_but(&ids).await?;

        let mut recovering = Vec::new();
        for (handle, phase) in unfinished {
            if phase == Phase::Active {
                // If the server now has fewer slots than runs at work, these go on all the same.
                self.spawn_driver(handle.clone(), self.services.slots.try_acquire());
                recovering.push(handle);
            } else {
                self.return_to_scheduler(&handle);
            }
        }
        Ok(recovering)
    }

    async fn serve_queue(self: Arc<Self>) {
        loop {
            if let Err(error) = self.start_next_in_queue().await {
                warn!("cannot read the queue: {error:#}");
                sleep(PAUSE_AFTER_FAULT).await;
            }
        }
    }

    async fn start_next_in_queue(self: &Arc<Self>) -> anyhow::Result<()> {
        let Some(first) = self.first_in_queue().await? else {
            self.queue_changed.notified().await;
            return Ok(());
        };
        let (first, slot) = match self.services.slots.try_acquire() {
            Some(slot) => (first, slot),
            None => {
                // The run may be stopped meanwhile, and a run that has been woken may come before it.
                drop(first);
                let slot = self.services.slots.acquire().await;
                let Some(first) = self.first_in_queue().await? else { return Ok(()) };
                (first, slot)
            }
        };
        if first.claim() {
            self.spawn_driver(first, Some(slot));
        }
        Ok(())
    }

    /// A run stays queued in the ledger for a moment after its driver has started.
    async fn first_in_queue(&self) -> anyhow::Result<Option<Arc<RunHandle>>> {
        let queued = self.ledger.queued_runs(self.registry.claimed().len() + 1).await?;
        Ok(queued.into_iter().filter_map(|id| self.registry.get(id)).find(|run| !run.is_claimed()))
    }

    async fn serve_timers(self: Arc<Self>) {
        let mut limiter = RateLimiter::new(WAKE_RATE);
        loop {
            if let Err(error) = self.wake_next(&mut limiter).await {
                warn!("cannot read the waiting runs: {error:#}");
                sleep(PAUSE_AFTER_FAULT).await;
            }
        }
    }

    async fn wake_next(self: &Arc<Self>, limiter: &mut RateLimiter) -> anyhow::Result<()> {
        let waiting = self.ledger.waiting_runs(self.registry.claimed().len() + 1).await?;
        let mut handles = waiting.into_iter().filter_map(|(id, wake_at)| Some((self.registry.get(id)?, wake_at)));
        let Some((run, wake_at)) = handles.find(|(run, _)| !run.is_claimed()) else {
            self.timers_changed.notified().await;
            return Ok(());
        };
        if wake_at > now() {
            // The followers of a run that is stopped meanwhile wait for the last handle to go.
            drop(run);
            let _ = timeout(time_until(wake_at), self.timers_changed.notified()).await;
            return Ok(());
        }
        sleep(time_until(limiter.reserve(1, now()))).await;
        if run.claim() {
            self.spawn_driver(run, None);
        }
        Ok(())
    }

    /// The caller has claimed the run.
    pub(super) fn spawn_driver(self: &Arc<Self>, run: Arc<RunHandle>, slot: Option<Slot>) {
        let runs = self.clone();
        let span = info_span!("run", id = %run.id);
        let driving = async move {
            let driver = driver::drive(runs.ledger.clone(), runs.services.clone(), run.clone(), slot);
            match AssertUnwindSafe(driver).catch_unwind().await {
                Ok(Exit::Finished) => runs.after_finish(run).await,
                Ok(Exit::Unfinished) => runs.return_to_scheduler(&run),
                Err(_) => {
                    error!("the run's driver hit a fault of the server's own; a force-stop ends the run");
                    sleep(PAUSE_AFTER_FAULT).await;
                    runs.return_to_scheduler(&run);
                }
            }
        };
        tokio::spawn(driving.instrument(span));
    }

    /// Hands a claimed run to the scheduler.
    pub(super) fn return_to_scheduler(self: &Arc<Self>, run: &Arc<RunHandle>) {
        run.driver.send_replace(DriverState::Absent);
        // What came while the run was claimed has started no driver.
        self.attend_to(run);
        self.queue_changed.notify_one();
        self.timers_changed.notify_one();
    }

    /// Starts a driver for a run that has none, if a force-stop or an intervention awaits it. A server that is stopping
    /// leaves interventions to the next.
    pub(super) fn attend_to(self: &Arc<Self>, run: &Arc<RunHandle>) {
        let has_mail = *run.has_mail.borrow() && !self.services.closing.is_cancelled();
        if (run.stop.is_forced() || has_mail) && run.claim() {
            self.spawn_driver(run.clone(), None);
        }
    }

    async fn after_finish(&self, handle: Arc<RunHandle>) {
        let id = handle.id;
        self.services.secrets.erase(id).await;
        self.registry.remove(&handle);
        // This ends the streams of the run's followers.
        drop(handle);
        // The scheduler may have read this run in the place of one that is ready.
        self.queue_changed.notify_one();
        self.timers_changed.notify_one();

        let run = match self.ledger.run(id).await {
            Ok(Some(run)) => run,
            Ok(None) => return,
            Err(error) => return warn!("cannot read the finished run: {error:#}"),
        };
        if let Err(error) = self.metrics.count(&run, &self.ledger).await {
            warn!("the run is missing from the metrics: {error:#}");
        }
        if (run.state.stop_requested || run.state.is_suspended)
            && let Err(error) = self.services.workspaces.finish_saving(run).await
        {
            warn!("cannot finish saving the stopped run: {error}");
        }
    }

    /// Takes and starts no more runs, and returns when those at work have finished or are suspended.
    pub async fn drain(&self) {
        self.services.closing.cancel();
        self.wait_for_drivers(|state| matches!(state, DriverState::Absent | DriverState::Finished)).await;
    }

    /// Ends or suspends every run whose worker would not outlive the server, and returns when that is recorded.
    pub async fn shut_down(&self) {
        if self.services.placement.isolation() == Isolation::Container {
            self.services.closing.cancel();
            self.wait_for_drivers(|state| state != DriverState::Working).await;
            if !self.registry.claimed().is_empty() {
                info!("runs that are at work go on in their containers, until the next server takes them over");
            }
        } else {
            self.shutdown.cancel();
            self.drain().await;
        }
        self.services.placement.close().await;
    }

    /// A force-stop can start another driver meanwhile.
    async fn wait_for_drivers(&self, condition: impl Fn(DriverState) -> bool + Copy) {
        while let Some(run) = self.registry.claimed().into_iter().find(|run| !condition(*run.driver.borrow())) {
            run.wait_for(condition).await;
        }
    }
}

/// `time` is in Unix milliseconds.
pub(super) fn time_until(time: i64) -> Duration {
    Duration::from_millis(u64::try_from(time.saturating_sub(now())).unwrap_or(0))
}
