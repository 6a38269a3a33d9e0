//! A delivery that waits for its forge: when to poll, when to give up the worker, and when to give up the wait.

use std::collections::BTreeMap;
use std::time::Duration;

use zeroshot_graph::NodeError;
use zeroshot_protocol::event::{Completion, Event, Level, Log, Origin, Reason};
use zeroshot_protocol::link::{Command, Delivery};
use zeroshot_protocol::state::RunState;
use zeroshot_protocol::wait::{Awaited, PullWatch, Wait, in_words};

use super::{LISTEN, Machine, Next, Poll, Transition, elapsed, fail, millis};

/// Many waits are short, and a new worker would have to restore the workspace.
pub const KEEP_WORKER: Duration = Duration::from_secs(120);
/// A run may be woken after its deadline, and must still be able to report a merge.
const MIN_TIME_AFTER_WAIT: Duration = Duration::from_secs(30);
const SHORTEST_POLL_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_POLL_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub enum PollResult {
    Waiting(Awaited),
    /// The forge shows something that the worker must act on, or an error that the worker will report.
    Changed,
    /// The forge did not answer, or asks for a pause.
    Unavailable {
        cause: String,
        retry_after: Option<Duration>,
    },
    /// No request was sent, to stay within the forge's rate limit. The run's turn comes at this time.
    Postponed {
        until: i64,
    },
}

pub struct Timers {
    /// `None` while a poll is under way.
    pub next_poll_at: Option<i64>,
    /// Since when the worker has had nothing to do.
    idle_since: Option<i64>,
    pub has_failed_to_save: bool,
}

impl Timers {
    pub fn due_at(time: i64) -> Self {
        Self { next_poll_at: Some(time), idle_since: None, has_failed_to_save: false }
    }

    /// Brings the next poll forward, unless one is under way.
    pub fn poll_by(&mut self, time: i64) {
        self.next_poll_at = self.next_poll_at.map(|due| due.min(time));
    }
}

impl Machine {
    pub(super) fn on_waiting(
        &mut self,
        transition: &mut Transition,
        execution: u64,
        pull: Box<PullWatch>,
        awaited: Awaited,
        time_left: Option<Duration>,
    ) {
        if transition.state.execution(execution).is_none() {
            return;
        }
        let wait = new_wait(&transition.state, execution, pull, awaited, time_left, transition.now);
        self.timers = Timers::due_at(next_poll_at(&wait, transition.now));
        self.is_at_rest = true;
        if wait.pull.needs_hooks {
            transition.record(Event::Waiting(wait));
            transition.record(Event::Woken);
        } else {
            announce(transition, wait);
        }
    }

    pub(super) fn on_polled(&mut self, transition: &mut Transition, execution: u64, result: PollResult) {
        let Some(mut wait) = transition.state.forge_wait().filter(|wait| wait.execution == execution).cloned() else {
            return;
        };
        // The poll began before a pause, and is repeated after it.
        if transition.state.hold.is_some() {
            return;
        }
        let now = transition.now;
        let (awaited, pause) = match result {
            PollResult::Changed => {
                if transition.state.is_suspended {
                    transition
                        .log(Level::Info, format!("{} has changed, so the run needs a worker again", wait.pull.url));
                }
                return transition.record(Event::Woken);
            }
            PollResult::Waiting(_)
                if self.latest_delivery(&transition.state).is_some_and(|it| it.has_unheard_message) =>
            {
                return transition.record(Event::Woken);
            }
            PollResult::Postponed { until } => {
                self.timers.next_poll_at = Some(until);
                return discount(transition, wait, elapsed(now, until));
            }
            PollResult::Waiting(awaited) => (awaited, Duration::ZERO),
            PollResult::Unavailable { cause, retry_after } => {
                let awaited = Awaited::new(format!("the forge to answer again: {cause}"), None);
                (awaited, retry_after.unwrap_or_default())
            }
        };
        let is_news = awaited != wait.awaited;
        if is_news {
            wait = Wait { earlier: times_spent(&wait, now), awaited, since: now, unobserved: Duration::ZERO, ..wait };
        }
        self.timers.next_poll_at = Some(next_poll_at(&wait, now).max(now.saturating_add(millis(pause))));

        // A wait is given up only after a poll, so that a pull request that has been merged is never called a failure.
        if let Some(failure) = self.timeout_of(&wait, now).or_else(|| limit_reached(&wait, now)) {
            self.on_ended(transition, execution, Some(failure));
        } else if is_news {
            announce(transition, wait);
        }
    }

    /// `None` if no execution is waiting or has been woken.
    pub(super) fn advance_wait(&mut self, transition: &mut Transition) -> Option<Next> {
        let wait = transition.state.wait.clone()?;
        // A pause must keep the delivery from merging, as it would keep a node from starting.
        if transition.state.is_pause_requested && self.is_at_rest {
            let node = transition.state.position.node.clone();
            return Some(self.pause(transition, node));
        }
        if transition.state.is_woken {
            return Some(self.resume_delivery(transition, wait));
        }
        let now = transition.now;
        if let (Some(time), Some(deadline)) = (&mut self.timers.next_poll_at, wait.deadline) {
            *time = deadline.min(*time);
        }
        if let Some(due_at) = self.timers.next_poll_at.take_if(|time| *time <= now) {
            let waited = elapsed(wait.began_at, now);
            transition.poll = Some(Poll { execution: wait.execution, pull: wait.pull.clone(), waited });
            // A poll is late if no server was running.
            let delay = elapsed(due_at.max(wait.since), now);
            discount(transition, wait, delay);
        }

        let until = self.timers.next_poll_at;
        // The answer to a poll that is under way needs the driver.
        Some(if until.is_none() && !self.has_worker { LISTEN } else { self.rest(now, until) })
    }

