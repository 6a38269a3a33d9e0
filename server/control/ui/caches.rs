//! The hooks' caches: what they hold, and clearing them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, State};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::link::CacheKind;

use super::components::Timestamp;
use super::{Page, render};
use crate::readable;
use crate::team::{Caller, audit};
use crate::web::{ApiError, AppState, RequestContext};
use crate::workspaces::caches::{CacheKey, CachedSetup, Caches, Entry, Record, SetupRecord};

#[derive(Template)]
#[template(path = "caches.html")]
struct CachesPage {
    context: RequestContext,
    are_on: bool,
    used: String,
    limit: String,
    max_age: String,
    rows: Vec<Row>,
    /// Why the cached setups are not shown.
    setups_error: Option<String>,
    /// Users' names, by their IDs.
    names: HashMap<String, String>,
}

impl CachesPage {
    fn whom_it_serves<'a>(&'a self, row: &'a Row) -> &'a str {
        match &row.key.owner {
            Some(owner) => self.names.get(owner).map_or("The organization's keys", String::as_str),
            None => "Everyone",
        }
    }
}

/// An entry in the storage, or the image of a setup.
struct Row {
    id: String,
    key: CacheKey,
    contents: &'static str,
    made_by: RunId,
    made_at: SystemTime,
    /// It is not known of an image.
    used_at: Option<SystemTime>,
    bytes: u64,
}

impl From<Entry> for Row {
    fn from(entry: Entry) -> Self {
        let contents = match entry.record.key.kind {
            CacheKind::Setup => "Setup's downloads",
            CacheKind::Checkout => "Checkout",
            CacheKind::Install => "Install",
            CacheKind::Startup => "Startup's downloads",
        };
        let id = entry.id();
        let bytes = entry.bytes();
        let Record { key, made_by, made_at, .. } = entry.record;
        Self { id, key, contents, made_by, made_at, used_at: Some(entry.used_at), bytes }
    }
}

impl From<CachedSetup> for Row {
    fn from(setup: CachedSetup) -> Self {
        let id = setup.id().to_owned();
        let CachedSetup { image, record: SetupRecord { key, made_by } } = setup;
        Self { id, key, contents: "Setup's image", made_by, made_at: image.made_at, used_at: None, bytes: image.bytes }
    }
}

impl Row {
    fn is_own(&self, caller: &Caller) -> bool {
        caller.owner().is_some_and(|owner| self.key.owner.as_deref() == Some(owner.as_str()))
    }

    /// An admin may clear any entry, and a member their own.
    fn may_be_cleared_by(&self, caller: &Caller) -> bool {
        caller.is_admin() || self.is_own(caller)
    }
}

async fn rows_of_setups(caches: &Caches) -> anyhow::Result<Vec<Row>> {
    let Some(setups) = &caches.setups else { return Ok(Vec::new()) };
    Ok(setups.list().await?.into_iter().map(Row::from).collect())
}

fn timestamp(time: &SystemTime) -> Timestamp {
    let milliseconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    Timestamp(milliseconds.try_into().unwrap_or_default())
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let caches = &app.runs.workspaces().caches;
    let mut rows = Vec::from_iter(caches.list().into_iter().map(Row::from));
    let setups_error = rows_of_setups(caches).await.map(|setups| rows.extend(setups)).err();
    rows.retain(|row| row.key.owner.is_none() || row.may_be_cleared_by(&context.caller));
    let users = app.runs.ledger.users().await?;
    render(CachesPage {
        context,
        are_on: caches.options.are_on(),
        used: readable::size(caches.bytes()),
        limit: readable::size(caches.options.max_bytes()),
        max_age: readable::setting(caches.options.keep_caches),
        rows,
        setups_error: setups_error.map(|error| format!("{error:#}")),
        names: users.into_iter().map(|user| (user.id.as_str().to_owned(), user.name)).collect(),
    })
}

pub async fn clear_all(State(app): State<Arc<AppState>>, Extension(caller): Extension<Caller>) -> Result<(), ApiError> {
    caller.must_be_admin("clear all caches")?;
    let caches = &app.runs.workspaces().caches;
    caches.remove_where(|_| true).await;
    audit(&app.runs.ledger, &caller, "cleared", "all caches").await;
    if let Some(setups) = &caches.setups {
        setups.remove_where(|_| true).await?;
    }
    Ok(())
}

/// An entry that is gone counts as cleared.
pub async fn clear(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<(), ApiError> {
    let caches = &app.runs.workspaces().caches;
    let entry = caches.list().into_iter().find(|entry| entry.id() == id);
    let is_image = entry.is_none();
    let row = match entry {
        Some(entry) => Some(Row::from(entry)),
        None => rows_of_setups(caches).await?.into_iter().find(|row| row.id == id),
    };
    let Some(row) = row else { return Ok(()) };
    if !row.is_own(&caller) {
        caller.must_be_admin("clear a cache that serves others")?;
    }
    match &caches.setups {
        Some(setups) if is_image => setups.remove_where(|setup| setup.id() == id).await?,
        _ => drop(caches.remove_where(|entry| entry.id() == id).await),
    }
    audit(&app.runs.ledger, &caller, "cleared a cache of", &row.key.repository).await;
    Ok(())
}
