//! Users, default environments and the audit trail.

use std::collections::HashMap;
use std::sync::Arc;

use askama::Template;
use axum::extract::{Path, State};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::spending::{Cost, Spending};

use crate::store::{AuditEntry, Month, UsageBy, User, now};
use crate::team::{Caller, UserChange, add_user, change_user, new_password};
use crate::ui::components::{Status, Timestamp};
use crate::ui::{Page, render};
use crate::web::{ApiError, AppState, JsonBody, Params, RequestContext};

const AUDIT_PAGE_ROWS: usize = 100;

#[derive(Template)]
#[template(path = "team/users.html")]
struct UsersPage {
    context: RequestContext,
    users: Vec<User>,
    /// What each has spent this month, by name.
    spending: HashMap<String, Spending>,
    usual_budget: Option<Cost>,
}

impl UsersPage {
    fn month_of(&self, user: &User) -> String {
        let spent = self.spending.get(&user.name).map(|spending| spending.priced).unwrap_or_default();
        user.budget.or(self.usual_budget).map_or(spent.to_string(), |budget| format!("{spent} of {budget}"))
    }
}

pub async fn users(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    context.caller.must_be_admin("see the users")?;
    let users = app.runs.ledger.users().await?;
    // The organization's runs, and those from before team mode, are two more rows.
    let spending = app.runs.ledger.usage_since(Month::at(now())?.first_day, UsageBy::User, users.len() + 2).await?;
    render(UsersPage {
        context,
        users,
        spending: HashMap::from_iter(spending),
        usual_budget: app.runs.services.budgets.user,
    })
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBudget {
    budget_usd: Option<f64>,
}

pub async fn set_budget(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    JsonBody(NewBudget { budget_usd }): JsonBody<NewBudget>,
) -> Result<(), ApiError> {
    let budget = budget_usd.map(Cost::budget).transpose().map_err(ApiError::invalid)?;
    Ok(app.runs.set_user_budget(&caller, &name, budget).await?)
}

#[derive(Deserialize)]
pub struct NewUser {
    name: String,
    role: String,
}

pub async fn add(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(NewUser { name, role }): JsonBody<NewUser>,
) -> Result<Json<Value>, ApiError> {
    let password = new_password();
    add_user(&app.runs.ledger, &caller, &name, role == "admin", Some(&password)).await?;
    Ok(shown_once(&name, &password))
}

#[derive(Deserialize)]
#[serde(tag = "change", rename_all = "snake_case")]
pub enum Change {
    Admin,
    Member,
    Disable,
    Enable,
    Password,
}

pub async fn change(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    JsonBody(requested): JsonBody<Change>,
) -> Result<Json<Value>, ApiError> {
    let password = new_password();
    let change = match requested {
        Change::Admin | Change::Member => UserChange::Role { is_admin: matches!(requested, Change::Admin) },
        Change::Disable | Change::Enable => UserChange::Access { is_disabled: matches!(requested, Change::Disable) },
        Change::Password => UserChange::Password(&password),
    };
    change_user(&app.runs.ledger, &caller, &name, change).await?;
    Ok(if matches!(requested, Change::Password) { shown_once(&name, &password) } else { Json(json!({})) })
}

fn shown_once(name: &str, password: &str) -> Json<Value> {
    Json(json!({"news": format!("Give {} this password. It is not shown again.", name.trim()), "secret": password}))
}

#[derive(Template)]
#[template(path = "team/environments.html")]
struct EnvironmentsPage {
    context: RequestContext,
    environments: Vec<(String, String)>,
}

/// Members may look, since these environments apply to their runs, and hold no secrets.
pub async fn environments(State(app): State<Arc<AppState>>, context: RequestContext) -> Page {
    render(EnvironmentsPage { context, environments: app.runs.ledger.default_environments().await? })
}

#[derive(Deserialize)]
pub struct NewEnvironment {
    repository: String,
    environment: String,
}

pub async fn set_environment(
    State(app): State<Arc<AppState>>,
    Extension(caller): Extension<Caller>,
    JsonBody(NewEnvironment { repository, environment }): JsonBody<NewEnvironment>,
) -> Result<(), ApiError> {
    Ok(app.team()?.set_default_environment(&caller, &repository, &environment).await?)
}

#[derive(Template)]
#[template(path = "team/audit.html")]
struct AuditPage {
    context: RequestContext,
    entries: Vec<AuditEntry>,
}

/// The subject of an action on a run is the run's ID. A deletion adds the title, so a deleted run gets no link.
fn has_run_page(entry: &AuditEntry) -> bool {
    entry.subject.parse::<RunId>().is_ok()
}

#[derive(Deserialize)]
pub struct AuditQuery {
    before: Option<i64>,
}

pub async fn audit(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Params(AuditQuery { before }): Params<AuditQuery>,
) -> Page {
    context.caller.must_be_admin("see the audit trail")?;
    render(AuditPage {
        context,
        entries: app.runs.ledger.audit_entries(before.unwrap_or(i64::MAX), AUDIT_PAGE_ROWS).await?,
    })
}
