//! The routes from which `zeroshot ui --target` reads runs.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Path, RawQuery, State};
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::{Value, json};
use zeroshot_protocol::event::{Completion, Event};
use zeroshot_protocol::history::{Definition, List, MAX_LISTED_RUNS, Projection, Row, RunHistory, verifiers_of};
use zeroshot_protocol::ids::{Cursor, RunId};

use crate::config::Origin;
use crate::store::{StoredEvent, StoredRun};
use crate::web::{ApiError, AppState, only_param};

const LIST_PATH: &str = "/native-v2/run-history";
const DEFINITION_PATH: &str = "/native-v2/run-history/{run_id}";
const PAGE_PATH: &str = "/native-v2/run-history/{run_id}/page";

pub fn routes() -> Router<Arc<AppState>> {
    Router::new().route(LIST_PATH, get(list)).route(DEFINITION_PATH, get(definition)).route(PAGE_PATH, get(page))
}

/// The entry `run_history` of discovery.
pub fn extension(origin: &Origin) -> Value {
    json!({
        "kind": "zeroshot.run-history/v1",
        "baseUrl": origin.to_string(),
        "routeTemplates": {
            "list": format!("{LIST_PATH}{{?after}}"),
            "detail": DEFINITION_PATH,
            "page": format!("{PAGE_PATH}{{?after}}"),
        },
    })
}

async fn list(State(app): State<Arc<AppState>>, RawQuery(query): RawQuery) -> Result<Response, ApiError> {
    let after = after_param(query)?.map(RunId::try_from).transpose().map_err(invalid_cursor)?;
    // One extra run tells whether there is another page.
    let runs = app.runs.ledger.runs_below(after, MAX_LISTED_RUNS + 1).await.map_err(unavailable)?;
    json_response(move || Ok(serde_json::to_vec(&List::new(runs.iter().map(subject)))?)).await
}

async fn definition(State(app): State<Arc<AppState>>, Path(id): Path<String>) -> Result<Response, ApiError> {
    let run = find(&app, &id).await?;
    let submission = app.runs.ledger.submission_of(&run).await.map_err(unavailable)?;
    json_response(move || Ok(serde_json::to_vec(&Definition::new(subject(&run), &submission.text()?)?)?)).await
}

async fn page(
    State(app): State<Arc<AppState>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response, ApiError> {
    let ledger = &app.runs.ledger;
    let run = find(&app, &id).await?;
    let after = after_param(query)?.map(Cursor::try_from).transpose().map_err(invalid_cursor)?.unwrap_or_default();
    if after > run.head {
        return Err(invalid_cursor(format!("the cursor {after} is ahead of the run, which is at {}", run.head)));
    }
    let events = ledger.events_for_page(&run, after).await.map_err(unavailable)?;
    let instances = ledger.instances_ending_in(run.number, &events).await.map_err(unavailable)?;
    // The viewer polls a live run, and most of those pages have no use for the graph.
    let submission =
        if events.iter().any(is_answer) { Some(ledger.submission_of(&run).await.map_err(unavailable)?) } else { None };
    json_response(move || {
        let verifiers = submission.map(|stored| verifiers_of(&stored.as_received)).transpose()?.unwrap_or_default();
        let projection = Projection { run: subject(&run), instances: &instances, verifiers: &verifiers };
        Ok(serde_json::to_vec(&projection.page(after, events.iter().map(row))?)?)
    })
    .await
}

async fn find(app: &AppState, id: &str) -> Result<StoredRun, ApiError> {
    let not_found = || ApiError::new(StatusCode::NOT_FOUND, "run_not_found", format!("there is no run {id}"));
    app.runs.ledger.run(id.parse().map_err(|_| not_found())?).await.map_err(unavailable)?.ok_or_else(not_found)
}

fn after_param(query: Option<String>) -> Result<Option<String>, ApiError> {
    only_param(query, "after").map_err(invalid_cursor)
}

/// Writes the JSON off the runtime, since it can be megabytes long.
async fn json_response(write: impl FnOnce() -> anyhow::Result<Vec<u8>> + Send + 'static) -> Result<Response, ApiError> {
    let body = tokio::task::spawn_blocking(write).await.map_err(unavailable)?.map_err(unavailable)?;
    Ok(([(CONTENT_TYPE, "application/json")], body).into_response())
}

fn subject(run: &StoredRun) -> RunHistory<'_> {
    RunHistory { meta: &run.attempt.meta, head: run.head, state: &run.state }
}

fn row(stored: &StoredEvent) -> Row<'_> {
    Row { cursor: stored.cursor, recorded_at: stored.recorded_at, event: &stored.event }
}

fn is_answer(stored: &StoredEvent) -> bool {
    matches!(stored.event, Event::ExecutionEnded { completion: Completion::Answer(_), .. })
}

fn invalid_cursor(why: impl ToString) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "invalid_cursor", why)
}

fn unavailable(cause: impl Into<anyhow::Error>) -> ApiError {
    let message = format!("the history cannot be read: {:#}", cause.into());
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "history_unavailable", message)
}
