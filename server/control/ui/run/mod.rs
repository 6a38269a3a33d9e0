//! A run's pages.

mod actions;
mod forms;
mod heading;
mod install_hint;
mod node_states;
mod receipt;
mod summary;
mod timeline;
mod view;

use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::extract::{Path, State};
use axum::response::Response;
use serde::Deserialize;
use serde_json::Value;
use zeroshot_graph::{Binding, Lane, Name, Type};
use zeroshot_protocol::event::{Checkpoint, RunResult};
use zeroshot_protocol::hold::HoldKind;
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::model_wait::Obstacle;
use zeroshot_protocol::secrets::Declared;
use zeroshot_protocol::steers::Steers;
use zeroshot_protocol::submission::Submission;

pub use self::actions::{delete, discard};
pub use self::heading::Heading;
use self::install_hint::InstallHint;
use self::receipt::ReceiptView;
pub use self::summary::failure_status;
use self::timeline::Timeline;
use self::view::{ExecutionView, Plan, RunView};
use super::components::{Status, Timestamp};
use super::drawing::Drawing;
use super::log::{Filter, Window};
use super::{Page, off_runtime, render};
use crate::error::ServiceError;
use crate::readable::indented;
use crate::web::{ApiError, AppState, Params, RequestContext, attachment};

#[derive(Template)]
#[template(path = "run/overview.html")]
struct Overview<'a> {
    context: RequestContext,
    last_lines: Option<Window>,
    drawing: Drawing,
    timeline: Timeline<'a>,
    input: Fields,
    output: Fields,
    heading: &'a Heading,
    conductor: Option<&'a ExecutionView>,
    latest_reviews: Vec<&'a ExecutionView>,
    receipt: ReceiptView<'a>,
    install_hint: Option<InstallHint>,
    steers: Steers,
    missing: Declared,
    /// The attempt that resumes this one or follows it up.
    next: Option<RunId>,
}

#[derive(Deserialize)]
pub struct TimelineQuery {
    page: Option<usize>,
}

pub async fn overview(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
    Params(TimelineQuery { page }): Params<TimelineQuery>,
) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let plan = Plan::read(&app, &heading.run).await?;
    let view = RunView::read(&app.runs.ledger, &heading.run, &plan, None).await?;
    let last_lines = heading.last_lines(&app.runs.ledger).await?;
    let events = app.runs.ledger.intervention_events(&heading.run).await?;
    let missing = forms::missing_connections(&app, &context, &heading.run, &plan.submission).await?;
    let next = app.runs.next_after(&heading.run).await?;
    app.runs.note_shown(&heading.run);
    let has_caches = app.runs.workspaces().caches.options.are_on();
    off_runtime(move || {
        let run = &heading.run;
        let output = if let Some(RunResult::Succeeded { output }) = &run.state.result { output } else { &Value::Null };
        render(Overview {
            context,
            last_lines,
            drawing: Drawing::new(&plan.diagram, &node_states::of(&plan.diagram, &view, run)),
            timeline: Timeline::new(&view, page),
            input: Fields::of(&plan.submission.initial_input),
            output: Fields::of(output),
            heading: &heading,
            conductor: view.conductor(),
            latest_reviews: view.latest_reviews(),
            receipt: view.receipt.view(&run.state, &plan.submission, view.latest_reviews()),
            install_hint: InstallHint::of(&view, &plan.submission).filter(|_| has_caches),
            steers: Steers::of(events.iter().map(|stored| &stored.event)),
            missing,
            next,
        })
    })
    .await
}

#[derive(Template)]
#[template(path = "run/execution.html")]
struct ExecutionPage<'a> {
    context: RequestContext,
    heading: &'a Heading,
    entry: &'a ExecutionView,
    /// The same node's executions before and after it.
    neighbours: [Option<&'a ExecutionView>; 2],
    agent: Option<(&'a Lane, &'a zeroshot_graph::AgentBinding)>,
    instructions: Option<&'a str>,
    input: Fields,
    answer: Fields,
    filter: Filter,
}

