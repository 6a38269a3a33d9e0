//! Finds chains of attempts in all of history. A chain stands in the list as its last attempt.

use serde::Deserialize;
use sqlx::AssertSqlSafe;

use super::{Ledger, RunNumber, StoredRun};

const FEW_RUNS: usize = 1000;

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    Active,
    Succeeded,
    Failed,
    Stopped,
}

impl Standing {
    pub const ALL: [Self; 4] = [Self::Active, Self::Succeeded, Self::Failed, Self::Stopped];

    pub fn word(self) -> &'static str {
        match self {
            Self::Active => "active",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
            Self::Stopped => "stopped",
        }
    }
}

pub struct Search<'a> {
    /// Each must occur, in any case, in the title, the submitter, the source or an attempt's ID.
    pub words: &'a str,
    pub standing: Option<Standing>,
    pub repository: Option<&'a str>,
}

#[derive(Clone, Copy)]
pub enum Paging {
    Newest,
    OlderThan(RunNumber),
    NewerThan(RunNumber),
}

impl Ledger {
    /// The nearest to where `paging` starts come first.
    pub async fn search(&self, search: &Search<'_>, paging: Paging, limit: usize) -> anyhow::Result<Vec<StoredRun>> {
        let (beyond, order, bound) = match paging {
            Paging::Newest => ("<", "DESC", i64::MAX),
            Paging::OlderThan(run) => ("<", "DESC", run.0),
            Paging::NewerThan(run) => (">", "ASC", run.0),
        };
        // Only a condition that is sure to apply gets its index.
        let sql_of = |conditions: [(bool, &str); 2]| {
            String::from_iter(conditions.map(|(applies, sql)| if applies { sql } else { "" }))
        };
        let filters = sql_of([
            (search.standing.is_some(), " AND standing = $3"),
            (search.repository.is_some(), " AND source ->> 'repository' = $4"),
        ]);
        let query = |sql: String| {
            let query = sqlx::query(AssertSqlSafe(sql)).bind(bound).bind(limit as i64);
            query.bind(search.standing.map(Standing::word)).bind(search.repository)
        };
        // A common word would lead past all of history to the few runs that a narrow filter has at once.
        let beyond_few = format!("SELECT 1 FROM runs WHERE number {beyond} $1 {filters} LIMIT 1 OFFSET {FEW_RUNS}");
        let is_narrow = query(beyond_few).fetch_optional(&self.readers).await?.is_none();
        // The index knows nothing shorter than three characters.
        let is_indexed = |word: &&str| !is_narrow && word.chars().count() >= 3;
        let (long, short): (Vec<_>, Vec<_>) = search.words.split_whitespace().partition(is_indexed);
        let phrases =
            Vec::from_iter(long.iter().map(|word| format!("\"{}\"", word.replace('"', "\"\"").replace('\0', " "))));
        let (tables, key) = match long.is_empty() {
            true => ("runs CROSS JOIN run_words", "number"),
            false => ("run_words CROSS JOIN runs", "run_words.rowid"),
        };
        let words = sql_of([
            (!long.is_empty(), " AND run_words MATCH $5"),
            (!short.is_empty(), " AND NOT EXISTS (SELECT 1 FROM json_each($6) WHERE words NOT GLOB value)"),
        ]);
        let query = query(format!(
            "SELECT runs.*, NULL AS successor FROM {tables} ON number = run_words.rowid
             WHERE {key} {beyond} $1 {filters} {words}
               AND NOT EXISTS (SELECT 1 FROM runs AS next WHERE next.resumed_from = runs.id)
             ORDER BY {key} {order} LIMIT $2"
        ));
        let patterns = serde_json::to_string(&Vec::from_iter(short.into_iter().map(anywhere)))?;
        self.list(query.bind(phrases.join(" ")).bind(patterns)).await
    }

    /// In order, and no more than a menu can hold. It leaps through the index, where DISTINCT would read all of it.
    pub async fn repositories(&self) -> anyhow::Result<Vec<String>> {
        let query = sqlx::query_scalar(
            "WITH RECURSIVE found (name) AS (
                 SELECT ''
                 UNION ALL
                 SELECT (SELECT MIN(source ->> 'repository') FROM runs WHERE source ->> 'repository' > name)
                 FROM found WHERE name IS NOT NULL LIMIT 501
             ) SELECT name FROM found WHERE name <> ''",
        );
        Ok(query.fetch_all(&self.readers).await?)
    }
}

/// A GLOB pattern, since LIKE knows the cases of ASCII letters alone.
fn anywhere(word: &str) -> String {
    let either_case = |character: char| match (character.to_lowercase().next(), character.to_uppercase().next()) {
        (Some(lower), Some(upper)) if lower != upper => format!("[{lower}{upper}{character}]"),
        _ if "*?[".contains(character) => format!("[{character}]"),
        _ => character.to_string(),
    };
    format!("*{}*", String::from_iter(word.chars().map(either_case)))
}
