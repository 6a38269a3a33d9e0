//! `zeroshot connection`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::secrets::Secret;

use super::{MAX_RESPONSE_BYTES, as_many_as_fit};
use crate::team::{Caller, Scope};
use crate::web::{ApiError, AppState, JsonBody};

#[derive(Deserialize)]
pub struct List {
    scope: Scope,
}

pub async fn list(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(List { scope }): JsonBody<List>,
) -> Result<Json<Value>, ApiError> {
    let stored = match caller.store(scope) {
        Some(owner) => app.runs.ledger.connections(&owner).await?,
        None => Vec::new(),
    };
    let summaries = stored.iter().map(|(key, fields)| summary(key, scope, fields));
    Ok(Json(json!({"connections": as_many_as_fit(summaries, MAX_RESPONSE_BYTES)})))
}

#[derive(Deserialize)]
pub struct Set {
    key: String,
    scope: Scope,
    values: BTreeMap<String, Secret>,
}

pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(Set { key, scope, values }): JsonBody<Set>,
) -> Result<Json<Value>, ApiError> {
    let fields = app.runs.services.connections.set(&caller, scope, &key, values).await?;
    Ok(Json(json!({"connection": summary(&key, scope, &fields)})))
}

#[derive(Deserialize)]
pub struct Delete {
    key: String,
    scope: Scope,
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(Delete { key, scope }): JsonBody<Delete>,
) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"deleted": app.runs.services.connections.delete(&caller, scope, &key).await?})))
}

fn summary(key: &str, scope: Scope, fields: &[String]) -> Value {
    json!({"key": key, "scope": scope, "kind": "static", "fields": fields})
}