pub async fn execution(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path((run, number)): Path<(String, String)>,
    Params(filter): Params<Filter>,
) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let plan = Plan::read(&app, &heading.run).await?;
    let requested = number.parse().ok();
    let view = RunView::read(&app.runs.ledger, &heading.run, &plan, requested).await?;
    let entry = requested.and_then(|requested| view.entries.get(&requested));
    let entry = entry.ok_or_else(|| ServiceError::NotFound(format!("the run has no execution {number}")))?;
    let Submission { runtime, graph, .. } = &*plan.submission;
    let node = &entry.execution.node;
    let number = entry.execution.number;
    let is_same_node = |other: &&ExecutionView| other.execution.node == *node;
    render(ExecutionPage {
        context,
        heading: &heading,
        entry,
        neighbours: [
            view.entries.range(..number).map(|(_, other)| other).rfind(is_same_node),
            view.entries.range(number + 1..).map(|(_, other)| other).find(is_same_node),
        ],
        agent: match runtime.nodes.get(node) {
            Some(Binding::Agent(agent)) => Some((runtime.lane_of(agent), agent)),
            _ => None,
        },
        instructions: graph.instructions(node),
        input: Fields::of(&entry.execution.input),
        answer: Fields::of(&entry.answer),
        filter: Filter { execution: Some(number), ..filter },
    })
}

/// A JSON value as rows of a path and a text, so that a long string is shown without JSON's escapes.
#[derive(Template)]
#[template(path = "run/fields.html")]
struct Fields(Vec<(String, String)>);

impl askama::filters::HtmlSafe for Fields {}

impl Fields {
    fn of(value: &Value) -> Self {
        let mut fields = Self(Vec::new());
        fields.add("", value);
        fields
    }

    fn add(&mut self, path: &str, value: &Value) {
        match value {
            Value::Null => {}
            Value::Object(fields) => {
                for (name, field) in fields {
                    self.add(format!("{path}.{name}").trim_start_matches('.'), field);
                }
            }
            Value::String(text) => self.0.push((path.to_owned(), text.clone())),
            other => self.0.push((path.to_owned(), format!("{other:#}"))),
        }
    }
}

#[derive(Template)]
#[template(path = "run/log.html")]
struct LogPage {
    context: RequestContext,
    heading: Heading,
    nodes: Vec<Name>,
    filter: Filter,
}

pub async fn log_page(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let plan = Plan::read(&app, &heading.run).await?;
    render(LogPage { context, heading, nodes: plan.diagram.work().map(|(name, _)| name.clone()).collect(), filter })
}

#[derive(Template)]
#[template(path = "run/checkpoints.html")]
struct CheckpointsPage {
    context: RequestContext,
    heading: Heading,
    checkpoints: Vec<(Checkpoint, Timestamp)>,
    missing: Declared,
}

pub async fn checkpoints(State(app): State<Arc<AppState>>, context: RequestContext, Path(run): Path<String>) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let checkpoints = app.runs.ledger.checkpoints(&heading.run).await?;
    let checkpoints = checkpoints.into_iter().rev().map(|(checkpoint, time)| (checkpoint, Timestamp(time))).collect();
    let last = heading.attempts.last().unwrap_or(&heading.run);
    let missing = forms::missing_connections(&app, &context, last, &Plan::read(&app, last).await?.submission).await?;
    render(CheckpointsPage { context, heading, checkpoints, missing })
}

#[derive(Template)]
#[template(path = "run/submission.html")]
struct SubmissionPage {
    context: RequestContext,
    heading: Heading,
    submission: Arc<Submission>,
    text: String,
}

pub async fn submission(State(app): State<Arc<AppState>>, context: RequestContext, Path(run): Path<String>) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let Plan { submission, .. } = Plan::read(&app, &heading.run).await?;
    let text = app.runs.ledger.submission_of(&heading.run).await?.as_received;
    off_runtime(move || {
        let text = indented(&text).context("cannot read the stored submission")?;
        render(SubmissionPage { context, heading, submission, text })
    })
    .await
}

pub async fn submission_file(State(app): State<Arc<AppState>>, Path(run): Path<String>) -> Result<Response, ApiError> {
    let text = app.runs.ledger.submission_of(&app.runs.find(&run).await?).await?.as_received;
    Ok(attachment("submission.json", "application/json", text.into()))
}
