//! The history of runs. The filters and the page are all in the URL.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use serde::Deserialize;
use serde_json::json;

use super::components::short_repository;
use super::{Page, render};
use crate::store::{Paging, RunNumber, Search, StatusFilter, StoredRun};
use crate::web::{ApiError, AppState, Params, RequestContext};

const PAGE_ROWS: usize = 50;
const MAX_SEARCH_CHARACTERS: usize = 300;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct ListQuery {
    q: String,
    state: Option<StatusFilter>,
    repository: String,
    before: Option<RunNumber>,
    after: Option<RunNumber>,
}

impl ListQuery {
    fn page_url(&self, paging: &str, run: &StoredRun) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        let filters =
            [("q", &*self.q), ("state", self.state.map_or("", StatusFilter::word)), ("repository", &self.repository)];
        query.extend_pairs(filters.iter().filter(|(_, value)| !value.is_empty()));
        format!("/ui/?{}", query.append_pair(paging, &json!(run.number).to_string()).finish())
    }
}

#[derive(Template)]
#[template(path = "list.html")]
struct ListPage {
    context: RequestContext,
    params: ListQuery,
    repositories: Vec<String>,
    /// Each chain's last attempt, and its earlier attempts.
    chains: Vec<(StoredRun, Vec<StoredRun>)>,
    newer: Option<String>,
    older: Option<String>,
}

pub async fn page(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Params(mut params): Params<ListQuery>,
) -> Page {
    params.q = params.q.trim().to_owned();
    if params.q.chars().count() > MAX_SEARCH_CHARACTERS {
        return Err(ApiError::invalid(format!("a search may have {MAX_SEARCH_CHARACTERS} characters")));
    }
    let ledger = &app.runs.ledger;
    let repository = Some(&*params.repository).filter(|name| !name.is_empty());
    let search = Search { words: &params.q, status: params.state, repository };
    let paging = params.after.map(Paging::NewerThan).or(params.before.map(Paging::OlderThan));
    let mut runs = ledger.search(&search, paging.unwrap_or(Paging::Newest), PAGE_ROWS + 1).await?;
    let mut has_newer = paging.is_some();
    let mut has_older = runs.len() > PAGE_ROWS;
    runs.truncate(PAGE_ROWS);
    if params.after.is_some() {
        runs.reverse();
        std::mem::swap(&mut has_newer, &mut has_older);
    }
    let newer = runs.first().filter(|_| has_newer).map(|first| params.page_url("after", first));
    let older = runs.last().filter(|_| has_older).map(|last| params.page_url("before", last));

    let mut chains = Vec::new();
    for run in runs {
        let mut earlier = match run.attempt.resumed_from {
            Some(_) => ledger.chain(run.attempt.chain).await?,
            None => Vec::new(),
        };
        earlier.retain(|attempt| attempt.number < run.number);
        chains.push((run, earlier));
    }
    render(ListPage { context, repositories: ledger.repositories().await?, params, chains, newer, older })
}
