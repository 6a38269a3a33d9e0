//! The methods that subscribe: which attempts they read, and from where.

use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::event::{Event, Usage};
use zeroshot_protocol::ids::{Cursor, ExecutionRef, PartCursor};

use super::message::Error;
use super::session::{RunRef, Session};
use super::subscriptions::{Part, Subscription};
use crate::api::views;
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

/// An attempt to read, and the cursor after which its events are sent.
pub struct Segment {
    run: StoredRun,
    from: Cursor,
}

/// What a subscription will send. Each list of segments has at least one.
pub enum Feed {
    Statuses { segments: Vec<Segment>, earlier_usage: Option<Usage> },
    Logs { segments: Vec<Segment>, selection: Selection },
    Activity { run: Box<StoredRun>, number: u64, execution: String },
}

impl Feed {
    /// The result of the call that subscribed, without the subscription's ID.
    pub fn result(&self, dialect: Dialect) -> Value {
        match self {
            Self::Statuses { segments, .. } | Self::Logs { segments, .. } => {
                let Segment { run, from } = &segments[0];
                let identity = views::identity(&run.attempt, dialect);
                json!({"runId": identity.run_id, "atCursor": identity.part_cursor(*from)})
            }
            Self::Activity { run, execution, .. } => {
                let mut result = json!(views::identity(&run.attempt, dialect));
                result["execution"] = json!(execution);
                result
            }
        }
    }

    /// Sends all events as they are committed, and then closes the subscription.
    pub async fn send(self, session: &Session, mut subscription: Subscription<'_>) {
        match self {
            Self::Statuses { segments, earlier_usage } => {
                for (index, Segment { run, from }) in segments.iter().enumerate() {
                    // A status is the sum of all earlier events, so the follower starts at the beginning.
                    let follower = session.runs.follow(run, Selection::Lifecycle, Cursor(0));
                    let part = if index + 1 == segments.len() { Part::Last { earlier_usage } } else { Part::Earlier };
                    subscription.statuses(follower, run, session.dialect(), *from, part).await;
                }
            }
            Self::Logs { segments, selection } => {
                for Segment { run, from } in &segments {
                    let follower = session.runs.follow(run, selection, *from);
                    subscription.logs(follower, views::identity(&run.attempt, session.dialect()), *from).await;
                }
            }
            Self::Activity { run, number, execution } => {
                let follower = session.runs.follow(&run, Selection::Execution(number), run.head);
                subscription.activity(follower, views::identity(&run.attempt, session.dialect()), &execution).await;
            }
        }
        subscription.close().await;
    }
}

pub async fn watch(session: &Session, subject: &RunRef, params: WatchParams) -> Result<Feed, Error> {
    let segments = segments(session, subject, params.from_cursor).await?;
    let earlier = earlier_parts(session, subject, &segments[segments.len() - 1].run).await?;
    let earlier_usage = earlier.iter().filter_map(|run| run.state.usage).reduce(Usage::plus);
    Ok(Feed::Statuses { segments, earlier_usage })
}

pub async fn logs(session: &Session, subject: &RunRef, params: LogsParams) -> Result<Feed, Error> {
    let segments = segments(session, subject, params.from_cursor).await?;
    let Some(execution) = &params.execution else { return Ok(Feed::Logs { segments, selection: Selection::Logs }) };
    // Several parts can have an execution of the same name. The latest is meant.
    for segment in segments.into_iter().rev() {
        if let Some(number) = find_execution(session, &segment.run, execution).await? {
            return Ok(Feed::Logs { segments: vec![segment], selection: Selection::Execution(number) });
        }
    }
    Err(no_execution())
}

pub async fn attach(
    session: &Session,
    subject: &RunRef,
    AttachParams { execution }: AttachParams,
) -> Result<Feed, Error> {
    let run = session.find(subject).await?;
    let number = find_execution(session, &run, &execution).await?.ok_or_else(no_execution)?;
    if run.state.execution(number).is_none() {
        let message = "execution is no longer active; `zeroshot logs --execution` has its output";
        return Err(Error::refused("GONE", message));
    }
    Ok(Feed::Activity { run: Box::new(run), number, execution })
}

/// Returns at least one segment. If the dialect has parts and the call names none, there is a segment for each part,
/// starting with the part that `from` is in.
async fn segments(session: &Session, subject: &RunRef, from: Option<PartCursor>) -> Result<Vec<Segment>, Error> {
    let run = session.find(subject).await?;
    let mut attempts = earlier_parts(session, subject, &run).await?;
    let last = run.attempt.id();
    attempts.push(run);
    let mut segments = Vec::from_iter(attempts.into_iter().map(|run| Segment { run, from: Cursor(0) }));
    if let Some(PartCursor { cursor, part }) = from {
        let invalid = |problem: String| Error::bad_params(format!("params.fromCursor: the cursor {problem}"));
        let index = segments.iter().position(|segment| segment.run.attempt.id() == part.unwrap_or(last));
        segments.drain(..index.ok_or_else(|| invalid("is of another run or part".to_owned()))?);
        let first = &mut segments[0];
        if cursor > first.run.head {
            return Err(invalid(format!("{cursor} is ahead of the run's latest, {}", first.run.head)));
        }
        first.from = cursor;
    }
    Ok(segments)
}

async fn earlier_parts(session: &Session, subject: &RunRef, last: &StoredRun) -> anyhow::Result<Vec<StoredRun>> {
    if !session.dialect().has_parts() || subject.part.is_some() {
        return Ok(Vec::new());
    }
    let chain = session.runs.ledger.chain(last.attempt.chain).await?;
    Ok(chain.into_iter().filter(|run| run.number < last.number).collect())
}

async fn find_execution(session: &Session, run: &StoredRun, reference: &str) -> Result<Option<u64>, Error> {
    let Some(number) = ExecutionRef::number_in(reference) else { return Ok(None) };
    let events = session.runs.ledger.events(run.number, Selection::Execution(number), Cursor(0)).await?;
    Ok(match events.into_iter().next().map(|first| first.event) {
        Some(Event::ExecutionStarted(started)) if ExecutionRef::from(&started).to_string() == reference => Some(number),
        _ => None,
    })
}

fn no_execution() -> Error {
    Error::refused("NOT_FOUND", "execution was not found")
}
