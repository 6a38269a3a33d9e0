//! Takes what people ask of an unfinished run, and puts it in the run's inbox.
//!
//! A request is judged by the run's state with its inbox applied, and stored under the next number. If another caller
//! has taken that number, it is judged again. So of two answers one wins, with no lock.

mod rules;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use zeroshot_graph::{Binding, Name};
use zeroshot_protocol::event::Event;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::{Action, Intervention, Message};
use zeroshot_protocol::steers::Steers;

pub use self::rules::Request;
use self::rules::Situation;
use super::{Runs, check_may_change, on_blocking_thread};
use crate::error::ServiceError;
use crate::store::{InboxItem, StoredRun, now};
use crate::team::{Caller, audit};
use crate::workspaces::detached;

/// A run as it is once its driver has read its inbox.
pub struct History {
    pub run: StoredRun,
    /// Its holds, interventions, messages and receipts, each with its time.
    pub events: Vec<(i64, Event)>,
}

impl History {
    pub fn steers(&self) -> Steers {
        Steers::of(self.events.iter().map(|(_, event)| event))
    }

    fn add(&mut self, intervention: Intervention) {
        let time = intervention.at;
        let event = Event::Intervened(intervention);
        self.run.state.apply(&event);
        self.events.push((time, event));
    }
}

impl Runs {
    /// Applies what the run has been asked and has not recorded yet, so that callers read their own writes.
    pub async fn with_inbox(&self, run: StoredRun) -> anyhow::Result<StoredRun> {
        Ok(self.add_inbox(History { run, events: Vec::new() }).await?.run)
    }

    pub async fn history(&self, run: StoredRun) -> anyhow::Result<History> {
        let events = self.ledger.intervention_events(&run).await?;
        let events = events.into_iter().map(|stored| (stored.recorded_at, stored.event)).collect();
        self.add_inbox(History { run, events }).await
    }

    async fn add_inbox(&self, mut history: History) -> anyhow::Result<History> {
        let run = &mut history.run;
        if run.state.result.is_some() {
            return Ok(history);
        }
        run.state.stop_requested |= self.registry.get(run.attempt.id()).is_some_and(|handle| handle.stop.is_forced());
        for intervention in self.ledger.interventions_after(run.number, run.state.interventions).await? {
            history.add(intervention);
        }
        Ok(history)
    }

    /// Returns once the request is on disk. A repeat of one that has been taken changes nothing.
    pub async fn intervene(
        self: &Arc<Self>,
        caller: &Caller,
        id: RunId,
        request: Request,
    ) -> Result<History, ServiceError> {
        detached(self.clone().post(caller.clone(), id, request, false)).await
    }

    /// Like [`Self::intervene`], but the attempt then ends, for a successor to go on.
    pub(super) async fn intervene_and_end(
        self: &Arc<Self>,
        caller: &Caller,
        id: RunId,
        request: Request,
    ) -> Result<(), ServiceError> {
        self.clone().post(caller.clone(), id, request, true).await.map(drop)
    }

    async fn post(
        self: Arc<Self>,
        caller: Caller,
        id: RunId,
        request: Request,
        hands_over: bool,
    ) -> Result<History, ServiceError> {
        let by = caller.actor();
        let mut run = self.get(id).await?;
        check_may_change(&caller, &run)?;
        if let Request::Steer(Message { node: Some(node), .. }) = &request {
            self.check_is_agent(&run, node.clone()).await?;
        }
        let shown = self.registry.get(id).map_or(0, |handle| handle.shown_request.load(Relaxed));
        loop {
            let mut history = self.history(run).await?;
            let at = now();
            let state = &history.run.state;
            let situation = Situation { state, events: &history.events, by: &by, hands_over, shown, now: at };
            let Some(action) = situation.action_for(&request)? else { return Ok(history) };
            let audited = audited_as(&action);
            let intervention = Intervention { number: state.interventions + 1, at, by: by.clone(), action, hands_over };
            if self.ledger.add_to_inbox(history.run.number, &InboxItem::Intervention(intervention.clone())).await? {
                if let Some(handle) = self.registry.get(id) {
                    handle.has_mail.send_replace(true);
                    self.attend_to(&handle);
                }
                history.add(intervention);
                audit(&self.ledger, &caller, audited, id).await;
                return Ok(history);
            }
            run = self.get(id).await?;
        }
    }

    /// Notes that someone has looked at what the run asks, so that their answer need not name it.
    pub fn note_shown(&self, run: &StoredRun) {
        if let Some(execution) = run.state.hold.as_ref().and_then(|hold| hold.execution)
            && let Some(handle) = self.registry.get(run.attempt.id())
        {
            handle.shown_request.fetch_max(execution, Relaxed);
        }
    }

    async fn check_is_agent(&self, run: &StoredRun, node: Name) -> Result<(), ServiceError> {
        let stored = self.ledger.submission_of(run).await?;
        let submission = on_blocking_thread(move || stored.parse()).await?;
        match submission.runtime.nodes.get(&node) {
            Some(Binding::Agent(_)) => Ok(()),
            _ => Err(ServiceError::invalid(format!("the run's graph has no agent named {node}"))),
        }
    }
}

fn audited_as(action: &Action) -> &'static str {
    match action {
        Action::Steer(_) => "steered the run",
        Action::Pause => "paused the run",
        Action::Resume { budget: Some(_), .. } => "set the budget of the run",
        Action::Resume { budget: None, .. } => "resumed the paused run",
        Action::Decide { decision, .. } if decision.is_approved => "approved the change of the run",
        Action::Decide { .. } => "objected to the change of the run",
        Action::Answer { .. } | Action::Expire { .. } => "answered the question of the run",
    }
}
