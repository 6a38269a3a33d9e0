//! Reads for the official viewer. Each takes only the rows of one page, through an index.

use std::collections::HashMap;

use zeroshot_protocol::event::Event;
use zeroshot_protocol::history::{MAX_PAGE_BYTES, MAX_PAGE_EVENTS, NodeInstance};
use zeroshot_protocol::ids::{Cursor, RunId};

use super::events::parse;
use super::{Ledger, RunNumber, StoredEvent, StoredRun, runs_where};

impl Ledger {
    /// The runs whose IDs are below `bound`, highest first.
    pub async fn runs_below(&self, bound: Option<RunId>, count: usize) -> anyhow::Result<Vec<StoredRun>> {
        const ABOVE_EVERY_ID: &str = "g";
        let bound = bound.map_or(ABOVE_EVERY_ID.to_owned(), String::from);
        self.list(runs_where!("id < $1", "id DESC LIMIT $2").bind(bound).bind(i64::try_from(count)?)).await
    }

    /// Enough events to fill a page that starts after `after`, and none that is newer than `run`.
    pub async fn events_for_page(&self, run: &StoredRun, after: Cursor) -> anyhow::Result<Vec<StoredEvent>> {
        let number = run.number.0;
        let after = i64::try_from(after.0)?;
        // Sizes come first, because a row may hold megabytes, or thousands of lines.
        let sizes = sqlx::query_as::<_, (i64, i64)>(
            "SELECT last_cursor, octet_length(body) FROM events \
             WHERE run = $1 AND last_cursor > $2 AND last_cursor <= $3 ORDER BY last_cursor LIMIT $4",
        );
        let sizes = sizes.bind(number).bind(after).bind(i64::try_from(run.head.0)?).bind(MAX_PAGE_EVENTS as i64);
        let mut last = after;
        let mut bytes = 0;
        for (cursor, size) in sizes.fetch_all(&self.readers).await? {
            last = cursor;
            bytes += size;
            if last - after >= MAX_PAGE_EVENTS as i64 || bytes >= MAX_PAGE_BYTES as i64 {
                break;
            }
        }

        let rows = sqlx::query_as::<_, (i64, i64, String)>(
            "SELECT last_cursor, recorded_at, body FROM events \
             WHERE run = $1 AND last_cursor > $2 AND last_cursor <= $3 ORDER BY last_cursor",
        );
        parse(rows.bind(number).bind(after).bind(last).fetch_all(&self.readers).await?).await
    }

    /// The node instance of each execution that ends among `events`.
    pub async fn instances_ending_in(
        &self,
        run: RunNumber,
        events: &[StoredEvent],
    ) -> anyhow::Result<HashMap<u64, NodeInstance>> {
        let mut instances = HashMap::new();
        for stored in events {
            let (Event::ExecutionEnded { execution, .. }
            | Event::ExecutionVoided { execution, .. }
            | Event::ExecutionInterrupted { execution }) = stored.event
            else {
                continue;
            };
            // An execution's first event is its start. The input in it can be large, and stays in the database.
            let query = sqlx::query_as::<_, (Option<String>, Option<i64>)>(
                "SELECT body ->> '$.execution_started.node', CAST(body ->> '$.execution_started.instance' AS BIGINT) \
                 FROM events WHERE run = $1 AND execution = $2 ORDER BY last_cursor LIMIT 1",
            );
            let start = query.bind(run.0).bind(i64::try_from(execution)?).fetch_optional(&self.readers).await?;
            if let Some((Some(node), Some(number))) = start {
                instances.insert(execution, NodeInstance { node, number: number.try_into()? });
            }
        }
        Ok(instances)
    }
}
