//! Setup, checkout or restore, and startup, within their budgets.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use humantime::format_duration;
use zeroshot_graph::Binding;
use zeroshot_protocol::event::{Event, Failure, Reason, Stage};
use zeroshot_protocol::link::{Command, Report, Step, StepError};

use super::{Supervisor, Ticket};

pub struct Budgets {
    pub hook: Duration,
    pub preparation: Duration,
}

impl Supervisor {
    pub(super) async fn prepare(&mut self) -> Result<(), Failure> {
        let mut left = self.facilities.budgets.preparation;
        if self.submission.environment.setup.is_some() {
            let turn = Ticket::take(&self.facilities.setup_turn);
            self.setup_turn = Some(self.wait_for(turn, "Waiting for another run's setup to finish").await?);
            self.take_step(Step::Setup, &mut left).await?;
            self.setup_turn = None;
        }
        let files = self.attempt.base_layer.clone().map_or(Step::Checkout, |layer| Step::Restore { layer });
        self.take_step(files, &mut left).await?;
        if self.submission.environment.startup.is_some() {
            self.take_step(Step::Startup, &mut left).await?;
        }
        // Only now, since either hook may have installed them.
        let plan = &self.submission.runtime;
        let harnesses = plan.nodes.values().filter_map(|binding| match binding {
            Binding::Agent(agent) => Some(plan.lane_of(agent).harness),
            _ => None,
        });
        self.take_step(Step::FindAgents(Vec::from_iter(BTreeSet::from_iter(harnesses))), &mut left).await
    }

    async fn take_step(&mut self, step: Step, left: &mut Duration) -> Result<(), Failure> {
        let Budgets { hook, preparation } = self.facilities.budgets;
        let (name, stage, reason, own_limit) = match step {
            Step::Setup => ("Environment setup", Some(Stage::Setup), Reason::SetupFailed, Some(hook)),
            Step::Checkout => ("The checkout", Some(Stage::Checkout), Reason::CheckoutUnavailable, None),
            Step::Restore { .. } => ("The restore", Some(Stage::Restore), Reason::RuntimeUnavailable, None),
            Step::Startup => ("Environment startup", Some(Stage::Startup), Reason::StartupFailed, Some(hook)),
            Step::FindAgents(_) => ("The search for the agents", None, Reason::RuntimeUnavailable, None),
        };
        if let Some(stage) = stage {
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
            if let Report::Prepared(outcome) = self.next_report().await? {
                break outcome;
            }
        };
        *left = left.saturating_sub(began.elapsed());
        outcome.map_err(|error| match error {
            StepError::Failed { cause } if reason == Reason::StartupFailed && self.attempt.base_layer.is_some() => {
                reason.because(cause + ". It ran on the restored workspace, which has what it made the last time")
            }
            StepError::Failed { cause } => reason.because(cause),
            StepError::OutOfTime { last_lines } => {
                Reason::PreparationTimeout.because(format!("{name} did not finish within {limit}{last_lines}"))
            }
        })
    }
}
