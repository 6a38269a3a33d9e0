//! A stored run as the client of a given dialect sees it.

use zeroshot_protocol::client::{self, Identity, Recovery, RunMetaView, Status};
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
    // A later client resumes a suspended run as it does one that has failed.
    let recoverable = run.is_recoverable() || run.state.is_resumable_hold_for(dialect);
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
        status: Status::new(&run.state, dialect),
        workspace_recovery: (recovery != Recovery::default()).then_some(recovery),
        steers: Default::default(),
    }
}
