//! Adds, changes, lists and deletes triggers.

use std::time::Duration;

use anyhow::{Context, anyhow};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;
use utoipa::ToSchema;
use uuid::Uuid;
use zeroshot_forge::{Error, EventFeed};
use zeroshot_protocol::spending::Cost;

use super::Triggers;
use super::labels::label_key;
use crate::error::ServiceError;
use crate::intake::workflows::{Delivery, Workflow};
use crate::store::{Day, StoredTrigger, now};
use crate::team::{Caller, audit};

/// With `auto`, an issue's text could talk the conductor out of the reviews.
pub const DEFAULT_WORKFLOW: Workflow = Workflow::Reviewed;
pub const DEFAULT_RUNS_PER_DAY: u32 = 10;
pub const DEFAULT_DOLLARS_PER_DAY: f64 = 50.0;
pub const DEFAULT_DOLLARS_PER_RUN: f64 = 10.0;
const MAX_RUNS_PER_DAY: u32 = 1000;
const MAX_LABEL_CHARS: usize = 255;
/// A person waits for the answer.
const CHECK_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct NewTrigger {
    /// As for a new run. A token for its host must be stored: in team mode, the organization's.
    repository: String,
    /// In any case.
    label: String,
    /// `reviewed` by default.
    workflow: Option<Workflow>,
    /// `pr` by default.
    delivery: Option<Delivery>,
    /// Runs and follow-ups in a day, in UTC. 10 by default.
    runs_per_day: Option<u32>,
    /// 50 by default.
    dollars_per_day: Option<f64>,
    /// The budget of each run and follow-up, if the day has that much left. 10 by default.
    dollars_per_run: Option<f64>,
}

/// Its JSON is a stored format.
#[derive(Serialize, Deserialize)]
pub struct Settings {
    pub workflow: Workflow,
    pub delivery: Delivery,
    pub runs_per_day: u32,
    pub cost_per_day: Cost,
    pub cost_per_run: Cost,
}

impl Settings {
    pub(super) fn of(trigger: &StoredTrigger) -> anyhow::Result<Self> {
        serde_json::from_str(&trigger.settings).context("the trigger's settings are damaged")
    }

    fn checked(new: &NewTrigger) -> Result<Self, ServiceError> {
        let cost = |field: &str, dollars: f64| {
            Cost::budget(dollars).map_err(|problem| ServiceError::invalid(format!("{field}: {problem}")))
        };
        let runs_per_day = new.runs_per_day.unwrap_or(DEFAULT_RUNS_PER_DAY);
        if !(1..=MAX_RUNS_PER_DAY).contains(&runs_per_day) {
            return Err(ServiceError::invalid(format!("runsPerDay must be from 1 to {MAX_RUNS_PER_DAY}")));
        }
        Ok(Self {
            workflow: new.workflow.unwrap_or(DEFAULT_WORKFLOW),
            delivery: new.delivery.unwrap_or(Delivery::Pr),
            runs_per_day,
            cost_per_day: cost("dollarsPerDay", new.dollars_per_day.unwrap_or(DEFAULT_DOLLARS_PER_DAY))?,
            cost_per_run: cost("dollarsPerRun", new.dollars_per_run.unwrap_or(DEFAULT_DOLLARS_PER_RUN))?,
        })
    }
}

/// A trigger as it is shown.
pub struct Trigger {
    pub stored: StoredTrigger,
    pub settings: Settings,
    pub runs_today: u32,
    pub cost_today: Cost,
}

impl Trigger {
    /// Whether its last error is from its last poll.
    pub fn is_failing(&self) -> bool {
        self.stored.error.as_ref().is_some_and(|(at, _)| Some(*at) == self.stored.polled_at)
    }
}

impl Triggers {
    pub async fn list(&self) -> anyhow::Result<Vec<Trigger>> {
        let mut triggers = Vec::new();
        for stored in self.runs.ledger.triggers().await? {
            triggers.push(self.shown(stored).await?);
        }
        Ok(triggers)
    }

