//! The methods by which later clients list the open questions, and read one.

use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::client::steering::Request;
use zeroshot_protocol::event::Event;
use zeroshot_protocol::hold::Hold;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::Action;

use super::message::Error;
use super::params::page_size;
use super::session::{RunRef, Session};
use crate::api::views;
use crate::runs::History;
use crate::store::StoredRun;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListParams {
    after: Option<RunId>,
    limit: Option<usize>,
}

pub async fn list(session: &Session, params: ListParams) -> Result<Value, Error> {
    session.check_may_list()?;
    let limit = page_size(params.limit)?;
    let dialect = session.dialect();
    let runs = session.runs.ledger.runs_with_a_question(params.after, dialect.has_parts(), limit + 1).await?;
    let mut requests = Vec::new();
    for run in runs.iter().take(limit) {
        if let Some(hold) = &run.state.hold {
            let mut entry = entry(session, run, hold, "pending");
            entry["expiresAt"] = json!(hold.until);
            requests.push(entry);
        }
    }
    let mut result = json!({"requests": requests});
    if runs.len() > limit {
        result["nextAfter"] = json!(views::identity(&runs[limit - 1].attempt, dialect).run_id);
    }
    Ok(result)
}

/// In a dialect with parts, and with none named, this is the latest question of any part.
pub async fn show(session: &Session, subject: &RunRef) -> Result<Value, Error> {
    let searches_parts = session.dialect().has_parts() && subject.part.is_none();
    let mut run = session.find(subject).await?;
    loop {
        let history = session.runs.history(run).await?;
        if let Some((hold, state)) = last_question(&history) {
            let mut result = entry(session, &history.run, hold, state);
            result["request"] = json!(Request::of(hold));
            if let Some(successor) = history.run.successor {
                let field = if session.dialect().has_parts() { "successorPartId" } else { "successorRunId" };
                result[field] = json!(successor);
            }
            return Ok(result);
        }
        let Some(earlier) = history.run.attempt.resumed_from.filter(|_| searches_parts) else {
            return Err(Error::refused("NOT_FOUND", "the run has asked no question"));
        };
        run = session.runs.get(earlier).await?;
    }
}

fn entry(session: &Session, run: &StoredRun, hold: &Hold, state: &str) -> Value {
    let mut entry = json!(views::identity(&run.attempt, session.dialect()));
    entry["node"] = json!(hold.node);
    entry["createdAt"] = json!(hold.since);
    entry["state"] = json!(state);
    entry
}

/// With its state.
fn last_question(history: &History) -> Option<(&Hold, &'static str)> {
    let mut state = if history.run.state.is_ending() { "stopped" } else { "pending" };
    for (_, event) in history.events.iter().rev() {
        match event {
            Event::Held(hold) if hold.question().is_some() => return Some((hold, state)),
            Event::Intervened(intervention) => match intervention.action {
                Action::Answer { .. } => state = "answered",
                Action::Expire { .. } => state = "expired",
                _ => {}
            },
            _ => {}
        }
    }
    None
}
