//! Starts a run from a task, and keeps the agent that it gets by default.

use std::sync::Arc;

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};

use super::Problem;
use super::connections::ScopeQuery;
use super::runs::respond_with;
use super::view::Run;
use crate::error::ServiceError;
use crate::intake::{Agent, NewRunParams};
use crate::team::Caller;
use crate::web::{ApiError, AppState, JsonBody, Params, RequestContext};

/// Start a run
///
/// The repository is asked first, so a wrong address or a missing right is refused. A request is safe to repeat only if
/// it has a `key`.
#[utoipa::path(
    post, path = "/api/runs", operation_id = "startRun", tag = "runs", request_body = NewRunParams,
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn start(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    JsonBody(params): JsonBody<NewRunParams>,
) -> Result<Json<Run>, ApiError> {
    let id = app.intake.start(params, context.caller, context.origin.to_string(), None).await?;
    respond_with(&app, app.runs.get(id).await?, &context.origin).await
}

/// Show the agent that the caller's new runs get when they name none
#[utoipa::path(
    get, path = "/api/agent", operation_id = "showDefaultAgent", tag = "agent",
    responses((status = OK, description = "The caller's own, or else the organization's", body = Agent), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn default_agent(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<Agent>, ApiError> {
    let agent = app.intake.default_agent(&caller).await?;
    Ok(Json(agent.ok_or_else(|| ServiceError::NotFound("there is no default agent".to_owned()))?))
}

/// Set the default agent
#[utoipa::path(
    put, path = "/api/agent", operation_id = "setDefaultAgent", tag = "agent", request_body = Agent, params(ScopeQuery),
    responses((status = NO_CONTENT, description = "It is stored"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn set_default_agent(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Params(ScopeQuery { scope }): Params<ScopeQuery>,
    JsonBody(agent): JsonBody<Agent>,
) -> Result<StatusCode, ApiError> {
    app.intake.set_default_agent(&caller, scope.unwrap_or(caller.usual_scope()), Some(&agent)).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete the default agent
#[utoipa::path(
    delete, path = "/api/agent", operation_id = "deleteDefaultAgent", tag = "agent", params(ScopeQuery),
    responses((status = NO_CONTENT, description = "It is gone, or never was there"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn delete_default_agent(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Params(ScopeQuery { scope }): Params<ScopeQuery>,
) -> Result<StatusCode, ApiError> {
    app.intake.set_default_agent(&caller, scope.unwrap_or(caller.usual_scope()), None).await?;
    Ok(StatusCode::NO_CONTENT)
}
