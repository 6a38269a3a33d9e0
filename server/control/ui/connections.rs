//! The stored connections: a direct target's, or a user's own and the organization's.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Page, render};
use crate::store::Owner;
use crate::team::{Caller, Scope};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

#[derive(Template)]
#[template(path = "connections.html")]
struct ConnectionsPage {
    context: RequestContext,
    /// Each connection's owner, key and field names.
    connections: Vec<(Owner, String, Vec<String>)>,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    let mut connections = Vec::new();
    for store in context.caller.stores() {
        let stored = app.runs.ledger.connections(&store).await?;
        connections.extend(stored.into_iter().map(|(key, fields)| (store.clone(), key, fields)));
    }
    render(ConnectionsPage { context, connections })
}

#[derive(Deserialize)]
pub struct NewConnection {
    key: String,
    scope: Option<Scope>,
    /// `name1` with `value1`, and so on.
    #[serde(flatten)]
    rows: BTreeMap<String, String>,
}

pub async fn set(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(NewConnection { key, scope, rows }): JsonBody<NewConnection>,
) -> Result<Json<Value>, ApiError> {
    let row = |number| Some((rows.get(&format!("name{number}"))?, rows.get(&format!("value{number}"))?));
    // Pasted text often has stray spaces and line ends, which are never part of a key.
    let pairs = (1..).map_while(row).map(|(name, value)| (name.trim().to_owned(), value.trim().replace("\r\n", "\n")));
    let values =
        pairs.filter(|(name, value)| !name.is_empty() || !value.is_empty()).map(|(name, value)| (name, value.into()));
    let scope = scope.unwrap_or(caller.usual_scope());
    app.runs.services.connections.set(&caller, scope, key.trim(), values.collect()).await?;
    Ok(Json(json!({"news": format!("The connection {} is stored.", key.trim())})))
}
