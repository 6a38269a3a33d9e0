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
use crate::http::{Params, Posted, Problem, Site, Visit};
use crate::outlet::Packing;
use crate::rpc::{Call, Framing, Outbox, Session, Subject};

/// More would not fit.
const MAX_LISTED_RUNS: usize = 300;
/// For each run's status, in a list.
const LISTED_TEXT_BYTES: usize = 1200;

/// The newest that fit, oldest first. The client knows no paging.
pub async fn list(State(site): State<Arc<Site>>, Visit { dialect, .. }: Visit) -> Result<Json<Value>, Problem> {
    let mut newest = site.runs.ledger.runs_below(None, MAX_LISTED_RUNS).await?;
    newest.retain(|run| run.is_listed_in(dialect));
    if dialect.has_parts() {
        for run in &mut newest {
            site.runs.ledger.add_earlier_tokens(run).await?;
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
    site: Arc<Site>,
    visit: Visit,
    run: String,
    part: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Selected {
    part_id: Option<String>,
}

impl FromRequestParts<Arc<Site>> for About {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, site: &Arc<Site>) -> Result<Self, Problem> {
        let Path(run) = parts.extract().await.map_err(Problem::invalid)?;
        let Params(Selected { part_id: part }) = parts.extract().await?;
        Ok(Self { site: site.clone(), visit: parts.extract_with_state(site).await?, run, part })
    }
}

impl About {
    /// The method's result is the answer, or if it subscribes, its events are.
    async fn call(self, method: &'static str, mut params: Value) -> Result<Response, Problem> {
        let Some(fields) = params.as_object_mut() else { return Err(Problem::invalid("the body must be an object")) };
        if fields.insert("runId".to_owned(), json!(self.run)).is_some_and(|other| other != self.run) {
            return Err(Problem::invalid("the path and the body name different runs"));
        }
        fields.extend(self.part.map(|part| ("partId".to_owned(), part.into())));
        let (outbox, mut outgoing) = Outbox::new(Framing::Lines);
        let session = Arc::new(Session::new(self.site.runs.clone(), self.visit, None));
        let call = Call { session, outbox, id: Value::Null, subscription: "subscription-1".to_owned() };
        let calling = AbortOnDropHandle::new(tokio::spawn(async move { call.dispatch(method, params).await }));
        let Some(result) = outgoing.recv().await else {
            calling.await.context("the call was cut short")??;
            return Err(anyhow::anyhow!("{method} gave no answer").into());
        };
        if !matches!(method, "run/watch" | "run/logs") {
            return Ok(([(CONTENT_TYPE, "application/json")], result.concat()).into_response());
        }
        let silence = self.site.ping_interval;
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

pub async fn status(about: About) -> Result<Response, Problem> {
    about.call("run/status", json!({})).await
}

pub async fn force(about: About, Posted(params): Posted<Value>) -> Result<Response, Problem> {
    about.call("run/force", params).await
}

#[derive(Deserialize)]
pub struct Start {
    from_cursor: Option<String>,
    execution: Option<String>,
}

pub async fn watch(about: About, Params(start): Params<Start>) -> Result<Response, Problem> {
    about.call("run/watch", json!({"fromCursor": start.from_cursor})).await
}

pub async fn logs(about: About, Params(start): Params<Start>) -> Result<Response, Problem> {
    about.call("run/logs", json!({"fromCursor": start.from_cursor, "execution": start.execution})).await
}

pub async fn resume(about: About, Posted(params): Posted<Value>) -> Result<Response, Problem> {
    about.call("run/resume", params).await
}

pub async fn checkpoints(about: About, Posted(params): Posted<Value>) -> Result<Response, Problem> {
    about.call("run/checkpoints", params).await
}

pub async fn discard(about: About, Posted(params): Posted<Value>) -> Result<Response, Problem> {
    about.call("run/discard_workspace", params).await
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Export {
    run_id: String,
    part_id: Option<String>,
    from_checkpoint: Option<String>,
}

pub async fn export(about: About, Posted(export): Posted<Export>) -> Result<Response, Problem> {
    if export.run_id != about.run {
        return Err(Problem::invalid("the path and the body name different runs"));
    }
    let session = Session::new(about.site.runs.clone(), about.visit, None);
    let part = session.find(&Subject { run: about.run, part: export.part_id }).await?.attempt;
    session.caller.check_workspace_download(&part)?;
    let part = part.id().to_string();
    let archive = about.site.runs.archive(&part, export.from_checkpoint.as_deref(), Packing::Tar).await?;
    Ok(([(CONTENT_TYPE, "application/x-tar")], Body::from_stream(archive)).into_response())
}
