//! A run's log. The page holds only a window of lines, and fetches more as the reader scrolls, so a log of any size
//! can be shown.

mod ansi;
mod window;

use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::body::Body;
use axum::extract::{Path, State};
use axum::response::Response;
use futures_util::{StreamExt, stream};
use serde::Deserialize;

use self::window::WindowQuery;
pub use self::window::{Filter, Window};
use super::live::{push, ticks};
use super::{Page, render};
use crate::store::{Ledger, StoredRun};
use crate::web::{ApiError, AppState, Params, Upgrade, attachment};

const WINDOW_LINES: usize = 300;
const DOWNLOAD_LINES: usize = 20_000;

/// Without either bound, the end of the log is read.
#[derive(Deserialize)]
pub struct Bounds {
    after: Option<u64>,
    up_to: Option<u64>,
}

pub async fn lines(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
    Params(Bounds { after, up_to }): Params<Bounds>,
) -> Page {
    let run = app.runs.find(&run).await?;
    let query = WindowQuery {
        after: after.unwrap_or(0),
        up_to: up_to.unwrap_or(u64::MAX),
        is_forward: after.is_some(),
        lines: WINDOW_LINES,
    };
    render(query.read(&app.runs.ledger, &run, &filter).await?)
}

/// Sends new lines to a page. A page that has fallen behind gets only the latest window, and can tell from its bounds
/// that it must fetch the lines in between.
pub async fn socket(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(filter): Params<Filter>,
    Params(Bounds { after, .. }): Params<Bounds>,
    upgrade: Upgrade,
) -> Result<Response, ApiError> {
    let id = app.runs.find(&run).await?.attempt.id();
    let commits = ticks(app.runs.commits(id)).boxed();
    let start = (app.runs.ledger.clone(), filter, commits, after.unwrap_or(0));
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
    WindowQuery { after, up_to: u64::MAX, is_forward: false, lines }.read(ledger, run, filter).await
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
        let query = WindowQuery { after, up_to: u64::MAX, is_forward: true, lines: DOWNLOAD_LINES };
        let window = query.read(&app.runs.ledger, &run, &filter).await?;
        Ok(Some((window.as_text(), (app, run, filter, window.has_later.then_some(window.to)))))
    });
    Ok(attachment(&name, "text/plain; charset=utf-8", Body::from_stream(text)))
}
