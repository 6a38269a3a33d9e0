//! The agent of a built-in workflow, and the default one.

use std::collections::BTreeMap;

use anyhow::Context;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use zeroshot_graph::RuntimePlan;
use zeroshot_protocol::json;
use zeroshot_protocol::secrets::Declared;

use super::Intake;
use super::workflows::{Delivery, Workflow, runtime_for};
use crate::error::ServiceError;
use crate::team::{Caller, Scope, audit};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Agent {
    /// Such as `codex` or `claude`.
    pub harness: String,
    /// Such as `openai`, `anthropic` or `gateway`.
    pub provider: String,
    pub model: String,
    /// The fields that the agent gets, by connection. By default the provider's, from the connection of that name.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub connections: BTreeMap<String, Vec<String>>,
}

impl Agent {
    /// As a workflow's plan takes it.
    pub(super) fn to_json(&self) -> Value {
        let mut agent = json!(self);
        for (field, text) in [("harness", &self.harness), ("provider", &self.provider), ("model", &self.model)] {
            agent[field] = text.trim().into();
        }
        agent
    }

    /// That of the smallest workflow.
    pub(super) fn plan(&self) -> Result<RuntimePlan, ServiceError> {
        let plan = runtime_for(&Workflow::Quick.graph(Delivery::None), &self.to_json(), None).to_string();
        json::parse("agent", &plan).map_err(ServiceError::invalid)
    }

    /// The connections that it needs. Fails if no run could use this agent.
    pub fn needed_connections(&self) -> Result<Declared, ServiceError> {
        let plan = self.plan()?;
        match zeroshot_agents::problems_in(&plan).into_iter().next() {
            Some(problem) => Err(ServiceError::invalid(problem)),
            None => Ok(zeroshot_agents::connections_in(&plan)),
        }
    }
}

impl Intake {
    /// The caller's own, or else the organization's.
    pub async fn default_agent(&self, caller: &Caller) -> anyhow::Result<Option<Agent>> {
        for store in caller.stores() {
            if let Some(text) = self.runs.ledger.default_agent(&store).await? {
                return serde_json::from_str(&text).context("cannot read the default agent");
            }
        }
        Ok(None)
    }

    /// `None` removes it.
    pub async fn set_default_agent(
        &self,
        caller: &Caller,
        scope: Scope,
        agent: Option<&Agent>,
    ) -> Result<(), ServiceError> {
        let ledger = &self.runs.ledger;
        let owner = caller.store_to_write(scope, "default agent")?;
        match agent {
            Some(agent) => {
                agent.needed_connections()?;
                ledger.set_default_agent(&owner, &agent.to_json().to_string()).await?
            }
            None => ledger.delete_default_agent(&owner).await?,
        };
        let model = agent.map_or("none", |agent| agent.model.trim());
        audit(ledger, caller, "set the default agent to", format!("{}:{model}", owner.scope())).await;
        Ok(())
    }
}
