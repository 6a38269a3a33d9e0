//! The server's status page.

use std::path::PathBuf;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use zeroshot_worker::free_bytes;

use super::components::{Status, Timestamp};
use super::{Page, off_runtime, render};
use crate::placement::Isolation;
use crate::readable;
use crate::runs::supervisor::Services;
use crate::store::StoredRun;
use crate::web::{AppState, RequestContext};

const LISTED_RUNS: usize = 100;

#[derive(Template)]
#[template(path = "status.html")]
struct StatusPage<'a> {
    context: RequestContext,
    version: &'static str,
    started_at: Timestamp,
    services: &'a Services,
    at_work: usize,
    /// Those at work come first, then the queue in its order.
    unfinished: Vec<StoredRun>,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let services = &app.runs.services;
    let mut unfinished = app.runs.ledger.unfinished_runs().await?;
    unfinished.sort_by_key(|run| run.started_at.is_none());
    let at_work = unfinished.iter().filter(|run| run.started_at.is_some()).count();
    let (version, started_at) = (env!("CARGO_PKG_VERSION"), Timestamp(app.started_at));
    render(StatusPage { context, version, started_at, services, at_work, unfinished })
}

#[derive(Template)]
#[template(path = "agents.html")]
struct Agents {
    agents: Vec<(&'static str, Option<PathBuf>)>,
}

/// Loaded separately from the page, since it may have to start a container.
pub async fn agents(State(app): State<Arc<AppState>>) -> Page {
    render(Agents { agents: app.runs.services.placement.agents().await? })
}

#[derive(Template)]
#[template(path = "disk.html")]
struct Disk {
    uses: [(&'static str, String); 5],
    free: String,
    is_low: bool,
}

/// Loaded separately from the page, since it walks every live workspace.
pub async fn disk(State(app): State<Arc<AppState>>) -> Page {
    let services = app.runs.services.clone();
    off_runtime(move || {
        let free = free_bytes(services.storage.path());
        let uses = services.storage.uses().map(|(what, bytes)| (what, readable::size(bytes)));
        render(Disk { uses, free: readable::size(free), is_low: free < services.min_free_bytes })
    })
    .await
}
