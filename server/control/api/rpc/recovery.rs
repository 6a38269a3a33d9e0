//! The JSON-RPC methods for checkpoints and resuming.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use zeroshot_protocol::authorship::{Author, Authorship};
use zeroshot_protocol::client::ListedCheckpoint;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::event::Position;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::replacement::Replacement;
use zeroshot_protocol::secrets::{Secret, Secrets};

use super::message::Error;
use super::methods::{Call, NoParams};
use super::session::Subject;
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
    /// Only repeats the source's connection.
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

impl Call {
    pub(super) async fn checkpoints(&self, (subject, params): (Subject, CheckpointsParams)) -> Result<(), Error> {
        let limit @ 1..=100 = params.limit.unwrap_or(50) else {
            return Err(Error::bad_params("params.limit: must be 1 to 100"));
        };
        let run = self.session.find(&subject).await?;
        let all = self.checkpoints_of(&run).await?;
        let start = match &params.after {
            Some(after) => {
                let index = all.iter().position(|(id, ..)| id == after.trim());
                1 + index.ok_or_else(|| Error::refused("NOT_FOUND", format!("the run has no checkpoint {after}")))?
            }
            None => 0,
        };
        let page =
            (1..).zip(&all).skip(start).take(limit).map(|(sequence, (id, position, created_at))| ListedCheckpoint {
                checkpoint_id: id,
                sequence,
                node: &position.node,
                map_indices: [],
                loop_iterations: &position.loop_iterations,
                created_at: *created_at,
            });
        let mut result = json!(run.attempt.identity(self.session.dialect()));
        result["checkpoints"] = json!(Vec::from_iter(page));
        if start + limit < all.len() {
            result["nextAfter"] = all[start + limit - 1].0.as_str().into();
        }
        self.reply(&result).await
    }

    /// A plain `resume` of a later client takes the last checkpoint, and gives up if there is none.
    async fn checkpoints_of(&self, run: &StoredRun) -> Result<Vec<(String, Position, i64)>, Error> {
        let taken = self.session.runs.ledger.checkpoints(run).await?;
        Ok(match taken.is_empty() && run.is_recoverable() && self.session.dialect() > Dialect::A10 {
            true => vec![(START.to_owned(), Position::default(), run.submitted_at)],
            false => taken.into_iter().map(|(checkpoint, at)| (checkpoint.id, checkpoint.position, at)).collect(),
        })
    }

    pub(super) async fn resume(&self, (subject, params): (Subject, ResumeParams)) -> Result<(), Error> {
        let (run, successor) = (self.session.find(&subject).await?, params.successor_run_id);
        if run.successor != Some(successor) {
            self.session.check_is_current(&run).await?;
        }
        let request = Resume {
            run: run.attempt.id().to_string(),
            successor,
            checkpoint: match params.from {
                Some(Start::Checkpoint { checkpoint_id }) => Some(checkpoint_id),
                Some(Start::Restart {}) | None => None,
            },
            restarts_attempt: self.session.dialect() >= Dialect::B,
            runtime: params.runtime,
            secrets: Secrets { connections: params.connections.unwrap_or_default(), github_token: params.github_token },
            authorship: Authorship { identity: params.commit_identity, co_author: params.commit_co_author },
            origin: self.session.origin.clone(),
            caller: self.session.caller.clone(),
        };
        let resumed = self.session.runs.resume(request).await?;
        self.reply(&match self.session.dialect().has_parts() {
            true => json!({"runId": run.attempt.chain, "currentPartId": successor, "resumedFromPartId": resumed}),
            false => json!({"runId": successor, "resumedFrom": resumed}),
        })
        .await
    }

    pub(super) async fn resume_requirements(
        &self,
        (subject, params): (Subject, RequirementsParams),
    ) -> Result<(), Error> {
        let run = self.session.find(&subject).await?;
        self.session.check_is_current(&run).await?;
        self.reply(&json!({"connections": self.session.runs.requirements(&run, params.runtime).await?})).await
    }

    pub(super) async fn discard_workspace(&self, (subject, _): (Subject, NoParams)) -> Result<(), Error> {
        let run = self.session.find(&subject).await?;
        self.session.check_is_current(&run).await?;
        let mut result = json!(run.attempt.identity(self.session.dialect()));
        result["discarded"] =
            self.session.runs.discard_workspace(&self.session.caller, &run.attempt.id().to_string()).await?.into();
        self.reply(&result).await
    }
}
