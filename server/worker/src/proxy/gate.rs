//! Holds one execution's requests back, from a budget or an outage until control lets the agent go on.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch;
use zeroshot_protocol::spending::{Charge, Cost, Tokens};
use zeroshot_protocol::text::plain;

use super::{Models, Outage};

/// With more, requests wait for the link to control.
const MAX_UNREPORTED_CHARGES: usize = 256;
const MAX_MODEL_BYTES: usize = 200;

#[derive(Clone, Debug, PartialEq)]
pub enum Blocker {
    Budget,
    /// Another execution has met a limit with the same key, which lasts this much longer.
    Backoff(Duration),
    Outage(Outage),
    /// No wait would help, so the execution fails with this cause.
    Failure(String),
}

impl Blocker {
    /// Of several blockers, the one that lasts longest counts.
    fn length(&self) -> Duration {
        match self {
            Self::Budget => Duration::ZERO,
            Self::Backoff(time) => *time,
            Self::Outage(outage) => outage.retry_after.unwrap_or_default(),
            Self::Failure(_) => Duration::MAX,
        }
    }
}

#[derive(Default)]
pub struct GateState {
    pub blocker: Option<Blocker>,
    pub in_flight: usize,
    /// How many requests the model has answered to their end.
    pub answers: u64,
    pub unreported: Vec<Charge>,
    /// After a wait, one request is sent whatever others have met meanwhile. Otherwise they could hold it for ever.
    has_turn: bool,
}

impl GateState {
    /// Whether the agent can do nothing but wait.
    pub fn is_held(&self) -> bool {
        self.blocker.is_some() && self.in_flight == 0
    }
}

pub struct Gate {
    pub models: Arc<Models>,
    /// A digest of the provider's address, the key and the model.
    pub key: String,
    execution: u64,
    state: watch::Sender<GateState>,
}

/// A request is in flight until this is dropped.
pub struct InFlight(Arc<Gate>);

impl Drop for InFlight {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| state.in_flight -= 1);
    }
}

impl Gate {
    pub fn new(models: Arc<Models>, key: String, execution: u64) -> Self {
        Self { models, key, execution, state: watch::Sender::default() }
    }

    /// Returns when a request may be sent. Safe to cancel.
    pub async fn pass(self: &Arc<Self>) -> InFlight {
        loop {
            self.until(|state| state.blocker.is_none() && state.unreported.len() < MAX_UNREPORTED_CHARGES).await;
            let backoff = self.models.backoff_for(&self.key).filter(|_| !self.state.borrow().has_turn);
            match backoff {
                _ if self.models.is_budget_spent() => self.close(Blocker::Budget),
                Some(left) => self.close(Blocker::Backoff(left)),
                None => break,
            }
        }
        self.state.send_modify(|state| {
            state.in_flight += 1;
            state.has_turn = false;
        });
        InFlight(self.clone())
    }

    pub fn close(&self, blocker: Blocker) {
        self.state.send_modify(|state| {
            if state.blocker.as_ref().is_none_or(|earlier| earlier.length() < blocker.length()) {
                state.blocker = Some(blocker);
            }
        });
    }

    pub fn open(&self) {
        self.state.send_modify(|state| {
            state.blocker = None;
            state.has_turn = true;
        });
    }

    pub fn is_held(&self) -> bool {
        self.state.borrow().is_held()
    }

    pub fn blocker(&self) -> Option<Blocker> {
        self.state.borrow().blocker.clone()
    }

    pub fn answers(&self) -> u64 {
        self.state.borrow().answers
    }

    pub fn note_answer(&self) {
        self.state.send_modify(|state| state.answers += 1);
    }

    pub fn note_reached(&self) {
        self.models.note_reached(&self.key);
    }

    pub fn has_reached(&self) -> bool {
        self.models.has_reached(&self.key)
    }

    /// It counts toward the budget at once.
    pub fn charge(&self, model: &str, tokens: Tokens, cost: Option<Cost>, is_estimate: bool) {
        self.models.spend(cost.unwrap_or_default());
        let model = plain(model, MAX_MODEL_BYTES).into_owned();
        let charge = Charge { execution: self.execution, model, tokens, cost, is_estimate };
        self.state.send_modify(|state| state.unreported.push(charge));
    }

    pub fn take_charges(&self) -> Vec<Charge> {
        let mut charges = Vec::new();
        self.state.send_if_modified(|state| {
            charges = std::mem::take(&mut state.unreported);
            !charges.is_empty()
        });
        charges
    }

    pub async fn until(&self, condition: impl FnMut(&GateState) -> bool) {
        // The sender lives as long as `self`.
        let _ = self.state.subscribe().wait_for(condition).await;
    }
}
