//! Setup, checkout or restore, and startup, within their budgets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use humantime::format_duration;
use zeroshot_graph::Binding;
use zeroshot_protocol::event::{Event, Failure, Level, Reason, Stage};
use zeroshot_protocol::link::{Command, Report, RunSpec, Step, StepError};
use zeroshot_worker::host::within;

use super::{Supervisor, Ticket, saving};
use crate::runs::ports::{Registration, Wait};

pub struct Budgets {
    pub hook: Duration,
    pub preparation: Duration,
}

pub enum Prepared {
    Ready,
    /// Startup may have met another run's service in place of its own, as this says.
    PortTaken(String),
}

impl Supervisor {
    /// A run that was taken over goes on with the stage that it had `reached`, and has no secrets for a mirror.
    pub(super) async fn prepare(
        &mut self,
        mut for_mirror: Option<RunSpec>,
        reached: Option<Stage>,
    ) -> Result<Prepared, Failure> {
        let environment = &self.submission.environment;
        let steps = [
            environment.setup.as_ref().map(|_| Step::Setup),
            Some(self.attempt.base_layer.clone().map_or(Step::Checkout, |layer| Step::Restore { layer })),
            environment.context_repositories.first().map(|_| Step::Context),
            environment.startup.as_ref().map(|_| Step::Startup),
        ];
        let mut left = self.services.budgets.preparation;
        for step in steps.into_iter().flatten().filter(|step| step.stage() >= reached) {
            if let (Step::Setup, Some(line)) = (&step, &self.services.setup_turn) {
                let turn = Ticket::take(line);
                self.setup_turn = Some(self.wait_for(turn, "Waiting for another run's setup to finish").await?);
            }
            match for_mirror.take_if(|_| matches!(step, Step::Checkout)) {
                Some(spec) => self.check_out_through_mirror(spec, &mut left).await?,
                None if matches!(step, Step::Startup) => {
                    if let Prepared::PortTaken(reason) = self.start_up(&mut left).await? {
                        return Ok(Prepared::PortTaken(reason));
                    }
                }
                None => self.take_step(step, &mut left).await?,
            }
            self.setup_turn = None;
        }
        // Only now, since either hook may have installed them.
        let plan = &self.submission.runtime;
        let harnesses = plan.nodes.values().filter_map(|binding| match binding {
            Binding::Agent(agent) => Some(plan.lane_of(agent).harness.clone()),
            _ => None,
        });
        self.take_step(Step::FindAgents(Vec::from_iter(BTreeSet::from_iter(harnesses))), &mut left).await?;
        Ok(Prepared::Ready)
    }

    /// The run holds no slot meanwhile, or one project's runs could take them all.
    pub(super) async fn wait_for_ports(&mut self) -> Result<(), Failure> {
        let (mut announced, mut slots) = (None, None);
        while let Some(ports) = &self.ports
            && let Some(what) = ports.long_wait().await
        {
            if let Some(Ticket::Called(slot)) = self.slot.take() {
                slots = Some(slot.semaphore().clone());
            }
            self.pause_for_ports(what, &mut announced).await?;
        }
        match slots {
            Some(slots) => self.wait_to_start(Ticket::take(&slots)).await,
            None => Ok(()),
        }
    }

    async fn pause_for_ports(&mut self, what: String, announced: &mut Option<String>) -> Result<(), Failure> {
        if announced.as_ref() != Some(&what) {
            let notice = format!("Waiting for {what}: runs share this machine's network");
            self.journal.push(&Event::log(Level::Info, notice));
            self.journal.commit().await;
        }
        *announced = Some(what);
        self.handle.stop.unless_stopped(Registration::pause()).await
    }

