//! Gets a worker ready: setup, checkout or restore, install and startup, within their time limits.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use humantime::format_duration;
use zeroshot_graph::Binding;
use zeroshot_protocol::event::{Event, Failure, Level, Reason, Stage};
use zeroshot_protocol::link::{CacheKind, CacheUse, Command, MirrorPack, Step, StepError};
use zeroshot_protocol::project::Install;
use zeroshot_protocol::state::RunState;

use super::{LISTEN, Machine, Next, Transition, elapsed, fail};

#[derive(Clone, Copy)]
pub struct TimeLimits {
    pub hook: Duration,
    pub preparation: Duration,
}

/// A part of the preparation that control does, since it concerns what runs share.
#[derive(Clone, Debug, PartialEq)]
pub enum ControlStep {
    LockSetup,
    UnlockSetup,
    /// With `--cache-setups`.
    StoreSetupImage,
    AwaitMirrorFetch {
        budget: Duration,
    },
    ReleaseMirror,
    /// Finds the cache entry for the hook that comes next.
    OpenCache {
        kind: CacheKind,
        install: Option<Install>,
    },
    /// Stores what that hook has made.
    CloseCache,
    /// Waits until the startup may begin.
    ClaimPorts,
    /// Finds out whether a startup that ran at the same time has taken a port.
    CheckPorts,
}

enum Item {
    Control(ControlStep),
    Worker(Step),
    Record(Event),
    /// Stands for the steps that follow the source, which are known only once the project file has been read.
    AfterSource,
    Fail(Failure),
}

