//! The history of runs, with those that need a person first. The filters and the page are all in the URL.

use std::sync::Arc;

use askama::Template;
use axum::extract::State;

use super::agent::AgentForm;
use super::components::short_repository;
use super::{Page, render};
use crate::store::{StatusFilter, StoredRun};
use crate::web::{AppState, Params, RequestContext, RunPage, RunQuery};

const PAGE_ROWS: usize = 50;

#[derive(Template)]
#[template(path = "list.html")]
struct ListPage {
    context: RequestContext,
    params: RunQuery,
    repositories: Vec<String>,
    /// The runs that wait for a person, and on which the reader may act. A filtered page lists none.
    needing: Vec<StoredRun>,
    needing_count: i64,
    /// Each chain's last attempt, and its earlier attempts.
    chains: Vec<(StoredRun, Vec<StoredRun>)>,
    newer: Option<String>,
    older: Option<String>,
    /// On a server that has neither a run nor a default agent.
    agent_form: Option<AgentForm>,
}

pub async fn page(State(app): State<Arc<AppState>>, context: RequestContext, Params(params): Params<RunQuery>) -> Page {
    let ledger = &app.runs.ledger;
    let RunPage { mut runs, newer, older } = params.page(ledger, PAGE_ROWS).await?;
    let owner = context.caller.owner().filter(|_| !context.caller.is_admin());
    let (needing, needing_count) =
        ledger.runs_that_need_a_person(owner, if params.is_plain() { PAGE_ROWS } else { 0 }).await?;
    runs.retain(|run| needing.iter().all(|listed| listed.number != run.number));

    let mut chains = Vec::new();
    for run in runs {
        let mut earlier = match run.attempt.resumed_from {
            Some(_) => ledger.chain(run.attempt.chain).await?,
            None => Vec::new(),
        };
        earlier.retain(|attempt| attempt.number < run.number);
        chains.push((run, earlier));
    }
    let repositories = ledger.repositories().await?;
    let is_empty = repositories.is_empty() && app.intake.default_agent(&context.caller).await?.is_none();
    let agent_form = is_empty.then(|| AgentForm::new(&context, None));
    render(ListPage { context, repositories, params, needing, needing_count, chains, newer, older, agent_form })
}
