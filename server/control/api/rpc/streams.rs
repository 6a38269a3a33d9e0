//! The JSON-RPC methods that subscribe: which attempts they read, and from where.

use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::event::{Event, Usage};
use zeroshot_protocol::ids::{Cursor, ExecutionRef, PartCursor};

use super::message::Error;
use super::methods::Call;
use super::pace::{Pace, Start};
use super::session::Subject;
use super::subscriptions::{Part, Subscription};
use crate::store::{Selection, StoredRun};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct WatchParams {
    from_cursor: Option<PartCursor>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct LogsParams {
    from_cursor: Option<PartCursor>,
    execution: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AttachParams {
    execution: String,
}

/// An attempt to read, and from where.
type Leg = (StoredRun, Cursor);

impl Call {
    pub(super) async fn watch(&self, (subject, params): (Subject, WatchParams)) -> Result<(), Error> {
        let legs = self.legs(&subject, params.from_cursor).await?;
        let earlier = self.earlier_parts(&subject, &legs[legs.len() - 1].0).await?;
        let spent = earlier.iter().filter_map(|run| run.state.usage).reduce(Usage::plus);
        let mut subscription = self.subscribe_to(&legs[0]).await?;
        for (index, (run, from)) in legs.iter().enumerate() {
            // A status is the sum of everything before it, so the reading starts at the beginning.
            let follower = self.session.runs.follow(run, Selection::Lifecycle, Cursor(0)).await;
            subscription
                .statuses(
                    follower,
                    &run.attempt.label(self.session.dialect()),
                    *from,
                    if index + 1 == legs.len() { Part::Last { spent } } else { Part::Earlier },
                )
                .await;
        }
        subscription.close().await;
        Ok(())
    }

    pub(super) async fn logs(&self, (subject, params): (Subject, LogsParams)) -> Result<(), Error> {
        let (mut legs, mut selection) = (self.legs(&subject, params.from_cursor).await?, Selection::Logs);
        if let Some(execution) = &params.execution {
            // Parts number their executions alike, so it is the latest of that name.
            selection = loop {
                let leg = legs.pop().ok_or_else(no_execution)?;
                if let Some(number) = self.find_execution(&leg.0, execution).await? {
                    legs = vec![leg];
                    break Selection::Execution(number);
                }
            };
        }
        let mut subscription = self.subscribe_to(&legs[0]).await?;
        for (run, from) in &legs {
            let follower = self.session.runs.follow(run, selection, *from).await;
            subscription.logs(follower, run.attempt.identity(self.session.dialect()), *from).await;
        }
        subscription.close().await;
        Ok(())
    }

    pub(super) async fn attach(
        &self,
        (subject, AttachParams { execution }): (Subject, AttachParams),
    ) -> Result<(), Error> {
        let run = self.session.find(&subject).await?;
        let number = self.find_execution(&run, &execution).await?.ok_or_else(no_execution)?;
        if run.state.execution(number).is_none() {
            let message = "execution is no longer active; `zeroshot logs --execution` has its output";
            return Err(Error::refused("GONE", message));
        }
        let identity = run.attempt.identity(self.session.dialect());
        let mut result = json!(identity);
        result["execution"] = json!(execution);
        let mut subscription = self.subscribe(result, Start::Midway).await?;
        let follower = self.session.runs.follow(&run, Selection::Execution(number), run.head).await;
        subscription.activity(follower, identity, &execution).await;
        subscription.close().await;
        Ok(())
    }

    /// One at least. Where a run has parts and the call names none, all from the bookmark's on.
    async fn legs(&self, subject: &Subject, from: Option<PartCursor>) -> Result<Vec<Leg>, Error> {
        let run = self.session.find(subject).await?;
        let mut attempts = self.earlier_parts(subject, &run).await?;
        let last = run.attempt.id();
        attempts.push(run);
        let mut legs = Vec::from_iter(attempts.into_iter().map(|run| (run, Cursor(0))));
        if let Some(PartCursor { cursor, part }) = from {
            let invalid = |problem: String| Error::bad_params(format!("params.fromCursor: the cursor {problem}"));
            let index = legs.iter().position(|(run, _)| run.attempt.id() == part.unwrap_or(last));
            legs.drain(..index.ok_or_else(|| invalid("is of another run or part".to_owned()))?);
            if cursor > legs[0].0.head {
                return Err(invalid(format!("{cursor} is ahead of the run's latest, {}", legs[0].0.head)));
            }
            legs[0].1 = cursor;
        }
        Ok(legs)
    }

    async fn earlier_parts(&self, subject: &Subject, last: &StoredRun) -> anyhow::Result<Vec<StoredRun>> {
        if !self.session.dialect().has_parts() || subject.part.is_some() {
            return Ok(Vec::new());
        }
        let chain = self.session.runs.ledger.chain(last.attempt.chain).await?;
        Ok(chain.into_iter().filter(|run| run.number < last.number).collect())
    }

    async fn subscribe_to(&self, (run, from): &Leg) -> Result<Subscription<'_>, Error> {
        let identity = run.attempt.identity(self.session.dialect());
        let start = if *from == Cursor(0) { Start::Beginning } else { Start::Midway };
        self.subscribe(json!({"runId": identity.run_id, "atCursor": identity.part_cursor(*from)}), start).await
    }

    /// Sends the call's result, which must reach the client before any event.
    async fn subscribe(&self, mut result: Value, start: Start) -> Result<Subscription<'_>, Error> {
        result["subscriptionId"] = json!(self.subscription);
        self.reply(&result).await?;
        Ok(Subscription::new(&self.subscription, &self.outbox, Pace::for_request(&self.id, start)))
    }

    async fn find_execution(&self, run: &StoredRun, reference: &str) -> Result<Option<u64>, Error> {
        let Some(number) = ExecutionRef::number_in(reference) else { return Ok(None) };
        let events = self.session.runs.ledger.events(run.number, Selection::Execution(number), Cursor(0)).await?;
        Ok(match events.into_iter().next().map(|first| first.event) {
            Some(Event::ExecutionStarted(started)) if ExecutionRef::from(&started).to_string() == reference => {
                Some(number)
            }
            _ => None,
        })
    }
}

fn no_execution() -> Error {
    Error::refused("NOT_FOUND", "execution was not found")
}
