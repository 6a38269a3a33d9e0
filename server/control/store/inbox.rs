//! What others ask of an unfinished run. Only the run's driver writes its history, so a request waits here for it.

use serde::{Deserialize, Serialize};
use zeroshot_protocol::ids::RunId;

use super::{Ledger, RunNumber, to_json};

/// Its JSON is a stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InboxItem {
    Stop,
}

impl Ledger {
    /// Does nothing if the run has finished, or has the same item already. A run's last commit empties its inbox.
    pub async fn add_to_inbox(&self, run: RunNumber, item: &InboxItem) -> anyhow::Result<()> {
        let query = sqlx::query(
            "INSERT INTO inbox (run, body) SELECT number, $2 FROM runs
             WHERE number = $1 AND finished_at IS NULL AND NOT EXISTS (SELECT 1 FROM inbox WHERE run = $1 AND body = $2)",
        );
        self.edit(query.bind(run.0).bind(to_json(item))).await?;
        Ok(())
    }

    /// The items of all runs, oldest first.
    pub async fn inbox_items(&self) -> anyhow::Result<Vec<(RunId, InboxItem)>> {
        let query =
            sqlx::query_as("SELECT id, body FROM inbox JOIN runs ON runs.number = inbox.run ORDER BY inbox.number");
        let rows: Vec<(String, String)> = query.fetch_all(&self.readers).await?;
        rows.into_iter().map(|(id, body)| Ok((id.parse()?, serde_json::from_str(&body)?))).collect()
    }
}
