//! What a run was asked to do. The ledger keeps it as it arrived, and beside it what has been put in its place.

use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::Value;
use serde_json::value::RawValue;
use zeroshot_graph::Edition;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::{InvalidSubmission, Submission};

use super::{Ledger, StoredRun};

/// Reading it takes as long as its graph is large.
#[derive(Clone)]
pub struct StoredSubmission {
    pub as_received: String,
    pub default_environment: Option<String>,
    /// From a resume.
    pub runtime: Option<String>,
    edition: Edition,
}

impl StoredSubmission {
    pub fn has_default_environment(&self) -> bool {
        self.default_environment.is_some()
    }

    /// As the attempt runs it.
    pub fn text(&self) -> anyhow::Result<String> {
        let mut fields: BTreeMap<String, &RawValue> = serde_json::from_str(&self.as_received)?;
        for (field, text) in [("environment", &self.default_environment), ("runtime", &self.runtime)] {
            if let Some(text) = text {
                fields.insert(field.to_owned(), serde_json::from_str(text)?);
            }
        }
        Ok(serde_json::to_string(&fields)?)
    }

    /// The same submission for a chain of its own, with another key and source revision.
    pub fn renewed(&self, key: &str, revision: &str) -> anyhow::Result<Self> {
        let mut submission: Value = serde_json::from_str(&self.as_received)?;
        submission["submissionKey"] = key.into();
        submission["source"]["revision"] = revision.into();
        if let Some(runtime) = &self.runtime {
            submission["runtime"] = serde_json::from_str(runtime)?;
        }
        let default_environment = self.default_environment.clone();
        Ok(Self { as_received: submission.to_string(), default_environment, runtime: None, edition: self.edition })
    }

    pub fn parse(&self) -> Result<Submission, InvalidSubmission> {
        let text = self
            .text()
            .map_err(|error| InvalidSubmission::Invalid(format!("the stored submission is damaged: {error}")))?;
        Submission::parse(&text, self.edition)
    }
}

/// What a submission key was first used for.
pub struct KeyedSubmission {
    pub run: RunId,
    pub as_received: String,
    /// `None` unless the server has built the submission.
    pub params_digest: Option<String>,
}

impl Ledger {
    pub async fn submission_with_key(&self, key: &str) -> anyhow::Result<Option<KeyedSubmission>> {
        let query = sqlx::query_as("SELECT chain, body, params_digest FROM submissions WHERE key = $1").bind(key);
        let found: Option<(String, String, Option<String>)> = query.fetch_optional(&self.readers).await?;
        let Some((run, as_received, params_digest)) = found else { return Ok(None) };
        Ok(Some(KeyedSubmission { run: run.parse()?, as_received, params_digest }))
    }

    pub async fn submission_of(&self, run: &StoredRun) -> anyhow::Result<StoredSubmission> {
        let query = sqlx::query_as(
            "SELECT body, environment, (
                 SELECT runtimes.body FROM runtimes JOIN runs ON runs.number = runtimes.run
                 WHERE runs.chain = $1 AND runs.number <= $2 ORDER BY runs.number DESC LIMIT 1
             ) FROM submissions WHERE chain = $1",
        );
        let found = query.bind(run.attempt.chain.to_string()).bind(run.number.0).fetch_optional(&self.readers).await?;
        let (as_received, default_environment, runtime) = found.context("the run has just been deleted")?;
        Ok(StoredSubmission { as_received, default_environment, runtime, edition: run.attempt.edition })
    }
}
