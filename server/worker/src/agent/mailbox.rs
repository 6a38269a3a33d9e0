//! What comes for one execution of an agent while it works: people's messages, and the ends of its waits.

use std::cell::Cell;

use tokio::sync::watch;
use zeroshot_protocol::event::SteerReceipt;
use zeroshot_protocol::intervention::Steer;
use zeroshot_protocol::link::{Job, Report};

use crate::run::Run;

#[derive(Default)]
pub struct Mailbox {
    /// Oldest first.
    steers: watch::Sender<Vec<Steer>>,
    /// How many of them control knows the agent to have received.
    receipts: Cell<usize>,
    /// The round of the latest wait that control has ended.
    released: watch::Sender<u32>,
}

impl Mailbox {
    /// A control that takes over may send a message again.
    pub fn add(&self, steer: Steer) {
        self.steers.send_if_modified(|steers| {
            let is_new = steers.iter().all(|known| known.id != steer.id);
            if is_new {
                steers.push(steer);
            }
            is_new
        });
    }

    pub fn release(&self, round: u32) {
        self.released.send_modify(|latest| *latest = round.max(*latest));
    }

    pub(super) async fn released(&self, round: u32) {
        // The sender lives as long as `self`.
        let _ = self.released.subscribe().wait_for(|latest| *latest >= round).await;
    }

    pub(super) fn count(&self) -> usize {
        self.steers.borrow().len()
    }

    /// All but the first `count`.
    pub(super) fn after(&self, count: usize) -> Vec<Steer> {
        self.steers.borrow()[count..].to_vec()
    }

    pub(super) async fn has_more_than(&self, count: usize) {
        // The sender lives as long as `self`.
        let _ = self.steers.subscribe().wait_for(|steers| steers.len() > count).await;
    }

    /// Tells control that the agent has received the first `count` messages.
    pub(super) async fn report_received(&self, run: &Run, job: &Job, count: usize) {
        for index in self.receipts.replace(count)..count {
            let steer = self.steers.borrow()[index].id.clone();
            let receipt = SteerReceipt { steer, execution: job.execution.clone(), instance: job.instance };
            run.report(Report::SteerReceived(receipt)).await;
        }
    }
}
