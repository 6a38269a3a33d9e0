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
use super::session::{RunRef, Session};
use crate::api::views;
use crate::runs::{Resume, START};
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
    Checkpoint { checkpoint_id: String },
}

pub async fn checkpoints(session: &Session, subject: &RunRef, params: CheckpointsParams) -> Result<Value, Error> {
    let limit @ 1..=100 = params.limit.unwrap_or(50) else {
        return Err(Error::bad_params("params.limit: must be 1 to 100"));
    };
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
    let run = session.find(subject).await?;
    let successor = params.successor_run_id;
    if run.successor != Some(successor) {
        session.check_is_current(&run).await?;
    }
    let request = Resume {
        run: run.attempt.id(),
        successor,
        checkpoint: match params.from {
            Some(Start::Checkpoint { checkpoint_id }) => Some(checkpoint_id),
            Some(Start::Restart {}) | None => None,
        },
        restarts_attempt: session.dialect() >= Dialect::B,
        runtime: params.runtime,
        secrets: Secrets { connections: params.connections.unwrap_or_default(), github_token: params.github_token },
        authorship: Authorship { identity: params.commit_identity, co_author: params.commit_co_author },
        origin: session.origin.clone(),
        caller: session.caller.clone(),
    };
    session.runs.resume(request).await?;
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
