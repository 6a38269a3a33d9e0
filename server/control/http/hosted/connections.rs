//! `zeroshot connection`.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::secrets::Secret;

use super::{MAX_ANSWER_BYTES, as_many_as_fit};
use crate::http::{Posted, Problem, Site};
use crate::team::{Caller, Scope};

#[derive(Deserialize)]
pub struct List {
    scope: Scope,
}

pub async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(List { scope }): Posted<List>,
) -> Result<Json<Value>, Problem> {
    let stored = match caller.store(scope) {
        Some(owner) => site.runs.ledger.connections(&owner).await?,
        None => Vec::new(),
    };
    let summaries = stored.iter().map(|(key, fields)| summary(key, scope, fields));
    Ok(Json(json!({"connections": as_many_as_fit(summaries, MAX_ANSWER_BYTES)})))
}

#[derive(Deserialize)]
pub struct Set {
    key: String,
    scope: Scope,
    values: BTreeMap<String, Secret>,
}

pub async fn set(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(Set { key, scope, values }): Posted<Set>,
) -> Result<Json<Value>, Problem> {
    let fields = site.team()?.set_connection(&caller, scope, &key, values).await?;
    Ok(Json(json!({"connection": summary(&key, scope, &fields)})))
}

#[derive(Deserialize)]
pub struct Delete {
    key: String,
    scope: Scope,
}

pub async fn delete(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(Delete { key, scope }): Posted<Delete>,
) -> Result<Json<Value>, Problem> {
    Ok(Json(json!({"deleted": site.team()?.delete_connection(&caller, scope, &key).await?})))
}

fn summary(key: &str, scope: Scope, fields: &[String]) -> Value {
    json!({"key": key, "scope": scope, "kind": "static", "fields": fields})
}
