//! The methods for checkpoints and resuming.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use zeroshot_protocol::authorship::{Author, Authorship};
use zeroshot_protocol::client::ListedCheckpoint;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::event::Position;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::replacement::Replacement;
use zeroshot_protocol::secrets::{Secret, Secrets};

use super::message::Error;
use super::params::page_size;
use super::session::{RunRef, Session};
use crate::api::views;
use crate::runs::{Request, Requester, Resume, ResumePoint, START};
use crate::store::StoredRun;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CheckpointsParams {
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResumeParams {
    #[serde(alias = "successorPartId")]
    successor_run_id: RunId,
    from: Option<Start>,
    runtime: Option<Replacement>,
    connections: Option<BTreeMap<String, BTreeMap<String, Secret>>>,
    github_token: Option<Secret>,
    /// Ignored, since it only repeats the source's connection.
    #[serde(rename = "gitCredentials")]
    _git_credentials: Option<IgnoredAny>,
    commit_identity: Option<Author>,
    commit_co_author: Option<Author>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RequirementsParams {
    runtime: Option<Replacement>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Start {
    Restart {},
    Checkpoint {
        checkpoint_id: String,
    },
    Answer {
        #[serde(default)]
        signals: Value,
        #[serde(default)]
        output: Value,
    },
    Expiry {},
}

pub async fn checkpoints(session: &Session, subject: &RunRef, params: CheckpointsParams) -> Result<Value, Error> {
    let limit = page_size(params.limit)?;
    let run = session.find(subject).await?;
    let all = checkpoints_of(session, &run).await?;
    let start = match &params.after {
        Some(after) => {
            let index = all.iter().position(|(id, ..)| id == after.trim());
            1 + index.ok_or_else(|| Error::refused("NOT_FOUND", format!("the run has no checkpoint {after}")))?
        }
        None => 0,
    };
    let page = (1..).zip(&all).skip(start).take(limit).map(|(sequence, (id, position, created_at))| ListedCheckpoint {
        checkpoint_id: id,
        sequence,
        node: &position.node,
        map_indices: [],
        loop_iterations: &position.loop_iterations,
        created_at: *created_at,
    });
    let mut result = json!(views::identity(&run.attempt, session.dialect()));
    result["checkpoints"] = json!(Vec::from_iter(page));
    if start + limit < all.len() {
        result["nextAfter"] = all[start + limit - 1].0.as_str().into();
    }
    Ok(result)
}

/// Returns each checkpoint's ID, position and time.
async fn checkpoints_of(session: &Session, run: &StoredRun) -> Result<Vec<(String, Position, i64)>, Error> {
    let saved = session.runs.ledger.checkpoints(run).await?;
    // A plain `resume` of a later client takes the last checkpoint, and gives up if there is none.
    if saved.is_empty() && run.is_recoverable() && session.dialect() > Dialect::A10 {
        return Ok(vec![(START.to_owned(), Position::default(), run.submitted_at)]);
    }
    Ok(saved.into_iter().map(|(checkpoint, time)| (checkpoint.id, checkpoint.position, time)).collect())
}

pub async fn resume(session: &Session, subject: &RunRef, params: ResumeParams) -> Result<Value, Error> {
    let run = session.runs.with_inbox(session.find(subject).await?).await?;
    let successor = params.successor_run_id;
    if run.successor != Some(successor) {
        session.check_is_current(&run).await?;
    }
    let state = &run.state;
    let is_on_hold = state.is_resumable_hold_for(session.dialect());
    let restart = if session.dialect() >= Dialect::B { ResumePoint::AttemptStart } else { ResumePoint::Root };
    let (from, ending) = match params.from {
        Some(Start::Answer { signals, output }) => {
            let execution = state.suspension().and_then(|hold| hold.execution);
            (ResumePoint::WhereItStopped, Some(Request::Answer { signals, output, execution }))
        }
        Some(Start::Expiry {}) => {
            return Err(Error::refused("invalid_request", "this server ends a question by itself, at its deadline"));
        }
        None if is_on_hold => (ResumePoint::WhereItStopped, Some(Request::Resume { note: None, budget: None })),
        Some(_) if is_on_hold => {
            return Err(Error::refused("invalid_request", "a suspended run goes on only from where it is"));
        }
        Some(Start::Checkpoint { checkpoint_id }) => (ResumePoint::Checkpoint(checkpoint_id), None),
        None if state.handed_over.is_some() => (ResumePoint::WhereItStopped, None),
        Some(Start::Restart {}) | None => (restart, None),
    };
    let requester = Requester {
        caller: session.caller.clone(),
        origin: session.origin.clone(),
        secrets: Secrets { connections: params.connections.unwrap_or_default(), github_token: params.github_token },
        authorship: Authorship { identity: params.commit_identity, co_author: params.commit_co_author },
    };
    let request = Resume {
        run: run.attempt.id(),
        successor: Some(successor),
        from,
        note: None,
        budget: None,
        runtime: params.runtime,
        requester,
    };
    match ending {
        Some(ending) => session.runs.hand_over(request, ending).await.map_err(Error::from_intervention)?,
        None => session.runs.resume(request).await?,
    };
    let resumed = run.attempt.id();
    if session.dialect().has_parts() {
        Ok(json!({"runId": run.attempt.chain, "currentPartId": successor, "resumedFromPartId": resumed}))
    } else {
        Ok(json!({"runId": successor, "resumedFrom": resumed}))
    }
}

pub async fn resume_requirements(
    session: &Session,
    subject: &RunRef,
    params: RequirementsParams,
) -> Result<Value, Error> {
    let run = session.find(subject).await?;
    session.check_is_current(&run).await?;
    Ok(json!({"connections": session.runs.requirements(&run, params.runtime).await?}))
}

pub async fn discard_workspace(session: &Session, subject: &RunRef) -> Result<Value, Error> {
    let run = session.find(subject).await?;
    session.check_is_current(&run).await?;
    let mut result = json!(views::identity(&run.attempt, session.dialect()));
    result["discarded"] = session.runs.discard_workspace(&session.caller, run).await?.into();
    Ok(result)
}
