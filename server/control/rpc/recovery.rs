//! The JSON-RPC methods for checkpoints and resuming.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;
use zeroshot_protocol::client::ListedCheckpoint;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::secrets::{Secret, Secrets};

use super::message::Error;
use super::methods::{Call, RunParams, Session};
use crate::runs::Resume;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct CheckpointsParams {
    run_id: String,
    after: Option<String>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct ResumeParams {
    run_id: String,
    successor_run_id: RunId,
    from: Option<Start>,
    connections: Option<BTreeMap<String, BTreeMap<String, Secret>>>,
    github_token: Option<Secret>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "camelCase", rename_all_fields = "camelCase", deny_unknown_fields)]
enum Start {
    Restart {},
    Checkpoint { checkpoint_id: String },
}

impl Call {
    pub(super) async fn checkpoints(&self, params: CheckpointsParams) -> Result<(), Error> {
        let limit @ 1..=100 = params.limit.unwrap_or(50) else {
            return Err(Error::bad_params("params.limit: must be 1 to 100"));
        };
        let run = self.session.runs.find(&params.run_id).await?;
        let all = self.session.runs.ledger.checkpoints(&run).await?;
        let start = match &params.after {
            Some(after) => {
                let index = all.iter().position(|(checkpoint, _)| checkpoint.id == after.trim());
                1 + index.ok_or_else(|| Error::refused("NOT_FOUND", format!("the run has no checkpoint {after}")))?
            }
            None => 0,
        };
        let page =
            (1..).zip(&all).skip(start).take(limit).map(|(sequence, (checkpoint, created_at))| ListedCheckpoint {
                checkpoint_id: &checkpoint.id,
                sequence,
                node: &checkpoint.position.node,
                map_indices: [],
                loop_iterations: &checkpoint.position.loop_iterations,
                created_at: *created_at,
            });
        let mut result = json!({"runId": run.attempt.id(), "checkpoints": Vec::from_iter(page)});
        if start + limit < all.len() {
            result["nextAfter"] = all[start + limit - 1].0.id.as_str().into();
        }
        self.reply(&result).await
    }

    pub(super) async fn resume(&self, params: ResumeParams) -> Result<(), Error> {
        let request = Resume {
            run: params.run_id,
            successor: params.successor_run_id,
            checkpoint: match params.from {
                Some(Start::Checkpoint { checkpoint_id }) => Some(checkpoint_id),
                Some(Start::Restart {}) | None => None,
            },
            secrets: Secrets { connections: params.connections.unwrap_or_default(), github_token: params.github_token },
            origin: self.session.origin.clone(),
            caller: self.session.caller.clone(),
        };
        let resumed = self.session.runs.resume(request).await?;
        self.reply(&json!({"runId": params.successor_run_id, "resumedFrom": resumed})).await
    }

    pub(super) async fn discard_workspace(&self, params: RunParams) -> Result<(), Error> {
        let Session { runs, caller, .. } = &*self.session;
        let id = runs.find(&params.run_id).await?.attempt.id();
        self.reply(&json!({"runId": id, "discarded": runs.discard_workspace(caller, &params.run_id).await?})).await
    }
}
