//! Stores and deletes the project files that admins keep for repositories.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Problem;
use crate::team::{Caller, delete_project_file, store_project_file};
use crate::web::{ApiError, AppState, JsonBody};

#[derive(Serialize, ToSchema)]
pub struct ProjectList {
    projects: Vec<Project>,
}

#[derive(Serialize, ToSchema)]
struct Project {
    /// Its host and path, in lower case.
    repository: String,
    text: String,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ProjectText {
    /// As in `.zeroshot/project.toml`.
    text: String,
}

/// List the stored project files
#[utoipa::path(
    get, path = "/api/projects", operation_id = "listProjects", tag = "projects",
    responses((status = OK, description = "All of them", body = ProjectList), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn list(State(app): State<Arc<AppState>>) -> Result<Json<ProjectList>, ApiError> {
    let stored = app.runs.ledger.stored_project_files().await?;
    Ok(Json(ProjectList {
        projects: stored.into_iter().map(|(repository, text)| Project { repository, text }).collect(),
    }))
}

/// Store a repository's project file, or replace it
#[utoipa::path(
    put, path = "/api/projects/{repository}", operation_id = "setProject", tag = "projects", request_body = ProjectText,
    params(("repository" = String, Path, description = "`OWNER/NAME` on github.com, or a Git address; percent-encoded")),
    responses((status = NO_CONTENT, description = "It is stored"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(repository): Path<String>,
    JsonBody(ProjectText { text }): JsonBody<ProjectText>,
) -> Result<StatusCode, ApiError> {
    store_project_file(&app.runs.ledger, &caller, &repository, &text).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete a repository's stored project file
#[utoipa::path(
    delete, path = "/api/projects/{repository}", operation_id = "deleteProject", tag = "projects",
    params(("repository" = String, Path, description = "As for storing it")),
    responses((status = NO_CONTENT, description = "It is gone, or never was there"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(repository): Path<String>,
) -> Result<StatusCode, ApiError> {
    delete_project_file(&app.runs.ledger, &caller, &repository).await?;
    Ok(StatusCode::NO_CONTENT)
}
