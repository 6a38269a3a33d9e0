//! Starts runs from labels on issues, and steers them from comments on their pull requests. It polls, so the server
//! needs no public address.
//!
//! An event is recorded after what it does, and doing that again changes nothing. So a crash neither loses nor repeats it.

mod caps;
mod commands;
mod feeds;
mod labels;
mod poll;
mod settings;
mod status;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::JoinHandle;
use tokio::time::sleep;
use tracing::warn;

use self::feeds::Feeds;
pub use self::settings::{
    DEFAULT_DOLLARS_PER_DAY, DEFAULT_DOLLARS_PER_RUN, DEFAULT_RUNS_PER_DAY, DEFAULT_WORKFLOW, NewTrigger, Trigger,
};
use super::Intake;
use crate::config::Origin;
use crate::runs::Runs;
use crate::store::{Owner, StoredTrigger};
use crate::team::Caller;

pub struct Triggers {
    intake: Intake,
    runs: Arc<Runs>,
    feeds: Feeds,
    public_origin: Option<Origin>,
    port: u16,
    /// Held from the search for a trigger until it is stored.
    edit_lock: Mutex<()>,
}

impl Triggers {
    pub fn new(intake: Intake, public_origin: Option<Origin>, port: u16) -> Self {
        let feeds = Feeds::new(intake.network.clone());
        Self { runs: intake.runs.clone(), intake, feeds, public_origin, port, edit_lock: Mutex::default() }
    }

    /// Returns when the server takes no more work.
    pub async fn poll_until_closing(self: Arc<Self>, interval: Duration) {
        let mut polls = HashMap::new();
        while !self.runs.services.closing.is_cancelled() {
            if let Err(error) = self.start_polls(&mut polls).await {
                warn!("cannot read the triggers: {error:#}");
            }
            self.runs.services.closing.run_until_cancelled(sleep(interval)).await;
        }
    }

    /// A repository's triggers take turns, since they share its issues. A slow forge holds up no other repository.
    async fn start_polls(self: &Arc<Self>, polls: &mut HashMap<String, JoinHandle<()>>) -> anyhow::Result<()> {
        // First, so that no poll starts from what an earlier one has changed since.
        polls.retain(|_, poll| !poll.is_finished());
        let mut by_repository: BTreeMap<String, Vec<StoredTrigger>> = BTreeMap::new();
        for trigger in self.runs.ledger.triggers().await? {
            by_repository.entry(trigger.repository.to_lowercase()).or_default().push(trigger);
        }
        for (repository, triggers) in by_repository {
            polls.entry(repository).or_insert_with(|| tokio::spawn(self.clone().poll_in_turn(triggers)));
        }
        Ok(())
    }

    async fn poll_in_turn(self: Arc<Self>, triggers: Vec<StoredTrigger>) {
        for trigger in triggers {
            if let Err(error) = self.poll(&trigger).await {
                warn!(repository = trigger.repository, label = trigger.label, "cannot record a poll: {error:#}");
            }
        }
    }

    /// In team mode, a trigger's runs and connections are the organization's.
    fn owner(&self) -> Option<Owner> {
        self.runs.services.team.as_ref().map(|_| Owner::organization())
    }

    fn caller(&self, name: String) -> Caller {
        Caller::Trigger { owner: self.owner(), name }
    }

    fn origin(&self) -> String {
        self.public_origin.as_ref().map_or_else(|| format!("http://127.0.0.1:{}", self.port), Origin::to_string)
    }
}
