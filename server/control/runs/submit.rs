//! Takes a submission, once for each key.

use std::sync::Arc;

use anyhow::Context;
use zeroshot_graph::Edition;
use zeroshot_protocol::client::RunMeta;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::{RunRequest, Submission};

use super::{Runs, detached, off_runtime};
use crate::error::ServiceError;
use crate::runs::supervisor::AdmittedRun;
use crate::store::{Attempt, RunSource};
use crate::team::{Caller, audit};

impl Runs {
    /// Returns the ID of the run that has this submission's key, once that run is on disk.
    pub async fn submit(
        self: &Arc<Self>,
        caller: Caller,
        body: String,
        origin: String,
        edition: Edition,
    ) -> Result<RunId, ServiceError> {
        detached(self.clone().admit(caller, body, origin, edition)).await
    }

    async fn admit(
        self: Arc<Self>,
        caller: Caller,
        body: String,
        origin: String,
        edition: Edition,
    ) -> Result<RunId, ServiceError> {
        let mut request = off_runtime(move || RunRequest::parse(&body, edition)).await?;
        let (id, text, authorship) = (request.run, std::mem::take(&mut request.text), request.authorship.clone());
        // No key has a line feed, so nobody can name another's.
        let key = caller.owner().map_or(String::new(), |owner| owner.as_str().to_owned() + "\n")
            + &request.submission.submission_key;
        let completed = self.complete(&caller, request).await;

        let admission = self.admission.write().await;
        // A repeat gets its answer even if it could not be admitted today, as when it comes without its secrets.
        if let Some((first, stored)) = self.ledger.submission_with_key(&key).await? {
            drop(admission);
            let is_repeat = off_runtime(move || {
                Ok(stored == text || Submission::parse(&stored, edition)? == Submission::parse(&text, edition)?)
            })
            .await?;
            let conflict = || format!("this submission key belongs to run {first}, whose submission is different");
            return is_repeat.then_some(first).ok_or_else(|| ServiceError::Conflict(conflict()));
        }
        let (admitted, default_environment) = completed?;
        let submission = &admitted.submission;
        let (title, source) = (submission.title.clone(), submission.source.clone());
        let attempt = Attempt {
            meta: RunMeta {
                run_id: id,
                title,
                source,
                size: self.services.placement.sizes().choose(submission.runtime.size.as_ref())?,
            },
            chain: id,
            origin,
            connections: zeroshot_agents::declared_connections(submission),
            resumed_from: None,
            from_checkpoint: None,
            base_layer: None,
            owner: caller.owner().cloned(),
            submitted_by: caller.actor(),
            has_stored_secrets: admitted.has_stored_secrets(),
            edition,
            authorship,
        };
        self.start(admission, attempt, RunSource::Submission { key, body: text, default_environment }, admitted)
            .await?;
        audit(&self.ledger, &caller, "submitted the run", id).await;
        Ok(id)
    }

    /// Adds what a team's server has for the run. Also returns the default environment, if it took that.
    async fn complete(
        &self,
        caller: &Caller,
        request: RunRequest,
    ) -> Result<(AdmittedRun, Option<String>), ServiceError> {
        let RunRequest { mut submission, mut secrets, has_environment, .. } = request;
        let (mut default_environment, mut provenance) = (None, None);
        if let Some((team, owner)) = self.services.team.as_ref().zip(caller.owner()) {
            if !has_environment && let Some(text) = team.default_environment(&submission.source).await? {
                submission.environment = serde_json::from_str(&text).context("cannot read the default environment")?;
                default_environment = Some(text);
            }
            provenance =
                Some(team.provide(Some(owner), &submission, default_environment.is_some(), &mut secrets).await?);
        }
        Ok((off_runtime(move || AdmittedRun::admit(submission, secrets, provenance)).await?, default_environment))
    }
}
