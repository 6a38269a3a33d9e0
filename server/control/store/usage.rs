//! What runs have spent, by day, repository, model and user, and on which pull requests.

use anyhow::Context;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};
use sqlx::any::AnyRow;
use sqlx::{AnyConnection, AssertSqlSafe, Row};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::spending::{Charge, Cost, Spending, Tokens};

use super::{Ledger, Owner, RunNumber, now};

const DAY_MILLISECONDS: i64 = 86_400_000;
/// No real count is near it, and it keeps sums of made-up ones within a column.
const MAX_COUNT: u64 = 1 << 46;
const SUMS: &str = "CAST(SUM(requests) AS BIGINT) AS requests, CAST(SUM(unpriced_requests) AS BIGINT) AS unpriced,
    CAST(SUM(input) AS BIGINT) AS input, CAST(SUM(cache_read) AS BIGINT) AS cache_read,
    CAST(SUM(cache_write) AS BIGINT) AS cache_write, CAST(SUM(output) AS BIGINT) AS output,
    CAST(SUM(cost) AS BIGINT) AS total_cost";

/// It counts from 1970, in UTC.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Day(pub i64);

impl Day {
    pub fn at(time: i64) -> Self {
        Self(time.div_euclid(DAY_MILLISECONDS))
    }

    pub fn start(self) -> i64 {
        self.0.saturating_mul(DAY_MILLISECONDS)
    }
}

/// A calendar month in UTC.
#[derive(Debug, PartialEq)]
pub struct Month {
    pub first_day: Day,
    pub ends_at: i64,
}

impl Month {
    pub fn at(time: i64) -> anyhow::Result<Self> {
        let start = Timestamp::from_millisecond(time)?.to_zoned(TimeZone::UTC).first_of_month()?.start_of_day()?;
        let end = start.checked_add(1.month())?;
        Ok(Self { first_day: Day::at(start.timestamp().as_millisecond()), ends_at: end.timestamp().as_millisecond() })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum UsageBy {
    Day,
    Repository,
    Model,
    User,
}

#[derive(Clone, Copy, PartialEq)]
pub enum PullRequestState {
    Open,
    Merged,
    Closed,
}

impl PullRequestState {
    pub fn word(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Merged => "merged",
            Self::Closed => "closed",
        }
    }
}

pub struct PullRequestUsage {
    pub url: String,
    pub state: PullRequestState,
    /// Of all runs that have worked on it.
    pub spending: Spending,
}

/// What a run's events add to the tables here.
pub enum UsageRow {
    Charge { charge: Charge, repository: String },
    PullRequest { url: String, state: PullRequestState },
}

/// The writer runs this inside its transaction.
pub(super) async fn add(connection: &mut AnyConnection, run: RunNumber, row: &UsageRow) -> sqlx::Result<()> {
    let today = Day::at(now()).0;
    let query = match row {
        UsageRow::Charge { charge, repository } => {
            let query = sqlx::query(
                "INSERT INTO usage (run, day, model, chain, owner, repository, requests, unpriced_requests, input,
                                    cache_read, cache_write, output, cost)
                 SELECT id, $2, $3, chain, COALESCE(owner, ''), $4, 1, $5, $6, $7, $8, $9, $10 FROM runs WHERE number = $1
                 ON CONFLICT (run, day, model) DO UPDATE SET
                     requests = usage.requests + 1,
                     unpriced_requests = usage.unpriced_requests + excluded.unpriced_requests,
                     input = usage.input + excluded.input, cache_read = usage.cache_read + excluded.cache_read,
                     cache_write = usage.cache_write + excluded.cache_write, output = usage.output + excluded.output,
                     cost = usage.cost + excluded.cost",
            );
            let Spending { unpriced_requests, tokens, priced, .. } = Spending::of(charge);
            let counts =
                [unpriced_requests, tokens.input, tokens.cache_read, tokens.cache_write, tokens.output, priced.0];
            let query = query.bind(run.0).bind(today).bind(&charge.model).bind(repository);
            counts.into_iter().fold(query, |query, count| query.bind(count.min(MAX_COUNT) as i64))
        }
        UsageRow::PullRequest { url, state } => {
            let query = sqlx::query(
                "INSERT INTO pull_requests (url, chain, opened_on, state, checked_at)
                 SELECT $2, chain, $3, $4, 0 FROM runs WHERE number = $1
                 ON CONFLICT (url, chain) DO UPDATE SET state = excluded.state WHERE excluded.state <> 'open'",
            );
            query.bind(run.0).bind(url).bind(today).bind(state.word())
        }
    };
    query.execute(connection).await.map(drop)
}

