//! Gets a worker ready: setup, checkout or restore, and startup, within their time limits.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use humantime::format_duration;
use zeroshot_graph::Binding;
use zeroshot_protocol::event::{Event, Failure, Level, Reason, Stage};
use zeroshot_protocol::link::{Command, MirrorPack, Step, StepError};
use zeroshot_protocol::state::RunState;

use super::{LISTEN, Machine, Next, Transition, elapsed, fail};

#[derive(Clone, Copy)]
pub struct TimeLimits {
    pub hook: Duration,
    pub preparation: Duration,
}

/// A part of the preparation that control does, since it concerns what runs share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ControlStep {
    LockSetup,
    UnlockSetup,
    AwaitMirrorFetch {
        budget: Duration,
    },
    ReleaseMirror,
    /// Waits until the startup may begin.
    ClaimPorts,
    /// Finds out whether a startup that ran at the same time has taken a port.
    CheckPorts,
}

enum Item {
    Control(ControlStep),
    Worker(Step),
    Record(Event),
    Fail(Failure),
}

#[derive(Default)]
pub struct Preparation {
    plan: VecDeque<Item>,
    /// The step that the worker is doing.
    running: Option<RunningStep>,
    /// How much of the budget for the whole preparation is used up.
    spent: Duration,
    /// When the running step or the wait for the mirror began. Waits for other runs are not counted.
    began_at: Option<i64>,
}

struct RunningStep {
    stage: Option<Stage>,
    name: &'static str,
    reason: Reason,
    /// Its time limit, in words.
    limit: String,
}

impl Preparation {
    pub fn use_mirror_pack(&mut self, pack: Option<MirrorPack>) {
        if let Some(pack) = pack
            && let Some(Item::Worker(checkout)) = self.plan.front_mut()
        {
            *checkout = Step::CheckoutFrom(pack);
        }
    }
}

impl Machine {
    /// Whether a new worker will check out from the mirror, whose fetch can go on while it starts and runs setup.
    pub fn needs_mirror_fetch(&self, state: &RunState) -> bool {
        self.config.uses_mirror && self.config.base_layer.is_none() && !state.graph_started
    }

    pub(super) fn plan_for_new_worker(&mut self, state: &RunState) {
        match state.checkpoint.as_ref().filter(|_| state.is_suspended) {
            Some(checkpoint) => {
                let restore = Step::Restore { layer: checkpoint.layer.clone() };
                self.preparation.plan = [Item::Worker(restore), Item::Record(Event::WorkspaceRestored)].into();
            }
            None => self.plan_first_preparation(None, self.config.uses_mirror),
        }
    }

    /// The worker answers again for a step that it has done, so the plan starts at the last one that was recorded.
    pub(super) fn plan_for_rejoined_worker(&mut self, state: &RunState) {
        if !state.graph_started {
            self.plan_first_preparation(state.stage, false);
        }
    }

    /// For a run that has been suspended, before its next agent, check or delivery.
    pub(super) fn plan_hooks(&mut self) {
        let mut plan = VecDeque::new();
        for step in self.steps_with(None) {
            plan.extend(with_control_steps(step, None));
        }
        plan.extend([Item::Worker(self.find_agents()), Item::Record(Event::EnvironmentPrepared)]);
        self.preparation = Preparation { plan, ..Preparation::default() };
    }

    fn plan_first_preparation(&mut self, reached: Option<Stage>, uses_mirror: bool) {
        let source = self.config.base_layer.clone().map_or(Step::Checkout, |layer| Step::Restore { layer });
        let mut plan = VecDeque::new();
        for step in self.steps_with(Some(source)).filter(|step| step.stage() >= reached) {
            let started = step.stage().map(Event::StageStarted);
            if uses_mirror && matches!(step, Step::Checkout) {
                let budget = self.config.time_limits.preparation;
                plan.extend(started.map(Item::Record));
                plan.push_back(Item::Control(ControlStep::AwaitMirrorFetch { budget }));
                plan.extend([Item::Worker(step), Item::Control(ControlStep::ReleaseMirror)]);
            } else {
                plan.extend(with_control_steps(step, started));
            }
        }
        plan.extend([Item::Worker(self.find_agents()), Item::Record(Event::GraphStarted)]);
        self.preparation = Preparation { plan, ..Preparation::default() };
    }

    fn steps_with(&self, source: Option<Step>) -> impl Iterator<Item = Step> + use<> {
        let environment = &self.config.submission.environment;
        let steps = [
            environment.setup.is_some().then_some(Step::Setup),
            source,
            (!environment.context_repositories.is_empty()).then_some(Step::Context),
            environment.startup.is_some().then_some(Step::Startup),
        ];
        steps.into_iter().flatten()
    }

