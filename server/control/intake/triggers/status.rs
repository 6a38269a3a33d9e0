//! The one comment on an issue or a pull request, which tells how its run is doing.
//!
//! Anyone may be able to read it, so it has no text of an agent's, and no cause of a failure.

use anyhow::Context;
use zeroshot_forge::{COMMAND, Error};
use zeroshot_protocol::event::{Publication, RunResult};
use zeroshot_protocol::forge::Discussion;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::receipt::code;
use zeroshot_protocol::state::WaitingFor;
use zeroshot_protocol::text::abridge;

use super::poll::Poll;
use crate::config::Origin;
use crate::store::{RunStatus, StoredRun, TriggerStatus};

/// Stands for a refusal, which may name connections or hold what Git has printed.
pub const SEE_THE_SERVER: &str = "the server's page of triggers shows why";
const MAX_QUOTED_BYTES: usize = 1000;

/// Text from elsewhere, in which the forge finds no markup and no mention.
fn quoted(text: &str) -> String {
    code(&abridge(text, MAX_QUOTED_BYTES))
}

impl Poll<'_> {
    pub async fn set_run(&self, discussion: Discussion, run: RunId) -> anyhow::Result<()> {
        let status = self.status_of(discussion).await?;
        let trigger = self.trigger.id.clone();
        let status = TriggerStatus { trigger, run: Some(run), notice: None, is_settled: false, ..status };
        self.ledger.store_trigger_status(&status).await
    }

    pub async fn set_notice(&self, discussion: Discussion, notice: String) -> anyhow::Result<()> {
        let status = self.status_of(discussion).await?;
        if status.notice.as_ref() == Some(&notice) {
            return Ok(());
        }
        let trigger = self.trigger.id.clone();
        let status = TriggerStatus { trigger, notice: Some(notice), is_settled: false, ..status };
        self.ledger.store_trigger_status(&status).await
    }

    /// Whichever of the repository's triggers has started it.
    pub async fn live_run_of(&self, issue: u64) -> anyhow::Result<Option<StoredRun>> {
        let run = self.run_of(&self.status_of(Discussion::Issue(issue)).await?).await?;
        Ok(run.filter(|run| run.state.result.is_none()))
    }

    pub async fn update_comment(&self, before: TriggerStatus) -> anyhow::Result<()> {
        let mut status = before.clone();
        let run = self.run_of(&status).await?;
        let mut paragraphs = match &run {
            Some(run) => describe(run, self.triggers.public_origin.as_ref()),
            None => Vec::from_iter(status.run.map(|id| format!("The run `{id}` has been deleted."))),
        };
        paragraphs.extend(status.notice.clone());
        let text = format!("**Zeroshot**\n\n{}", paragraphs.join("\n\n"));
        status.run = run.as_ref().map(|run| run.attempt.id()).or(status.run);
        status.is_settled = run.is_none_or(|run| run.state.result.is_some());

        let mut outcome = Ok(());
        if text != status.shown {
            match self.feed.show_status(status.discussion, status.comment, &text).await {
                Ok(comment) => {
                    status.comment = Some(comment);
                    status.shown = text;
                }
                // As for an issue that has been deleted. Only another text is worth another try.
                Err(refusal @ Error::Refused(_)) => {
                    status.shown = text;
                    outcome = Err(refusal);
                }
                Err(error) => {
                    status.is_settled = false;
                    outcome = Err(error);
                }
            }
        }
        if status != before {
            self.ledger.store_trigger_status(&status).await?;
        }
        outcome.context("cannot write a status comment")
    }

    async fn status_of(&self, discussion: Discussion) -> anyhow::Result<TriggerStatus> {
        let repository = self.trigger.repository.to_lowercase();
        let stored = self.ledger.trigger_status(&repository, discussion).await?;
        Ok(stored.unwrap_or_else(|| TriggerStatus {
            repository,
            discussion,
            trigger: self.trigger.id.clone(),
            run: None,
            notice: None,
            comment: None,
            shown: String::new(),
            is_settled: false,
        }))
    }

    async fn run_of(&self, status: &TriggerStatus) -> anyhow::Result<Option<StoredRun>> {
        let Some(id) = status.run else { return Ok(None) };
        self.latest_attempt(self.ledger.run(id).await?).await
    }
}

fn describe(run: &StoredRun, public_origin: Option<&Origin>) -> Vec<String> {
    let id = run.attempt.id();
    let name = match public_origin {
        Some(origin) => format!("[The run]({origin}/ui/runs/{id})"),
        None => format!("The run `{id}`"),
    };
    let state = &run.state;
    let doing = match (run.status(), &state.result, state.waiting_for()) {
        (RunStatus::Stopped, ..) => "was stopped".to_owned(),
        (_, Some(RunResult::Failed(failure)), _) => format!("has failed with {}", quoted(&failure.reason)),
        (_, Some(RunResult::Succeeded { .. }), _) => "has succeeded".to_owned(),
        (_, None, Some(waiting)) => format!("is waiting for {}", awaited(waiting)),
        (RunStatus::Queued, ..) => "is queued".to_owned(),
        _ => "is at work".to_owned(),
    };
    let mut paragraphs = vec![format!("{name} {doing}.")];
    if let Some((_, url)) = state.pull_request() {
        paragraphs
            .push(format!("Its pull request is {url}. A comment there that begins with `{COMMAND}` asks for more."));
    } else if let Some(Publication::Branch { name }) = state.published.last() {
        paragraphs.push(format!("Its change is on the branch {}.", quoted(name)));
    }
    // While agents are at work, every poll would find another cost, and edit the comment.
    if (state.result.is_some() || state.waiting_for().is_some())
        && let Some(cost) = state.total_spending().cost_in_words()
    {
        paragraphs.push(format!("The models have cost {cost}."));
    }
    paragraphs
}

fn awaited(waiting: WaitingFor) -> String {
    match waiting {
        WaitingFor::Forge(wait) if wait.awaited.is_person => "someone to act on its pull request".to_owned(),
        WaitingFor::Forge(_) => "its pull request's checks or merge".to_owned(),
        WaitingFor::Model(wait) if wait.obstacle.is_budget() => "a higher budget, on the server".to_owned(),
        WaitingFor::Model(_) => "its model's provider".to_owned(),
        WaitingFor::Hold(_) => format!("{}, on the server", waiting.what()),
    }
}
