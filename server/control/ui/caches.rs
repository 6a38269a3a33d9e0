//! The hooks' caches: what they hold, and clearing them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::SystemTime;

use askama::Template;
use axum::Extension;
use axum::extract::{Path, State};
use zeroshot_protocol::link::CacheKind;

use super::components::Timestamp;
use super::{Page, render};
use crate::readable;
use crate::team::{Caller, audit};
use crate::web::{ApiError, AppState, RequestContext};
use crate::workspaces::caches::Entry;

#[derive(Template)]
#[template(path = "caches.html")]
struct CachesPage {
    context: RequestContext,
    are_on: bool,
    used: String,
    limit: String,
    max_age: String,
    entries: Vec<Entry>,
    /// Users' names, by their IDs.
    names: HashMap<String, String>,
}

impl CachesPage {
    fn whom_it_serves<'a>(&'a self, entry: &'a Entry) -> &'a str {
        match &entry.record.key.owner {
            Some(owner) => self.names.get(owner).map_or("The organization's keys", String::as_str),
            None => "Everyone",
        }
    }
}

impl Entry {
    fn contents(&self) -> &'static str {
        match self.record.key.kind {
            CacheKind::Setup => "Setup's downloads",
            CacheKind::Install => "Install",
            CacheKind::Startup => "Startup's downloads",
        }
    }

    fn is_own(&self, caller: &Caller) -> bool {
        caller.owner().is_some_and(|owner| self.record.key.owner.as_deref() == Some(owner.as_str()))
    }

    /// An admin may clear any entry, and a member their own.
    fn may_be_cleared_by(&self, caller: &Caller) -> bool {
        caller.is_admin() || self.is_own(caller)
    }
}

fn timestamp(time: &SystemTime) -> Timestamp {
    let milliseconds = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis();
    Timestamp(milliseconds.try_into().unwrap_or_default())
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let caches = &app.runs.workspaces().caches;
    let mut entries = caches.list();
    entries.retain(|entry| entry.record.key.owner.is_none() || entry.may_be_cleared_by(&context.caller));
    let users = app.runs.ledger.users().await?;
    render(CachesPage {
        context,
        are_on: caches.options.are_on(),
        used: readable::size(caches.totals().1),
        limit: readable::size(caches.options.max_bytes()),
        max_age: humantime::format_duration(caches.options.keep_caches).to_string(),
        entries,
        names: users.into_iter().map(|user| (user.id.as_str().to_owned(), user.name)).collect(),
    })
}

pub async fn clear_all(State(app): State<Arc<AppState>>, Extension(caller): Extension<Caller>) -> Result<(), ApiError> {
    caller.must_be_admin("clear all caches")?;
    app.runs.workspaces().caches.remove_where(|_| true).await;
    audit(&app.runs.ledger, &caller, "cleared", "all caches").await;
    Ok(())
}

/// An entry that is gone counts as cleared.
pub async fn clear(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<(), ApiError> {
    let caches = &app.runs.workspaces().caches;
    let Some(entry) = caches.list().into_iter().find(|entry| entry.id() == id) else { return Ok(()) };
    if !entry.is_own(&caller) {
        caller.must_be_admin("clear a cache that serves others")?;
    }
    caches.remove_where(|other| other.folder == entry.folder).await;
    audit(&app.runs.ledger, &caller, "cleared a cache of", &entry.record.key.repository).await;
    Ok(())
}
