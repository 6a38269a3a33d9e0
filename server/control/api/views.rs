//! A stored run as the client of a given dialect sees it.

use serde_json::{Value, json};
use zeroshot_protocol::client::{self, Identity, Recovery, RunMetaView};
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::ids::RunId;

use crate::store::{Attempt, StoredRun};

pub fn identity(attempt: &Attempt, dialect: Dialect) -> Identity {
    Identity::new(dialect, attempt.chain, attempt.id())
}

pub fn meta(attempt: &Attempt, dialect: Dialect) -> RunMetaView<'_> {
    RunMetaView::new(dialect, attempt.chain, &attempt.meta)
}

/// In a dialect with parts, a list has only the last attempt of each chain.
pub fn is_listed(run: &StoredRun, dialect: Dialect) -> bool {
    !dialect.has_parts() || run.successor.is_none()
}

/// `last` is the chain's last attempt.
pub fn run(run: &StoredRun, dialect: Dialect, last: RunId) -> client::Run<'_> {
    let recoverable = run.is_recoverable();
    let recovery = Recovery {
        recoverable,
        connection_requirements: recoverable.then_some(&run.attempt.connections),
        successor_run_id: run.successor,
        resumed_from: run.attempt.resumed_from,
    };
    client::Run {
        label: meta(&run.attempt, dialect),
        current_part_id: dialect.has_parts().then_some(last),
        at_cursor: identity(&run.attempt, dialect).part_cursor(run.head),
        status: (&run.state).into(),
        workspace_recovery: (recovery != Recovery::default()).then_some(recovery),
    }
}

/// For a hosted target's HTTP routes, whose responses must be short.
pub fn abridged_run(mut stored: StoredRun, dialect: Dialect, last: RunId, status_bytes: usize) -> Value {
    stored.state = stored.state.abridged(status_bytes);
    json!(run(&stored, dialect, last))
}
