//! The routes that give out a run's result.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use tokio_util::io::ReaderStream;

use super::Site;
use super::extract::only_param;
use super::problem::Problem;
use crate::outlet::Packing;
use crate::team::Caller;

pub async fn patch(State(site): State<Arc<Site>>, Path(run): Path<String>) -> Result<Response, Problem> {
    let body = match site.runs.patch(&run).await? {
        Some(file) => Body::from_stream(ReaderStream::with_capacity(file, 128 << 10)),
        None => Body::empty(),
    };
    Ok(attachment("changes.patch", "text/x-diff", body))
}

pub async fn workspace(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(run): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, Problem> {
    let checkpoint = only_param(query, "checkpoint").map_err(Problem::invalid)?;
    caller.check_workspace_download(&site.runs.find(&run).await?.attempt)?;
    let archive = site.runs.archive(&run, checkpoint.as_deref(), Packing::TarGz).await?;
    Ok(attachment("workspace.tar.gz", "application/gzip", Body::from_stream(archive)))
}

pub fn attachment(name: &str, media_type: &str, body: Body) -> Response {
    let disposition = format!("attachment; filename=\"{name}\"");
    ([(CONTENT_TYPE, media_type), (CONTENT_DISPOSITION, &disposition)], body).into_response()
}
