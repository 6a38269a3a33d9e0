//! The default agent and its key. An empty server's first page has this form too.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use askama::filters::HtmlSafe;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::secrets::Secret;

use super::{Page, render};
use crate::intake::Agent;
use crate::team::{Caller, Scope};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

#[derive(Template)]
#[template(path = "new/agent_form.html")]
pub struct AgentForm {
    lanes: Vec<LaneChoice>,
    /// The fields of all lanes, each once. The script shows those of the chosen lane.
    fields: Vec<&'static str>,
    model: String,
    may_choose_scope: bool,
}

impl HtmlSafe for AgentForm {}

struct LaneChoice {
    /// `HARNESS/PROVIDER`.
    value: String,
    label: String,
    fields: Vec<&'static str>,
    is_current: bool,
}

impl AgentForm {
    pub fn new(context: &RequestContext, current: Option<Agent>) -> Self {
        let current_lane = current.as_ref().map(|agent| format!("{}/{}", agent.harness, agent.provider));
        let mut lanes = Vec::new();
        let mut all_fields = Vec::new();
        for harness in zeroshot_agents::ALL {
            for &provider in harness.providers() {
                let fields = Vec::from_iter(harness.fields(provider).iter().filter_map(|names| names.first().copied()));
                for field in &fields {
                    if !all_fields.contains(field) {
                        all_fields.push(*field);
                    }
                }
                let value = format!("{}/{provider}", harness.program());
                let is_current = current_lane.as_ref() == Some(&value);
                lanes.push(LaneChoice {
                    value,
                    label: format!("{}, with {provider}", harness.name()),
                    fields,
                    is_current,
                });
            }
        }
        Self {
            lanes,
            fields: all_fields,
            model: current.map(|agent| agent.model).unwrap_or_default(),
            may_choose_scope: context.is_hosted() && context.caller.is_admin(),
        }
    }
}

#[derive(Template)]
#[template(path = "new/agent.html")]
struct AgentPage {
    context: RequestContext,
    form: AgentForm,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let form = AgentForm::new(&context, app.intake.default_agent(&context.caller).await?);
    render(AgentPage { context, form })
}

#[derive(Deserialize)]
pub struct ChosenAgent {
    lane: String,
    model: String,
    scope: Option<Scope>,
    /// Empty if the provider's stored connection is to stay.
    #[serde(default)]
    fields: BTreeMap<String, Secret>,
}

pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(ChosenAgent { lane, model, scope, fields }): JsonBody<ChosenAgent>,
) -> Result<Json<Value>, ApiError> {
    let (harness, provider) = lane.split_once('/').ok_or_else(|| ApiError::invalid("choose an agent"))?;
    let agent =
        Agent { harness: harness.to_owned(), provider: provider.to_owned(), model, connections: BTreeMap::new() };
    let scope = scope.unwrap_or(caller.usual_scope());
    let connections = &app.runs.services.connections;
    let mut lacking = agent.needed_connections()?;
    if fields.is_empty() {
        let store = caller.store(scope);
        lacking = connections.missing(store.as_ref(), lacking).await?;
    }
    let lacking = Vec::from_iter(lacking.into_values().flatten().filter(|name| !fields.contains_key(name)));
    if !lacking.is_empty() {
        return Err(ApiError::invalid(format!("this agent needs {}", lacking.join(" and "))));
    }
    if !fields.is_empty() {
        connections.set(&caller, scope, provider, fields).await?;
    }
    app.intake.set_default_agent(&caller, scope, Some(&agent)).await?;
    Ok(Json(json!({"page": "/ui/new"})))
}
