//! `zeroshot target login`: the OAuth device flow, in the strict form that the client expects.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::{Value, json};

use crate::config::Origin;
use crate::store::{Owner, now};
use crate::team::{Caller, DEVICE_CODE_LIFETIME, Kind, Poll, audit};
use crate::web::{ApiError, AppState, text_of};

pub const DEVICE_GRANT: &str = "urn:ietf:params:oauth:grant-type:device_code";

pub async fn metadata(Extension(origin): Extension<Origin>) -> Json<Value> {
    Json(json!({
        "issuer": origin.to_string(),
        "device_authorization_endpoint": format!("{origin}/oauth/device"),
        "token_endpoint": format!("{origin}/oauth/token"),
        "revocation_endpoint": format!("{origin}/oauth/revoke"),
    }))
}

pub async fn device(
    State(app): State<Arc<AppState>>,
    Extension(origin): Extension<Origin>,
) -> Result<Json<Value>, ApiError> {
    let (secret, code) = app.team()?.devices.begin();
    Ok(Json(json!({
        "device_code": secret,
        "user_code": code,
        "verification_uri": format!("{origin}/ui/activate"),
        "verification_uri_complete": format!("{origin}/ui/activate?code={code}"),
        "expires_in": DEVICE_CODE_LIFETIME.as_secs(),
        "interval": 1,
    })))
}

pub async fn token(State(app): State<Arc<AppState>>, body: Body) -> Result<Response, ApiError> {
    let team = app.team()?;
    let form = form_of(body).await?;
    let field = |name: &str| form.get(name).map_or("", String::as_str);
    let oauth_error = |error: &str| Ok((StatusCode::BAD_REQUEST, Json(json!({"error": error}))).into_response());
    let login = match field("grant_type") {
        // The refresh token is not rotated: the client would lose it if its next call failed.
        "refresh_token" => field("refresh_token").to_owned(),
        DEVICE_GRANT => match team.devices.poll(field("device_code")) {
            Poll::Approved(approver) => {
                let login = team.grant(Kind::Login, &approver.owner).await?;
                // The approver's credential may have been revoked since the approval.
                if team.ledger.principal(&approver.hash).await?.is_none() {
                    return oauth_error("access_denied");
                }
                login
            }
            Poll::Denied => return oauth_error("access_denied"),
            Poll::Pending => return oauth_error("authorization_pending"),
            Poll::Expired => return oauth_error("expired_token"),
        },
        _ => return oauth_error("unsupported_grant_type"),
    };
    let found = team.identify(&login, &[Kind::Login]).await?;
    let (principal, _) = found.ok_or_else(|| {
        ApiError::unauthorized("the login has expired or was ended; run `zeroshot target login` again")
    })?;
    let answer = json!({
        "access_token": team.derive(Kind::Access, &principal, ""),
        "refresh_token": login,
        "token_type": "Bearer",
        "expires_in": Kind::Access.lifetime().as_secs(),
        "refresh_expires_in": ((principal.expires_at - now()) / 1000).max(1),
        "scope": "all",
    });
    Ok(Json(answer).into_response())
}

/// An unknown token is not an error (RFC 7009).
pub async fn revoke(State(app): State<Arc<AppState>>, body: Body) -> Result<StatusCode, ApiError> {
    let team = app.team()?;
    let token = form_of(body).await?.remove("token").unwrap_or_default();
    if let Some((principal, _)) = team.identify(&token, &[Kind::Login, Kind::Access]).await? {
        team.ledger.revoke(&principal.credential).await?;
        audit(&team.ledger, &Caller::Known(principal), "ended a login of the client", "").await;
    }
    Ok(StatusCode::OK)
}

pub async fn me(Extension(caller): Extension<Caller>) -> Json<Value> {
    Json(json!({"id": caller.owner().and_then(Owner::user_id)}))
}

pub async fn session(State(app): State<Arc<AppState>>) -> Result<Json<Value>, ApiError> {
    Ok(Json(json!({"kind": "openengine.target-session/v1", "organization_id": app.team()?.organization})))
}

async fn form_of(body: Body) -> Result<HashMap<String, String>, ApiError> {
    Ok(url::form_urlencoded::parse(text_of(body).await?.as_bytes()).into_owned().collect())
}
