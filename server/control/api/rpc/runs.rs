//! The methods that report a run's status, and stop it.

use std::time::Duration;

use zeroshot_protocol::client::steering::SteerSummaries;
use zeroshot_protocol::dialect::Dialect;
use zeroshot_protocol::ids::RunId;

use super::message::Error;
use super::session::{RunRef, Session};
use crate::store::StoredRun;

/// After this, `run/force` answers with a run that is still stopping. Over HTTP, the client waits for 30 seconds.
const FORCE_TIMEOUT: Duration = Duration::from_secs(25);

/// What a view of a run is made from.
pub struct RunStatus {
    pub run: StoredRun,
    pub dialect: Dialect,
    /// The chain's last attempt.
    pub last: RunId,
    pub steers: SteerSummaries,
}

pub async fn status(session: &Session, subject: &RunRef) -> Result<RunStatus, Error> {
    let mut run = session.find(subject).await?;
    let dialect = session.dialect();
    let mut steers = SteerSummaries::default();
    if dialect.has_suspension() {
        let history = session.runs.history(run).await?;
        steers = SteerSummaries::of(&history.steers());
        run = history.run;
    }
    if dialect.has_parts() && subject.part.is_none() {
        session.runs.ledger.add_earlier_tokens(&mut run).await?;
    }
    let last = match run.successor {
        Some(_) => session.runs.last_attempt(run.attempt.chain).await?.attempt.id(),
        None => run.attempt.id(),
    };
    Ok(RunStatus { run, dialect, last, steers })
}

pub async fn force(session: &Session, subject: &RunRef) -> Result<RunStatus, Error> {
    let run = session.find(subject).await?;
    session.check_is_current(&run).await?;
    session.runs.force_stop(&session.caller, &run).await?;
    let _ = tokio::time::timeout(FORCE_TIMEOUT, session.runs.finished(run.attempt.id())).await;
    status(session, subject).await
}