impl Ledger {
    /// Of one owner's runs, or of all.
    pub async fn cost_since(&self, day: Day, owner: Option<&Owner>) -> anyhow::Result<Cost> {
        let query = match owner {
            Some(owner) => sqlx::query_scalar(
                "SELECT CAST(COALESCE(SUM(cost), 0) AS BIGINT) FROM usage WHERE day >= $1 AND owner = $2",
            )
            .bind(day.0)
            .bind(owner.as_str()),
            None => sqlx::query_scalar("SELECT CAST(COALESCE(SUM(cost), 0) AS BIGINT) FROM usage WHERE day >= $1")
                .bind(day.0),
        };
        let cost: i64 = query.fetch_one(&self.readers).await?;
        Ok(Cost(cost.try_into()?))
    }

    /// The latest day or the highest cost comes first. A day is named by its number.
    pub async fn usage_since(&self, day: Day, by: UsageBy, limit: usize) -> anyhow::Result<Vec<(String, Spending)>> {
        let (name, group, order) = match by {
            UsageBy::Day => ("CAST(day AS TEXT)", "day", "day DESC"),
            UsageBy::Repository => ("repository", "repository", "total_cost DESC, name"),
            UsageBy::Model => ("model", "model", "total_cost DESC, name"),
            UsageBy::User => {
                ("COALESCE((SELECT name FROM users WHERE id = owner), '')", "owner", "total_cost DESC, name")
            }
        };
        let sql = format!(
            "SELECT {name} AS name, {SUMS} FROM usage WHERE day >= $1 GROUP BY {group} ORDER BY {order} LIMIT $2"
        );
        let rows =
            sqlx::query(AssertSqlSafe(sql)).bind(day.0).bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        rows.iter().map(|row| Ok((row.try_get("name")?, spending_in(row)?))).collect()
    }

    /// Those that were opened since then, the latest first.
    pub async fn pull_requests_since(&self, day: Day) -> anyhow::Result<Vec<PullRequestUsage>> {
        let sql = format!(
            "SELECT url, COALESCE(MAX(NULLIF(state, 'open')), 'open') AS state, {SUMS}
             FROM pull_requests JOIN usage USING (chain)
             WHERE url IN (SELECT url FROM pull_requests WHERE opened_on >= $1)
             GROUP BY url ORDER BY MAX(chain) DESC"
        );
        let pull_request_in = |row: &AnyRow| {
            let state = match row.try_get("state")? {
                "merged" => PullRequestState::Merged,
                "closed" => PullRequestState::Closed,
                _ => PullRequestState::Open,
            };
            Ok(PullRequestUsage { url: row.try_get("url")?, state, spending: spending_in(row)? })
        };
        sqlx::query(AssertSqlSafe(sql))
            .bind(day.0)
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(pull_request_in)
            .collect()
    }

    /// Each with a chain that has worked on it, the longest unchecked first.
    pub async fn open_pull_requests_checked_before(
        &self,
        time: i64,
        limit: usize,
    ) -> anyhow::Result<Vec<(String, RunId)>> {
        let query = sqlx::query_as(
            "SELECT url, MAX(chain) FROM pull_requests WHERE state = 'open' AND checked_at < $1
             GROUP BY url ORDER BY MIN(checked_at) LIMIT $2",
        );
        let rows: Vec<(String, String)> = query.bind(time).bind(i64::try_from(limit)?).fetch_all(&self.readers).await?;
        rows.into_iter().map(|(url, chain)| Ok((url, chain.parse()?))).collect()
    }

    pub async fn set_pull_request_state(&self, url: &str, state: PullRequestState) -> anyhow::Result<()> {
        let query =
            sqlx::query("UPDATE pull_requests SET state = $2, checked_at = $3 WHERE url = $1 AND state = 'open'");
        self.edit(query.bind(url).bind(state.word()).bind(now())).await.map(drop)
    }
}

fn spending_in(row: &AnyRow) -> anyhow::Result<Spending> {
    let count = |column: &str| u64::try_from(row.try_get::<i64, _>(column)?).context("a sum is below zero");
    Ok(Spending {
        requests: count("requests")?,
        unpriced_requests: count("unpriced")?,
        tokens: Tokens {
            input: count("input")?,
            cache_read: count("cache_read")?,
            cache_write: count("cache_write")?,
            output: count("output")?,
        },
        priced: Cost(count("total_cost")?),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn time(text: &str) -> i64 {
        text.parse::<Timestamp>().unwrap().as_millisecond()
    }

    #[test]
    fn a_month_lasts_from_its_first_day_to_the_next_months_in_utc() {
        let december =
            Month { first_day: Day::at(time("2030-12-01T00:00:00Z")), ends_at: time("2031-01-01T00:00:00Z") };
        assert_eq!(Month::at(time("2030-12-01T00:00:00Z")).unwrap(), december);
        assert_eq!(Month::at(time("2031-01-01T00:59:59+01:00")).unwrap(), december);
        assert_eq!(Month::at(december.ends_at).unwrap().first_day.start(), december.ends_at);
    }
}
