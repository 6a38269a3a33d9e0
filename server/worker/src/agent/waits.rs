//! An execution's waits for its model. Each is handed to control, which says when the agent may try again.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{anyhow, bail};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Level;
use zeroshot_protocol::link::{Job, Report};
use zeroshot_protocol::model_wait::{AgentProgress, Blocked};
use zeroshot_protocol::wait::in_words;

use super::{Mailbox, Shared};
use crate::proxy::{Blocker, Gate};
use crate::sessions::Session;

/// For the CLI to write the conversation that the held request carries.
const SAVE_TIME: Duration = Duration::from_millis(250);
const SHORTEST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_mins(15);
/// For other runs, if the provider names no time. The fault may lie with one request.
const LONGEST_SHARED_BACKOFF: Duration = Duration::from_secs(30);
/// An address that has never answered is more likely mistyped than down.
const WAIT_FOR_UNKNOWN_ADDRESS: Duration = Duration::from_secs(20);

pub struct Waits<'a> {
    pub gate: Arc<Gate>,
    shared: Shared<'a>,
    job: &'a Job,
    mailbox: &'a Mailbox,
    session_paths: &'static [&'static str],
    /// As the execution found it.
    first_session: Session,
    session: RefCell<Session>,
    progress: Cell<AgentProgress>,
    /// When the provider's present outage began.
    outage_began: Cell<Option<Instant>>,
}

