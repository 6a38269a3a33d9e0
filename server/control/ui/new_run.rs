//! The form that starts a run from a repository and a task.

use std::sync::Arc;

use askama::Template;
use axum::Json;
use axum::extract::State;
use axum::response::{IntoResponse, Redirect, Response};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::secrets::Secret;
use zeroshot_protocol::spending::Cost;

use super::render;
use crate::intake::workflows::{Delivery, Workflow};
use crate::intake::{Agent, NewRunParams};
use crate::profiles::Profiles;
use crate::store::Profile;
use crate::team::{CredentialKind, HostLogin, Scope};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

#[derive(Template)]
#[template(path = "new/run.html")]
struct NewRunPage {
    context: RequestContext,
    agent: Agent,
    profiles: Vec<Profile>,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Result<Response, ApiError> {
    let Some(agent) = app.intake.default_agent(&context.caller).await? else {
        return Ok(Redirect::to("/ui/agent").into_response());
    };
    let stored = Profiles::of(&app.runs.ledger, &context.caller);
    let mut profiles = stored.list(Scope::User).await?;
    profiles.extend(stored.list(Scope::Org).await?);
    Ok(render(NewRunPage { context, agent, profiles })?.into_response())
}

#[derive(Deserialize)]
pub struct NewRunForm {
    repository: Option<String>,
    /// Prose, or an address.
    task: String,
    /// A workflow's name, or a profile's with its scope.
    workflow: String,
    delivery: Option<Delivery>,
    branch: Option<String>,
    revision: Option<String>,
    budget: Option<String>,
    token: Option<TokenForm>,
}

#[derive(Deserialize)]
struct TokenForm {
    host: String,
    kind: CredentialKind,
    user: Option<String>,
    value: Option<Secret>,
}

pub async fn start(
    State(app): State<Arc<AppState>>,
    RequestContext { caller, origin, .. }: RequestContext,
    JsonBody(form): JsonBody<NewRunForm>,
) -> Result<Json<Value>, ApiError> {
    let NewRunForm { repository, task, workflow, delivery, branch, revision, budget, token } = form;
    let budget = budget.map(|text| text.parse::<Cost>()).transpose().map_err(ApiError::invalid)?;
    if let Some(TokenForm { host, kind, user, value: Some(token) }) = token {
        let connections = &app.runs.services.connections;
        connections.set_for_host(&caller, caller.usual_scope(), &host, kind, HostLogin { user, token }).await?;
    }
    let mut params =
        NewRunParams { repository, branch, revision, budget_usd: budget.map(Cost::dollars), ..NewRunParams::default() };
    if is_address(task.trim()) {
        params.task_from = Some(task);
    } else {
        params.task = Some(task);
    }
    match Workflow::ALL.into_iter().find(|known| known.name() == workflow) {
        Some(known) => params = NewRunParams { workflow: Some(known), delivery, ..params },
        None => params.profile = Some(workflow),
    }
    let id = app.intake.start(params, caller, origin.to_string(), None).await?;
    Ok(Json(json!({"id": id})))
}

/// Unlike prose, a lone address that is no task's gets a refusal that says why.
fn is_address(text: &str) -> bool {
    let starts_with_host = |(first, _): (&str, &str)| first.trim_matches('.').contains('.') || first.ends_with(':');
    !text.contains(char::is_whitespace) && text.split_once('/').is_some_and(starts_with_host)
}
