//! The history of runs. All that selects a page of it is in the address.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;
use serde::Deserialize;
use serde_json::json;

use super::parts::short_repository;
use super::{Page, render};
use crate::store::{Paging, RunNumber, Search, StatusFilter, StoredRun};
use crate::web::{ApiError, AppState, Params, RequestContext};

const PAGE_ROWS: usize = 50;
const MAX_SEARCH_CHARACTERS: usize = 300;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Choice {
    q: String,
    state: Option<StatusFilter>,
    repository: String,
    before: Option<RunNumber>,
    after: Option<RunNumber>,
}

impl Choice {
    fn address(&self, paging: &str, run: &StoredRun) -> String {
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
    choice: Choice,
    repositories: Vec<String>,
    /// Each chain's last attempt, and those before it.
    chains: Vec<(StoredRun, Vec<StoredRun>)>,
    newer: Option<String>,
    older: Option<String>,
}

pub async fn page(
    State(app): State<Arc<AppState>>,
    context: RequestContext,
    Params(mut choice): Params<Choice>,
) -> Page {
    choice.q = choice.q.trim().to_owned();
    if choice.q.chars().count() > MAX_SEARCH_CHARACTERS {
        return Err(ApiError::invalid(format!("a search may have {MAX_SEARCH_CHARACTERS} characters")));
    }
    let (ledger, repository) = (&app.runs.ledger, Some(&*choice.repository).filter(|name| !name.is_empty()));
    let search = Search { words: &choice.q, status: choice.state, repository };
    let paging = choice.after.map(Paging::NewerThan).or(choice.before.map(Paging::OlderThan));
    let mut runs = ledger.search(&search, paging.unwrap_or(Paging::Newest), PAGE_ROWS + 1).await?;
    let (mut has_newer, mut has_older) = (paging.is_some(), runs.len() > PAGE_ROWS);
    runs.truncate(PAGE_ROWS);
    if choice.after.is_some() {
        runs.reverse();
        (has_newer, has_older) = (has_older, has_newer);
    }
    let newer = runs.first().filter(|_| has_newer).map(|first| choice.address("after", first));
    let older = runs.last().filter(|_| has_older).map(|last| choice.address("before", last));

    let mut chains = Vec::new();
    for run in runs {
        let mut earlier = match run.attempt.resumed_from {
            Some(_) => ledger.chain(run.attempt.chain).await?,
            None => Vec::new(),
        };
        earlier.retain(|attempt| attempt.number < run.number);
        chains.push((run, earlier));
    }
    render(ListPage { context, repositories: ledger.repositories().await?, choice, chains, newer, older })
}
