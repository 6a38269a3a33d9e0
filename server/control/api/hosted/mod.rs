//! The routes that the client uses on a hosted target, beyond those of a direct one.

mod connections;
mod delegations;
mod login;
mod profiles;
mod runs;
mod steering;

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
        .route("/native-v2/hosted/session", get(login::session))
        .route("/native-v2/hosted/identity", get(identity))
        .route("/native-v2/hosted/runs", get(runs::list))
        .route("/native-v2/hosted/runs/{run}", get(runs::status))
        .route("/native-v2/hosted/runs/{run}/force", post(runs::force))
        .route("/native-v2/hosted/runs/{run}/watch", get(runs::watch))
        .route("/native-v2/hosted/runs/{run}/logs", get(runs::logs))
        .route("/native-v2/hosted/runs/{run}/resume", post(runs::resume))
        .route("/native-v2/hosted/runs/{run}/checkpoints", post(runs::checkpoints))
        .route("/native-v2/hosted/runs/{run}/discard", post(runs::discard))
        .route("/native-v2/hosted/runs/{run}/export-workspace", post(runs::export))
        .route("/native-v2/hosted/runs/{run}/suspend", post(steering::suspend))
        .route("/native-v2/hosted/runs/{run}/vectors", post(steering::vectors))
        .route("/native-v2/hosted/runs/{run}/vector", post(steering::vector))
        .route("/native-v2/hosted/inbox/list", post(steering::list_inbox))
        .route("/native-v2/hosted/inbox/{run}", post(steering::show_question))
        .route("/native-v2/hosted/connections/list", post(connections::list))
        .route("/native-v2/hosted/connections/set", post(connections::set))
        .route("/native-v2/hosted/connections/delete", post(connections::delete))
        .route("/native-v2/hosted/profiles/list", post(profiles::list))
        .route("/native-v2/hosted/profiles/show", post(profiles::show))
        .route("/native-v2/hosted/profiles/set", post(profiles::set))
        .route("/native-v2/hosted/profiles/delete", post(profiles::delete))
        .route("/native-v2/hosted/profiles/default", post(profiles::default))
        .route("/native-v2/hosted/profiles/run", post(profiles::run))
        .route("/native-v2/hosted/delegations", get(delegations::list).post(delegations::create))
        .route("/native-v2/hosted/delegations/{id}", get(delegations::show).delete(delegations::disable))
        .route("/native-v2/hosted/delegations/{id}/keys", get(delegations::keys).post(delegations::rotate))
        .route("/native-v2/hosted/delegations/{id}/keys/{key}", delete(delegations::revoke))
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
    discovery["loginSession"] =
        json!({"routeTemplate": "/native-v2/hosted/session", "method": "GET", "cachePolicy": "no-store"});

    let under = |folder: &str, names: &[&str]| {
        Value::from_iter(names.iter().map(|name| (*name, format!("/native-v2/hosted/{folder}/{name}"))))
    };
    let extensions = &mut discovery["extensions"];
    extensions["hosted_runs"] = json!({"kind": runs_kind, "base_url": base, "route_templates": {
        "list": "/native-v2/hosted/runs",
        "status": "/native-v2/hosted/runs/{run_id}",
        "force": "/native-v2/hosted/runs/{run_id}/force",
        "watch": "/native-v2/hosted/runs/{run_id}/watch{?from_cursor}",
        "logs": "/native-v2/hosted/runs/{run_id}/logs{?from_cursor,execution}",
    }});
    extensions["hosted_workspace_recovery"] = json!({"kind": "openengine.hosted-workspace-recovery/v1", "route_templates": {
        "resume": "/native-v2/hosted/runs/{run_id}/resume",
        "checkpoints": "/native-v2/hosted/runs/{run_id}/checkpoints",
        "discard_workspace": "/native-v2/hosted/runs/{run_id}/discard",
    }});
    extensions["hosted_run_controls"] = json!({"kind": "openengine.hosted-run-controls/v1", "route_templates": {
        "suspend": "/native-v2/hosted/runs/{run_id}/suspend",
        "vectors": "/native-v2/hosted/runs/{run_id}/vectors",
        "vector": "/native-v2/hosted/runs/{run_id}/vector",
    }});
    extensions["hosted_inbox"] = json!({"kind": "openengine.hosted-inbox/v1", "route_templates": {
        "list": "/native-v2/hosted/inbox/list",
        "show": "/native-v2/hosted/inbox/{run_id}",
    }});
    extensions["workspace_export"] = json!({"kind": "openengine.workspace-export/v1", "route_template": "/native-v2/hosted/runs/{run_id}/export-workspace"});
    extensions["api_key"] = json!({
        "kind": "zeroshot.api-key-authentication/v1", "header": "Authorization", "scheme": "Bearer",
        "organization_header": "X-Zeroshot-Organization",
        "identity_path": "/native-v2/hosted/identity", "delegations_path": "/native-v2/hosted/delegations",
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
