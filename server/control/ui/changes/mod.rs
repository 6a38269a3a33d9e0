//! The diff of a run's changes.

mod patch;

use std::io::BufReader;
use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::extract::{Path, State};
use serde::Deserialize;

use self::patch::{Limits, Patch};
use super::run::Heading;
use super::{Page, off_runtime, render};
use crate::web::{AppState, Params, RequestContext};

const ALL_FILES_LIMITS: Limits = Limits { files: 2000, lines: 8000, lines_per_file: 1000 };
const ONE_FILE_LIMITS: Limits = Limits { files: 2, lines: 20_000, lines_per_file: 20_000 };

#[derive(Template)]
#[template(path = "run/changes.html")]
struct ChangesPage {
    context: RequestContext,
    heading: Heading,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext, Path(run): Path<String>) -> Page {
    render(ChangesPage { context, heading: Heading::read(&app, &run).await? })
}

#[derive(Deserialize)]
pub struct DiffQuery {
    /// A file whose diff was too long to be shown with the others.
    path: Option<String>,
}

#[derive(Template)]
#[template(path = "run/diff.html")]
struct Diff {
    run: String,
    had_files: bool,
    is_single_file: bool,
    patch: Patch,
}

/// Loaded separately from the page, since the patch of a live run must be made first.
pub async fn files(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(DiffQuery { path }): Params<DiffQuery>,
) -> Page {
    let file = match app.runs.workspaces().patch(app.runs.find(&run).await?).await? {
        Some(file) => Some(BufReader::new(file.into_std().await)),
        None => None,
    };
    off_runtime(move || {
        let had_files = file.is_some();
        let limits = if path.is_some() { ONE_FILE_LIMITS } else { ALL_FILES_LIMITS };
        let patch = file.map(|file| Patch::read(file, path.as_deref(), limits)).transpose();
        let patch = patch.context("cannot read the patch")?.unwrap_or_default();
        render(Diff { run, had_files, is_single_file: path.is_some(), patch })
    })
    .await
}
