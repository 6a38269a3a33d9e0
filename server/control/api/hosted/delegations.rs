//! `zeroshot delegation`.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::MAX_RESPONSE_BYTES;
use crate::config::DEFAULT_KEY_DAYS;
use crate::error::ServiceError;
use crate::readable::utc;
use crate::store::{Delegation, Key};
use crate::team::{Caller, IssuedKey, Scope, Team, issue_key};
use crate::web::{ApiError, AppState, JsonBody, Params};

/// Only a delegation's newest keys are listed. With daily rotation, all of them would exceed what the client accepts.
const LISTED_KEYS: usize = 100;

type JsonResult = Result<Json<Value>, ApiError>;

#[derive(Deserialize)]
pub struct OwnerParams {
    owner: Scope,
    organization_id: Option<String>,
}

#[derive(Deserialize)]
pub struct KeyParams {
    name: Option<String>,
    expires_in_days: Option<u64>,
}

#[derive(Deserialize)]
pub struct Create {
    #[serde(flatten)]
    owner_params: OwnerParams,
    #[serde(flatten)]
    key: KeyParams,
}

pub async fn create(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(create): JsonBody<Create>,
) -> JsonResult {
    let team = app.team()?;
    let owner = team.key_owner(&caller, scope_of(team, create.owner_params)?)?;
    let name = create.key.name.unwrap_or_default();
    let days = create.key.expires_in_days.unwrap_or(DEFAULT_KEY_DAYS);
    let key = issue_key(&team.ledger, &caller, &owner, &name, days).await?;
    let (delegation, mut answer) = issued_key_response(team, &caller, key).await?;
    answer["delegation"] = delegation_json(team, &delegation);
    Ok(Json(answer))
}

pub async fn list(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Params(owner_params): Params<OwnerParams>,
) -> JsonResult {
    let team = app.team()?;
    let mut all = team.ledger.delegations(Some(&team.key_owner(&caller, scope_of(team, owner_params)?)?)).await?;
    all.sort_by_key(|delegation| delegation.disabled_at.is_some());
    let fitting =
        super::as_many_as_fit(all.iter().map(|delegation| delegation_json(team, delegation)), MAX_RESPONSE_BYTES);
    Ok(Json(json!({"delegations": fitting})))
}

pub async fn show(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> JsonResult {
    Ok(Json(delegation_json(app.team()?, &app.team()?.delegation(&caller, &id).await?)))
}

pub async fn keys(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> JsonResult {
    Ok(Json(json!({"keys": keys_json(&app.team()?.delegation(&caller, &id).await?)})))
}

pub async fn rotate(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    JsonBody(KeyParams { name, expires_in_days }): JsonBody<KeyParams>,
) -> JsonResult {
    let team = app.team()?;
    let key = team.rotate(&caller, &id, name.as_deref(), expires_in_days.unwrap_or(DEFAULT_KEY_DAYS)).await?;
    Ok(Json(issued_key_response(team, &caller, key).await?.1))
}

pub async fn disable(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.team()?.disable(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn revoke(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path((id, key)): Path<(String, String)>,
) -> Result<StatusCode, ApiError> {
    app.team()?.revoke_key(&caller, &id, &key).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn scope_of(team: &Team, owner_params: OwnerParams) -> Result<Scope, ServiceError> {
    match owner_params.organization_id {
        Some(id) if id != team.organization => {
            Err(ServiceError::NotFound(format!("this server's one organization is {}", team.organization)))
        }
        _ => Ok(owner_params.owner),
    }
}

/// Returns the new key's delegation, and the response that shows the key.
async fn issued_key_response(
    team: &Team,
    caller: &Caller,
    new: IssuedKey,
) -> Result<(Delegation, Value), ServiceError> {
    let delegation = team.delegation(caller, &new.delegation).await?;
    let answer =
        json!({"key": delegation.keys.iter().find(|key| key.id == new.id).map(key_json), "api_key": new.secret});
    Ok((delegation, answer))
}

fn delegation_json(team: &Team, delegation: &Delegation) -> Value {
    let user = delegation.owner.user_id();
    json!({
        "id": delegation.id, "name": delegation.name, "owner": delegation.owner.scope(), "user_id": user,
        "organization_id": user.is_none().then_some(&team.organization),
        "created_at": utc(delegation.created_at), "disabled_at": delegation.disabled_at.map(utc),
        "keys": keys_json(delegation),
    })
}

fn keys_json(delegation: &Delegation) -> Vec<Value> {
    delegation.keys.iter().take(LISTED_KEYS).map(key_json).collect()
}

fn key_json(key: &Key) -> Value {
    json!({
        "id": key.id, "name": key.name, "prefix": key.prefix, "created_at": utc(key.created_at),
        "expires_at": utc(key.expires_at), "last_used_at": key.last_used_at.map(utc), "revoked_at": key.revoked_at.map(utc),
    })
}
