//! How the server itself stands.

use std::path::PathBuf;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use zeroshot_worker::free_bytes;

use super::parts::{Mark, Moment};
use super::{Page, off_runtime, render};
use crate::http::{Site, Visit};
use crate::ledger::StoredRun;
use crate::placement::Isolation;
use crate::readable;
use crate::supervisor::Facilities;

const LISTED_RUNS: usize = 100;

#[derive(Template)]
#[template(path = "status.html")]
struct StatusPage<'a> {
    visit: Visit,
    version: &'static str,
    started_at: Moment,
    facilities: &'a Facilities,
    at_work: usize,
    /// Those at work come first, then the queue in its order.
    unfinished: Vec<StoredRun>,
}

pub async fn page(State(site): State<Arc<Site>>, visit: Visit) -> Page {
    let facilities = &site.runs.facilities;
    let mut unfinished = site.runs.ledger.unfinished_runs().await?;
    unfinished.sort_by_key(|run| run.started_at.is_none());
    let at_work = unfinished.iter().filter(|run| run.started_at.is_some()).count();
    let (version, started_at) = (env!("CARGO_PKG_VERSION"), Moment(site.started_at));
    render(StatusPage { visit, version, started_at, facilities, at_work, unfinished })
}

#[derive(Template)]
#[template(path = "agents.html")]
struct Agents {
    agents: Vec<(&'static str, Option<PathBuf>)>,
}

/// Apart from the page, since it may take a container.
pub async fn agents(State(site): State<Arc<Site>>) -> Page {
    render(Agents { agents: site.runs.facilities.placement.agents().await? })
}

#[derive(Template)]
#[template(path = "disk.html")]
struct Disk {
    uses: [(&'static str, String); 5],
    free: String,
    is_short: bool,
}

/// Apart from the page, since it walks every live workspace.
pub async fn disk(State(site): State<Arc<Site>>) -> Page {
    let facilities = site.runs.facilities.clone();
    off_runtime(move || {
        let (storage, free) = (&facilities.storage, free_bytes(facilities.storage.path()));
        let uses = storage.uses().map(|(what, bytes)| (what, readable::size(bytes)));
        render(Disk { uses, free: readable::size(free), is_short: free < facilities.min_free_bytes })
    })
    .await
}