#[derive(Default)]
pub struct Preparation {
    plan: VecDeque<Item>,
    /// A worker that has been taken over may be in the middle of a step, so it gets no mirror pack and no cache.
    is_rejoined: bool,
    /// For the next step.
    pub cache: CacheUse,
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
            None => self.plan_first_preparation(state, false),
        }
    }

    /// The worker answers again for a step that it has done, so the plan starts at the last one that was recorded.
    pub(super) fn plan_for_rejoined_worker(&mut self, state: &RunState) {
        if !state.graph_started {
            self.plan_first_preparation(state, true);
        }
    }

    /// For a run that has been suspended, before its next agent, check or delivery.
    pub(super) fn plan_hooks(&mut self, state: &RunState) {
        self.preparation = Preparation::default();
        let mut plan = self.items_for(self.setup_step(), state);
        plan.extend([Item::AfterSource, Item::Worker(self.find_agents()), Item::Record(Event::EnvironmentPrepared)]);
        self.preparation.plan = plan.into();
    }

    fn plan_first_preparation(&mut self, state: &RunState, is_rejoined: bool) {
        self.preparation = Preparation { is_rejoined, ..Preparation::default() };
        let source = self.config.base_layer.clone().map_or(Step::Checkout, |layer| Step::Restore { layer });
        let mut plan = self.items_for(self.setup_step().into_iter().chain([source]), state);
        plan.extend([Item::AfterSource, Item::Worker(self.find_agents()), Item::Record(Event::GraphStarted)]);
        self.preparation.plan = plan.into();
    }

    fn setup_step(&self) -> Option<Step> {
        self.config.submission.environment.setup.is_some().then_some(Step::Setup)
    }

    fn items_after_source(&self, state: &RunState) -> Vec<Item> {
        let environment = &self.config.submission.environment;
        let steps = [
            self.progress.project().install.map(|install| Step::Install { script: install.run }),
            (!environment.context_repositories.is_empty()).then_some(Step::Context),
            environment.startup.is_some().then_some(Step::Startup),
        ];
        self.items_for(steps.into_iter().flatten(), state)
    }

    /// The steps, each with what control does around it.
    fn items_for(&self, steps: impl IntoIterator<Item = Step>, state: &RunState) -> Vec<Item> {
        let is_rejoined = self.preparation.is_rejoined;
        let mut items = Vec::new();
        for step in steps.into_iter().filter(|step| !is_rejoined || step.stage() >= state.stage) {
            // A stage is recorded once its step has its turn.
            let (turn, end_of_turn) = match step {
                Step::Setup => (Some(ControlStep::LockSetup), Some(ControlStep::UnlockSetup)),
                Step::Startup => (Some(ControlStep::ClaimPorts), Some(ControlStep::CheckPorts)),
                _ => (None, None),
            };
            let (before, after) = match step {
                _ if is_rejoined => None,
                Step::Checkout if self.needs_mirror_fetch(state) => {
                    let budget = self.config.time_limits.preparation;
                    Some((ControlStep::AwaitMirrorFetch { budget }, ControlStep::ReleaseMirror))
                }
                _ => self.cache_opening(&step).map(|opening| (opening, ControlStep::CloseCache)),
            }
            .unzip();
            let started = step.stage().filter(|_| !state.graph_started).map(Event::StageStarted);
            items.extend(turn.map(Item::Control));
            items.extend(started.map(Item::Record));
            items.extend(before.map(Item::Control));
            let image = matches!(step, Step::Setup).then_some(ControlStep::StoreSetupImage);
            items.push(Item::Worker(step));
            items.extend([end_of_turn, image, after].into_iter().flatten().map(Item::Control));
        }
        items
    }

    fn cache_opening(&self, step: &Step) -> Option<ControlStep> {
        let kind = step.cache_kind().filter(|_| self.config.uses_caches)?;
        match (kind, self.progress.project().install) {
            // The install's entry has the downloads of their common home.
            (CacheKind::Startup, Some(_)) => None,
            (CacheKind::Install, install) => Some(ControlStep::OpenCache { kind, install }),
            _ => Some(ControlStep::OpenCache { kind, install: None }),
        }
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
                Item::AfterSource => {
                    for item in self.items_after_source(&transition.state).into_iter().rev() {
                        self.preparation.plan.push_front(item);
                    }
                }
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
            Step::Install { .. } => ("The install", Reason::InstallFailed),
            Step::Context => ("The checkout of the context", Reason::CheckoutUnavailable),
            Step::Restore { .. } => ("The restore", Reason::RuntimeUnavailable),
            Step::Startup => ("Environment startup", Reason::StartupFailed),
            Step::FindAgents(_) => ("The search for the agents", Reason::RuntimeUnavailable),
        };
        let (budget, limit) = if matches!(step, Step::Setup | Step::Install { .. } | Step::Startup) && hook <= time_left
        {
            (hook, format!("its {} (--hook-timeout)", format_duration(hook)))
        } else {
            (
                time_left,
                format!("the {} that all preparation has (--preparation-timeout)", format_duration(preparation)),
            )
        };
        self.preparation.running = Some(RunningStep { stage: step.stage(), name, reason, limit });
        self.preparation.began_at = Some(transition.now);
        let cache = std::mem::take(&mut self.preparation.cache);
        transition.commands.push(Command::Prepare { step, budget, cache });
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
        let runs_in_workspace = matches!(stage, Some(Stage::Install | Stage::Startup));
        let failure = match outcome.err()? {
            StepError::Failed { cause } if runs_in_workspace && is_restored => {
                step.reason.because(cause + ". It ran on the restored workspace, which has what it made the last time")
            }
            StepError::Failed { cause } => step.reason.because(cause),
            // The hook is not at fault, and may succeed with more memory, so the run can be resumed.
            StepError::OutOfMemory { cause } => Reason::RuntimeLost.because(cause),
            StepError::OutOfTime { last_lines } => Reason::PreparationTimeout
                .because(format!("{} did not finish within {}{last_lines}", step.name, step.limit)),
        };
        // The files that made the script fail, such as a lock file with a conflict, are what the agent is to repair.
        if (stage == Some(Stage::Install) && is_restored) || (runs_in_workspace && transition.state.graph_started) {
            transition.log(Level::Warn, format!("{}. The agent starts all the same", failure.cause));
            return None;
        }
        if stage != Some(Stage::Startup) {
            return Some(fail(failure));
        }
        // The startup may have failed because another run has its port, and is then tried again.
        self.preparation.plan = [Item::Control(ControlStep::CheckPorts), Item::Fail(failure)].into();
        None
    }
}
