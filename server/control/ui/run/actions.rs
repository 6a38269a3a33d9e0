//! What can be done to a run from its pages.

use std::sync::Arc;

use anyhow::Context;
use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::{Value, json};
use uuid::Uuid;

use crate::denial::Denial;
use crate::http::{Posted, Problem, Site, Visit};
use crate::runs::Resume;

/// Does not wait: the page shows the run stopping.
pub async fn stop(State(site): State<Arc<Site>>, visit: Visit, Path(run): Path<String>) -> Result<(), Problem> {
    Ok(site.runs.force(&visit.caller, &run).await.map(drop)?)
}

pub async fn discard(State(site): State<Arc<Site>>, visit: Visit, Path(run): Path<String>) -> Result<(), Problem> {
    if !site.runs.discard_workspace(&visit.caller, &run).await? && !site.runs.find(&run).await?.ends_its_chain() {
        return Err(Denial::Conflict("the workspace is in use: the run is live, or has been resumed".to_owned()).into());
    }
    Ok(())
}

pub async fn delete(State(site): State<Arc<Site>>, visit: Visit, Path(run): Path<String>) -> Result<(), Problem> {
    Ok(site.runs.delete(&visit.caller, &run).await?)
}

#[derive(Deserialize)]
pub struct From {
    checkpoint: Option<String>,
}

/// Only in team mode, where the secrets are stored.
pub async fn resume(
    State(site): State<Arc<Site>>,
    Visit { origin, caller, .. }: Visit,
    Path(run): Path<String>,
    Posted(From { checkpoint }): Posted<From>,
) -> Result<Json<Value>, Problem> {
    let successor = Uuid::now_v7().to_string().parse().context("cannot make a run ID")?;
    let ((secrets, authorship), origin) = (Default::default(), origin.to_string());
    site.runs
        .resume(Resume {
            run,
            successor,
            checkpoint,
            restarts_attempt: false,
            runtime: None,
            secrets,
            authorship,
            origin,
            caller,
        })
        .await?;
    Ok(Json(json!({"page": format!("/ui/runs/{successor}")})))
}
