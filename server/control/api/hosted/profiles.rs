//! `zeroshot profile` and `run --profile`. They use the same profiles as the pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use axum::extract::State;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::{MAX_RESPONSE_BYTES, as_many_as_fit};
use crate::api::submit::submit_text;
use crate::profiles::{Draft, Profiles, submission_of};
use crate::store::{Expected, Profile};
use crate::team::{Caller, Scope};
use crate::web::{ApiError, AppState, JsonBody, RequestContext};

type Answer = Result<Json<Value>, ApiError>;

#[derive(Deserialize)]
pub struct ProfileRef {
    scope: Scope,
    name: Option<String>,
}

impl ProfileRef {
    fn name(&self) -> &str {
        self.name.as_deref().unwrap_or_default()
    }
}

pub async fn list(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(profile_ref): JsonBody<ProfileRef>,
) -> Answer {
    let mut all = Profiles::of(&app.runs.ledger, &caller).list(profile_ref.scope).await?;
    all.sort_by_key(|profile| !profile.is_default);
    Ok(Json(json!({"profiles": as_many_as_fit(all.iter().map(summary), MAX_RESPONSE_BYTES)})))
}

pub async fn show(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(profile_ref): JsonBody<ProfileRef>,
) -> Answer {
    Ok(Json(details(&Profiles::of(&app.runs.ledger, &caller).find(profile_ref.scope, profile_ref.name()).await?)?))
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
    State(app): State<Arc<AppState>>,
    RequestContext { caller, dialect, .. }: RequestContext,
    JsonBody(set): JsonBody<Set>,
) -> Answer {
    let profiles = Profiles::of(&app.runs.ledger, &caller);
    let draft =
        Draft { graph: set.graph.get().to_owned(), runtime: set.runtime.get().to_owned(), edition: dialect.edition() };
    profiles.save(set.scope, &set.name, Expected::Anything, draft).await?;
    if set.set_default {
        profiles.set_default(set.scope, Some(&set.name)).await?;
    }
    Ok(Json(json!({"profile": details(&profiles.find(set.scope, &set.name).await?)?})))
}

pub async fn delete(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(profile_ref): JsonBody<ProfileRef>,
) -> Answer {
    Ok(Json(
        json!({"deleted": Profiles::of(&app.runs.ledger, &caller).delete(profile_ref.scope, profile_ref.name(), None).await?}),
    ))
}

pub async fn default(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(profile_ref): JsonBody<ProfileRef>,
) -> Answer {
    Profiles::of(&app.runs.ledger, &caller).set_default(profile_ref.scope, profile_ref.name.as_deref()).await?;
    Ok(Json(json!({"scope": profile_ref.scope, "name": profile_ref.name})))
}

/// A request to run, and its submission's fields, side by side.
type Fields = BTreeMap<String, Box<RawValue>>;

pub async fn run(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    JsonBody(mut fields): JsonBody<Fields>,
) -> Answer {
    let which = fields.remove("profile").ok_or_else(|| ApiError::invalid("request: missing field `profile`"))?;
    let which: ProfileRef =
        zeroshot_protocol::json::parse("request.profile", which.get()).map_err(ApiError::invalid)?;
    let profile = Profiles::of(&app.runs.ledger, &context.caller).find(which.scope, which.name()).await?;
    let edition = profile.edition;
    let body = ordinary_request(profile, fields).context("cannot read the stored profile")?;
    submit_text(&app, context, body, edition).await
}

/// Nests the submission's fields, as the client does when it names no profile.
fn ordinary_request(profile: Profile, mut fields: Fields) -> serde_json::Result<String> {
    let outer = ["runId", "connections", "githubToken", "gitCredentials", "commitIdentity", "commitCoAuthor"];
    let mut request: Fields = outer.into_iter().filter_map(|name| fields.remove_entry(name)).collect();
    request.insert("submission".to_owned(), submission_of(profile, fields)?);
    serde_json::to_string(&request)
}

fn summary(profile: &Profile) -> Value {
    let id = format!("{}:{}", profile.owner.as_str(), profile.name);
    json!({"id": id, "name": profile.name, "scope": profile.owner.scope(), "isDefault": profile.is_default})
}

fn details(profile: &Profile) -> anyhow::Result<Value> {
    let mut details = summary(profile);
    details["graph"] = serde_json::from_str(&profile.graph)?;
    details["runtime"] = serde_json::from_str(&profile.runtime)?;
    Ok(details)
}
