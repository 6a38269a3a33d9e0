//! The diff of a run's changes.

mod patch;

use std::io::BufReader;
use std::sync::Arc;

use anyhow::Context;
use askama::Template;
use axum::extract::{Path, State};
use serde::Deserialize;

use self::patch::{Patch, Room};
use super::run::Heading;
use super::{Page, off_runtime, render};
use crate::web::{AppState, Params, RequestContext};

const ROOM_FOR_ALL: Room = Room { files: 2000, lines: 8000, lines_of_a_file: 1000 };
const ROOM_FOR_ONE: Room = Room { files: 2, lines: 20_000, lines_of_a_file: 20_000 };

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
pub struct Wanted {
    /// One that was too long to come with the others.
    path: Option<String>,
}

#[derive(Template)]
#[template(path = "run/diff.html")]
struct Diff {
    run: String,
    had_files: bool,
    is_of_one_file: bool,
    patch: Patch,
}

/// Apart from the page, since the patch of a live run has first to be made.
pub async fn files(
    State(app): State<Arc<AppState>>,
    Path(run): Path<String>,
    Params(Wanted { path }): Params<Wanted>,
) -> Page {
    let file = match app.runs.patch(&run).await? {
        Some(file) => Some(BufReader::new(file.into_std().await)),
        None => None,
    };
    off_runtime(move || {
        let had_files = file.is_some();
        let room = if path.is_some() { ROOM_FOR_ONE } else { ROOM_FOR_ALL };
        let patch = file.map(|file| Patch::read(file, path.as_deref(), room)).transpose();
        let patch = patch.context("cannot read the patch")?.unwrap_or_default();
        render(Diff { run, had_files, is_of_one_file: path.is_some(), patch })
    })
    .await
}
