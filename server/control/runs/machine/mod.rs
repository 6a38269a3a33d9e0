//! Decides what a run does next. It has no I/O and no clock: an [`Input`] goes in, and an [`Output`] comes out.
//!
//! Whatever it must not forget is in the run's events, so a machine can be dropped and built again from the ledger.

mod checks;
mod commands;
mod delivery;
mod failure_summary;
mod graph;
mod holds;
mod interventions;
mod model_waits;
mod preparation;
mod progress;
mod rules;
#[cfg(test)]
mod tests;
mod waiting;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use zeroshot_graph::{Binding, CancelReason, Name};
use zeroshot_protocol::event::{Event, Failure, Level, Reason, RunResult};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::Intervention;
use zeroshot_protocol::link::{CacheUse, Command, MirrorPack, Report};
use zeroshot_protocol::project::{self, ProjectFile};
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::submission::Submission;
use zeroshot_protocol::wait::PullWatch;

pub use self::checks::Evidence;
pub use self::delivery::check_token;
pub use self::failure_summary::diagnostic_message;
pub use self::graph::events_after_stop;
pub use self::model_waits::{UserLimit, ceiling};
use self::preparation::Preparation;
pub use self::preparation::{ControlStep, TimeLimits};
pub use self::progress::{GraphProgress, Inheritance};
pub use self::waiting::PollResult;
use self::waiting::Timers;

/// What is fixed for the whole of a run.
pub struct RunConfig {
    pub id: RunId,
    pub chain: RunId,
    /// Where a person can act on the run.
    pub page_url: String,
    /// Whether that address is of any use on a forge.
    pub is_page_public: bool,
    pub submission: Arc<Submission>,
    /// The files that it starts on. Without any, it checks out the source.
    pub base_layer: Option<String>,
    pub time_limits: TimeLimits,
    pub uses_mirror: bool,
    pub uses_caches: bool,
}

#[derive(Debug)]
pub enum Input {
    /// The run has been loaded, a timer has fired, or the last [`Next`] is done and has nothing to tell.
    Continue,
    WorkerStarted,
    /// The run has been loaded, and the worker that an earlier server started is still there.
    WorkerRejoined,
    /// The run has no worker any more. Its files are saved if its graph had started.
    WorkerReleased,
    /// The run could not be suspended, and still has its worker.
    SaveFailed,
    Report(Report),
    /// The answer to [`ControlStep::AwaitMirrorFetch`].
    MirrorFetched(Option<MirrorPack>),
    /// The answer to [`ControlStep::OpenCache`].
    CacheOpened(CacheUse),
    /// Another run has a port that this one's startup needs, as the text says.
    PortTaken(String),
    Polled {
        execution: u64,
        result: PollResult,
    },
    /// Another run needs the slot, or the server is draining.
    SuspendRequested,
    Interrupted(Interruption),
}

impl Input {
    /// Whether interventions may come with it. The others were meant for the run as it was, such as a demand for the
    /// slot of a run that is idle.
    pub fn takes_interventions(&self) -> bool {
        matches!(self, Self::Continue | Self::Report(_))
    }
}

#[derive(Debug, PartialEq)]
pub enum Interruption {
    ServerStopping,
    /// The worker has gone or is going, for this cause. Its workspace may still be there.
    WorkerLost(String),
    /// A force-stop, or anything else that ends the run whatever it is doing.
    Failed(Failure),
}

impl From<Failure> for Interruption {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure)
    }
}

/// The driver commits the events, sends the commands, starts the poll, and then does what comes next.
#[derive(Debug)]
pub struct Output {
    pub events: Vec<Event>,
    pub commands: Vec<Command>,
    pub poll: Option<Poll>,
    pub next: Next,
}

/// Answered by [`Input::Polled`].
#[derive(Debug)]
pub struct Poll {
    pub execution: u64,
    pub pull: Box<PullWatch>,
    /// How long the run has been waiting.
    pub waited: Duration,
}

/// Times are Unix milliseconds.
#[derive(Debug, PartialEq)]
pub enum Next {
    /// Take the next input. A run that does nothing but wait may be asked to give up its worker.
    Listen {
        until: Option<i64>,
        may_suspend: bool,
    },
    /// This needs a slot. A run that has none goes back to the queue.
    StartWorker {
        runs_hooks: bool,
    },
    Prepare(ControlStep),
    Checkpoint,
    /// Give up the worker. If the graph has started, the workspace is saved first, and the run is then suspended.
    ReleaseWorker,
    /// Put the question's expiry in the inbox, unless something else gets there first.
    Expire {
        execution: u64,
    },
    /// Leave the run to the scheduler.
    Sleep {
        until: i64,
    },
    End(RunResult),
}

