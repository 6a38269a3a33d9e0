//! `zeroshot profile` and `run --profile`. They share the profiles of the pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use zeroshot_protocol::ids::RunId;

use super::{MAX_ANSWER_BYTES, as_many_as_fit};
use crate::http::{Posted, Problem, Site, Visit};
use crate::ledger::{Expected, Profile};
use crate::profiles::{Draft, Profiles};
use crate::team::{Caller, Scope};

type Answer = Result<Json<Value>, Problem>;

#[derive(Deserialize)]
pub struct Which {
    scope: Scope,
    name: Option<String>,
}

impl Which {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

pub async fn list(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(which): Posted<Which>,
) -> Answer {
    let mut all = Profiles::of(&site.runs.ledger, &caller).list(which.scope).await?;
    all.sort_by_key(|profile| !profile.is_default);
    Ok(Json(json!({"profiles": as_many_as_fit(all.iter().map(summary), MAX_ANSWER_BYTES)})))
}

pub async fn show(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(which): Posted<Which>,
) -> Answer {
    Ok(Json(in_full(&Profiles::of(&site.runs.ledger, &caller).find(which.scope, which.name()).await?)?))
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Set {
    scope: Scope,
    name: String,
    graph: Box<RawValue>,
    runtime: Box<RawValue>,
    #[serde(default)]
    set_default: bool,
}

pub async fn set(
    State(site): State<Arc<Site>>,
    Visit { caller, dialect, .. }: Visit,
    Posted(set): Posted<Set>,
) -> Answer {
    let profiles = Profiles::of(&site.runs.ledger, &caller);
    let draft =
        Draft { graph: set.graph.get().to_owned(), runtime: set.runtime.get().to_owned(), edition: dialect.edition() };
    profiles.save(set.scope, &set.name, Expected::Anything, draft).await?;
    if set.set_default {
        profiles.set_default(set.scope, Some(&set.name)).await?;
    }
    Ok(Json(json!({"profile": in_full(&profiles.find(set.scope, &set.name).await?)?})))
}

pub async fn delete(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(which): Posted<Which>,
) -> Answer {
    Ok(Json(
        json!({"deleted": Profiles::of(&site.runs.ledger, &caller).delete(which.scope, which.name(), None).await?}),
    ))
}

pub async fn default(
    State(site): State<Arc<Site>>,
    Extension(caller): Extension<Caller>,
    Posted(which): Posted<Which>,
) -> Answer {
    Profiles::of(&site.runs.ledger, &caller).set_default(which.scope, which.name.as_deref()).await?;
    Ok(Json(json!({"scope": which.scope, "name": which.name})))
}

/// A request to run, and its submission's fields, side by side.
type Fields = BTreeMap<String, Box<RawValue>>;

pub async fn run(State(site): State<Arc<Site>>, visit: Visit, Posted(mut fields): Posted<Fields>) -> Answer {
    let which = fields.remove("profile").ok_or_else(|| Problem::invalid("request: missing field `profile`"))?;
    let which: Which = zeroshot_protocol::json::parse("request.profile", which.get()).map_err(Problem::invalid)?;
    let profile = Profiles::of(&site.runs.ledger, &visit.caller).find(which.scope, which.name()).await?;
    site.receipt(visit.dialect, run_profile(&site, visit, profile, fields).await?).await
}

/// Makes an ordinary submission of it, with each part as it was written, and the graph by its author's rules.
pub async fn run_profile(
    site: &Site,
    visit: Visit,
    profile: Profile,
    mut submission: Fields,
) -> Result<RunId, Problem> {
    let outer = ["runId", "connections", "githubToken", "gitCredentials", "commitIdentity", "commitCoAuthor"];
    let mut request: Fields = outer.into_iter().filter_map(|name| submission.remove_entry(name)).collect();
    let text = (|| {
        submission.insert("graph".to_owned(), RawValue::from_string(profile.graph)?);
        submission.insert("runtime".to_owned(), RawValue::from_string(profile.runtime)?);
        request.insert("submission".to_owned(), to_raw_value(&submission)?);
        serde_json::to_string(&request)
    })();
    Ok(site
        .runs
        .submit(
            visit.caller,
            text.context("cannot read the stored profile")?,
            visit.origin.to_string(),
            profile.edition,
        )
        .await?)
}

fn summary(profile: &Profile) -> Value {
    let id = format!("{}:{}", profile.owner.as_str(), profile.name);
    json!({"id": id, "name": profile.name, "scope": profile.owner.scope(), "isDefault": profile.is_default})
}

fn in_full(profile: &Profile) -> anyhow::Result<Value> {
    let mut whole = summary(profile);
    whole["graph"] = serde_json::from_str(&profile.graph)?;
    whole["runtime"] = serde_json::from_str(&profile.runtime)?;
    Ok(whole)
}
