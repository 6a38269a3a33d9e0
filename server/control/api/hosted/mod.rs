//! The routes that the client uses on a hosted target, beyond those of a direct one.

mod connections;
mod delegations;
mod login;
mod profiles;
mod runs;

use std::sync::Arc;

use axum::routing::{delete, get, post};
use axum::{Extension, Json, Router};
use serde_json::{Value, json};

use crate::config::Origin;
use crate::store::Owner;
use crate::team::Caller;
use crate::web::AppState;

/// The client accepts no longer response, and no longer line of a stream.
const MAX_RESPONSE_BYTES: usize = 64 << 10;

/// For callers who have no credential yet.
pub fn public_routes() -> Router<Arc<AppState>> {
    Router::new()
        .route("/.well-known/oauth-authorization-server", get(login::metadata))
        .route("/oauth/device", post(login::device))
        .route("/oauth/token", post(login::token))
        .route("/oauth/revoke", post(login::revoke))
}

pub fn routes() -> Router<Arc<AppState>> {
    Router::new()
        .route("/auth/v1/me", get(login::me))
        .route("/api/session", get(login::session))
        .route("/api/identity", get(identity))
        .route("/api/runs", get(runs::list))
        .route("/api/runs/{run}", get(runs::status))
        .route("/api/runs/{run}/force", post(runs::force))
        .route("/api/runs/{run}/watch", get(runs::watch))
        .route("/api/runs/{run}/logs", get(runs::logs))
        .route("/api/runs/{run}/resume", post(runs::resume))
        .route("/api/runs/{run}/checkpoints", post(runs::checkpoints))
        .route("/api/runs/{run}/discard", post(runs::discard))
        .route("/api/runs/{run}/export-workspace", post(runs::export))
        .route("/api/connections/list", post(connections::list))
        .route("/api/connections/set", post(connections::set))
        .route("/api/connections/delete", post(connections::delete))
        .route("/api/profiles/list", post(profiles::list))
        .route("/api/profiles/show", post(profiles::show))
        .route("/api/profiles/set", post(profiles::set))
        .route("/api/profiles/delete", post(profiles::delete))
        .route("/api/profiles/default", post(profiles::default))
        .route("/api/profiles/run", post(profiles::run))
        .route("/api/delegations", get(delegations::list).post(delegations::create))
        .route("/api/delegations/{id}", get(delegations::show).delete(delegations::disable))
        .route("/api/delegations/{id}/keys", get(delegations::keys).post(delegations::rotate))
        .route("/api/delegations/{id}/keys/{key}", delete(delegations::revoke))
}

/// Turns a direct target's discovery into a hosted one's. The client expects this mix of camelCase and snake_case.
pub fn extend(discovery: &mut Value, origin: &Origin, runs_kind: &str) {
    let base = origin.to_string();
    discovery["authentication"] = "hosted_oauth".into();
    discovery["oauth"] = json!({
        "metadataUrl": format!("{base}/.well-known/oauth-authorization-server"),
        "deviceAuthorizationEndpoint": format!("{base}/oauth/device"),
        "tokenEndpoint": format!("{base}/oauth/token"),
        "revocationEndpoint": format!("{base}/oauth/revoke"),
        "clientId": "zeroshot-cli",
        "deviceGrantType": login::DEVICE_GRANT,
        "deviceExchangeFields": ["device_token", "device_label"],
    });
    discovery["loginSession"] = json!({"routeTemplate": "/api/session", "method": "GET", "cachePolicy": "no-store"});

    let under = |folder: &str, names: &[&str]| {
        Value::from_iter(names.iter().map(|name| (*name, format!("/api/{folder}/{name}"))))
    };
    let extensions = &mut discovery["extensions"];
    extensions["hosted_runs"] = json!({"kind": runs_kind, "base_url": base, "route_templates": {
        "list": "/api/runs",
        "status": "/api/runs/{run_id}",
        "force": "/api/runs/{run_id}/force",
        "watch": "/api/runs/{run_id}/watch{?from_cursor}",
        "logs": "/api/runs/{run_id}/logs{?from_cursor,execution}",
    }});
    extensions["hosted_workspace_recovery"] = json!({"kind": "openengine.hosted-workspace-recovery/v1", "route_templates": {
        "resume": "/api/runs/{run_id}/resume",
        "checkpoints": "/api/runs/{run_id}/checkpoints",
        "discard_workspace": "/api/runs/{run_id}/discard",
    }});
    extensions["workspace_export"] =
        json!({"kind": "openengine.workspace-export/v1", "route_template": "/api/runs/{run_id}/export-workspace"});
    extensions["api_key"] = json!({
        "kind": "zeroshot.api-key-authentication/v1", "header": "Authorization", "scheme": "Bearer",
        "organization_header": "X-Zeroshot-Organization",
        "identity_path": "/api/identity", "delegations_path": "/api/delegations",
    });
    // The client wants an address for `resolve`, and never calls it. No route gives out a value.
    let connections = under("connections", &["list", "set", "delete", "resolve"]);
    extensions["connections"] =
        json!({"kind": "zeroshot.connections/v1", "baseUrl": base, "routeTemplates": connections});
    let profiles = under("profiles", &["list", "show", "set", "delete", "default", "run"]);
    extensions["run_profiles"] =
        json!({"kind": "zeroshot.run-profiles/v1", "baseUrl": base, "routeTemplates": profiles});
}

async fn identity(Extension(caller): Extension<Caller>) -> Json<Value> {
    Json(json!({"owner": caller.owner().map(Owner::scope)}))
}

/// Returns the first of `items` that fit in `bytes` as JSON, leaving 100 bytes for the object around their list.
fn as_many_as_fit(items: impl Iterator<Item = Value>, bytes: usize) -> Vec<Value> {
    let mut fitting = Vec::new();
    let mut used = 100;
    for item in items {
        used += item.to_string().len() + 1;
        if used > bytes {
            break;
        }
        fitting.push(item);
    }
    fitting
}
