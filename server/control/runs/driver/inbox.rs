//! Reads the run's inbox, and adds the one item that the driver itself posts.

use std::time::Duration;

use tokio::time::sleep;
use tracing::warn;
use zeroshot_protocol::intervention::{Action, Intervention};

use super::Driver;
use crate::runs::machine::{Input, Interruption};
use crate::store::{InboxItem, now};

const PAUSE_AFTER_FAULT: Duration = Duration::from_secs(1);

impl Driver {
    /// The interventions that the run's history lacks.
    pub(super) async fn read_inbox(&mut self) -> Vec<Intervention> {
        if !self.handle.has_mail.send_replace(false) {
            return Vec::new();
        }
        match self.ledger.interventions_after(self.journal.run(), self.journal.state().interventions).await {
            Ok(interventions) => interventions,
            Err(error) => {
                warn!("cannot read the run's inbox: {error:#}");
                self.handle.stop.token().run_until_cancelled(sleep(PAUSE_AFTER_FAULT)).await;
                self.handle.has_mail.send_replace(true);
                Vec::new()
            }
        }
    }

    pub(super) async fn post_expiry(&mut self, execution: u64) -> Result<Input, Interruption> {
        self.handle.stop.check()?;
        let number = self.journal.state().interventions + 1;
        let expiry =
            Intervention { number, at: now(), by: None, action: Action::Expire { execution }, hands_over: false };
        if let Err(error) = self.ledger.add_to_inbox(self.journal.run(), &InboxItem::Intervention(expiry)).await {
            warn!("cannot end the run's question: {error:#}");
            self.handle.stop.unless_stopped(sleep(PAUSE_AFTER_FAULT)).await?;
        }
        self.handle.has_mail.send_replace(true);
        Ok(Input::Continue)
    }
}