    async fn start_up(&mut self, left: &mut Duration) -> Result<Prepared, Failure> {
        let mut announced = None;
        while let Some(ports) = &self.ports
            && let Err(wait) = ports.try_to_start().await
        {
            match wait {
                Wait::Long(what) => return Ok(Prepared::PortTaken(format!("Startup must wait for {what}"))),
                Wait::Short(what) => self.pause_for_ports(what, &mut announced).await?,
            }
        }
        let outcome = self.take_step(Step::Startup, left).await;
        // A startup that has failed may have done so on the neighbour's port.
        if let Some(ports) = &self.ports
            && let Err(reason) = self.handle.stop.unless_stopped(ports.finish_start()).await?
        {
            return Ok(Prepared::PortTaken(reason));
        }
        outcome.map(|()| Prepared::Ready)
    }

    async fn check_out_through_mirror(&mut self, spec: RunSpec, left: &mut Duration) -> Result<(), Failure> {
        self.journal.push(&Event::StageStarted(Stage::Checkout));
        let (services, stop, began) = (self.services.clone(), self.handle.stop.token().child_token(), Instant::now());
        let lending = services.mirrors.pack_for(saving::order(&self.attempt, None, &services), spec, &stop);
        let ((lent, _), ()) = tokio::join!(within(*left, &stop, lending), self.command(Vec::new()));
        *left = left.saturating_sub(began.elapsed());

        let seed = lent.as_ref().ok().and_then(Option::as_ref).map(|lent| lent.seed.clone());
        self.worker.iter().zip(seed.clone()).for_each(|(worker, seed)| drop(worker.link.seed.set(seed)));
        self.take_step(seed.map_or(Step::Checkout, Step::CheckoutFrom), left).await?;
        if let Err(error) = lent {
            self.journal.push(&Event::log(Level::Debug, format!("The mirror was of no use: {error:#}")));
            if let Err(error) = services.mirrors.drop_if_at_fault(&self.submission.source, &error, began).await {
                tracing::warn!("cannot remove a mirror: {error:#}");
            }
        }
        Ok(())
    }

    async fn take_step(&mut self, step: Step, left: &mut Duration) -> Result<(), Failure> {
        let Budgets { hook, preparation } = self.services.budgets;
        let (name, reason, own_limit) = match step {
            Step::Setup => ("Environment setup", Reason::SetupFailed, Some(hook)),
            Step::Checkout | Step::CheckoutFrom(_) => ("The checkout", Reason::CheckoutUnavailable, None),
            Step::Context => ("The checkout of the context", Reason::CheckoutUnavailable, None),
            Step::Restore { .. } => ("The restore", Reason::RuntimeUnavailable, None),
            Step::Startup => ("Environment startup", Reason::StartupFailed, Some(hook)),
            Step::FindAgents(_) => ("The search for the agents", Reason::RuntimeUnavailable, None),
        };
        let stage = step.stage();
        if let Some(stage) = stage.filter(|_| stage > self.journal.state().stage) {
            self.journal.push(&Event::StageStarted(stage));
        }
        let (budget, limit) = match own_limit.filter(|limit| limit <= left) {
            Some(limit) => (limit, format!("its {} (--hook-timeout)", format_duration(limit))),
            None => (
                *left,
                format!("the {} that all preparation has (--preparation-timeout)", format_duration(preparation)),
            ),
        };
        self.command(vec![Command::Prepare { step, budget }]).await;
        let began = Instant::now();
        let outcome = loop {
            match self.next_report().await? {
                Report::Prepared { stage: of, outcome } if of == stage => break outcome,
                _ => {}
            }
        };
        *left = left.saturating_sub(began.elapsed());
        outcome.map_err(|error| match error {
            StepError::Failed { cause } if reason == Reason::StartupFailed && self.attempt.base_layer.is_some() => {
                reason.because(cause + ". It ran on the restored workspace, which has what it made the last time")
            }
            StepError::Failed { cause } => reason.because(cause),
            // The hook is not at fault, and may well do with more, so the run can be resumed.
            StepError::OutOfMemory { cause } => Reason::RuntimeLost.because(cause),
            StepError::OutOfTime { last_lines } => {
                Reason::PreparationTimeout.because(format!("{name} did not finish within {limit}{last_lines}"))
            }
        })
    }
}
