//! The document from which the client learns what this server is, and can do.

use std::sync::Arc;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::VARY;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde_json::json;

use super::{RUN_PATH, SESSION_PATH, TASK_PATH, history, hosted};
use crate::config::Origin;
use crate::web::{AppState, SOCKET_PATH};

/// Every client ignores an extension that it does not know, so only two `kind` values depend on the client's version.
pub async fn document(
    State(app): State<Arc<AppState>>,
    Extension(origin): Extension<Origin>,
    headers: HeaderMap,
) -> impl IntoResponse {
    let rule = app.clients.rule_for(&headers);
    let mut discovery = json!({
        "kind": rule.kind(),
        "authentication": "none",
        "audience": "controller",
        "runPath": RUN_PATH,
        "sessionPath": SESSION_PATH,
        "oecpPath": SOCKET_PATH,
        "extensions": {
            "comment_delivery": {"kind": "openengine.comment-delivery/v1"},
            "git_transport": {"kind": "openengine.git-transport/v1"},
            "node_runtime_lanes": {"kind": "openengine.node-runtime-lanes/v1"},
            "request_ask": {"kind": "openengine.request-ask/v1"},
            "request_wait": {"kind": "openengine.request-wait/v1"},
            "resume_runtime": {"kind": "openengine.resume-runtime/v1"},
            "run_history": history::extension(&origin),
            "run_size_catalog": app.runs.services.placement.sizes().catalog(),
            "run_suspension": {"kind": "openengine.run-suspension/v1"},
            "run_vectors": {"kind": "openengine.run-vectors/v1"},
            "runtime_harnesses": {"kind": "openengine.runtime-harnesses/v1", "lanes": Vec::from_iter(zeroshot_agents::lanes())},
            "steering": {"kind": "openengine.steering/v1"},
            "task_resolution": {"kind": "openengine.task-resolution/v1", "resolve": TASK_PATH},
            "workspace_checkpoint_opt_out": {"kind": "openengine.workspace-checkpoint-opt-out/v1"},
            "workspace_checkpoints": {"kind": "openengine.workspace-checkpoints/v1"},
            "workspace_recovery": {"kind": "openengine.workspace-recovery/v1"},
        },
    });
    if app.team().is_ok() {
        hosted::extend(&mut discovery, &origin, rule.hosted_kind());
    }
    ([(VARY, "User-Agent")], Json(discovery))
}
