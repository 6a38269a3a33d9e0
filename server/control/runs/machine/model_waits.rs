//! Agents that wait for their model's provider or for a higher budget, and when each may try again.

use std::time::Duration;

use zeroshot_graph::Action;
use zeroshot_protocol::event::{Event, Level, Log, Origin};
use zeroshot_protocol::link::Command;
use zeroshot_protocol::model_wait::{AgentProgress, Blocked, ModelWait, Obstacle};
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::state::{RunState, WaitingFor};

use super::waiting::{KEEP_WORKER, Timers};
use super::{Machine, Next, Transition, elapsed, is_idle, millis};
use crate::readable::{duration, utc};

/// An outage that is over this soon is not worth ending the agents for, even if another run needs the slot.
const SHORT_OUTAGE: Duration = Duration::from_secs(10);

/// The monthly budget of a run's owner.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct UserLimit {
    pub budget: Cost,
    /// The budget is used up when this attempt has spent so much.
    pub ceiling: Cost,
    /// When the next month begins, in Unix milliseconds.
    pub resets_at: i64,
}

/// How much the attempt may spend under both budgets.
pub fn ceiling(state: &RunState, user_limit: Option<UserLimit>) -> Option<Cost> {
    let of_run = state.budget.limit.map(|limit| limit.minus(state.budget.earlier.priced));
    of_run.into_iter().chain(user_limit.map(|user| user.ceiling)).min()
}

impl Machine {
    pub fn set_user_limit(&mut self, user_limit: Option<UserLimit>) {
        self.user_limit = user_limit;
    }

    pub(super) fn on_blocked(
        &mut self,
        transition: &mut Transition,
        execution: u64,
        blocked: Blocked,
        progress: AgentProgress,
    ) {
        if transition.state.execution(execution).is_none() {
            return;
        }
        let now = transition.now;
        self.timers = Timers::due_at(now);
        let wait =
            |obstacle, since, until| ModelWait { execution, obstacle, since, until, is_retrying: false, progress };
        match (blocked, self.spent_budget(&transition.state)) {
            (Blocked::Provider { cause, retry_in, .. }, _) => {
                let since = now.saturating_sub(millis(progress.outage));
                let until = now.saturating_add(millis(retry_in));
                self.announce(transition, wait(Obstacle::Provider { cause }, since, Some(until)));
            }
            (Blocked::Budget, Some((obstacle, until))) => self.announce(transition, wait(obstacle, now, until)),
            // The budget was raised while the report was on its way. This wait is over at once, so nobody sees its limit.
            (Blocked::Budget, None) => {
                let obstacle = Obstacle::RunBudget(transition.state.total_spending().priced);
                transition.record(Event::ModelWaiting(ModelWait { is_retrying: true, ..wait(obstacle, now, None) }));
            }
        }
    }

    /// Lets the agents go on whose waits are over. `None` if the graph may go on too.
    pub(super) fn advance_model_waits(&mut self, transition: &mut Transition) -> Option<Next> {
        if transition.state.model_waits.is_empty() {
            return None;
        }
        // A replay has queued these starts again, but the waits say when to send them.
        let is_waiting =
            |action: &Action| matches!(action, Action::Start(it) if transition.state.model_wait(it.number).is_some());
        self.progress.actions.retain(|action| !is_waiting(action));
        if !self.has_worker {
            self.void_cancelled(transition);
        }
        self.end_waits(transition);

        let mut due = transition.state.model_waits.clone();
        due.retain(|wait| {
            let is_sent = self.retried.get(&wait.execution) == Some(&wait.progress.round);
            wait.is_retrying && !is_sent && !self.cancelling.contains_key(&wait.execution)
        });
        if !self.has_worker && is_idle(&transition.state) {
            return Some(self.rest(transition.now, next_try(&transition.state)));
        }
        if due.is_empty() {
            return None;
        }
        if !self.has_worker {
            return Some(Next::StartWorker { runs_hooks: true });
        }
        if transition.state.needs_hooks {
            self.plan_hooks(&transition.state);
            return Some(self.advance(transition));
        }
        for wait in due {
            self.retry(transition, &wait);
        }
        None
    }