pub struct Machine {
    config: RunConfig,
    progress: GraphProgress,
    has_worker: bool,
    /// Whether no worker can be doing an execution that has started, as when a delivery has come back to wait.
    is_at_rest: bool,
    preparation: Preparation,
    /// Executions that have been cancelled, and may still be changing the workspace.
    cancelling: HashMap<u64, CancelReason>,
    timers: Timers,
    /// The execution and round of the last delivery that this worker was told to go on with.
    resumed: Option<(u64, u32)>,
    /// The number of the assessment that the worker is making.
    assessing: Option<usize>,
    /// For each execution, the round of the last wait for its model that this worker was told to end.
    retried: HashMap<u64, u32>,
    user_limit: Option<UserLimit>,
}

/// What the machine has decided so far about one input.
struct Transition {
    /// With `events` applied.
    state: RunState,
    now: i64,
    events: Vec<Event>,
    commands: Vec<Command>,
    poll: Option<Poll>,
}

impl Transition {
    fn new(state: &RunState, now: i64) -> Self {
        Self { state: state.clone(), now, events: Vec::new(), commands: Vec::new(), poll: None }
    }

    fn record(&mut self, event: Event) {
        self.state.apply(&event);
        self.events.push(event);
    }

    fn log(&mut self, level: Level, text: impl Into<String>) {
        self.record(Event::log(level, text));
    }
}

const LISTEN: Next = Next::Listen { until: None, may_suspend: false };

fn fail(failure: Failure) -> Next {
    Next::End(RunResult::Failed(failure))
}

impl Machine {
    /// `wake_at` is when a waiting run is due for its next poll.
    pub fn new(config: RunConfig, progress: GraphProgress, wake_at: i64) -> Self {
        Self {
            config,
            progress,
            has_worker: false,
            is_at_rest: true,
            preparation: Preparation::default(),
            cancelling: HashMap::new(),
            timers: Timers::due_at(wake_at),
            resumed: None,
            assessing: None,
            retried: HashMap::new(),
            user_limit: None,
        }
    }

    /// `state` is the sum of the run's events so far, `inbox` has the interventions that it lacks, and `now` is in Unix
    /// milliseconds.
    pub fn handle(&mut self, state: &RunState, inbox: Vec<Intervention>, input: Input, now: i64) -> Output {
        let mut transition = Transition::new(state, now);
        let next = match state.ending.clone() {
            // An earlier server was ending the run.
            Some(result) => {
                for intervention in inbox {
                    transition.record(Event::Intervened(intervention));
                }
                Next::End(result)
            }
            None => {
                for intervention in inbox {
                    self.on_intervention(&mut transition, intervention);
                }
                self.apply(&mut transition, input).unwrap_or_else(|| self.advance(&mut transition))
            }
        };
        Output { events: transition.events, commands: transition.commands, poll: transition.poll, next }
    }

    /// For an event that the run's messages depend on.
    fn record_for_steers(&mut self, transition: &mut Transition, event: Event) {
        self.progress.steers.apply(&event);
        transition.record(event);
    }

    fn is_agent(&self, node: &Name) -> bool {
        matches!(self.config.submission.runtime.nodes.get(node), Some(Binding::Agent(_)))
    }

    /// Takes note of an input. Returns what comes next only if the input itself decides that.
    fn apply(&mut self, transition: &mut Transition, input: Input) -> Option<Next> {
        match input {
            Input::Continue => {}
            Input::WorkerStarted => {
                self.has_worker = true;
                self.plan_for_new_worker(&transition.state);
            }
            Input::WorkerRejoined => {
                self.has_worker = true;
                self.is_at_rest = false;
                transition.log(Level::Debug, "The server has restarted, and has taken the run over");
                // The earlier server may have begun to suspend the run, and a worker that has been stopped takes no work.
                if is_idle(&transition.state) {
                    return Some(Next::ReleaseWorker);
                }
                self.plan_for_rejoined_worker(&transition.state);
            }
            Input::WorkerReleased => {
                self.has_worker = false;
                self.is_at_rest = true;
                self.preparation = Preparation::default();
                self.resumed = None;
                self.assessing = None;
                self.retried.clear();
            }
            Input::SaveFailed => self.on_save_failed(transition.now),
            Input::Report(report) => return self.on_report(transition, report),
            Input::MirrorFetched(pack) => self.preparation.use_mirror_pack(pack),
            Input::CacheOpened(cache) => self.preparation.cache = cache,
            Input::PortTaken(reason) => {
                transition.log(Level::Info, format!("{reason}, so this run is prepared again"));
                return Some(Next::ReleaseWorker);
            }
            Input::Polled { execution, result } => self.on_polled(transition, execution, result),
            Input::SuspendRequested => {
                return (self.has_worker && is_idle(&transition.state)).then_some(Next::ReleaseWorker);
            }
            Input::Interrupted(interruption) => return Some(self.on_interruption(transition, interruption)),
        }
        None
    }

