//! The project files that admins have stored for repositories.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Page, render};
use crate::team::{Caller, store_project_file};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

#[derive(Template)]
#[template(path = "projects.html")]
struct ProjectsPage {
    context: RequestContext,
    /// Each repository with its text.
    projects: Vec<(String, String)>,
}

/// Members may look, since these files apply to their runs.
pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    render(ProjectsPage { context, projects: app.runs.ledger.stored_project_files().await? })
}

#[derive(Deserialize)]
pub struct NewProject {
    repository: String,
    text: String,
}

pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(NewProject { repository, text }): JsonBody<NewProject>,
) -> Result<Json<Value>, ApiError> {
    let repository = store_project_file(&app.runs.ledger, &caller, &repository, &text).await?;
    Ok(Json(json!({"news": format!("The project file of {repository} is stored.")})))
}
