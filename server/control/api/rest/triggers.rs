//! Lists, stores and deletes triggers.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;

use super::Problem;
use crate::intake::triggers::{self, NewTrigger};
use crate::intake::workflows::{Delivery, Workflow};
use crate::readable::utc;
use crate::team::Caller;
use crate::web::{ApiError, AppState, JsonBody};

#[derive(Serialize, ToSchema)]
pub struct TriggerList {
    triggers: Vec<Trigger>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Trigger {
    id: String,
    /// The address of its page.
    repository: String,
    label: String,
    workflow: Workflow,
    delivery: Delivery,
    runs_per_day: u32,
    dollars_per_day: f64,
    dollars_per_run: f64,
    runs_today: u32,
    dollars_today: f64,
    /// In RFC 3339.
    #[schema(required)]
    last_poll: Option<String>,
    #[schema(required)]
    last_error: Option<PollError>,
}

/// It stays after later polls have succeeded.
#[derive(Serialize, ToSchema)]
struct PollError {
    /// The same as `lastPoll` if that poll failed.
    at: String,
    message: String,
}

impl Trigger {
    fn of(triggers::Trigger { stored, settings, runs_today, cost_today }: triggers::Trigger) -> Self {
        Self {
            id: stored.id,
            repository: stored.repository,
            label: stored.label,
            workflow: settings.workflow,
            delivery: settings.delivery,
            runs_per_day: settings.runs_per_day,
            dollars_per_day: settings.cost_per_day.dollars(),
            dollars_per_run: settings.cost_per_run.dollars(),
            runs_today,
            dollars_today: cost_today.dollars(),
            last_poll: stored.polled_at.map(utc),
            last_error: stored.error.map(|(at, message)| PollError { at: utc(at), message }),
        }
    }
}

/// List the triggers
#[utoipa::path(
    get, path = "/api/triggers", operation_id = "listTriggers", tag = "triggers",
    responses((status = OK, description = "All of them", body = TriggerList), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn list(State(app): State<Arc<AppState>>) -> Result<Json<TriggerList>, ApiError> {
    Ok(Json(TriggerList { triggers: app.triggers.list().await?.into_iter().map(Trigger::of).collect() }))
}

/// Add a trigger, or replace the settings of the one with this repository and label
///
/// In team mode, only an admin may. Labels that were put on before it was added start nothing.
#[utoipa::path(
    post, path = "/api/triggers", operation_id = "setTrigger", tag = "triggers", request_body = NewTrigger,
    responses((status = OK, description = "The trigger", body = Trigger), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(new): JsonBody<NewTrigger>,
) -> Result<Json<Trigger>, ApiError> {
    Ok(Json(Trigger::of(app.triggers.set(&caller, new).await?)))
}

/// Delete a trigger
///
/// Its runs go on.
#[utoipa::path(
    delete, path = "/api/triggers/{id}", operation_id = "deleteTrigger", tag = "triggers",
    params(("id" = String, Path, description = "The trigger's ID")),
    responses((status = NO_CONTENT, description = "It is gone, or never was there"), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<StatusCode, ApiError> {
    app.triggers.delete(&caller, id.trim()).await?;
    Ok(StatusCode::NO_CONTENT)
}