    fn on_report(&mut self, transition: &mut Transition, report: Report) -> Option<Next> {
        match report {
            Report::Prepared { stage, outcome } => return self.on_prepared(transition, stage, outcome),
            Report::Ended { execution, completion } => self.on_ended(transition, execution, Some(completion)),
            Report::Cancelled { execution } => self.on_ended(transition, execution, None),
            Report::Waiting { execution, pull, awaited, time_left } => {
                self.on_waiting(transition, execution, pull, awaited, time_left);
            }
            Report::Blocked { execution, blocked, progress } => {
                self.on_blocked(transition, execution, blocked, progress)
            }
            Report::Unblocked { execution } => transition.record(Event::ModelAnswered { execution }),
            Report::Unapproved { execution, tree } => self.on_unapproved(transition, execution, tree),
            Report::SteerReceived(receipt) => self.record_for_steers(transition, Event::SteerReceived(receipt)),
            Report::Checked(result) => self.record_evidence(transition, Event::Checked(result)),
            Report::Assessed { number, outcome } => return self.on_assessed(transition, number, outcome),
            Report::Reassessed(assessment) => self.record_evidence(transition, Event::Assessed(assessment)),
            Report::ProjectFile(text) => {
                let text = text.map_err(|cause| format!("{} cannot be used: {cause}", project::PATH));
                match text.and_then(|text| ProjectFile::parse(project::PATH, &text)) {
                    Ok(file) => {
                        transition.record(Event::ProjectRead(file.clone()));
                        self.progress.repository_project = file;
                    }
                    Err(cause) => return Some(fail(Reason::ProjectFileInvalid.because(cause))),
                }
            }
            Report::DeliveryState(state) => {
                self.progress.delivery_state = (*state).clone();
                transition.record(Event::DeliveryStateSaved(state));
            }
            Report::Broken { cause } if transition.state.graph_started => {
                return Some(fail(Reason::RuntimeFailed.because(cause)));
            }
            Report::Broken { cause } => return Some(fail(Reason::RuntimeUnavailable.because(cause))),
            Report::OutOfSpace { cause } => return Some(fail(Reason::DiskSpaceExhausted.because(cause))),
            // An earlier server sent the stop, and ended before it had recorded why.
            Report::Stopped => {
                let cause = "The server ended while it was stopping the run".to_owned();
                return Some(self.on_interruption(transition, Interruption::WorkerLost(cause)));
            }
            // The link and the driver deal with these themselves.
            Report::Log(_)
            | Report::TokensUsed { .. }
            | Report::Charged(_)
            | Report::Published(_)
            | Report::Response { .. }
            | Report::Leaving => {}
        }
        None
    }

    /// A run outlives its server or its worker if no work of its own is cut short by that.
    fn on_interruption(&mut self, transition: &Transition, interruption: Interruption) -> Next {
        let state = &transition.state;
        let is_queued = !state.graph_started && state.stage.is_none();
        // An agent that is trying its model again has done nothing since its conversation was stored.
        let can_be_taken_up = is_idle(state) || state.has_only_model_waits();
        match interruption {
            Interruption::Failed(failure) => fail(failure),
            // A worker that is lost under this server could be lost in the same way at every try.
            Interruption::WorkerLost(_) if is_idle(state) || (can_be_taken_up && !self.has_worker) => {
                Next::ReleaseWorker
            }
            Interruption::WorkerLost(cause) => fail(Reason::RuntimeLost.because(cause)),
            Interruption::ServerStopping if !(is_queued || state.is_suspended || can_be_taken_up) => {
                fail(Reason::RuntimeLost.because("The server was stopped while the run was unfinished"))
            }
            Interruption::ServerStopping if self.has_worker => Next::ReleaseWorker,
            Interruption::ServerStopping => Next::Sleep { until: self.timers.next_poll_at.unwrap_or(transition.now) },
        }
    }

    /// Goes on as far as it can without another input.
    fn advance(&mut self, transition: &mut Transition) -> Next {
        if transition.state.handed_over.is_some() {
            return fail(Reason::Continued.because("The run goes on in its next attempt"));
        }
        if let Some(next) = self.advance_preparation(transition) {
            return next;
        }
        if let Some(next) = self.advance_hold(transition) {
            return next;
        }
        let state = &transition.state;
        if !state.graph_started {
            // A run that has begun to prepare can be left to the scheduler only once it has a checkpoint.
            if state.is_pause_requested && state.stage.is_none() {
                let node = state.position.node.clone();
                return self.pause(transition, node);
            }
            return Next::StartWorker { runs_hooks: true };
        }
        if let Some(next) = self.advance_wait(transition) {
            return next;
        }
        if let Some(next) = self.advance_model_waits(transition) {
            return next;
        }
        match self.advance_graph(transition) {
            next if next == LISTEN => self.listen_during_model_waits(transition),
            next => next,
        }
    }
}

fn is_idle(state: &RunState) -> bool {
    state.waiting_for().is_some()
}

/// The milliseconds of `duration`, for adding to a time.
fn millis(duration: Duration) -> i64 {
    i64::try_from(duration.as_millis()).unwrap_or(i64::MAX)
}

/// A clock that has been set back gives zero.
fn elapsed(since: i64, now: i64) -> Duration {
    Duration::from_millis(u64::try_from(now.saturating_sub(since)).unwrap_or(0))
}
