//! A run's log. The page holds only a window on it, and asks for the next as the reader scrolls, so size is no matter.

mod paint;
mod window;

use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use zeroshot_graph::Name;

use self::window::Reading;
pub use self::window::{Filter, Window};
use super::live::{push, ticks};
use super::run::{Heading, Plan};
use super::{Page, render};
use crate::store::{Ledger, StoredRun};
use crate::web::{ApiError, AppState, Params, RequestContext, Upgrade, attachment};

const WINDOW_LINES: usize = 300;
const DOWNLOAD_LINES: usize = 20_000;

#[derive(Template)]
#[template(path = "run/log.html")]
struct LogPage {
    context: RequestContext,
    heading: Heading,
    nodes: Vec<Name>,
    filter: Filter,
}

pub async fn page(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
) -> Page {
    let heading = Heading::read(&app, &run).await?;
    let plan = Plan::read(&app, &heading.run).await?;
    render(LogPage { context, heading, nodes: plan.figure.work().map(|(name, _)| name.clone()).collect(), filter })
}

/// With neither, the end of the log.
#[derive(Deserialize)]
pub struct Place {
    after: Option<u64>,
    up_to: Option<u64>,
}

pub async fn lines(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
    Params(Place { after, up_to }): Params<Place>,
) -> Page {
    let run = app.runs.find(&run).await?;
    let (is_forward, after, up_to) = (after.is_some(), after.unwrap_or(0), up_to.unwrap_or(u64::MAX));
    render(Reading { after, up_to, is_forward, lines: WINDOW_LINES }.read(&app.runs.ledger, &run, &filter).await?)
}

/// Sends the latest lines after those that the page has. A page that has fallen behind gets the very latest, and
/// can tell from their window that it has to fetch the ones before.
pub async fn socket(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
    Params(Place { after, .. }): Params<Place>,
    upgrade: Upgrade,
) -> Result<Response, ApiError> {
    let id = app.runs.find(&run).await?.attempt.id();
    let (ledger, commits) = (app.runs.ledger.clone(), ticks(app.runs.commits(id).await).boxed());
    let start = (ledger, filter, commits, after.unwrap_or(0));
    let windows = stream::try_unfold(start, move |(ledger, filter, mut commits, after)| async move {
        let Some(()) = commits.next().await else { return Ok(None) };
        let run = ledger.run(id).await?.context("the run has been deleted")?;
        let window = latest(&ledger, &run, &filter, after, WINDOW_LINES).await?;
        Ok(Some((window.render()?, (ledger, filter, commits, window.to))))
    });
    Ok(upgrade.then(move |socket| push(socket, windows, app.ping_interval)))
}

pub async fn latest(
    ledger: &Ledger,
    run: &StoredRun,
    filter: &Filter,
    after: u64,
    lines: usize,
) -> anyhow::Result<Window> {
    Reading { after, up_to: u64::MAX, is_forward: false, lines }.read(ledger, run, filter).await
}

pub async fn download(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
) -> Result<Response, ApiError> {
    let run = app.runs.find(&run).await?;
    let name = format!("{}.log", run.attempt.id());
    let text = stream::try_unfold((app, run, filter, Some(0)), async |(app, run, filter, after)| {
        let Some(after) = after else { return anyhow::Ok(None) };
        let reading = Reading { after, up_to: u64::MAX, is_forward: true, lines: DOWNLOAD_LINES };
        let window = reading.read(&app.runs.ledger, &run, &filter).await?;
        Ok(Some((window.as_text(), (app, run, filter, window.has_later.then_some(window.to)))))
    });
    Ok(attachment(&name, "text/plain; charset=utf-8", Body::from_stream(text)))
}
