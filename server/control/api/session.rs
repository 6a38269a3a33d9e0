//! Tells a client where its JSON-RPC socket is, and opens the socket.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::ids::RunId;

use super::rpc::{self, Session};
use crate::error::ServiceError;
use crate::team::{Caller, Kind};
use crate::web::access::SocketRun;
use crate::web::{ApiError, AppState, JsonBody, RequestContext, SOCKET_PATH, Upgrade};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct SessionRequest {
    run_id: Option<RunId>,
    /// Ignored, since a token is valid for all of a run's parts.
    #[serde(rename = "partId")]
    _part_id: Option<RunId>,
}

/// A WebSocket's upgrade has no `User-Agent`, so its path tells the dialect.
pub async fn create(
    State(app): State<Arc<AppState>>,
    RequestContext { origin, caller, dialect }: RequestContext,
    JsonBody(request): JsonBody<SessionRequest>,
) -> Result<Json<Value>, ApiError> {
    let path =
        if dialect == Dialect::A10 { SOCKET_PATH.to_owned() } else { format!("{SOCKET_PATH}/{}", dialect.name()) };
    let mut answer = json!({"endpoint": origin.socket_url(&path)});
    if let Caller::Known(principal) = &caller {
        let run = request.run_id.map(String::from).unwrap_or_default();
        answer["bearerToken"] = app.team()?.derive(Kind::Socket, principal, &run).into();
    }
    Ok(Json(answer))
}

pub async fn socket(
    State(app): State<Arc<AppState>>,
    RequestContext { origin, caller, .. }: RequestContext,
    name: Option<Path<String>>,
    bound: Option<Extension<SocketRun>>,
    upgrade: Upgrade,
) -> Result<Response, ApiError> {
    let dialect = name.map_or(Some(Dialect::A10), |name| Dialect::named(&name));
    let dialect = dialect.ok_or_else(|| ServiceError::NotFound("there is no such dialect".to_owned()))?;
    let only_run = bound.map(|Extension(SocketRun(run))| run);
    let session = Session::new(app.runs.clone(), RequestContext { origin, caller, dialect }, only_run);
    Ok(upgrade.then(move |socket| rpc::serve(socket, session, app.ping_interval)))
}
