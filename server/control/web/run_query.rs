//! The filters and the paging of a list of runs, which the history page and the API share.

use serde::Deserialize;
use serde_json::json;

use super::ApiError;
use crate::store::{Ledger, Paging, RunNumber, Search, StatusFilter, StoredRun};

const MAX_SEARCH_CHARACTERS: usize = 300;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct RunQuery {
    pub q: String,
    pub state: Option<StatusFilter>,
    pub repository: String,
    pub before: Option<RunNumber>,
    pub after: Option<RunNumber>,
}

/// The last attempt of each chain, newest first, and the query strings of the pages beside it.
pub struct RunPage {
    pub runs: Vec<StoredRun>,
    pub newer: Option<String>,
    pub older: Option<String>,
}

impl RunQuery {
    /// Whether it asks for the newest of all runs.
    pub fn is_plain(&self) -> bool {
        let is_filtered = !self.q.trim().is_empty() || self.state.is_some() || !self.repository.is_empty();
        !is_filtered && self.before.is_none() && self.after.is_none()
    }

    pub async fn page(&self, ledger: &Ledger, rows: usize) -> Result<RunPage, ApiError> {
        let words = self.q.trim();
        if words.chars().count() > MAX_SEARCH_CHARACTERS {
            return Err(ApiError::invalid(format!("a search may have {MAX_SEARCH_CHARACTERS} characters")));
        }
        let repository = Some(&*self.repository).filter(|name| !name.is_empty());
        let search = Search { words, status: self.state, repository };
        let paging = self.after.map(Paging::NewerThan).or(self.before.map(Paging::OlderThan));
        let mut runs = ledger.search(&search, paging.unwrap_or(Paging::Newest), rows + 1).await?;
        let mut has_newer = paging.is_some();
        let mut has_older = runs.len() > rows;
        runs.truncate(rows);
        if self.after.is_some() {
            runs.reverse();
            std::mem::swap(&mut has_newer, &mut has_older);
        }
        let newer = runs.first().filter(|_| has_newer).map(|first| self.with_paging("after", first));
        let older = runs.last().filter(|_| has_older).map(|last| self.with_paging("before", last));
        Ok(RunPage { runs, newer, older })
    }

    fn with_paging(&self, paging: &str, run: &StoredRun) -> String {
        let mut query = url::form_urlencoded::Serializer::new(String::new());
        let filters = [
            ("q", self.q.trim()),
            ("state", self.state.map_or("", StatusFilter::word)),
            ("repository", &self.repository),
        ];
        query.extend_pairs(filters.iter().filter(|(_, value)| !value.is_empty()));
        query.append_pair(paging, &json!(run.number).to_string()).finish()
    }
}
