//! Takes the client's submission, and answers with its receipt.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};
use zeroshot_graph::Edition;
use zeroshot_protocol::submission::RunRequest;

use crate::runs::{NewRun, on_blocking_thread};
use crate::web::{ApiError, AppState, RequestContext, text_of};

pub async fn submit(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let edition = context.dialect.edition();
    submit_text(&app, context, text_of(body).await?, edition).await
}

/// `body` is a request in the client's format, whose graph follows the rules of `edition`.
pub async fn submit_text(
    app: &AppState,
    context: RequestContext,
    body: String,
    edition: Edition,
) -> Result<Json<Value>, ApiError> {
    let RequestContext { origin, caller, dialect } = context;
    let request = on_blocking_thread(move || RunRequest::parse(&body, edition)).await?;
    let run = app.runs.submit(NewRun::submitted(request, caller, origin.to_string())).await?;
    let mut receipt = json!({"runId": run});
    if dialect.has_parts() {
        receipt["currentPartId"] = json!(app.runs.last_attempt(run).await?.attempt.id());
    }
    Ok(Json(receipt))
}
