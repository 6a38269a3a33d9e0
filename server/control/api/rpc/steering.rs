//! The methods by which later clients steer and suspend a run, and read its record of interventions.

use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_graph::Name;
use zeroshot_protocol::client::steering::{SteerSummary, Vector};
use zeroshot_protocol::intervention::{Message, Mode, Occasion};

use super::message::Error;
use super::params::page_size;
use super::runs::{self, RunStatus};
use super::session::{RunRef, Session};
use crate::api::views;
use crate::runs::Request;
use crate::store::StoredRun;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SteerParams {
    text: String,
    mode: Option<Mode>,
    node: Option<Name>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VectorsParams {
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct VectorParams {
    id: String,
}

pub async fn steer(
    session: &Session,
    subject: &RunRef,
    SteerParams { text, mode, node }: SteerParams,
) -> Result<Value, Error> {
    let run = session.find(subject).await?;
    session.check_is_current(&run).await?;
    let message = Message { text, mode: mode.unwrap_or_default(), node, occasion: Occasion::Steering };
    let steering = session.runs.intervene(&session.caller, run.attempt.id(), Request::Steer(message));
    let steers = steering.await.map_err(Error::from_intervention)?.steers();
    let mut result = json!(views::identity(&run.attempt, session.dialect()));
    result["steer"] = json!(steers.all.last().map(SteerSummary::of));
    Ok(result)
}

pub async fn suspend(session: &Session, subject: &RunRef) -> Result<RunStatus, Error> {
    let run = session.find(subject).await?;
    session.check_is_current(&run).await?;
    session
        .runs
        .intervene(&session.caller, run.attempt.id(), Request::Pause)
        .await
        .map_err(Error::from_intervention)?;
    runs::status(session, subject).await
}

pub async fn vectors(session: &Session, subject: &RunRef, params: VectorsParams) -> Result<Value, Error> {
    let limit = page_size(params.limit)?;
    let run = session.find(subject).await?;
    let all = vectors_of(session, &run).await?;
    let start = match &params.after {
        Some(after) => 1 + all.iter().position(|vector| vector.id == *after).ok_or_else(|| no_vector(after))?,
        None => 0,
    };
    let mut result = json!(views::identity(&run.attempt, session.dialect()));
    result["vectors"] = all.iter().skip(start).take(limit).map(Vector::summary).collect();
    if start + limit < all.len() {
        result["nextAfter"] = all[start + limit - 1].id.as_str().into();
    }
    Ok(result)
}

pub async fn vector(session: &Session, subject: &RunRef, VectorParams { id }: VectorParams) -> Result<Value, Error> {
    let all = vectors_of(session, &session.find(subject).await?).await?;
    all.iter().find(|vector| vector.id == id).map(Vector::full).ok_or_else(|| no_vector(&id))
}

/// Those of the attempt and of the attempts before it, oldest first.
async fn vectors_of(session: &Session, last: &StoredRun) -> anyhow::Result<Vec<Vector>> {
    let mut vectors = Vec::new();
    for run in session.runs.ledger.chain(last.attempt.chain).await? {
        if run.number > last.number {
            break;
        }
        let identity = views::identity(&run.attempt, session.dialect());
        if let Some(earlier) = run.attempt.resumed_from {
            vectors.push(Vector::continuation(identity, &earlier.to_string(), run.submitted_at));
        }
        let history = session.runs.history(run).await?;
        vectors.extend(Vector::all_in(identity, history.events.iter().map(|(time, event)| (*time, event))));
    }
    Ok(vectors)
}

fn no_vector(id: &str) -> Error {
    Error::refused("NOT_FOUND", format!("the run has no vector {id}"))
}
