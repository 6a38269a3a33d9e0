//! Starts a run from a profile's page. All of its secrets are stored connections.

use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;
use zeroshot_protocol::json;

use crate::web::{ApiError, AppState, JsonBody, RequestContext, run_profile};

#[derive(Deserialize)]
pub struct Start {
    title: String,
    repository: String,
    branch: String,
    revision: String,
    /// The key of the connection with the source's credential, or nothing.
    connection: String,
    input: String,
}

pub async fn start(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(name): Path<String>,
    JsonBody(form): JsonBody<Start>,
) -> Result<Json<Value>, ApiError> {
    let (profile, id) = (super::find(&app, &context, &name).await?, Uuid::now_v7().to_string());
    let input: Value = json::parse("input", form.input.trim_start_matches('\u{feff}')).map_err(ApiError::invalid)?;
    let [repository, connection] = [&form.repository, &form.connection].map(|text| text.trim());
    let on_github = repository.strip_prefix("https://github.com/").filter(|_| connection.is_empty());
    let repository = on_github.map_or(repository, |path| path.trim_end_matches('/').trim_end_matches(".git"));
    let mut source = json!({"repository": repository, "branch": form.branch.trim(), "revision": form.revision.trim().to_lowercase()});
    if repository.contains(':') {
        source["remote"] = json!({"url": repository, "connection": Some(connection).filter(|key| !key.is_empty())});
    }
    let request = json!({
        "runId": id, "submissionKey": id, "title": form.title.trim(), "initialInput": input, "source": source, "connections": {},
    });
    let fields = serde_json::from_str(&request.to_string()).context("cannot write the submission")?;
    Ok(Json(json!({"page": format!("/ui/runs/{}", run_profile(&app, context, profile, fields).await?)})))
}
