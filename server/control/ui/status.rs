//! The server's status page.

use std::path::PathBuf;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use zeroshot_worker::host::free_bytes;

use super::components::{Status, Timestamp};
use super::{Page, off_runtime, render};
use crate::placement::Isolation;
use crate::readable;
use crate::runs::Services;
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
    queued: usize,
    waiting: usize,
    /// Sorted by [`Activity`], and then by admission.
    unfinished: Vec<StoredRun>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Activity {
    AtWork,
    Queued,
    /// Such a run may still have its worker, but gives up its slot to any run that needs it.
    Waiting,
}

impl Activity {
    fn of(run: &StoredRun) -> Self {
        if run.state.waiting_for().is_some() {
            Self::Waiting
        } else if run.started_at.is_none() || run.state.is_suspended {
            Self::Queued
        } else {
            Self::AtWork
        }
    }
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let mut unfinished = app.runs.ledger.unfinished_runs().await?;
    unfinished.sort_by_key(Activity::of);
    let count = |activity| unfinished.iter().filter(|run| Activity::of(run) == activity).count();
    render(StatusPage {
        context,
        version: env!("CARGO_PKG_VERSION"),
        started_at: Timestamp(app.started_at),
        services: &app.runs.services,
        at_work: count(Activity::AtWork),
        queued: count(Activity::Queued),
        waiting: count(Activity::Waiting),
        unfinished,
    })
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
    uses: [(&'static str, String); 6],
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
