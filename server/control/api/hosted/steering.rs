//! Suspension, vectors and the inbox over plain HTTP. They call the same methods as the JSON-RPC socket.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::Value;

use super::runs::{RunContext, status_response};
use crate::api::rpc::params::NoParams;
use crate::api::rpc::{self, Session};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

pub async fn suspend(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, NoParams {}) = request.parse(body)?;
    Ok(status_response(rpc::steering::suspend(&request.session, &run).await?))
}

pub async fn vectors(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, params) = request.parse(body)?;
    Ok(Json(rpc::steering::vectors(&request.session, &run, params).await?))
}

pub async fn vector(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, params) = request.parse(body)?;
    Ok(Json(rpc::steering::vector(&request.session, &run, params).await?))
}

pub async fn list_inbox(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    JsonBody(body): JsonBody<Value>,
) -> Result<Json<Value>, ApiError> {
    let session = Session::new(app.runs.clone(), context, None);
    let params = rpc::params::parse(rpc::params::without_version(body, session.dialect())?)?;
    Ok(Json(rpc::inbox::list(&session, params).await?))
}

pub async fn show_question(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, NoParams {}) = request.parse(body)?;
    Ok(Json(rpc::inbox::show(&request.session, &run).await?))
}
