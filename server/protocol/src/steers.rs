//! A run's messages for its agents, and who has received each. They are computed from the run's events.

use std::collections::BTreeSet;

use zeroshot_graph::Execution;

use crate::event::{Event, SteerReceipt};
use crate::intervention::{Action, Mode, Occasion, Steer};

/// Every prompt repeats a run's messages, so they are bounded. Those of earlier attempts count.
const MAX_STEERS: usize = 100;
const MAX_TOTAL_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Steers {
    /// Oldest first.
    pub all: Vec<SentSteer>,
    failed_executions: BTreeSet<u64>,
    /// The IDs of this attempt's messages for all agents that none has received, and that no decision has come after.
    unheard: BTreeSet<String>,
}

pub struct SentSteer {
    pub steer: Steer,
    /// In this attempt.
    pub receipts: Vec<SteerReceipt>,
}

impl Steers {
    pub fn of<'a>(events: impl IntoIterator<Item = &'a Event>) -> Self {
        let mut steers = Self::default();
        for event in events {
            steers.apply(event);
        }
        steers
    }

    pub fn apply(&mut self, event: &Event) {
        match event {
            Event::PriorSteer(steer) => self.all.push(SentSteer { steer: steer.clone(), receipts: Vec::new() }),
            Event::Intervened(intervention) => {
                if matches!(intervention.action, Action::Decide { .. }) {
                    self.unheard.clear();
                }
                if let Some(steer) = intervention.steer() {
                    if steer.message.occasion == Occasion::Steering && steer.message.node.is_none() {
                        self.unheard.insert(steer.id.clone());
                    }
                    self.all.push(SentSteer { steer, receipts: Vec::new() });
                }
            }
            Event::SteerReceived(receipt) => {
                self.unheard.remove(&receipt.steer);
                if let Some(sent) = self.all.iter_mut().find(|sent| sent.steer.id == receipt.steer) {
                    sent.receipts.push(receipt.clone());
                }
            }
            _ => {}
        }
    }

    /// Whether a message has come after the last agent, and still waits for one.
    pub fn has_unheard(&self) -> bool {
        !self.unheard.is_empty()
    }

    /// What an execution that has failed has received is sent again.
    pub fn note_failure(&mut self, execution: u64) {
        self.failed_executions.insert(execution);
    }

    /// What the execution's prompt is to carry.
    pub fn for_execution(&self, execution: &Execution) -> Vec<Steer> {
        let counts = |receipt: &SteerReceipt| {
            // An execution that is sent again after a wait may have to start afresh.
            let is_earlier = receipt.instance == execution.instance && receipt.execution.number != execution.number;
            is_earlier && !self.failed_executions.contains(&receipt.execution.number)
        };
        let is_due = |sent: &&SentSteer| {
            let message = &sent.steer.message;
            message.is_for(&execution.node) && (message.mode == Mode::Standing || !sent.receipts.iter().any(counts))
        };
        self.all.iter().filter(is_due).map(|sent| sent.steer.clone()).collect()
    }

    /// What a successor takes over.
    pub fn into_standing(self) -> Vec<Steer> {
        let stands = |sent: &SentSteer| sent.steer.message.mode == Mode::Standing || sent.receipts.is_empty();
        self.all.into_iter().filter(stands).map(|sent| sent.steer).collect()
    }

    pub fn follow_ups(&self) -> usize {
        self.all.iter().filter(|sent| sent.steer.message.occasion.is_follow_up()).count()
    }

    pub fn check_room_for(&self, text: &str) -> Result<(), String> {
        let bytes: usize = self.all.iter().map(|sent| sent.steer.message.text.len()).sum();
        if self.all.len() >= MAX_STEERS || bytes + text.len() > MAX_TOTAL_BYTES {
            return Err(format!(
                "a run and its successors take {MAX_STEERS} messages, of {} MiB together. Submit a new run",
                MAX_TOTAL_BYTES >> 20
            ));
        }
        Ok(())
    }
}
