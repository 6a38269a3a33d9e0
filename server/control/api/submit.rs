//! Takes the client's submission, and answers with its receipt.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use serde_json::{Value, json};
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::ids::RunId;

use crate::web::{ApiError, AppState, RequestContext, text_of};

pub async fn submit(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let (RequestContext { origin, caller, dialect }, text) = (context, text_of(body).await?);
    receipt(&app, dialect, app.runs.submit(caller, text, origin.to_string(), dialect.edition()).await?).await
}

pub async fn receipt(app: &AppState, dialect: Dialect, run: RunId) -> Result<Json<Value>, ApiError> {
    let mut receipt = json!({"runId": run});
    if dialect.has_parts() {
        receipt["currentPartId"] = json!(app.runs.last_attempt(run).await?.attempt.id());
    }
    Ok(Json(receipt))
}