    /// For a run that has nothing to do before `until`, if then. It keeps its worker for a while.
    pub(super) fn rest(&mut self, now: i64, until: Option<i64>) -> Next {
        if !self.has_worker {
            return Next::Sleep { until: until.unwrap_or(i64::MAX) };
        }
        let release_at = *self.timers.idle_since.get_or_insert(now) + millis(KEEP_WORKER);
        if release_at <= now {
            return Next::ReleaseWorker;
        }
        let until = until.map_or(release_at, |until| until.min(release_at));
        Next::Listen { until: Some(until), may_suspend: !self.timers.has_failed_to_save }
    }

    /// The run keeps its worker and its slot, and tries again later.
    pub(super) fn on_save_failed(&mut self, now: i64) {
        self.timers.idle_since = Some(now);
        self.timers.has_failed_to_save = true;
    }

    fn timeout_of(&self, wait: &Wait, now: i64) -> Option<Completion> {
        wait.deadline.filter(|deadline| *deadline <= now)?;
        let task = self.progress.program.task(&self.progress.delivery.as_ref()?.node)?;
        let timeout = Duration::from_millis(task.timeout_ms?);
        let cause = format!("after its {timeout:?}, it was still waiting for {}", wait.awaited.describe());
        Some(Completion::Failure { error: NodeError::Timeout, cause })
    }

    fn latest_delivery(&self, state: &RunState) -> Option<Delivery> {
        self.delivery_for(state, self.progress.delivery.as_ref()?)
    }

    fn resume_delivery(&mut self, transition: &mut Transition, wait: Wait) -> Next {
        if !self.has_worker {
            return Next::StartWorker { runs_hooks: wait.pull.needs_hooks };
        }
        if wait.pull.needs_hooks && transition.state.needs_hooks {
            self.plan_hooks(&transition.state);
            return self.advance(transition);
        }
        let round = Some((wait.execution, wait.round));
        if self.resumed == round {
            return LISTEN;
        }
        let Some(mut delivery) = self.latest_delivery(&transition.state) else {
            return fail(Reason::RuntimeFailed.because("An execution has waited that is not a delivery"));
        };
        delivery.timeout = wait.deadline.map(|deadline| elapsed(transition.now, deadline).max(MIN_TIME_AFTER_WAIT));
        delivery.round += wait.round;
        delivery.resumed = Some(*wait.pull);
        transition.commands.push(Command::Deliver(Box::new(delivery)));
        self.resumed = round;
        self.is_at_rest = false;
        LISTEN
    }
}

/// The wait that a worker's report begins. The times of the execution's earlier waits carry over.
pub fn new_wait(
    state: &RunState,
    execution: u64,
    pull: Box<PullWatch>,
    awaited: Awaited,
    time_left: Option<Duration>,
    now: i64,
) -> Wait {
    let last = state.wait.as_ref();
    Wait {
        execution,
        round: last.map_or(0, |last| last.round) + 1,
        pull,
        awaited,
        began_at: now,
        since: now,
        unobserved: Duration::ZERO,
        deadline: last.and_then(|last| last.deadline).or(time_left.map(|left| now.saturating_add(millis(left)))),
        earlier: last.map(|last| times_spent(last, now)).unwrap_or_default(),
    }
}

fn announce(transition: &mut Transition, wait: Wait) {
    transition.record(Event::Log(Log {
        execution: transition.state.execution(wait.execution).cloned(),
        origin: Origin::Server,
        level: Level::Info,
        lines: vec![format!("Waiting for {} ({})", wait.awaited.describe(), wait.pull.url)],
    }));
    transition.record(Event::Waiting(wait));
}

fn limit_reached(wait: &Wait, now: i64) -> Option<Completion> {
    let limit = wait.awaited.limit?;
    times_spent(wait, now).get(&wait.awaited.what).filter(|spent| **spent >= limit)?;
    let cause = format!(
        "after {}, it was still waiting for {}. See to {}, and resume the run",
        in_words(limit),
        wait.awaited.what,
        wait.pull.url
    );
    Some(Completion::Failure { error: NodeError::Refusal, cause })
}

/// Keeps a long gap between two polls from counting toward the limit. The forge may have shown the awaited state for
/// only a moment.
fn discount(transition: &mut Transition, mut wait: Wait, gap: Duration) {
    if wait.awaited.limit.is_some() && gap > LONGEST_POLL_INTERVAL {
        wait.unobserved += gap;
        transition.record(Event::Waiting(wait));
    }
}

/// The time that the execution has spent on each thing that has a limit.
fn times_spent(wait: &Wait, now: i64) -> BTreeMap<String, Duration> {
    let mut times = wait.earlier.clone();
    if wait.awaited.limit.is_some() {
        *times.entry(wait.awaited.what.clone()).or_default() +=
            elapsed(wait.since, now).saturating_sub(wait.unobserved);
    }
    times
}

/// The longer nothing has changed, the longer the pause.
fn next_poll_at(wait: &Wait, now: i64) -> i64 {
    let pause = (elapsed(wait.since, now) / 2).clamp(SHORTEST_POLL_INTERVAL, LONGEST_POLL_INTERVAL);
    now + millis(pause)
}
