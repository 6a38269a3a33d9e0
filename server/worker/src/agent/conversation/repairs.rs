//! Sends a worker back to its files until the project's checks pass on them, a few times at most.

use std::pin::pin;

use serde_json::Value;
use zeroshot_protocol::event::Level;

use super::{Conversation, Malformed, Next};

const MAX_REPAIRS: u32 = 3;

impl Conversation<'_, '_> {
    /// Also returns whether it ran out of time, toward which the checks here do not count.
    ///
    /// An answer stands even if the checks still fail. Control decides what that means for the run.
    pub async fn run_with_repairs(mut self) -> (anyhow::Result<Result<Value, Malformed>>, bool) {
        let has_task = self.job.resumed.is_some_and(|progress| progress.has_answered);
        let mut next = if has_task { self.if_resumable(Next::Continuation) } else { Next::Task };
        let mut repairs = 0;
        loop {
            let (outcome, out_of_time) = self.waits.within_timeout(self.cancel, self.run(next)).await;
            let has_answered = matches!(outcome, Ok(Ok(_))) && !out_of_time;
            let is_due = self.job.must_pass_checks && !self.job.check_plan.checks.is_empty();
            if !has_answered || !is_due || self.checks.agents.count() > 1 {
                return (outcome, out_of_time);
            }

            self.check_report = self.failure_report().await;
            let name = self.harness.name();
            next = if self.cancel.is_cancelled() {
                return (Err(anyhow::anyhow!("the execution was stopped")), false);
            } else if self.check_report.is_some() && repairs < MAX_REPAIRS {
                repairs += 1;
                let notice =
                    format!("The checks have not passed, so {name} gets try {repairs} of {MAX_REPAIRS} at a repair");
                self.log.note(Level::Warn, &notice).await;
                self.if_resumable(Next::Repair)
            } else if self.mailbox.count() > self.heard {
                self.if_resumable(Next::Steering)
            } else {
                return (outcome, false);
            };
            self.checks.reopen_files(self.cancel).await;
        }
    }

    /// `None` if the checks pass, or come to no result. A person's message ends them, since it may change the files.
    async fn failure_report(&mut self) -> Option<String> {
        let stop = self.cancel.child_token();
        let mut assessing = pin!(self.checks.assess(&self.job.check_plan, 1, &stop));
        let result = tokio::select! {
            result = &mut assessing => result,
            () = self.mailbox.has_more_than(self.heard) => {
                stop.cancel();
                assessing.await
            }
        };
        match result {
            Ok(result) => result?.err().map(|failures| failures.report()),
            Err(_) if stop.is_cancelled() => None,
            Err(error) => {
                self.log.note(Level::Warn, &format!("The checks could not run: {error:#}")).await;
                None
            }
        }
    }
}