    /// This step comes last, since either hook may have installed the agents.
    fn find_agents(&self) -> Step {
        let plan = &self.config.submission.runtime;
        let mut harnesses = BTreeSet::new();
        for binding in plan.nodes.values() {
            if let Binding::Agent(agent) = binding {
                harnesses.insert(plan.lane_of(agent).harness.clone());
            }
        }
        Step::FindAgents(Vec::from_iter(harnesses))
    }

    /// `None` once the plan is done.
    pub(super) fn advance_preparation(&mut self, transition: &mut Transition) -> Option<Next> {
        if self.preparation.running.is_some() {
            return Some(LISTEN);
        }
        if let Some(began_at) = self.preparation.began_at.take() {
            self.preparation.spent += elapsed(began_at, transition.now);
        }
        let time_left = self.config.time_limits.preparation.saturating_sub(self.preparation.spent);
        loop {
            match self.preparation.plan.pop_front()? {
                // A run that is prepared again, or taken over, has recorded the stage before.
                Item::Record(Event::StageStarted(stage)) if Some(stage) <= transition.state.stage => {}
                Item::Record(event) => transition.record(event),
                Item::Fail(failure) => return Some(fail(failure)),
                Item::Control(ControlStep::AwaitMirrorFetch { .. }) => {
                    self.preparation.began_at = Some(transition.now);
                    return Some(Next::Prepare(ControlStep::AwaitMirrorFetch { budget: time_left }));
                }
                Item::Control(step) => return Some(Next::Prepare(step)),
                Item::Worker(step) => {
                    self.begin_step(transition, step, time_left);
                    return Some(LISTEN);
                }
            }
        }
    }

    fn begin_step(&mut self, transition: &mut Transition, step: Step, time_left: Duration) {
        let TimeLimits { hook, preparation } = self.config.time_limits;
        let (name, reason) = match step {
            Step::Setup => ("Environment setup", Reason::SetupFailed),
            Step::Checkout | Step::CheckoutFrom(_) => ("The checkout", Reason::CheckoutUnavailable),
            Step::Context => ("The checkout of the context", Reason::CheckoutUnavailable),
            Step::Restore { .. } => ("The restore", Reason::RuntimeUnavailable),
            Step::Startup => ("Environment startup", Reason::StartupFailed),
            Step::FindAgents(_) => ("The search for the agents", Reason::RuntimeUnavailable),
        };
        let (budget, limit) = if matches!(step, Step::Setup | Step::Startup) && hook <= time_left {
            (hook, format!("its {} (--hook-timeout)", format_duration(hook)))
        } else {
            (
                time_left,
                format!("the {} that all preparation has (--preparation-timeout)", format_duration(preparation)),
            )
        };
        self.preparation.running = Some(RunningStep { stage: step.stage(), name, reason, limit });
        self.preparation.began_at = Some(transition.now);
        transition.commands.push(Command::Prepare { step, budget });
    }

    pub(super) fn on_prepared(
        &mut self,
        transition: &mut Transition,
        stage: Option<Stage>,
        outcome: Result<(), StepError>,
    ) -> Option<Next> {
        // After a takeover, the worker may answer twice for one step.
        let step = self.preparation.running.take_if(|step| step.stage == stage)?;
        let is_restored = self.config.base_layer.is_some() || transition.state.graph_started;
        let failure = match outcome.err()? {
            StepError::Failed { cause } if stage == Some(Stage::Startup) && is_restored => {
                step.reason.because(cause + ". It ran on the restored workspace, which has what it made the last time")
            }
            StepError::Failed { cause } => step.reason.because(cause),
            // The hook is not at fault, and may succeed with more memory, so the run can be resumed.
            StepError::OutOfMemory { cause } => Reason::RuntimeLost.because(cause),
            StepError::OutOfTime { last_lines } => Reason::PreparationTimeout
                .because(format!("{} did not finish within {}{last_lines}", step.name, step.limit)),
        };
        if stage != Some(Stage::Startup) {
            return Some(fail(failure));
        }
        // The files that made the startup fail, such as a lock file with a conflict, are what the agent is to repair.
        if transition.state.graph_started {
            transition.log(Level::Warn, format!("{}. The agent starts all the same", failure.cause));
            return None;
        }
        // The startup may have failed because another run has its port, and is then tried again.
        self.preparation.plan = [Item::Control(ControlStep::CheckPorts), Item::Fail(failure)].into();
        None
    }
}

/// `started` is recorded once the step has its turn.
fn with_control_steps(step: Step, started: Option<Event>) -> impl Iterator<Item = Item> {
    let (before, after) = match step {
        Step::Setup => (Some(ControlStep::LockSetup), Some(ControlStep::UnlockSetup)),
        Step::Startup => (Some(ControlStep::ClaimPorts), Some(ControlStep::CheckPorts)),
        _ => (None, None),
    };
    [before.map(Item::Control), started.map(Item::Record), Some(Item::Worker(step)), after.map(Item::Control)]
        .into_iter()
        .flatten()
}
