//! What the runs' models have cost, by day, repository, model and user, and for each pull request.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use serde::Deserialize;
use zeroshot_protocol::prices::Prices;
use zeroshot_protocol::spending::{Cost, Spending};

use super::components::{cost_of, safe_link, short_repository};
use super::{Page, render};
use crate::readable;
use crate::store::{Day, PullRequestState, PullRequestUsage, UsageBy, now};
use crate::web::{ApiError, AppState, Params, RequestContext};

const PERIODS: [u16; 4] = [7, 30, 90, 365];
const USUAL_PERIOD: u16 = 30;
/// Of any table but that of the days.
const MAX_ROWS: usize = 100;

#[derive(Deserialize)]
pub struct Period {
    days: Option<u16>,
}

impl Period {
    fn days(&self) -> Result<u16, ApiError> {
        let days = self.days.unwrap_or(USUAL_PERIOD);
        if !(1..=366).contains(&days) {
            return Err(ApiError::invalid("days must be from 1 to 366"));
        }
        Ok(days)
    }

    fn first_day(&self) -> Result<Day, ApiError> {
        Ok(Day(Day::at(now()).0 + 1 - i64::from(self.days()?)))
    }
}

struct Table {
    /// Its ID, and the heading of its first column.
    subject: &'static str,
    rows: Vec<(String, Spending)>,
}

impl Table {
    /// For a row's bar, in percent of the highest cost.
    fn share(&self, spending: &Spending) -> f64 {
        let highest = self.rows.iter().map(|(_, spending)| spending.priced.0).max().unwrap_or(0).max(1);
        100.0 * spending.priced.0 as f64 / highest as f64
    }
}

#[derive(Template)]
#[template(path = "usage/page.html")]
struct UsagePage {
    context: RequestContext,
    days: u16,
    total: Spending,
    tables: Vec<Table>,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext, Params(period): Params<Period>) -> Page {
    let days = period.days()?;
    let mut subjects = vec![("Repository", UsageBy::Repository), ("Model", UsageBy::Model)];
    subjects.extend(context.is_hosted().then_some(("User", UsageBy::User)));
    subjects.push(("Day", UsageBy::Day));
    let mut tables = Vec::new();
    let mut total = Spending::default();
    for (subject, by) in subjects {
        let limit = if by == UsageBy::Day { days.into() } else { MAX_ROWS };
        let rows = app.runs.ledger.usage_since(period.first_day()?, by, limit).await?;
        if by == UsageBy::Day {
            total = rows.iter().map(|(_, spending)| *spending).fold(total, Spending::plus);
        }
        let rows = rows.into_iter().map(|(name, spending)| (row_name(by, &name), spending)).collect();
        tables.push(Table { subject, rows });
    }
    render(UsagePage { context, days, total, tables })
}

fn row_name(by: UsageBy, stored: &str) -> String {
    match by {
        UsageBy::Day => readable::date(Day(stored.parse().unwrap_or(0)).start()),
        UsageBy::Repository => short_repository(stored).to_owned(),
        UsageBy::User if stored.is_empty() => "The organization".to_owned(),
        UsageBy::Model | UsageBy::User => stored.to_owned(),
    }
}

#[derive(Template)]
#[template(path = "usage/pull_requests.html")]
struct PullRequests {
    pull_requests: Vec<PullRequestUsage>,
    merged: u64,
    /// All that the period's runs have cost, merged or not.
    total: Cost,
}

impl PullRequests {
    fn cost_of_a_merge(&self) -> Option<Cost> {
        self.total.0.checked_div(self.merged).filter(|cost| *cost > 0).map(Cost)
    }
}

/// Loaded separately from the page, since it may have to ask the forges.
pub async fn pull_requests(State(app): State<Arc<AppState>>, Params(period): Params<Period>) -> Page {
    let first_day = period.first_day()?;
    app.runs.update_open_pull_requests().await?;
    let mut pull_requests = app.runs.ledger.pull_requests_since(first_day).await?;
    let merged = pull_requests.iter().filter(|it| it.state == PullRequestState::Merged).count() as u64;
    pull_requests.truncate(MAX_ROWS);
    render(PullRequests { pull_requests, merged, total: app.runs.ledger.cost_since(first_day, None).await? })
}
