//! Signing in and out, and approving a login of the client.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::SET_COOKIE;
use axum::response::{AppendHeaders, IntoResponse};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::config::Origin;
use crate::error::ServiceError;
use crate::team::{Caller, Poll, audit};
use crate::ui::{Page, render};
use crate::web::{ApiError, AppState, ClientAddress, Cookie, JsonBody, Params, RequestContext};

#[derive(Default, Deserialize, Template)]
#[serde(default)]
#[template(path = "team/sign_in.html")]
pub struct SignInPage {
    next: String,
}

pub async fn sign_in_page(Params(page): Params<SignInPage>) -> Page {
    // Only one of our own pages, so that a link cannot redirect a user to another site after signing in.
    render(if page.next.starts_with("/ui/") { page } else { SignInPage { next: "/ui/".to_owned() } })
}

#[derive(Deserialize)]
pub struct SignIn {
    name: String,
    password: String,
}

pub async fn sign_in(
    State(app): State<Arc<AppState>>,
    Extension(origin): Extension<Origin>,
    Extension(ClientAddress(address)): Extension<ClientAddress>,
    headers: HeaderMap,
    JsonBody(SignIn { name, password }): JsonBody<SignIn>,
) -> Result<impl IntoResponse, ApiError> {
    let signed_in = app.team()?.sign_in(&name, password, address, Cookie::Device.read(&headers, &origin)).await?;
    Ok(AppendHeaders([
        (SET_COOKIE, Cookie::Session.header(&origin, &signed_in.session)),
        (SET_COOKIE, Cookie::Device.header(&origin, &signed_in.device)),
    ]))
}

pub async fn sign_out(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
) -> Result<impl IntoResponse, ApiError> {
    context.caller.must_be_person("sign out")?;
    if let Some(principal) = context.caller.principal() {
        app.runs.ledger.revoke(&principal.credential).await?;
        audit(&app.runs.ledger, &context.caller, "signed out", "").await;
    }
    Ok([(SET_COOKIE, Cookie::Session.header(&context.origin, ""))])
}

#[derive(Template)]
#[template(path = "team/activate.html")]
struct ActivatePage {
    context: RequestContext,
    code: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Activation {
    code: String,
    answer: String,
}

pub async fn activate_page(context: RequestContext, Params(Activation { code, .. }): Params<Activation>) -> Page {
    render(ActivatePage { context, code })
}

pub async fn activate(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(Activation { code, answer }): JsonBody<Activation>,
) -> Result<Json<Value>, ApiError> {
    caller.must_be_person("approve a login")?;
    let team = app.team()?;
    let approver = caller.principal().filter(|_| answer == "approve").cloned();
    let (action, notice) = match approver {
        Some(_) => ("approved a login of the client", "The client is logged in. You can go back to your terminal."),
        None => ("refused a login of the client", "The login was refused."),
    };
    if !team.devices.answer(&code, approver.map_or(Poll::Denied, Poll::Approved)) {
        let message = "no login waits under that code. It may have expired; start it again";
        return Err(ServiceError::NotFound(message.to_owned()).into());
    }
    audit(&team.ledger, &caller, action, "").await;
    Ok(Json(json!({"news": notice})))
}
