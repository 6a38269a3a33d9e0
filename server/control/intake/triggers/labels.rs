//! Starts a run for an issue that has got the trigger's label.

use anyhow::Context;
use zeroshot_forge::{Event, UpdatedIssue};
use zeroshot_protocol::forge::{Discussion, ForgeKind};
use zeroshot_protocol::ids::RunId;

use super::caps::{Allowance, RESERVED};
use super::poll::{Poll, Progress};
use super::status::SEE_THE_SERVER;
use crate::error::ServiceError;
use crate::intake::NewRunParams;
use crate::runs::owned_key;
use crate::store::TriggeredRun;
use crate::team::Caller;

const HINT_FOR_GITEA: &str =
    " In a private repository, put it on last: a later comment, assignee or label looks like an edit of the text.";

/// It is also the run's submission key.
pub fn label_key(repository: &str, event: u64) -> String {
    format!("trigger:{}:label:{event}", repository.to_lowercase())
}

enum Outcome {
    Started(RunId),
    Refused(String),
    Postponed,
}

impl Poll<'_> {
    pub async fn take_label(&self, issue: &UpdatedIssue) -> anyhow::Result<Progress> {
        let Some(event) = self.feed.last_labeling(issue.number, &self.trigger.label).await? else {
            return Ok(Progress::Done);
        };
        let key = label_key(&self.trigger.repository, event.id);
        let Some(author) = self.author_of_new(&event, &key).await? else { return Ok(Progress::Done) };
        let caller = self.triggers.caller(format!("{author} (label {})", self.trigger.label));
        let discussion = Discussion::Issue(issue.number);
        let started = match self.start(issue, &event, &key, caller).await {
            Ok(Outcome::Started(run)) => {
                self.set_run(discussion, run).await?;
                Some(TriggeredRun { chain: run, issue: Some(issue.number) })
            }
            Ok(Outcome::Refused(why)) => {
                self.set_notice(discussion, not_started(&why)).await?;
                None
            }
            Ok(Outcome::Postponed) => {
                let notice = format!("No run has started yet: {RESERVED}. It starts later, if the label stays.");
                self.tell_of_delay(discussion, notice).await?;
                return Ok(Progress::Postponed);
            }
            Err(ServiceError::Unavailable(error)) => {
                let notice = "No run has started yet, because of an error that the server's page of triggers shows. \
                              The server tries again for as long as the label stays.";
                self.tell_of_delay(discussion, notice.to_owned()).await?;
                return Err(error).with_context(|| format!("cannot start a run for {}", issue.url));
            }
            Err(refusal) => {
                let hint = if self.forge == ForgeKind::Gitea { HINT_FOR_GITEA } else { "" };
                self.set_notice(discussion, not_started(SEE_THE_SERVER) + hint).await?;
                self.ledger.record_event(&self.trigger.id, &key, None).await?;
                return Err(refusal).with_context(|| format!("no run was started for {}", issue.url));
            }
        };
        self.ledger.record_event(&self.trigger.id, &key, started).await?;
        Ok(Progress::Done)
    }

    /// Gitea does not tell a comment from an edit of the issue's text, so after ours the run could no longer start.
    async fn tell_of_delay(&self, issue: Discussion, notice: String) -> anyhow::Result<()> {
        if self.forge == ForgeKind::Gitea {
            return Ok(());
        }
        self.set_notice(issue, notice).await
    }

    async fn start(
        &self,
        issue: &UpdatedIssue,
        event: &Event,
        key: &str,
        caller: Caller,
    ) -> Result<Outcome, ServiceError> {
        // The server has stopped between the run's start and the event's record.
        if let Some(first) = self.ledger.submission_with_key(&owned_key(&caller, key)).await? {
            return Ok(Outcome::Started(first.run));
        }
        if self.live_run_of(issue.number).await?.is_some() {
            return Ok(Outcome::Refused("this issue's earlier run had not ended".to_owned()));
        }
        let budget = match self.allowance().await? {
            Allowance::Budget(budget) => budget,
            Allowance::Reserved => return Ok(Outcome::Postponed),
            Allowance::UsedUp(cap) => return Ok(Outcome::Refused(cap)),
        };
        let params = NewRunParams {
            repository: Some(self.trigger.repository.clone()),
            task_from: Some(issue.url.clone()),
            workflow: Some(self.settings.workflow),
            delivery: Some(self.settings.delivery),
            key: Some(key.to_owned()),
            budget_usd: Some(budget.dollars()),
            ..NewRunParams::default()
        };
        self.triggers.intake.start(params, caller, self.triggers.origin(), Some(event.at)).await.map(Outcome::Started)
    }
}

fn not_started(why: &str) -> String {
    format!("The label started no run: {why}. To try again, take it off and put it on.")
}
