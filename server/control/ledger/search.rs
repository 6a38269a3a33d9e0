//! Finds chains of attempts in all of history. A chain stands in the list as its last attempt.

use serde::Deserialize;

use super::{Ledger, RunNumber, StoredRun, runs_where};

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

macro_rules! matching {
    ($range:literal) => {
        concat!(
            $range,
            " AND successor IS NULL
            AND ($2 IS NULL OR $2 = CASE
                WHEN finished_at IS NULL THEN 'active'
                WHEN state ->> '$.result.failed.reason' IS NULL THEN 'succeeded'
                WHEN state ->> '$.result.failed.reason' = 'force_stopped' THEN 'stopped'
                ELSE 'failed' END)
            AND ($3 IS NULL OR source ->> 'repository' = $3)
            AND NOT EXISTS (
                SELECT 1 FROM json_each($4) AS word
                WHERE concat_ws(' ', title, submitted_by, source ->> 'repository', source ->> 'branch', source ->> 'revision',
                    iif(resumed_from IS NULL, runs.id, (SELECT group_concat(id, ' ') FROM runs AS attempt
                                                        WHERE attempt.chain = runs.chain))
                ) NOT GLOB word.value)"
        )
    };
}

impl Ledger {
    /// The nearest to where `paging` starts come first.
    pub async fn search(&self, search: &Search<'_>, paging: Paging, limit: usize) -> anyhow::Result<Vec<StoredRun>> {
        let older = runs_where!(matching!("number < $1"), "number DESC LIMIT $5");
        let query = match paging {
            Paging::Newest => older.bind(i64::MAX),
            Paging::OlderThan(run) => older.bind(run.0),
            Paging::NewerThan(run) => runs_where!(matching!("number > $1"), "number LIMIT $5").bind(run.0),
        };
        let patterns = serde_json::to_string(&Vec::from_iter(search.words.split_whitespace().map(anywhere)))?;
        self.list(
            query.bind(search.standing.map(Standing::word)).bind(search.repository).bind(patterns).bind(limit as i64),
        )
        .await
    }

    /// In order, and no more than a menu can hold.
    pub async fn repositories(&self) -> anyhow::Result<Vec<String>> {
        let query = sqlx::query_scalar("SELECT DISTINCT source ->> 'repository' FROM runs ORDER BY 1 LIMIT 500");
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
