//! A new run's graph and runtime plan: a built-in workflow's, or a stored profile's.

use anyhow::Context;
use serde_json::{Value, json};
use zeroshot_graph::Edition;

use super::repository::Repository;
use super::workflows::{Delivery, runtime_for};
use super::{Intake, NewRunParams};
use crate::error::ServiceError;
use crate::profiles::Profiles;
use crate::store::Profile;
use crate::team::{Caller, Scope};

pub struct Plan {
    pub graph: Value,
    pub runtime: Value,
    pub edition: Edition,
}

impl Intake {
    pub(super) async fn plan(
        &self,
        params: &NewRunParams,
        caller: &Caller,
        repository: &Repository,
    ) -> Result<Plan, ServiceError> {
        let token = repository.token.as_ref().map(|token| (token.key.as_str(), token.kind.secret_field()));
        if let Some(name) = &params.profile {
            return Ok(plan_of(&self.find_profile(caller, name).await?, token)?);
        }
        let agent = match &params.agent {
            Some(agent) => agent.clone(),
            None => self.default_agent(caller).await?.ok_or_else(|| {
                ServiceError::invalid("there is no default agent yet: choose one at /ui/agent, or give an agent")
            })?,
        };
        agent.needed_connections()?;
        let delivery =
            params.delivery.unwrap_or(if repository.project.is_some() { Delivery::Pr } else { Delivery::Push });
        if matches!(delivery, Delivery::Pr | Delivery::Merge) {
            match &repository.project {
                Some(project) if token.is_none() => return Err(repository.lacks_token("a pull request", project)),
                Some(_) => {}
                None => {
                    return Err(repository.needs_token(format!(
                        "a pull request needs a forge, and none is known at {}: store a connection with its token, and \
                         its address as ZEROSHOT_FORGE_URL",
                        repository.host.origin().ascii_serialization()
                    )));
                }
            }
        }
        let graph = params.workflow.unwrap_or_default().graph(delivery);
        let runtime = runtime_for(&graph, &agent.to_json(), token);
        Ok(Plan { graph, runtime, edition: Edition::default() })
    }

    /// `user:NAME` and `org:NAME` are as the client has them. A bare name is the caller's own, or else the organization's.
    async fn find_profile(&self, caller: &Caller, name: &str) -> Result<Profile, ServiceError> {
        let profiles = Profiles::of(&self.runs.ledger, caller);
        match name.split_once(':') {
            Some(("user", name)) => profiles.find(Scope::User, name).await,
            Some(("org", name)) => profiles.find(Scope::Org, name).await,
            _ => match profiles.find(Scope::User, name).await {
                Err(ServiceError::NotFound(_)) => profiles.find(Scope::Org, name).await,
                found => found,
            },
        }
    }
}

/// The token that a profile names may be for another host, so its delivery gets the repository's own.
fn plan_of(profile: &Profile, token: Option<(&str, &str)>) -> anyhow::Result<Plan> {
    let graph = serde_json::from_str(&profile.graph).context("cannot read the profile's graph")?;
    let mut runtime: Value = serde_json::from_str(&profile.runtime).context("cannot read the profile's plan")?;
    let bindings = runtime.get_mut("nodes").and_then(Value::as_object_mut);
    for binding in bindings.into_iter().flat_map(|bindings| bindings.values_mut()) {
        if binding["kind"] == "git_delivery" || binding["kind"] == "comment_delivery" {
            binding["connections"] = token.map_or(json!({}), |(key, field)| json!({key: [field]}));
        }
    }
    Ok(Plan { graph, runtime, edition: profile.edition })
}
