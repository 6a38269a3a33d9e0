//! A user's own password and keys, and the organization's keys for users who may change them.

use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};
use axum::http::header::SET_COOKIE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::DEFAULT_KEY_DAYS;
use crate::store::{Delegation, Key};
use crate::team::{Caller, Scope, issue_key};
use crate::ui::components::{Badge, Status, Timestamp};
use crate::ui::{Page, render};
use crate::web::{ApiError, AppState, Cookie, JsonBody, RequestContext};

#[derive(Template)]
#[template(path = "team/account.html")]
struct AccountPage<'a> {
    context: RequestContext,
    organization: &'a str,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    render(AccountPage { context, organization: &app.team()?.organization })
}

#[derive(Deserialize)]
pub struct NewPassword {
    old: String,
    new: String,
}

pub async fn change_password(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    JsonBody(NewPassword { old, new }): JsonBody<NewPassword>,
) -> Result<impl IntoResponse, ApiError> {
    let device = app.team()?.change_own_password(&context.caller, old, &new).await?;
    Ok([(SET_COOKIE, Cookie::Device.header(&context.origin, &device))])
}

#[derive(Template)]
#[template(path = "team/keys.html")]
struct KeysPage {
    context: RequestContext,
    delegations: Vec<Delegation>,
}

fn key_badge(delegation: &Delegation, key: &Key) -> Badge {
    delegation.why_invalid(key).map_or(Status::Succeeded.badge("In force"), |why| Status::Stopped.badge(why))
}

pub async fn keys(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    context.caller.must_be_person("manage keys")?;
    let delegations =
        app.runs.ledger.delegations(context.caller.owner().filter(|_| !context.caller.is_admin())).await?;
    render(KeysPage { context, delegations })
}

#[derive(Deserialize)]
pub struct NewKey {
    name: String,
    days: String,
    scope: Option<Scope>,
    /// The delegation to add the key to. If `None`, a new delegation is created.
    delegation: Option<String>,
}

pub async fn make_key(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(NewKey { name, days, scope, delegation }): JsonBody<NewKey>,
) -> Result<Json<Value>, ApiError> {
    let team = app.team()?;
    let days = days.trim().parse().unwrap_or(0);
    let key = match delegation {
        Some(id) => team.rotate(&caller, &id, Some(&name), days).await?,
        None => {
            let owner = team.key_owner(&caller, scope.unwrap_or(Scope::User))?;
            issue_key(&team.ledger, &caller, &owner, &name, days).await?
        }
    };
    Ok(Json(json!({"news": "Copy the key now. It is not shown again.", "secret": key.secret})))
}

pub async fn disable(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<(), ApiError> {
    Ok(app.team()?.disable(&caller, &id).await?)
}

pub async fn revoke(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path((delegation, key)): Path<(String, String)>,
) -> Result<(), ApiError> {
    Ok(app.team()?.revoke_key(&caller, &delegation, &key).await?)
}