    /// For a run whose graph has nothing to start.
    pub(super) fn listen_during_model_waits(&mut self, transition: &Transition) -> Next {
        let until = next_try(&transition.state);
        let keep_worker = Next::Listen { until, may_suspend: false };
        let Some(WaitingFor::Model(wait)) = transition.state.waiting_for().filter(|_| self.cancelling.is_empty())
        else {
            return keep_worker;
        };
        match until.filter(|_| !wait.obstacle.is_budget()) {
            Some(time) if elapsed(wait.since, time) <= SHORT_OUTAGE => keep_worker,
            Some(time) if elapsed(transition.now, time) > KEEP_WORKER && !self.timers.has_failed_to_save => {
                Next::ReleaseWorker
            }
            _ => self.rest(transition.now, until),
        }
    }

    fn end_waits(&mut self, transition: &mut Transition) {
        let spent_budget = self.spent_budget(&transition.state);
        for wait in transition.state.model_waits.clone().into_iter().filter(|wait| !wait.is_retrying) {
            let is_over = match (&spent_budget, wait.obstacle.is_budget()) {
                (_, false) => wait.until.is_some_and(|time| time <= transition.now),
                (None, true) => true,
                (Some((obstacle, until)), true) => {
                    if (obstacle, *until) != (&wait.obstacle, wait.until) {
                        let changed = ModelWait { obstacle: obstacle.clone(), until: *until, ..wait.clone() };
                        self.announce(transition, changed);
                    }
                    false
                }
            };
            if is_over {
                transition.record(Event::ModelRetrying { execution: wait.execution });
            }
        }
    }

    fn retry(&mut self, transition: &mut Transition, wait: &ModelWait) {
        let execution = self.progress.started.get(&wait.execution);
        if let Some(Command::Execute(mut job)) = execution.and_then(|it| self.command_for(&transition.state, it)) {
            let outage = if wait.obstacle.is_budget() { Duration::ZERO } else { elapsed(wait.since, transition.now) };
            job.resumed = Some(AgentProgress { outage, ..wait.progress });
            // A new worker does not know of the agents that still wait, whose files are half done.
            job.must_pass_checks &= transition.state.model_waits.iter().all(|other| other.is_retrying);
            transition.commands.push(Command::Execute(job));
        }
        self.retried.insert(wait.execution, wait.progress.round);
        self.is_at_rest = false;
    }

    /// With no worker, there is nothing to end first.
    fn void_cancelled(&mut self, transition: &mut Transition) {
        while let Some(&Action::Cancel { execution, reason }) = self.progress.actions.front() {
            self.progress.actions.pop_front();
            self.cancelling.insert(execution, reason);
        }
        for (execution, reason) in self.cancelling.drain() {
            if transition.state.execution(execution).is_some() {
                transition.record(Event::ExecutionVoided { execution, reason });
            }
        }
    }

    /// The budget that is used up, and when it is renewed.
    fn spent_budget(&self, state: &RunState) -> Option<(Obstacle, Option<i64>)> {
        if let Some(limit) = state.budget.limit.filter(|limit| state.total_spending().priced >= *limit) {
            return Some((Obstacle::RunBudget(limit), None));
        }
        let user = self.user_limit.filter(|user| state.spending.priced >= user.ceiling)?;
        Some((Obstacle::UserBudget(user.budget), Some(user.resets_at)))
    }

    fn announce(&self, transition: &mut Transition, wait: ModelWait) {
        let what = wait.obstacle.what();
        let until = wait.until.unwrap_or_default();
        let notice = match wait.obstacle {
            Obstacle::Provider { .. } => {
                format!(
                    "Waiting for {what}. The next try is in {}, at {}",
                    duration(until - transition.now),
                    utc(until)
                )
            }
            Obstacle::RunBudget(_) => {
                let spent = transition.state.total_spending().priced;
                format!("The run has spent {spent}. Waiting for {what}, at {}", self.config.page_url)
            }
            Obstacle::UserBudget(_) => format!("Waiting for {what}, or until {}", utc(until)),
        };
        let execution = transition.state.execution(wait.execution).cloned();
        transition.record(Event::Log(Log {
            execution,
            origin: Origin::Server,
            level: Level::Warn,
            lines: vec![notice],
        }));
        transition.record(Event::ModelWaiting(wait));
    }
}

fn next_try(state: &RunState) -> Option<i64> {
    state.model_waits.iter().filter(|wait| !wait.is_retrying).filter_map(|wait| wait.until).min()
}
