//! Finds chains of attempts in all of history. A chain is listed as its last attempt.

use serde::Deserialize;
use sqlx::AssertSqlSafe;
use utoipa::ToSchema;

use super::{Engine, Ledger, RunNumber, StoredRun};

/// If the filters leave at most this many runs, they are scanned without the word index.
const FEW_RUNS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum StatusFilter {
    Active,
    /// These are active too.
    Waiting,
    Succeeded,
    Failed,
    Stopped,
}

impl StatusFilter {
    pub const ALL: [Self; 5] = [Self::Active, Self::Waiting, Self::Succeeded, Self::Failed, Self::Stopped];

    pub fn word(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Waiting => "waiting",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }
}

pub struct Search<'a> {
    /// Each word must occur, in any case, in the title, the submitter, the source or an attempt's ID.
    pub words: &'a str,
    pub status: Option<StatusFilter>,
    pub repository: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Paging {
    Newest,
    OlderThan(RunNumber),
    NewerThan(RunNumber),
}

impl Ledger {
    /// The runs nearest to where `paging` starts come first.
    pub async fn search(&self, search: &Search<'_>, paging: Paging, limit: usize) -> anyhow::Result<Vec<StoredRun>> {
        let (comparison, order, bound) = match paging {
            Paging::Newest => ("<", "DESC", i64::MAX),
            Paging::OlderThan(run) => ("<", "DESC", run.0),
            Paging::NewerThan(run) => (">", "ASC", run.0),
        };
        // The database uses an index only for a condition that always applies, so unused ones are left out.
        let join_conditions = |conditions: [(bool, &str); 2]| {
            String::from_iter(conditions.map(|(applies, sql)| if applies { sql } else { "" }))
        };
        let status_condition = match search.status {
            Some(StatusFilter::Waiting) => " AND waiting_for <> ''",
            _ => " AND standing = $3",
        };
        let filters = join_conditions([
            (search.status.is_some(), status_condition),
            (search.repository.is_some(), " AND source ->> 'repository' = $4"),
        ]);
        let query = |sql: String| {
            let query = sqlx::query(AssertSqlSafe(sql)).bind(bound).bind(limit as i64);
            query.bind(search.status.map(StatusFilter::word)).bind(search.repository)
        };
        // For a common word, the word index would visit all of history to find the few runs that a narrow filter
        // leaves.
        let more_than_few =
            format!("SELECT 1 FROM runs WHERE number {comparison} $1 {filters} LIMIT 1 OFFSET {FEW_RUNS}");
        let is_narrow = query(more_than_few).fetch_optional(&self.readers).await?.is_none();
        let engine = self.database.engine;
        let all = search.words.split_whitespace();
        // The index cannot find words shorter than three characters.
        let (long, short): (Vec<_>, Vec<_>) = all.clone().partition(|word| !is_narrow && word.chars().count() >= 3);
        let (indexed, scanned) = match engine {
            Engine::Sqlite => (Vec::from_iter(long.iter().map(|word| phrase(word))).join(" "), short),
            // PostgreSQL's index takes one pattern.
            Engine::Postgres => {
                let longest = long.iter().max_by_key(|word| word.len());
                (longest.map_or_else(String::new, |word| pattern(engine, word)), all.collect())
            }
        };
        let (tables, key) = if long.is_empty() {
            ("runs CROSS JOIN run_words", "number")
        } else {
            ("run_words CROSS JOIN runs", "run_words.rowid")
        };
        let has_every_word = engine.pick(
            " AND NOT EXISTS (SELECT 1 FROM json_each($6) WHERE words NOT GLOB value)",
            " AND words ~ ALL (ARRAY(SELECT json_array_elements_text($6::json)))",
        );
        let words = join_conditions([
            (!long.is_empty(), engine.pick(" AND run_words MATCH $5", " AND words ~ $5")),
            (!scanned.is_empty(), has_every_word),
        ]);
        let query = query(format!(
            "SELECT runs.*, NULL AS successor FROM {tables}
             WHERE number = run_words.rowid AND chain <> 'deleted' AND {key} {comparison} $1 {filters} {words}
               AND NOT EXISTS (SELECT 1 FROM runs AS next WHERE next.resumed_from = runs.id)
             ORDER BY {key} {order} LIMIT $2"
        ));
        let patterns = serde_json::to_string(&Vec::from_iter(scanned.into_iter().map(|word| pattern(engine, word))))?;
        self.list(query.bind(indexed).bind(patterns)).await
    }

    /// Sorted, and no more than a menu can hold. The query skips through the index, where DISTINCT would read all of
    /// it.
    pub async fn repositories(&self) -> anyhow::Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "WITH RECURSIVE found (name) AS (
                 SELECT ''
                 UNION ALL
                 SELECT (SELECT MIN(source ->> 'repository') FROM runs WHERE source ->> 'repository' > name)
                 FROM found WHERE name IS NOT NULL
             ) SELECT name FROM found WHERE name <> '' LIMIT 500",
        );
        Ok(query.fetch_all(&self.readers).await?)
    }
}

fn phrase(word: &str) -> String {
    format!("\"{}\"", word.replace('"', "\"\"").replace('\0', " "))
}

/// A GLOB pattern or a regular expression that ignores case. The databases' own case folding may cover only ASCII.
fn pattern(engine: Engine, word: &str) -> String {
    let either_case = |character: char| match (character.to_lowercase().next(), character.to_uppercase().next()) {
        (Some(lower), Some(upper)) if lower != upper => format!("[{lower}{upper}{character}]"),
        _ if engine == Engine::Sqlite && "*?[".contains(character) => format!("[{character}]"),
        _ if engine == Engine::Postgres && character.is_ascii_punctuation() => format!("\\{character}"),
        _ => character.to_string(),
    };
    let anything = engine.pick("*", "");
    format!("{anything}{}{anything}", String::from_iter(word.replace('\0', "\u{1}").chars().map(either_case)))
}
