//! The routes that download a run's result.

use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, RawQuery, State};
use axum::response::Response;
use tokio_util::io::ReaderStream;

use super::Problem;
use crate::body_writer::ArchiveFormat;
use crate::team::Caller;
use crate::web::{ApiError, AppState, attachment, only_param};

/// Download the run's change as one diff
#[utoipa::path(
    get, path = "/api/runs/{id}/changes.patch", operation_id = "downloadPatch", tag = "runs",
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The patch", body = String, content_type = "text/x-diff"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn patch(State(app): State<Arc<AppState>>, Path(run): Path<String>) -> Result<Response, ApiError> {
    let body = match app.runs.workspaces().patch(app.runs.find(&run).await?).await? {
        Some(file) => Body::from_stream(ReaderStream::with_capacity(file, 128 << 10)),
        None => Body::empty(),
    };
    Ok(attachment("changes.patch", "text/x-diff", body))
}

/// Download the run's whole workspace
#[utoipa::path(
    get, path = "/api/runs/{id}/workspace.tar.gz", operation_id = "downloadWorkspace", tag = "runs",
    params(
        ("id" = String, Path, description = "The run's ID"),
        ("checkpoint" = Option<String>, Query, description = "By default, its latest files")
    ),
    responses((status = OK, description = "The archive", content_type = "application/gzip"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn workspace(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(run): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let checkpoint = only_param(query, "checkpoint").map_err(ApiError::invalid)?;
    let run = app.runs.find(&run).await?;
    caller.check_workspace_download(&run.attempt)?;
    let archive = app.runs.workspaces().archive(run, checkpoint.as_deref(), ArchiveFormat::TarGz).await?;
    Ok(attachment("workspace.tar.gz", "application/gzip", Body::from_stream(archive)))
}
