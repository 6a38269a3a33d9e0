//! Runs over plain HTTP. All but the list and the export call the same methods as the JSON-RPC socket.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{FromRequestParts, Path, State};
use axum::http::header::CONTENT_TYPE;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::{Json, RequestPartsExt};
use futures_util::stream;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;
use zeroshot_protocol::client;

use super::{MAX_RESPONSE_BYTES, as_many_as_fit};
use crate::api::rpc::params::NoParams;
use crate::api::rpc::runs::RunStatus;
use crate::api::rpc::streams::Feed;
use crate::api::rpc::{self, Framing, Outbox, RunRef, STATUS_BYTES, Session, Subscription};
use crate::api::views;
use crate::body_writer::ArchiveFormat;
use crate::web::{ApiError, AppState, JsonBody, Params, RequestContext};

/// More would not fit in a response.
const MAX_LISTED_RUNS: usize = 300;
/// The limit for each run's status in a list.
const LISTED_STATUS_BYTES: usize = 1200;

/// Lists the most recently admitted runs that fit, oldest first. The client does not support paging.
pub async fn list(
    State(app): State<Arc<AppState>>,
    RequestContext { dialect, .. }: RequestContext,
) -> Result<Json<Value>, ApiError> {
    let mut newest = app.runs.ledger.runs_before(None, MAX_LISTED_RUNS).await?;
    newest.retain(|run| views::is_listed(run, dialect));
    if dialect.has_parts() {
        for run in &mut newest {
            app.runs.ledger.add_earlier_tokens(run).await?;
        }
    }
    let entries = newest.into_iter().map(|mut run| {
        run.state = run.state.abridged(LISTED_STATUS_BYTES);
        json!(views::run(&run, dialect, run.attempt.id()))
    });
    let mut runs = as_many_as_fit(entries, MAX_RESPONSE_BYTES);
    runs.reverse();
    Ok(Json(json!({"runs": runs})))
}

/// A request about the run in its path.
pub struct RunContext {
    app: Arc<AppState>,
    pub(super) session: Session,
    run: String,
    part: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PartQuery {
    part_id: Option<String>,
}

impl FromRequestParts<Arc<AppState>> for RunContext {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<AppState>) -> Result<Self, ApiError> {
        let Path(run) = parts.extract().await.map_err(ApiError::invalid)?;
        let Params(PartQuery { part_id: part }) = parts.extract().await?;
        let session = Session::new(app.runs.clone(), parts.extract_with_state(app).await?, None);
        Ok(Self { app: app.clone(), session, run, part })
    }
}

impl RunContext {
    /// Adds the run and the part from the URL to `params`, and parses them as the socket does.
    pub(super) fn parse<T: DeserializeOwned>(&self, mut params: Value) -> Result<(RunRef, T), ApiError> {
        let Some(fields) = params.as_object_mut() else { return Err(ApiError::invalid("the body must be an object")) };
        if fields.insert("runId".to_owned(), json!(self.run)).is_some_and(|other| other != self.run) {
            return Err(ApiError::invalid("the path and the body name different runs"));
        }
        if let Some(part) = &self.part {
            fields.insert("partId".to_owned(), json!(part));
        }
        Ok(rpc::params::for_run(params, self.session.dialect())?)
    }

    /// Responds with one line for each event of `feed`.
    fn stream(self, feed: Feed) -> Response {
        let (outbox, outgoing) = Outbox::new(Framing::Lines);
        let session = self.session;
        let sender = AbortOnDropHandle::new(tokio::spawn(async move {
            feed.send(&session, Subscription::new("subscription-1", &outbox)).await;
        }));
        let ping_interval = self.app.ping_interval;
        let lines = stream::unfold((outgoing, sender), move |(mut outgoing, sender)| async move {
            // The protocol has no heartbeat, but the client ignores a space.
            let text = match tokio::time::timeout(ping_interval, outgoing.recv()).await {
                Ok(messages) => messages?.concat(),
                Err(_) => " ".to_owned(),
            };
            Some((Ok::<_, Infallible>(text), (outgoing, sender)))
        });
        ([(CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response()
    }
}

pub(super) fn status_response(RunStatus { mut run, dialect, last, steers }: RunStatus) -> Json<Value> {
    run.state = run.state.abridged(STATUS_BYTES);
    Json(json!(client::Run { steers, ..views::run(&run, dialect, last) }))
}

pub async fn status(request: RunContext) -> Result<Json<Value>, ApiError> {
    let (run, NoParams {}) = request.parse(json!({}))?;
    Ok(status_response(rpc::runs::status(&request.session, &run).await?))
}

pub async fn force(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, NoParams {}) = request.parse(body)?;
    Ok(status_response(rpc::runs::force(&request.session, &run).await?))
}

#[derive(Deserialize)]
pub struct StreamQuery {
    from_cursor: Option<String>,
    execution: Option<String>,
}

pub async fn watch(request: RunContext, Params(query): Params<StreamQuery>) -> Result<Response, ApiError> {
    let (run, params) = request.parse(json!({"fromCursor": query.from_cursor}))?;
    let feed = rpc::streams::watch(&request.session, &run, params).await?;
    Ok(request.stream(feed))
}

pub async fn logs(request: RunContext, Params(query): Params<StreamQuery>) -> Result<Response, ApiError> {
    let (run, params) = request.parse(json!({"fromCursor": query.from_cursor, "execution": query.execution}))?;
    let feed = rpc::streams::logs(&request.session, &run, params).await?;
    Ok(request.stream(feed))
}

pub async fn resume(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, params) = request.parse(body)?;
    Ok(Json(rpc::recovery::resume(&request.session, &run, params).await?))
}

pub async fn checkpoints(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, params) = request.parse(body)?;
    Ok(Json(rpc::recovery::checkpoints(&request.session, &run, params).await?))
}

pub async fn discard(request: RunContext, JsonBody(body): JsonBody<Value>) -> Result<Json<Value>, ApiError> {
    let (run, NoParams {}) = request.parse(body)?;
    Ok(Json(rpc::recovery::discard_workspace(&request.session, &run).await?))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Export {
    run_id: String,
    part_id: Option<String>,
    from_checkpoint: Option<String>,
}

pub async fn export(request: RunContext, JsonBody(export): JsonBody<Export>) -> Result<Response, ApiError> {
    if export.run_id != request.run {
        return Err(ApiError::invalid("the path and the body name different runs"));
    }
    let RunContext { app, session, run, .. } = request;
    let part = session.find(&RunRef { run, part: export.part_id }).await?;
    session.caller.check_workspace_download(&part.attempt)?;
    let archive = app.runs.workspaces().archive(part, export.from_checkpoint.as_deref(), ArchiveFormat::Tar).await?;
    Ok(([(CONTENT_TYPE, "application/x-tar")], Body::from_stream(archive)).into_response())
}
