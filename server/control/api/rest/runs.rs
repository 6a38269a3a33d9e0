//! Lists and shows runs.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Problem;
use super::view::Run;
use crate::config::Origin;
use crate::runs::History;
use crate::store::{RunNumber, StatusFilter, StoredRun};
use crate::web::{ApiError, AppState, Params, RequestContext, RunQuery};

const USUAL_LIMIT: usize = 50;
const MAX_LIMIT: usize = 100;

/// Unlike the page, it refuses a mistyped name, which would otherwise list every run.
#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ListQuery {
    /// Each word must occur in the title, the submitter, the repository, the branch, the revision or an attempt's ID.
    q: Option<String>,
    state: Option<StatusFilter>,
    repository: Option<String>,
    /// From the `next` of the page before.
    #[param(value_type = Option<i64>)]
    before: Option<RunNumber>,
    /// By default 50.
    #[param(minimum = 1, maximum = 100)]
    limit: Option<usize>,
}

#[derive(Serialize, ToSchema)]
pub struct RunList {
    runs: Vec<Run>,
    /// The path and query of the next page, or null on the last.
    #[schema(required)]
    next: Option<String>,
}

/// List runs, newest first
#[utoipa::path(
    get, path = "/api/runs", operation_id = "listRuns", tag = "runs",
    params(ListQuery),
    responses((status = OK, description = "One page", body = RunList), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn list(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Params(ListQuery { q, state, repository, before, limit }): Params<ListQuery>,
) -> Result<Json<RunList>, ApiError> {
    let rows @ 1..=MAX_LIMIT = limit.unwrap_or(USUAL_LIMIT) else {
        return Err(ApiError::invalid(format!("limit must be 1 to {MAX_LIMIT}")));
    };
    let query =
        RunQuery { q: q.unwrap_or_default(), state, repository: repository.unwrap_or_default(), before, after: None };
    let page = query.page(&app.runs.ledger, rows).await?;
    for run in &page.runs {
        app.runs.note_shown(run);
    }
    let limit = limit.map(|rows| format!("&limit={rows}")).unwrap_or_default();
    Ok(Json(RunList {
        runs: page.runs.iter().map(|run| Run::listed(run, &context.origin)).collect(),
        next: page.older.map(|query| format!("/api/runs?{query}{limit}")),
    }))
}

/// Show a run
#[utoipa::path(
    get, path = "/api/runs/{id}", operation_id = "showRun", tag = "runs",
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn show(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
) -> Result<Json<Run>, ApiError> {
    let run = app.runs.find(&id).await?;
    app.runs.note_shown(&run);
    respond_with(&app, run, &context.origin).await
}

pub(super) async fn respond_with(app: &AppState, run: StoredRun, origin: &Origin) -> Result<Json<Run>, ApiError> {
    respond_with_history(app, app.runs.history(run).await?, origin).await
}

pub(super) async fn respond_with_history(
    app: &AppState,
    history: History,
    origin: &Origin,
) -> Result<Json<Run>, ApiError> {
    let next = app.runs.next_after(&history.run).await?.map(String::from);
    Ok(Json(Run::whole(&history, next, origin)))
}
