//! Runs over plain HTTP. All but the list and the export are the socket's methods in another envelope.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Context;
use axum::body::Body;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Json, RequestPartsExt};
use futures_util::stream;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;

use super::{MAX_ANSWER_BYTES, as_many_as_fit};
use crate::api::rpc::{Call, Framing, Outbox, Session, Subject};
use crate::body_writer::ArchiveFormat;
use crate::web::{ApiError, AppState, JsonBody, Params, RequestContext};

/// More would not fit.
const MAX_LISTED_RUNS: usize = 300;
/// For each run's status, in a list.
const LISTED_TEXT_BYTES: usize = 1200;

/// The newest that fit, oldest first. The client knows no paging.
pub async fn list(
    State(app): State<Arc<AppState>>,
    RequestContext { dialect, .. }: RequestContext,
) -> Result<Json<Value>, ApiError> {
    let mut newest = app.runs.ledger.runs_below(None, MAX_LISTED_RUNS).await?;
    newest.retain(|run| run.is_listed_in(dialect));
    if dialect.has_parts() {
        for run in &mut newest {
            app.runs.ledger.add_earlier_tokens(run).await?;
        }
    }
    let views = newest.into_iter().map(|run| {
        let id = run.attempt.id();
        run.hosted_view(dialect, id, LISTED_TEXT_BYTES)
    });
    let mut runs = as_many_as_fit(views, MAX_ANSWER_BYTES);
    runs.reverse();
    Ok(Json(json!({"runs": runs})))
}

/// A request about the run in its path.
pub struct About {
    app: Arc<AppState>,
    context: RequestContext,
    run: String,
    part: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selected {
    part_id: Option<String>,
}

impl FromRequestParts<Arc<AppState>> for About {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let Path(run) = parts.extract().await.map_err(ApiError::invalid)?;
        let Params(Selected { part_id: part }) = parts.extract().await?;
        Ok(Self { app: app.clone(), context: parts.extract_with_state(app).await?, run, part })
    }
}

impl About {
    /// The method's result is the answer, or if it subscribes, its events are.
    async fn call(self, method: &'static str, mut params: Value) -> Result<Response, ApiError> {
        let Some(fields) = params.as_object_mut() else { return Err(ApiError::invalid("the body must be an object")) };
        if fields.insert("runId".to_owned(), json!(self.run)).is_some_and(|other| other != self.run) {
            return Err(ApiError::invalid("the path and the body name different runs"));
        }
        fields.extend(self.part.map(|part| ("partId".to_owned(), part.into())));
        let (outbox, mut outgoing) = Outbox::new(Framing::Lines);
        let session = Arc::new(Session::new(self.app.runs.clone(), self.context, None));
        let call = Call { session, outbox, id: Value::Null, subscription: "subscription-1".to_owned() };
        let calling = AbortOnDropHandle::new(tokio::spawn(async move { call.dispatch(method, params).await }));
        let Some(result) = outgoing.recv().await else {
            calling.await.context("the call was cut short")??;
            return Err(anyhow::anyhow!("{method} gave no answer").into());
        };
        if !matches!(method, "run/watch" | "run/logs") {
            return Ok(([(CONTENT_TYPE, "application/json")], result.concat()).into_response());
        }
        let silence = self.app.ping_interval;
        let lines = stream::unfold((outgoing, calling), move |(mut outgoing, calling)| async move {
            // There is no frame for a heartbeat, but the client passes over a space.
            let text = match tokio::time::timeout(silence, outgoing.recv()).await {
                Ok(frames) => frames?.concat(),
                Err(_) => " ".to_owned(),
            };
            Some((Ok::<_, Infallible>(text), (outgoing, calling)))
        });
        Ok(([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
    }
}

pub async fn status(about: About) -> Result<Response, ApiError> {
    about.call("run/status", json!({})).await
}

pub async fn force(about: About, JsonBody(params): JsonBody<Value>) -> Result<Response, ApiError> {
    about.call("run/force", params).await
}

#[derive(Deserialize)]
pub struct Start {
    from_cursor: Option<String>,
    execution: Option<String>,
}

pub async fn watch(about: About, Params(start): Params<Start>) -> Result<Response, ApiError> {
    about.call("run/watch", json!({"fromCursor": start.from_cursor})).await
}

pub async fn logs(about: About, Params(start): Params<Start>) -> Result<Response, ApiError> {
    about.call("run/logs", json!({"fromCursor": start.from_cursor, "execution": start.execution})).await
}

pub async fn resume(about: About, JsonBody(params): JsonBody<Value>) -> Result<Response, ApiError> {
    about.call("run/resume", params).await
}

pub async fn checkpoints(about: About, JsonBody(params): JsonBody<Value>) -> Result<Response, ApiError> {
    about.call("run/checkpoints", params).await
}

pub async fn discard(about: About, JsonBody(params): JsonBody<Value>) -> Result<Response, ApiError> {
    about.call("run/discard_workspace", params).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Export {
    run_id: String,
    part_id: Option<String>,
    from_checkpoint: Option<String>,
}

pub async fn export(about: About, JsonBody(export): JsonBody<Export>) -> Result<Response, ApiError> {
    if export.run_id != about.run {
        return Err(ApiError::invalid("the path and the body name different runs"));
    }
    let session = Session::new(about.app.runs.clone(), about.context, None);
    let part = session.find(&Subject { run: about.run, part: export.part_id }).await?.attempt;
    session.caller.check_workspace_download(&part)?;
    let part = part.id().to_string();
    let archive = about.app.runs.archive(&part, export.from_checkpoint.as_deref(), ArchiveFormat::Tar).await?;
    Ok(([(CONTENT_TYPE, "application/x-tar")], Body::from_stream(archive)).into_response())
}
