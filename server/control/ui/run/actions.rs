//! What can be done to a run from its pages.

use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::error::ServiceError;
use crate::runs::Resume;
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

/// Does not wait: the page shows the run stopping.
pub async fn stop(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
) -> Result<(), ApiError> {
    app.runs.force_stop(&context.caller, &app.runs.find(&run).await?).await?;
    Ok(())
}

pub async fn discard(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
) -> Result<(), ApiError> {
    let was_kept = app.runs.discard_workspace(&context.caller, app.runs.find(&run).await?).await?;
    if !was_kept && !app.runs.find(&run).await?.ends_its_chain() {
        let message = "the workspace is in use: the run is live, or has been resumed";
        return Err(ServiceError::Conflict(message.to_owned()).into());
    }
    Ok(())
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
) -> Result<(), ApiError> {
    Ok(app.runs.delete(&context.caller, app.runs.find(&run).await?).await?)
}

#[derive(Deserialize)]
pub struct ResumeRequest {
    checkpoint: Option<String>,
}

/// Only in team mode, where the secrets are stored.
pub async fn resume(
    State(app): State<Arc<AppState>>,
    RequestContext { origin, caller, .. }: RequestContext,
    Path(run): Path<String>,
    JsonBody(ResumeRequest { checkpoint }): JsonBody<ResumeRequest>,
) -> Result<Json<Value>, ApiError> {
    let successor = Uuid::now_v7().to_string().parse().context("cannot make a run ID")?;
    app.runs
        .resume(Resume {
            run: app.runs.find(&run).await?.attempt.id(),
            successor,
            checkpoint,
            restarts_attempt: false,
            runtime: None,
            secrets: Default::default(),
            authorship: Default::default(),
            origin: origin.to_string(),
            caller,
        })
        .await?;
    Ok(Json(json!({"page": format!("/ui/runs/{successor}")})))
}
