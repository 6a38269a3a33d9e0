//! The pages of profiles. In a URL, `NAME` is the organization's, and `user:NAME` the reader's own.

mod review;
mod start;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::Json;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_graph::{Binding, Edition, RuntimePlan};

use self::review::Review;
pub use self::start::start;
use super::components::Timestamp;
use super::{Page, off_runtime, render};
use crate::error::ServiceError;
use crate::intake::workflows::{Delivery, Workflow};
use crate::profiles::{Draft, Profiles};
use crate::store::{Expected, Profile};
use crate::team::Scope;
use crate::web::{ApiError, AppState, JsonBody, Params, RequestContext, attachment};

const USER_PREFIX: &str = "user:";

impl Profile {
    fn address(&self) -> String {
        format!("/ui/profiles/{}{}", if self.owner.user_id().is_some() { USER_PREFIX } else { "" }, self.name)
    }

    fn models(&self) -> BTreeSet<String> {
        let Ok(plan) = serde_json::from_str::<RuntimePlan>(&self.runtime) else { return BTreeSet::new() };
        let model = |binding: &Binding| match binding {
            Binding::Agent(agent) => Some(format!("{} {}", plan.lane_of(agent).harness, agent.model)),
            _ => None,
        };
        plan.nodes.values().filter_map(model).collect()
    }

    fn draft(&self) -> Draft {
        Draft { graph: self.graph.clone(), runtime: self.runtime.clone(), edition: self.edition }
    }
}

#[derive(Template)]
#[template(path = "profiles/list.html")]
struct ListPage {
    context: RequestContext,
    profiles: Vec<Profile>,
}

pub async fn list(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let visible = Profiles::of(&app.runs.ledger, &context.caller);
    let mut profiles = visible.list(Scope::User).await?;
    profiles.extend(visible.list(Scope::Org).await?);
    off_runtime(move || render(ListPage { context, profiles })).await
}

#[derive(Template)]
#[template(path = "profiles/view.html")]
struct ViewPage {
    context: RequestContext,
    profile: Profile,
    review: Review,
}

pub async fn view(State(app): State<Arc<AppState>>, context: RequestContext, Path(name): Path<String>) -> Page {
    let profile = find(&app, &context, &name).await?;
    off_runtime(move || render(ViewPage { context, review: Review::of(&profile.draft()), profile })).await
}

#[derive(Template)]
#[template(path = "profiles/edit.html")]
struct Editor {
    context: RequestContext,
    /// The profile that the draft started from.
    original: Option<Profile>,
    draft: Draft,
    review: Review,
}

impl Editor {
    async fn open(context: RequestContext, original: Option<Profile>, draft: Draft) -> Page {
        off_runtime(move || {
            let draft = draft.normalized();
            render(Self { context, original, review: Review::of(&draft), draft })
        })
        .await
    }

    fn is_organization_profile(&self) -> bool {
        self.original.as_ref().is_some_and(|profile| profile.owner.user_id().is_none())
    }
}

#[derive(Deserialize)]
pub struct NewQuery {
    /// A run whose submission the draft starts from.
    run: Option<String>,
    /// Or one of the server's workflows, by default with a pull request.
    workflow: Option<Workflow>,
    delivery: Option<Delivery>,
}

pub async fn new(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Params(NewQuery { run, workflow, delivery }): Params<NewQuery>,
) -> Page {
    let mut draft = Draft { graph: String::new(), runtime: String::new(), edition: Edition::First };
    if let Some(run) = run {
        let run = app.runs.find(&run).await?;
        let stored = app.runs.ledger.submission_of(&run).await?;
        draft.graph = off_runtime(move || Ok(stored.text()?)).await?;
        draft.edition = run.attempt.edition;
    } else if let Some(workflow) = workflow {
        draft.graph = off_runtime(move || Ok(workflow.graph(delivery.unwrap_or(Delivery::Pr)).to_string())).await?;
    }
    Editor::open(context, None, draft).await
}

pub async fn edit(State(app): State<Arc<AppState>>, context: RequestContext, Path(name): Path<String>) -> Page {
    let profile = find(&app, &context, &name).await?;
    let draft = profile.draft();
    Editor::open(context, Some(profile), draft).await
}

#[derive(Deserialize)]
pub struct CheckRequest {
    draft: Draft,
    fit: bool,
}

/// Answers with the review, and with the draft as it was understood.
pub async fn check(JsonBody(CheckRequest { draft, fit }): JsonBody<CheckRequest>) -> Result<Json<Value>, ApiError> {
    off_runtime(move || {
        let draft = if fit { draft.normalized().with_bindings_for_graph() } else { draft.normalized() };
        let review = Review::of(&draft).render().context("cannot render the review")?;
        Ok(Json(json!({"graph": draft.graph, "runtime": draft.runtime, "review": review})))
    })
    .await
}

#[derive(Deserialize)]
pub struct SaveRequest {
    name: String,
    /// The revision to replace. If `None`, the name must be unused.
    revision: Option<String>,
    draft: Draft,
}

pub async fn save(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    JsonBody(save): JsonBody<SaveRequest>,
) -> Result<Json<Value>, ApiError> {
    let (scope, name) = split_scope(save.name.trim());
    let expected = save.revision.as_deref().map_or(Expected::Nothing, Expected::Revision);
    Profiles::of(&app.runs.ledger, &context.caller).save(scope, name, expected, save.draft).await?;
    Ok(Json(json!({"page": format!("/ui/profiles/{}", save.name.trim())})))
}

#[derive(Deserialize)]
pub struct DeleteRequest {
    revision: String,
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(address): Path<String>,
    JsonBody(DeleteRequest { revision }): JsonBody<DeleteRequest>,
) -> Result<StatusCode, ApiError> {
    let profiles = Profiles::of(&app.runs.ledger, &context.caller);
    let (scope, name) = split_scope(&address);
    if !profiles.delete(scope, name, Some(&revision)).await? {
        profiles.find(scope, name).await?;
        let conflict = format!("someone has changed {name} since you opened it. Load the page again to see how");
        return Err(ServiceError::Conflict(conflict).into());
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn graph_file(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(name): Path<String>,
) -> Result<Response, ApiError> {
    let Profile { name, graph, .. } = find(&app, &context, &name).await?;
    Ok(attachment(&format!("{name}.graph.json"), "application/json", graph.into()))
}

pub async fn runtime_file(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(name): Path<String>,
) -> Result<Response, ApiError> {
    let Profile { name, runtime, .. } = find(&app, &context, &name).await?;
    Ok(attachment(&format!("{name}.runtime.json"), "application/json", runtime.into()))
}

async fn find(app: &AppState, context: &RequestContext, address: &str) -> Result<Profile, ServiceError> {
    let (scope, name) = split_scope(address);
    Profiles::of(&app.runs.ledger, &context.caller).find(scope, name).await
}

fn split_scope(address: &str) -> (Scope, &str) {
    address.strip_prefix(USER_PREFIX).map_or((Scope::Org, address), |name| (Scope::User, name))
}
