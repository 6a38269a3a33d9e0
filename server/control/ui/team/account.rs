//! One's own password, keys and connections; and for those who may change them, the organization's.

use std::collections::BTreeMap;
use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};
use axum::http::header::SET_COOKIE;
use axum::response::IntoResponse;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::http::{Cookie, Posted, Problem, Site, Visit};
use crate::ledger::{Delegation, Key, Owner};
use crate::team::{Caller, DEFAULT_KEY_DAYS, Scope, issue_key};
use crate::ui::parts::{Badge, Mark, Moment};
use crate::ui::{Page, render};

#[derive(Template)]
#[template(path = "team/account.html")]
struct AccountPage<'a> {
    visit: Visit,
    organization: &'a str,
}

pub async fn page(State(site): State<Arc<Site>>, visit: Visit) -> Page {
    render(AccountPage { visit, organization: &site.team()?.organization })
}

#[derive(Deserialize)]
pub struct NewPassword {
    old: String,
    new: String,
}

pub async fn change_password(
    State(site): State<Arc<Site>>,
    visit: Visit,
    Posted(NewPassword { old, new }): Posted<NewPassword>,
) -> Result<impl IntoResponse, Problem> {
    let device = site.team()?.change_own_password(&visit.caller, old, &new).await?;
    Ok([(SET_COOKIE, Cookie::Device.header(&visit.origin, &device))])
}

#[derive(Template)]
#[template(path = "team/keys.html")]
struct KeysPage {
    visit: Visit,
    delegations: Vec<Delegation>,
}

fn standing(delegation: &Delegation, key: &Key) -> Badge {
    delegation.why_void(key).map_or(Mark::Succeeded.saying("In force"), |why| Mark::Stopped.saying(why))
}

pub async fn keys(State(site): State<Arc<Site>>, visit: Visit) -> Page {
    visit.caller.must_be_person("manage keys")?;
    let delegations = site.runs.ledger.delegations(visit.caller.owner().filter(|_| !visit.caller.is_admin())).await?;
    render(KeysPage { visit, delegations })
}

#[derive(Deserialize)]
pub struct NewKey {
    name: String,
    days: String,
    scope: Option<Scope>,
    /// To add the key to, in place of a new one.
    delegation: Option<String>,
}

pub async fn make_key(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(NewKey { name, days, scope, delegation }): Posted<NewKey>,
) -> Result<Json<Value>, Problem> {
    let (team, days) = (site.team()?, days.trim().parse().unwrap_or(0));
    let key = match delegation {
        Some(id) => team.rotate(&caller, &id, Some(&name), days).await?,
        None => {
            issue_key(&team.ledger, &caller, &team.key_owner(&caller, scope.unwrap_or(Scope::User))?, &name, days)
                .await?
        }
    };
    Ok(Json(json!({"news": "Copy the key now. It is not shown again.", "secret": key.secret})))
}

pub async fn disable(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> Result<(), Problem> {
    Ok(site.team()?.disable(&caller, &id).await?)
}

pub async fn revoke(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Path((delegation, key)): Path<(String, String)>,
) -> Result<(), Problem> {
    Ok(site.team()?.revoke_key(&caller, &delegation, &key).await?)
}

#[derive(Template)]
#[template(path = "team/connections.html")]
struct ConnectionsPage {
    visit: Visit,
    /// Each one's store, key and fields.
    connections: Vec<(Owner, String, Vec<String>)>,
}

pub async fn connections(State(site): State<Arc<Site>>, visit: Visit) -> Page {
    let mut connections = Vec::new();
    for store in visit.caller.stores() {
        let stored = site.runs.ledger.connections(&store).await?;
        connections.extend(stored.into_iter().map(|(key, fields)| (store.clone(), key, fields)));
    }
    render(ConnectionsPage { visit, connections })
}

#[derive(Deserialize)]
pub struct NewConnection {
    key: String,
    scope: Option<Scope>,
    /// `name1` with `value1`, and so on.
    #[serde(flatten)]
    rows: BTreeMap<String, String>,
}

pub async fn set_connection(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(NewConnection { key, scope, rows }): Posted<NewConnection>,
) -> Result<Json<Value>, Problem> {
    let row = |number| rows.get(&format!("name{number}")).zip(rows.get(&format!("value{number}")));
    // What is pasted comes with stray spaces and line ends, which no key has.
    let pairs = (1..).map_while(row).map(|(name, value)| (name.trim().to_owned(), value.trim().replace("\r\n", "\n")));
    let values =
        pairs.filter(|(name, value)| !name.is_empty() || !value.is_empty()).map(|(name, value)| (name, value.into()));
    site.team()?.set_connection(&caller, scope.unwrap_or(Scope::User), key.trim(), values.collect()).await?;
    Ok(Json(json!({"news": format!("The connection {} is stored.", key.trim())})))
}
