//! What others ask of an unfinished run. Only the run's driver writes its history, so a request waits here for it.

use serde::{Deserialize, Serialize};
use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::intervention::Intervention;

use super::{Ledger, RunNumber, to_json};

/// Its JSON is a stored format.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InboxItem {
    Stop,
    Intervention(Intervention),
}

/// What one run's inbox holds.
pub struct InboxSummary {
    pub run: RunId,
    pub has_stop: bool,
    /// The number of its latest intervention, or 0.
    pub interventions: u64,
}

impl Ledger {
    /// Returns false if the run has finished, or has a stop or an intervention of that number already. Items stay until
    /// the run's last commit.
    pub async fn add_to_inbox(&self, run: RunNumber, item: &InboxItem) -> anyhow::Result<bool> {
        let sequence = match item {
            InboxItem::Stop => 0,
            InboxItem::Intervention(intervention) => i64::try_from(intervention.number)?,
        };
        let query = sqlx::query(
            "INSERT INTO inbox (run, sequence, body) SELECT number, $2, $3 FROM runs
             WHERE number = $1 AND finished_at IS NULL ON CONFLICT DO NOTHING",
        );
        self.edit(query.bind(run.0).bind(sequence).bind(to_json(item))).await
    }

    /// The interventions in the run's inbox whose numbers are above `number`, in order.
    pub async fn interventions_after(&self, run: RunNumber, number: u64) -> anyhow::Result<Vec<Intervention>> {
        let query = sqlx::query_scalar("SELECT body FROM inbox WHERE run = $1 AND sequence > $2 ORDER BY sequence");
        let bodies: Vec<String> = query.bind(run.0).bind(i64::try_from(number)?).fetch_all(&self.readers).await?;
        let mut interventions = Vec::new();
        for body in bodies {
            if let InboxItem::Intervention(intervention) = serde_json::from_str(&body)? {
                interventions.push(intervention);
            }
        }
        Ok(interventions)
    }

    /// Every inbox that is not empty.
    pub async fn inboxes(&self) -> anyhow::Result<Vec<InboxSummary>> {
        let query = sqlx::query_as(
            "SELECT id, MIN(sequence), MAX(sequence) FROM inbox JOIN runs ON runs.number = inbox.run GROUP BY id",
        );
        let rows: Vec<(String, i64, i64)> = query.fetch_all(&self.readers).await?;
        let summary = |(id, first, last): (String, i64, i64)| {
            Ok(InboxSummary { run: id.parse()?, has_stop: first == 0, interventions: last.try_into()? })
        };
        rows.into_iter().map(summary).collect()
    }
}
