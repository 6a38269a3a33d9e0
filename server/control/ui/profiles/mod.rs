//! Profiles: named graphs with their runtime plans.

mod draft;

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use zeroshot_graph::{Binding, RuntimePlan};
use zeroshot_protocol::json;

use self::draft::{Draft, Review};
use super::parts::Moment;
use super::{Page, Params, off_runtime, render};
use crate::http::{Origin, Problem, Site, attachment, text_of};
use crate::ledger::Profile;
use crate::runs::Denial;

/// The client's own rule.
const MAX_NAME_BYTES: usize = 64;

#[derive(Template)]
#[template(path = "profiles/list.html")]
struct ListPage {
    origin: Origin,
    /// Each one's name, last save and models.
    profiles: Vec<(String, Moment, BTreeSet<String>)>,
}

pub async fn list(State(site): State<Arc<Site>>, Extension(origin): Extension<Origin>) -> Page {
    let stored = site.runs.ledger.profiles().await?;
    off_runtime(move || {
        let rows = stored.into_iter().map(|(name, saved_at, runtime)| (name, Moment(saved_at), models(&runtime)));
        render(ListPage { origin, profiles: rows.collect() })
    })
    .await
}

fn models(runtime: &str) -> BTreeSet<String> {
    let Ok(plan) = serde_json::from_str::<RuntimePlan>(runtime) else { return BTreeSet::new() };
    let model = |binding: &Binding| match binding {
        Binding::Agent(agent) => Some(format!("{} {}", plan.lane_of(agent).harness, agent.model)),
        _ => None,
    };
    plan.nodes.values().filter_map(model).collect()
}

#[derive(Template)]
#[template(path = "profiles/view.html")]
struct ViewPage {
    origin: Origin,
    name: String,
    revision: String,
    review: Review,
}

pub async fn view(
    State(site): State<Arc<Site>>,
    Extension(origin): Extension<Origin>,
    Path(name): Path<String>,
) -> Page {
    let Profile { name, revision, graph, runtime } = find(&site, &name).await?;
    off_runtime(move || render(ViewPage { origin, name, revision, review: Draft { graph, runtime }.review() })).await
}

#[derive(Template)]
#[template(path = "profiles/edit.html")]
struct Editor {
    origin: Origin,
    /// The name and the revision that the draft started from.
    of: Option<(String, String)>,
    draft: Draft,
    review: Review,
}

impl Editor {
    async fn open(origin: Origin, of: Option<(String, String)>, draft: Draft) -> Page {
        off_runtime(move || {
            let draft = draft.tidied();
            render(Self { origin, of, review: draft.review(), draft })
        })
        .await
    }
}

#[derive(Deserialize)]
pub struct Model {
    run: Option<String>,
}

pub async fn new(
    State(site): State<Arc<Site>>,
    Extension(origin): Extension<Origin>,
    Params(Model { run }): Params<Model>,
) -> Page {
    let graph = match run {
        Some(run) => site.runs.ledger.submission_of(site.runs.find(&run).await?.attempt.chain).await?,
        None => String::new(),
    };
    Editor::open(origin, None, Draft { graph, runtime: String::new() }).await
}

pub async fn edit(
    State(site): State<Arc<Site>>,
    Extension(origin): Extension<Origin>,
    Path(name): Path<String>,
) -> Page {
    let Profile { name, revision, graph, runtime } = find(&site, &name).await?;
    Editor::open(origin, Some((name, revision)), Draft { graph, runtime }).await
}

/// Answers with the review, and with the draft as it was understood.
pub async fn check(body: Body) -> Result<Json<Value>, Problem> {
    #[derive(Deserialize)]
    struct Check {
        draft: Draft,
        fit: bool,
    }
    let Check { draft, fit } = request(body).await?;
    off_runtime(move || {
        let draft = if fit { draft.tidied().fitted() } else { draft.tidied() };
        let review = draft.review().render().context("cannot render the review")?;
        Ok(Json(json!({"graph": draft.graph, "runtime": draft.runtime, "review": review})))
    })
    .await
}

pub async fn save(State(site): State<Arc<Site>>, body: Body) -> Result<Json<Value>, Problem> {
    #[derive(Deserialize)]
    struct Save {
        name: String,
        /// The one to replace. Without it, the name must be free.
        revision: Option<String>,
        draft: Draft,
    }
    let Save { name, revision, draft } = request(body).await?;
    let name = name.trim();
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) || name.starts_with(['-', '.']) {
        let rule = format!(
            "a name has 1 to {MAX_NAME_BYTES} letters, digits, hyphens, dots and underscores, and no hyphen or dot first"
        );
        return Err(Problem::invalid(rule));
    }
    let Draft { graph, runtime } = off_runtime(move || {
        let draft = draft.tidied();
        match draft.review().problems.first() {
            Some(problem) => Err(Problem::invalid(format!("a run of this profile would be refused: {problem}"))),
            None => Ok(draft),
        }
    })
    .await?;
    if !site.runs.ledger.save_profile(name, revision.as_deref(), &graph, &runtime).await? {
        return Err(Denial::Conflict(match revision {
            Some(_) => format!(
                "someone has changed or deleted {name} since you opened it, so nothing was saved. To keep your \
                 version, save it under another name"
            ),
            None => format!("there is a profile named {name} already"),
        })
        .into());
    }
    Ok(Json(json!({"page": format!("/ui/profiles/{name}")})))
}

pub async fn delete(
    State(site): State<Arc<Site>>,
    Path(name): Path<String>,
    body: Body,
) -> Result<StatusCode, Problem> {
    #[derive(Deserialize)]
    struct Delete {
        revision: String,
    }
    let Delete { revision } = request(body).await?;
    if !site.runs.ledger.delete_profile(&name, &revision).await? {
        find(&site, &name).await?;
        let conflict = format!("someone has changed {name} since you opened it. Load the page again to see how");
        return Err(Denial::Conflict(conflict).into());
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn graph_file(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Result<Response, Problem> {
    let Profile { name, graph, .. } = find(&site, &name).await?;
    Ok(attachment(&format!("{name}.graph.json"), "application/json", graph.into()))
}

pub async fn runtime_file(State(site): State<Arc<Site>>, Path(name): Path<String>) -> Result<Response, Problem> {
    let Profile { name, runtime, .. } = find(&site, &name).await?;
    Ok(attachment(&format!("{name}.runtime.json"), "application/json", runtime.into()))
}

async fn find(site: &Site, name: &str) -> Result<Profile, Denial> {
    site.runs.ledger.profile(name).await?.ok_or_else(|| Denial::NotFound(format!("there is no profile named {name}")))
}

async fn request<T: DeserializeOwned>(body: Body) -> Result<T, Problem> {
    json::parse("request", &text_of(body).await?).map_err(Problem::invalid)
}