impl<'a> Waits<'a> {
    pub fn new(
        shared: Shared<'a>,
        job: &'a Job,
        mailbox: &'a Mailbox,
        gate: Arc<Gate>,
        session: &Session,
        session_paths: &'static [&'static str],
    ) -> Self {
        let progress = job.resumed.unwrap_or(AgentProgress { time_left: job.timeout, ..AgentProgress::default() });
        let outage_began = Instant::now().checked_sub(progress.outage).filter(|_| !progress.outage.is_zero());
        Self {
            gate,
            shared,
            job,
            mailbox,
            session_paths,
            first_session: session.clone(),
            session: RefCell::new(session.clone()),
            progress: Cell::new(progress),
            outage_began: Cell::new(outage_began),
        }
    }

    /// Keeps track of the conversation that a wait would have to store.
    pub fn note_session(&self, session: &Session) {
        self.session.borrow_mut().clone_from(session);
    }

    pub fn note_session_id(&self, id: &str) {
        self.session.borrow_mut().id.get_or_insert_with(|| id.to_owned());
    }

    /// Like [`within`](crate::process::within) for the node's timeout, whose clock stops while the agent is held back.
    pub async fn within_timeout<T>(&self, cancel: &CancellationToken, work: impl Future<Output = T>) -> (T, bool) {
        let mut work = pin!(work);
        while let Some(time_left) = self.progress.get().time_left {
            if time_left.is_zero() && !cancel.is_cancelled() {
                cancel.cancel();
                return (work.await, true);
            }
            let is_held = self.gate.is_held();
            let began = Instant::now();
            let outcome = tokio::select! {
                outcome = &mut work => Some(outcome),
                () = self.gate.until(|state| state.is_held() != is_held) => None,
                () = sleep(time_left), if !is_held && !cancel.is_cancelled() => None,
            };
            let used = if is_held { Duration::ZERO } else { began.elapsed() };
            self.progress.update(|it| AgentProgress { time_left: Some(time_left.saturating_sub(used)), ..it });
            if let Some(outcome) = outcome {
                return (outcome, false);
            }
        }
        (work.await, false)
    }

    /// Reports charges and waits until `work` is done. If no wait can help, it cancels the work and fails.
    pub async fn report_during<T>(
        &self,
        cancel: &CancellationToken,
        work: impl Future<Output = T>,
    ) -> anyhow::Result<T> {
        let done = CancellationToken::new();
        let working = async {
            let _cancel_at_end = done.drop_guard_ref();
            work.await
        };
        let reporting = async { self.report_until(&done, cancel).await.inspect_err(|_| cancel.cancel()) };
        let (outcome, reported) = tokio::join!(working, reporting);
        self.report_charges().await;
        reported.map(|()| outcome)
    }

    /// A wait that control has heard of is seen to its end, so that the execution cannot end while its run is saved.
    async fn report_until(&self, done: &CancellationToken, cancel: &CancellationToken) -> anyhow::Result<()> {
        let mut is_retrying = self.job.resumed.is_some();
        if is_retrying {
            self.gate.open();
            self.store_session().await;
        }
        let mut answers = 0;
        loop {
            let news = self.gate.until(|state| {
                let has_failed = matches!(state.blocker, Some(Blocker::Failure(_)));
                !state.unreported.is_empty() || state.answers > answers || state.is_held() || has_failed
            });
            tokio::select! {
                biased;
                () = done.cancelled() => return Ok(()),
                () = cancel.cancelled() => return Ok(()),
                () = news => {}
            }
            if self.report_charges().await {
                continue;
            }
            if self.gate.answers() > answers {
                answers = self.gate.answers();
                self.outage_began.set(None);
                self.progress.update(|progress| AgentProgress { has_answered: true, ..progress });
                if std::mem::take(&mut is_retrying) {
                    self.shared.run.report(Report::Unblocked { execution: self.job.execution.number }).await;
                }
            } else if let Some(blocker) = self.gate.blocker() {
                let blocked = self.blocked_by(blocker)?;
                cancel.run_until_cancelled(sleep(SAVE_TIME)).await;
                if !done.is_cancelled() && !cancel.is_cancelled() {
                    self.wait_for_control(blocked, cancel).await;
                    is_retrying = true;
                }
            }
        }
    }

    /// Returns whether there were any.
    async fn report_charges(&self) -> bool {
        let charges = self.gate.take_charges();
        let were_any = !charges.is_empty();
        for charge in charges {
            self.shared.run.report(Report::Charged(charge)).await;
        }
        were_any
    }

    fn blocked_by(&self, blocker: Blocker) -> anyhow::Result<Blocked> {
        let (cause, said, is_shared) = match blocker {
            Blocker::Budget => {
                self.outage_began.set(None);
                return Ok(Blocked::Budget);
            }
            Blocker::Failure(cause) => bail!(cause),
            Blocker::Backoff(left) => ("another agent has met a limit with the same key".to_owned(), Some(left), false),
            Blocker::Outage(outage) => (outage.cause, outage.retry_after, outage.is_shared),
        };
        let began = self.outage_began.get().unwrap_or_else(Instant::now);
        self.outage_began.set(Some(began));
        let has_reached = self.progress.get().has_reached || self.gate.has_reached() || said.is_some();
        self.progress.update(|progress| AgentProgress { has_reached, ..progress });

        let longest = self.shared.run.settings.provider_wait;
        let limit = if has_reached { longest } else { longest.min(WAIT_FOR_UNKNOWN_ADDRESS) };
        let retry_in = pause_before_retry(began.elapsed(), said, limit).ok_or_else(|| match said {
            _ if !has_reached => anyhow!("it cannot reach the provider: {cause}"),
            Some(said) if began.elapsed() < limit => anyhow!(
                "the provider asks for a wait of {}, which passes the {} of --provider-wait: {cause}",
                in_words(said),
                in_words(limit)
            ),
            _ => anyhow!("the provider still refuses after {} (--provider-wait): {cause}", in_words(limit)),
        })?;
        let backoff = is_shared.then(|| said.unwrap_or(LONGEST_SHARED_BACKOFF).min(retry_in));
        Ok(Blocked::Provider {
            cause: self.shared.run.redactor.mask(&cause),
            retry_in,
            key: self.gate.key.clone(),
            backoff,
        })
    }

    async fn wait_for_control(&self, blocked: Blocked, cancel: &CancellationToken) {
        self.store_session().await;
        let outage = self.outage_began.get().map_or(Duration::ZERO, |began| began.elapsed());
        self.progress.update(|progress| AgentProgress { round: progress.round + 1, outage, ..progress });
        let progress = self.progress.get();
        self.shared.run.report(Report::Blocked { execution: self.job.execution.number, blocked, progress }).await;
        if cancel.run_until_cancelled(self.mailbox.released(progress.round)).await.is_some() {
            self.gate.open();
        }
    }

    /// It is stored now, since a server that is killed takes its workers' homes with it.
    async fn store_session(&self) {
        if let Err(error) =
            self.shared.sessions.store_for_wait(self.job.instance, self.session(), self.session_paths).await
        {
            self.shared.run.note(Level::Warn, &format!("{error:#}")).await;
        }
    }

    /// The session with which another worker would go on. Until the model has answered, that is given the task again.
    pub fn session(&self) -> Session {
        if self.progress.get().has_answered { self.session.borrow().clone() } else { self.first_session.clone() }
    }

    /// Whether control may suspend the run in the middle of this execution.
    pub fn has_waited(&self) -> bool {
        self.progress.get().round > 0
    }
}

/// `None` once the wait is to be given up. `said` is the pause that the provider asks for.
fn pause_before_retry(waited: Duration, said: Option<Duration>, limit: Duration) -> Option<Duration> {
    let left = limit.checked_sub(waited).filter(|left| !left.is_zero() && said.is_none_or(|said| said <= *left))?;
    // A provider that names a short time again and again is asked less and less often too.
    let backoff = (waited / if said.is_some() { 10 } else { 2 }).clamp(SHORTEST_BACKOFF, LONGEST_BACKOFF);
    Some(backoff.min(left).max(said.unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pause_is_what_the_provider_says_or_grows_and_ends_with_the_limit() {
        let seconds = Duration::from_secs;
        for (waited, said, expected) in [
            (0, None, Some(1)),
            (60, None, Some(30)),
            (7200, None, Some(900)),
            (21_590, None, Some(10)),
            (21_600, None, None),
            (0, Some(0), Some(1)),
            (0, Some(18_000), Some(18_000)),
            (600, Some(5), Some(60)),
            (7200, Some(18_000), None),
        ] {
            let pause = pause_before_retry(seconds(waited), said.map(seconds), seconds(21_600));
            assert_eq!(pause, expected.map(seconds), "after {waited}, told {said:?}");
        }
    }
}
