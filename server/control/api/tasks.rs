//! `zeroshot run --task-from URL`: turns an issue or a pull request into a run's input and source.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;
use zeroshot_forge::{Access, resolve_task};
use zeroshot_protocol::forge::{Discussion, ForgeKind};
use zeroshot_protocol::json;
use zeroshot_protocol::secrets::{FORWARDING, Secret};

use crate::error::ServiceError;
use crate::store::Owner;
use crate::team::Caller;
use crate::web::{ApiError, AppState, text_of};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields, expecting = "an object")]
struct Resolve {
    request: Task,
    github_token: Option<Secret>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an object")]
struct Task {
    url: String,
    branch: Option<String>,
    revision: Option<String>,
}

pub async fn resolve(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let text = text_of(body).await?;
    let stored_token = async |owner: &Owner, task: &Task| {
        let github = ForgeKind::GitHub;
        let project = Discussion::parse(&task.url, github, github.public_base()).map(|(project, _)| project);
        app.runs.services.connections.github_token(owner, project.as_ref()).await
    };
    let (request, token) = match caller.owner() {
        // To a hosted target, the client sends only the task, and no token.
        Some(owner) => {
            let request = json::parse("body", &text).map_err(ApiError::invalid)?;
            let missing =
                "--task-from needs a stored connection: zeroshot connection set github --field GH_TOKEN --target NAME";
            let token = stored_token(owner, &request).await?.ok_or(ServiceError::NoConnection(missing.to_owned()))?;
            (request, token)
        }
        None => {
            let Resolve { request, github_token } = json::parse("body", &text).map_err(ApiError::invalid)?;
            let missing = || {
                ApiError::invalid(format!("--task-from needs GH_TOKEN to be set where you run the client{FORWARDING}"))
            };
            let token = match github_token {
                Some(token) => Some(token),
                None => stored_token(&Owner::organization(), &request).await?,
            };
            (request, token.ok_or_else(missing)?)
        }
    };
    let access = Access { token: token.expose().trim().to_owned(), network: app.network.clone() };
    let task = resolve_task(&request.url, request.branch.as_deref(), request.revision.as_deref(), &access).await;
    task.map(Json).map_err(ApiError::invalid)
}
