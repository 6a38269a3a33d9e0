//! Takes a submission, once for each key.

use std::sync::Arc;

use anyhow::Context;
use zeroshot_protocol::client::Heading;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::{RunRequest, Submission};

use super::{Denial, Runs, detached, off_runtime};
use crate::ledger::{Attempt, FirstSubmission};
use crate::placement::Isolation;
use crate::supervisor::Mission;
use crate::team::{Caller, audit};

/// What a request comes to, once a team's server has added to it.
struct Completed {
    mission: Mission,
    default_environment: Option<String>,
    has_stored_secrets: bool,
}

impl Runs {
    /// Returns the ID of the run that has this submission's key, once that run is on disk.
    pub async fn submit(self: &Arc<Self>, caller: Caller, body: String, origin: String) -> Result<RunId, Denial> {
        detached(self.clone().admit(caller, body, origin)).await
    }

    async fn admit(self: Arc<Self>, caller: Caller, body: String, origin: String) -> Result<RunId, Denial> {
        let mut request = off_runtime(move || RunRequest::parse(&body)).await?;
        let (id, text) = (request.run, std::mem::take(&mut request.text));
        // No key has a line feed, so nobody can name another's.
        let key = caller.owner().map_or(String::new(), |owner| owner.as_str().to_owned() + "\n")
            + &request.submission.submission_key;
        let completed = self.complete(&caller, request).await;

        let admission = self.admission.write().await;
        // A repeat gets its answer even if it could not be admitted today, as when it comes without its secrets.
        if let Some((first, stored)) = self.ledger.submission_with_key(&key).await? {
            drop(admission);
            let is_repeat =
                off_runtime(move || Ok(stored == text || Submission::parse(&stored)? == Submission::parse(&text)?))
                    .await?;
            let conflict = || format!("this submission key belongs to run {first}, whose submission is different");
            return is_repeat.then_some(first).ok_or_else(|| Denial::Conflict(conflict()));
        }
        let Completed { mission, default_environment, has_stored_secrets } = completed?;
        let submission = &mission.submission;
        let (title, source) = (submission.title.clone(), submission.source.clone());
        let attempt = Attempt {
            heading: Heading { run_id: id, title, source, size: submission.runtime.size },
            chain: id,
            origin,
            connections: submission.declared_connections(),
            resumed_from: None,
            from_checkpoint: None,
            base_layer: None,
            owner: caller.owner().cloned(),
            submitted_by: caller.actor(),
            has_stored_secrets,
        };
        self.start(admission, attempt, Some(FirstSubmission { key, body: text, default_environment }), mission).await?;
        audit(&self.ledger, &caller, "submitted the run", id).await;
        Ok(id)
    }

    async fn complete(&self, caller: &Caller, request: RunRequest) -> Result<Completed, Denial> {
        let RunRequest { mut submission, mut secrets, has_environment, .. } = request;
        let (mut default_environment, mut has_stored_secrets) = (None, false);
        if let Some((team, owner)) = self.facilities.team.as_ref().zip(caller.owner()) {
            self.check_reach(caller, submission.environment.setup.is_some())?;
            if !has_environment && let Some(text) = team.default_environment(&submission.source).await? {
                submission.environment = serde_json::from_str(&text).context("cannot read the default environment")?;
                default_environment = Some(text);
            }
            has_stored_secrets = team.provide(owner, &submission, &mut secrets).await?;
        }
        let mission = off_runtime(move || Mission::admit(submission, secrets)).await?;
        Ok(Completed { mission, default_environment, has_stored_secrets })
    }

    /// A member's code must not get at the storage, or at other people's runs.
    pub(super) fn check_reach(&self, caller: &Caller, brings_setup: bool) -> Result<(), Denial> {
        let why = match self.facilities.placement.isolation() {
            Isolation::None => {
                "this server was not started as root, so any run could read everyone's secrets, and only admins may start one"
            }
            Isolation::User if brings_setup => {
                "a setup hook is root beside everyone's secrets here, so only admins may supply one"
            }
            _ => return Ok(()),
        };
        caller
            .is_admin()
            .then_some(())
            .ok_or_else(|| Denial::Forbidden(format!("{why}. With --placement docker, anyone may")))
    }
}
