//! Stores and deletes connections. No route returns a value.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use zeroshot_protocol::secrets::Secret;

use super::Problem;
use crate::team::{Caller, Scope};
use crate::web::{ApiError, AppState, JsonBody, Params};

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ScopeQuery {
    /// By default a user's own, or else the organization's. A direct target has only `org`.
    pub scope: Option<Scope>,
}

#[derive(Serialize, ToSchema)]
pub struct ConnectionList {
    connections: Vec<Connection>,
}

#[derive(Serialize, ToSchema)]
struct Connection {
    key: String,
    scope: Scope,
    /// Their names.
    fields: Vec<String>,
}

/// List the connections that the caller's runs can use
#[utoipa::path(
    get, path = "/api/connections", operation_id = "listConnections", tag = "connections",
    responses((status = OK, description = "All of them, without their values", body = ConnectionList), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn list(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
) -> Result<Json<ConnectionList>, ApiError> {
    let mut connections = Vec::new();
    for scope in [Scope::User, Scope::Org] {
        let Some(owner) = caller.store(scope) else { continue };
        let stored = app.runs.ledger.connections(&owner).await?;
        connections.extend(stored.into_iter().map(|(key, fields)| Connection { key, scope, fields }));
    }
    Ok(Json(ConnectionList { connections }))
}

/// Store a connection, or replace all of it
#[utoipa::path(
    put, path = "/api/connections/{key}", operation_id = "setConnection", tag = "connections",
    request_body(content = BTreeMap<String, String>, description = "The value of each field"),
    params(("key" = String, Path, description = "Such as `openai` or `github`"), ScopeQuery),
    responses((status = NO_CONTENT, description = "It is stored"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(key): Path<String>,
    Params(ScopeQuery { scope }): Params<ScopeQuery>,
    JsonBody(values): JsonBody<BTreeMap<String, Secret>>,
) -> Result<StatusCode, ApiError> {
    app.runs.services.connections.set(&caller, scope.unwrap_or(caller.usual_scope()), &key, values).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete a connection
#[utoipa::path(
    delete, path = "/api/connections/{key}", operation_id = "deleteConnection", tag = "connections",
    params(("key" = String, Path, description = "The connection's key"), ScopeQuery),
    responses((status = NO_CONTENT, description = "It is gone, or never was there"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(key): Path<String>,
    Params(ScopeQuery { scope }): Params<ScopeQuery>,
) -> Result<StatusCode, ApiError> {
    app.runs.services.connections.delete(&caller, scope.unwrap_or(caller.usual_scope()), &key).await?;
    Ok(StatusCode::NO_CONTENT)
}
