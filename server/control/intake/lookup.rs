//! Pins a new run to a branch and a commit, and refuses it at once if its remote would.

use zeroshot_graph::Binding;
use zeroshot_protocol::link::{Lookup, LookupOutcome, RequestError, RunSpec};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::{InvalidSubmission, Submission};

use super::repository::Repository;
use super::{Intake, REMOTE_TIMEOUT};
use crate::error::ServiceError;
use crate::team::Caller;

impl Intake {
    /// Returns the branch and the whole commit ID. `draft` is the run's submission, but for those two.
    pub(super) async fn look_up(
        &self,
        draft: &Submission,
        mut secrets: Secrets,
        caller: &Caller,
        repository: &Repository,
        branches: Vec<String>,
        revision: Option<String>,
    ) -> Result<(String, String), ServiceError> {
        // The lookup gets what the run would, by the same rules.
        self.runs.services.connections.add_stored(caller.owner(), draft, false, &mut secrets).await?;
        let delivery_connections = draft.delivery_connections();
        let spec = RunSpec { secrets, delivery_connections, ..RunSpec::source_only(draft.source.clone()) };
        let needs_push = draft.runtime.nodes.values().any(|binding| matches!(binding, Binding::GitDelivery { .. }));
        let hint = if revision.is_some() { ". A whole commit ID is found sooner than a short one" } else { "" };

        let url = &repository.url;
        let lookup = Lookup { branches, revision, needs_push };
        match self.runs.workspaces().look_up(spec, lookup, REMOTE_TIMEOUT).await {
            Some(Ok(LookupOutcome::Found { branch, revision })) => Ok((branch, revision)),
            Some(Ok(LookupOutcome::Unreadable { cause })) => {
                let problem = format!("{url} does not exist, or cannot be read {}", credential_of(repository));
                Err(repository.needs_token(format!("{problem}: {cause}")))
            }
            Some(Ok(LookupOutcome::Unwritable { cause })) => {
                let problem = format!("the change could not be pushed to {url} {}", credential_of(repository));
                Err(repository.needs_token(format!("{problem}: {cause}")))
            }
            Some(Err(error)) => {
                let error = error.context(format!("cannot start from {url}"));
                // An unknown host that cannot be reached is more likely mistyped than down.
                let may_pass = |failure: &RequestError| failure.is_transient && repository.project.is_some();
                if error.downcast_ref().is_none_or(may_pass) {
                    return Err(error.into());
                }
                Err(InvalidSubmission::Rejected(format!("{error:#}")).into())
            }
            None => Err(anyhow::anyhow!("{url} has not answered within {} s{hint}", REMOTE_TIMEOUT.as_secs()).into()),
        }
    }
}

fn credential_of(repository: &Repository) -> String {
    match repository.login.as_ref().or(repository.token.as_ref()) {
        Some(connection) => format!("with the connection {}", connection.key),
        None => "without a token, and no connection is for its host".to_owned(),
    }
}