    /// If the repository has a trigger with that label, this replaces its settings, and it keeps its counts.
    pub async fn set(&self, caller: &Caller, new: NewTrigger) -> Result<Trigger, ServiceError> {
        caller.must_be_admin("add or change a trigger")?;
        let settings = serde_json::to_string(&Settings::checked(&new)?).context("cannot write the settings")?;
        let label = new.label.trim().to_owned();
        if !(1..=MAX_LABEL_CHARS).contains(&label.chars().count()) || label.contains(char::is_control) {
            return Err(ServiceError::invalid(format!("a label has 1 to {MAX_LABEL_CHARS} characters, on one line")));
        }
        let Some(agent) = self.intake.default_agent(&self.caller(String::new())).await? else {
            let whose = if self.owner().is_some() { "a default agent of the organization" } else { "a default agent" };
            return Err(ServiceError::invalid(format!("a trigger's runs need {whose}: choose one at /ui/agent")));
        };
        self.runs.services.budgets.check_priced(&agent.plan()?)?;
        let access = self.intake.forge_access(&new.repository, self.owner().as_ref()).await?;
        let repository = format!("{}/{}", access.project.base, access.project.repository);
        let feed = self.feeds.open(&access).await?;
        let checking = timeout(CHECK_TIMEOUT, present_of(&feed, &label)).await;
        let unusable = format!("cannot watch {repository} with the stored token");
        let (began_at, earlier) = match checking {
            Ok(Ok(present)) => present,
            Ok(Err(Error::Transient { cause, .. })) => return Err(anyhow!("{unusable}: {cause}").into()),
            Ok(Err(refusal)) => return Err(ServiceError::invalid(format!("{unusable}: {refusal}"))),
            Err(_) => return Err(anyhow!("{unusable}: the forge did not answer").into()),
        };

        let ledger = &self.runs.ledger;
        let _editing = self.edit_lock.lock().await;
        let name_of = |repository: &str, label: &str| format!("{repository} {label}").to_lowercase();
        let name = name_of(&repository, &label);
        let existing = ledger.triggers().await?.into_iter().find(|it| name_of(&it.repository, &it.label) == name);
        let trigger = match existing {
            Some(existing) => StoredTrigger { label, settings, ..existing },
            None => {
                let id = Uuid::now_v7().to_string();
                for event in earlier {
                    ledger.record_event(&id, &label_key(&repository, event), None).await?;
                }
                let read_until = began_at;
                StoredTrigger { id, repository, label, settings, began_at, read_until, polled_at: None, error: None }
            }
        };
        ledger.store_trigger(&trigger).await?;
        audit(ledger, caller, "stored the trigger", format!("{} on {}", trigger.label, trigger.repository)).await;
        Ok(self.shown(trigger).await?)
    }

    /// Its runs go on.
    pub async fn delete(&self, caller: &Caller, id: &str) -> Result<(), ServiceError> {
        caller.must_be_admin("delete a trigger")?;
        let ledger = &self.runs.ledger;
        if let Some(trigger) = ledger.triggers().await?.into_iter().find(|trigger| trigger.id == id)
            && ledger.delete_trigger(id).await?
        {
            audit(ledger, caller, "deleted the trigger", format!("{} on {}", trigger.label, trigger.repository)).await;
        }
        Ok(())
    }

    async fn shown(&self, stored: StoredTrigger) -> anyhow::Result<Trigger> {
        let (runs_today, cost_today) = self.runs.ledger.trigger_usage(&stored.id, Day::at(now())).await?;
        Ok(Trigger { settings: Settings::of(&stored)?, stored, runs_today, cost_today })
    }
}

/// The forge's time, and the labelings so far that it cannot tell from later ones, since it has whole seconds.
async fn present_of(feed: &EventFeed, label: &str) -> Result<(i64, Vec<u64>), Error> {
    feed.check_access().await?;
    let time = feed.time()?;
    let mut earlier = Vec::new();
    for issue in feed.updates(time).await?.open_issues {
        if issue.has_label(label) {
            earlier.extend(feed.last_labeling(issue.number, label).await?.map(|event| event.id));
        }
    }
    Ok((time, earlier))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_are_read_as_format_11_stored_them() {
        let stored =
            r#"{"workflow":"careful","delivery":"merge","runs_per_day":3,"cost_per_day":20,"cost_per_run":10}"#;
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Settings>(stored).unwrap()).unwrap(), stored);
    }
}
