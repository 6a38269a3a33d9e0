//! Steers a run, or follows it up, when someone writes `/zeroshot TEXT` on its pull request.

use anyhow::Context;
use zeroshot_forge::COMMAND;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::forge::Discussion;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::{Message, Occasion};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::text::without_terminal_sequences;

use super::caps::{Allowance, RESERVED};
use super::poll::{Poll, Progress};
use super::status::SEE_THE_SERVER;
use crate::error::ServiceError;
use crate::runs::{Request, Requester};
use crate::store::{StoredRun, TriggeredRun};
use crate::team::Caller;

/// A comment that counts.
struct Command {
    /// Its name has the comment's ID.
    caller: Caller,
    text: String,
    is_edited: bool,
    /// The chain that has worked on the pull request, and the issue whose label started that.
    chain: RunId,
    issue: Option<u64>,
}

enum Outcome {
    Steered(RunId),
    FollowedUp(RunId),
    Refused(String),
    /// With the reason, if that may last.
    Postponed(Option<&'static str>),
}

impl Poll<'_> {
    pub async fn take_commands(&self, pull: u64, url: &str) -> anyhow::Result<Progress> {
        let Some(chain) = self.ledger.chain_of_pull_request(url).await? else { return Ok(Progress::Done) };
        let (trigger, issue) = self.ledger.origin_of_chain(chain).await?;
        // A follow-up counts against the caps of the trigger that has started the run.
        if trigger.is_some_and(|trigger| trigger != self.trigger.id) {
            return Ok(Progress::Done);
        }
        for event in self.feed.commands(pull).await? {
            let key = format!("trigger:{}:comment:{}", self.trigger.repository.to_lowercase(), event.id);
            let Some(author) = self.author_of_new(&event, &key).await? else { continue };
            let caller = self.triggers.caller(format!("{author} (comment {})", event.id));
            let command = Command {
                caller,
                text: without_terminal_sequences(&event.text),
                is_edited: event.is_edited,
                chain,
                issue,
            };
            let outcome = match self.carry_out(command).await {
                Ok(outcome) => outcome,
                Err(ServiceError::Unavailable(error)) => {
                    return Err(error).with_context(|| format!("cannot carry out a command on {url}"));
                }
                Err(refusal) => {
                    self.record(Outcome::Refused(SEE_THE_SERVER.to_owned()), pull, issue, &key).await?;
                    return Err(refusal).with_context(|| format!("a command on {url} was refused"));
                }
            };
            // Commands are carried out in their order.
            if self.record(outcome, pull, issue, &key).await? == Progress::Postponed {
                return Ok(Progress::Postponed);
            }
        }
        Ok(Progress::Done)
    }

    async fn record(&self, outcome: Outcome, pull: u64, issue: Option<u64>, key: &str) -> anyhow::Result<Progress> {
        let discussion = Discussion::Pull(pull);
        let mut started = None;
        match outcome {
            Outcome::Steered(run) => self.set_run(discussion, run).await?,
            Outcome::FollowedUp(run) => {
                self.set_run(discussion, run).await?;
                if let Some(issue) = issue {
                    self.set_run(Discussion::Issue(issue), run).await?;
                }
                started = Some(TriggeredRun { chain: self.triggers.runs.get(run).await?.attempt.chain, issue });
            }
            Outcome::Refused(why) => {
                self.set_notice(discussion, format!("The last command did nothing: {why}.")).await?
            }
            Outcome::Postponed(why) => {
                if let Some(why) = why {
                    self.set_notice(discussion, format!("The last command is carried out later: {why}.")).await?;
                }
                return Ok(Progress::Postponed);
            }
        }
        self.ledger.record_event(&self.trigger.id, key, started).await?;
        Ok(Progress::Done)
    }

    async fn carry_out(&self, command: Command) -> Result<Outcome, ServiceError> {
        let runs = &self.triggers.runs;
        if command.text.trim().is_empty() {
            return Ok(Outcome::Refused(format!("say what is to be done after `{COMMAND}`")));
        }
        let Some(run) = self.latest_attempt(self.ledger.last_attempt(command.chain).await?).await? else {
            return Ok(Outcome::Refused("the run has been deleted".to_owned()));
        };
        let id = run.attempt.id();
        let history = runs.history(run).await?;
        let by = command.caller.actor();
        // The server has stopped between the command and its record.
        if history.steers().all.iter().any(|sent| sent.steer.by == by) {
            let is_its_own = history.run.attempt.submitted_by == by;
            return Ok(if is_its_own { Outcome::FollowedUp(id) } else { Outcome::Steered(id) });
        }
        // Others than its author may edit a comment.
        if command.is_edited {
            return Ok(Outcome::Refused("it was edited before it was read, so write it anew".to_owned()));
        }
        if history.run.state.result.is_some() {
            return self.follow_up(&history.run, command).await;
        }
        let message = Message::standing(command.text, Occasion::Steering);
        match runs.intervene(&command.caller, id, Request::Steer(message)).await {
            Ok(_) => Ok(Outcome::Steered(id)),
            Err(refusal) => {
                // A run that is ending takes no message, and the next poll follows it up.
                let is_ending = runs.with_inbox(runs.get(id).await?).await?.state.is_ending();
                if is_ending { Ok(Outcome::Postponed(None)) } else { Err(refusal) }
            }
        }
    }

    async fn follow_up(&self, run: &StoredRun, command: Command) -> Result<Outcome, ServiceError> {
        let runs = &self.triggers.runs;
        // It would use the member's own keys.
        if run.attempt.owner != self.triggers.owner() {
            return Ok(Outcome::Refused("the run is a member's own, and is followed up on the server".to_owned()));
        }
        if let Some(issue) = command.issue
            && self.live_run_of(issue).await?.is_some()
        {
            return Ok(Outcome::Refused(format!("issue #{issue} has a later run, which has not ended")));
        }
        let allowed = match self.allowance().await? {
            Allowance::Budget(budget) => budget,
            Allowance::Reserved => return Ok(Outcome::Postponed(Some(RESERVED))),
            Allowance::UsedUp(cap) => return Ok(Outcome::Refused(cap)),
        };
        let spent = run.state.total_spending().priced;
        // A budget that a person has given a run is not raised from the forge, nor is the operator's passed.
        let ceiling = if command.issue.is_some() { runs.services.budgets.run } else { self.own_budget(run).await? };
        let budget = ceiling.map_or(spent.plus(allowed), |ceiling| ceiling.min(spent.plus(allowed)));
        if budget <= spent {
            return Ok(Outcome::Refused("the run has spent its whole budget".to_owned()));
        }
        let requester = Requester {
            caller: command.caller,
            origin: self.triggers.origin(),
            secrets: Secrets::default(),
            authorship: Authorship::default(),
        };
        Ok(Outcome::FollowedUp(runs.follow_up(run.attempt.id(), command.text, Some(budget), requester).await?))
    }

    /// For a run that no label has started: the budget of its first attempt, or else the operator's.
    async fn own_budget(&self, run: &StoredRun) -> anyhow::Result<Option<Cost>> {
        let first = self.ledger.run(run.attempt.chain).await?;
        Ok(first.and_then(|first| first.state.budget.limit).or(self.triggers.runs.services.budgets.run))
    }
}
