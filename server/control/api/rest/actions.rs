//! What people do to a run. In team mode, only its owner or an admin may.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use zeroshot_graph::Name;
use zeroshot_protocol::authorship::Authorship;
use zeroshot_protocol::intervention::{Message, Occasion};
use zeroshot_protocol::secrets::{Secret, Secrets};
use zeroshot_protocol::spending::Cost;
use zeroshot_protocol::text::without_terminal_sequences;

use super::Problem;
use super::runs::{respond_with, respond_with_history};
use super::view::Run;
use crate::runs::{Request, Requester, Resume, ResumePoint};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

/// The value of `from` for the graph's root.
const BEGINNING: &str = "beginning";

type ConnectionValues = BTreeMap<String, BTreeMap<String, Secret>>;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct Empty {}

/// Stop a run, and save its work
///
/// It answers at once. The state becomes `stopped` when the work is saved.
#[utoipa::path(
    post, path = "/api/runs/{id}/stop", operation_id = "stopRun", tag = "runs", request_body = Empty,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn stop(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(Empty {}): JsonBody<Empty>,
) -> Result<Json<Run>, ApiError> {
    let run = app.runs.find(&id).await?;
    app.runs.force_stop(&context.caller, &run).await?;
    respond_with(&app, run, &context.origin).await
}

/// Pause a run before its next node
#[utoipa::path(
    post, path = "/api/runs/{id}/pause", operation_id = "pauseRun", tag = "runs", request_body = Empty,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn pause(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(Empty {}): JsonBody<Empty>,
) -> Result<Json<Run>, ApiError> {
    intervene(&app, context, &id, Request::Pause).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct SteerBody {
    /// At most 256 KiB.
    text: String,
    /// If given, only this agent node gets the message.
    #[schema(value_type = Option<String>)]
    node: Option<Name>,
}

/// Send a message to the agents at work, and to all later ones
#[utoipa::path(
    post, path = "/api/runs/{id}/steer", operation_id = "steerRun", tag = "runs", request_body = SteerBody,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn steer(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(SteerBody { text, node }): JsonBody<SteerBody>,
) -> Result<Json<Run>, ApiError> {
    let message = Message::standing(without_terminal_sequences(&text), Occasion::Steering);
    intervene(&app, context, &id, Request::Steer(Message { node, ..message })).await
}

/// For an approval, `approve` and perhaps `text` and `tree`. For a question, `signals` and `output`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct AnswerBody {
    approve: Option<bool>,
    /// What the worker is to change. An approval's text is only logged.
    text: Option<String>,
    /// If given, the answer is only for this tree.
    tree: Option<String>,
    /// A label for each of the question's signals.
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    signals: Value,
    #[serde(default)]
    #[schema(value_type = Option<Object>)]
    output: Value,
    /// If given, the answer is only for this execution's request.
    execution: Option<u64>,
}

/// Approve a change, object to it, or answer a question
///
/// Of two different answers, the first wins, and the other gets a 409.
#[utoipa::path(
    post, path = "/api/runs/{id}/answer", operation_id = "answerRun", tag = "runs", request_body = AnswerBody,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The run", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn answer(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(AnswerBody { approve, text, tree, signals, output, execution }): JsonBody<AnswerBody>,
) -> Result<Json<Run>, ApiError> {
    let request = match approve {
        Some(is_approved) if signals.is_null() && output.is_null() => {
            let text = without_terminal_sequences(&text.unwrap_or_default());
            Request::Decide { is_approved, text, execution, tree }
        }
        None if text.is_none() && tree.is_none() => Request::Answer { signals, output, execution },
        _ => {
            return Err(ApiError::invalid(
                "give approve and perhaps a text for an approval, or signals and output for a question",
            ));
        }
    };
    intervene(&app, context, &id, request).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object")]
pub struct ResumeBody {
    /// A note for the agents, as a message would be.
    text: Option<String>,
    /// `beginning`, or a checkpoint's ID. By default, a run goes on at the node where it stopped.
    from: Option<String>,
    /// A new budget for the run with all its attempts. In team mode, only an admin may pass `--run-budget`.
    budget_usd: Option<f64>,
    /// The values that a failed run needs and that are not stored, by connection and field.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, BTreeMap<String, String>>)]
    connections: ConnectionValues,
}

/// Let a run go on, or start the successor of one that has failed or was stopped
///
/// It ends a pause, has a run that waits for its provider try now, or sets another budget.
#[utoipa::path(
    post, path = "/api/runs/{id}/resume", operation_id = "resumeRun", tag = "runs", request_body = ResumeBody,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The same run if it has not finished, or else its successor", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn resume(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(ResumeBody { text, from, budget_usd, connections }): JsonBody<ResumeBody>,
) -> Result<Json<Run>, ApiError> {
    let request = Resume {
        run: app.runs.find(&id).await?.attempt.id(),
        successor: None,
        from: match from {
            None => ResumePoint::WhereItStopped,
            Some(from) if from == BEGINNING => ResumePoint::Root,
            Some(checkpoint) => ResumePoint::Checkpoint(checkpoint),
        },
        note: text.as_deref().map(without_terminal_sequences).filter(|text| !text.trim().is_empty()),
        budget: budget_usd.map(Cost::budget).transpose().map_err(ApiError::invalid)?,
        runtime: None,
        requester: requester(&context, connections),
    };
    let resumed = app.runs.resume(request).await?;
    respond_with(&app, app.runs.get(resumed).await?, &context.origin).await
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object")]
pub struct FollowUpBody {
    /// What is to be done now. At most 256 KiB.
    text: String,
    /// The values that the run needs and that are not stored, by connection and field.
    #[serde(default)]
    #[schema(value_type = BTreeMap<String, BTreeMap<String, String>>)]
    connections: ConnectionValues,
}

/// Follow a finished run up with a further request
#[utoipa::path(
    post, path = "/api/runs/{id}/follow-up", operation_id = "followUpRun", tag = "runs", request_body = FollowUpBody,
    params(("id" = String, Path, description = "The run's ID")),
    responses((status = OK, description = "The new attempt", body = Run), (status = "default", description = "A refusal", body = Problem))
)]
pub async fn follow_up(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(id): Path<String>,
    JsonBody(FollowUpBody { text, connections }): JsonBody<FollowUpBody>,
) -> Result<Json<Run>, ApiError> {
    let id = app.runs.find(&id).await?.attempt.id();
    let next =
        app.runs.follow_up(id, without_terminal_sequences(&text), None, requester(&context, connections)).await?;
    respond_with(&app, app.runs.get(next).await?, &context.origin).await
}

async fn intervene(app: &AppState, context: RequestContext, id: &str, request: Request) -> Result<Json<Run>, ApiError> {
    let id = app.runs.find(id).await?.attempt.id();
    let history = app.runs.intervene(&context.caller, id, request).await?;
    respond_with_history(app, history, &context.origin).await
}

fn requester(context: &RequestContext, connections: ConnectionValues) -> Requester {
    Requester {
        caller: context.caller.clone(),
        origin: context.origin.to_string(),
        secrets: Secrets { connections, github_token: None },
        authorship: Authorship::default(),
    }
}
