//! What a driver asks of the forge while its run waits, and the token for that.

use std::future::ready;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use tokio_util::task::AbortOnDropHandle;
use zeroshot_protocol::event::{Failure, Level};
use zeroshot_protocol::link::Command;
use zeroshot_protocol::wait::PullWatch;

use super::Driver;
use super::load::{Loaded, cannot_go_on};
use crate::error::ServiceError;
use crate::runs::forges::ForgeAccess;
use crate::runs::machine::{Input, Poll, PollResult};

const RENEWAL_TRIES: u32 = 10;
const RENEWAL_PAUSE: Duration = Duration::from_secs(5);

impl Driver {
    /// The poll is a task of its own, so that it goes on while the driver does something else.
    pub(super) async fn start_poll(&mut self, poll: Poll) -> Result<(), Failure> {
        let Poll { execution, pull, waited } = poll;
        let polling = match self.forge_access().await {
            Ok(access) => self.poll_in_turn(access, pull, waited).boxed(),
            // An admin can put a stored connection back, so the run goes on waiting.
            Err(error) if error.is::<ServiceError>() => {
                ready(PollResult::Unavailable { cause: format!("{error:#}"), retry_after: None }).boxed()
            }
            Err(error) => return Err(cannot_go_on(error)),
        };
        let polling = polling.map(move |result| Input::Polled { execution, result });
        self.poll = Some(AbortOnDropHandle::new(tokio::spawn(polling)));
        Ok(())
    }

    /// Polls now if the rate limit allows it, or else reserves a later turn.
    fn poll_in_turn(
        &self,
        access: ForgeAccess,
        pull: Box<PullWatch>,
        waited: Duration,
    ) -> impl Future<Output = PollResult> + use<> {
        let services = self.services.clone();
        let was_postponed = self.handle.has_poll_reservation.load(Relaxed);
        let postponed_until = if was_postponed { None } else { services.forges.reserve_poll(&access, waited) };
        self.handle.has_poll_reservation.store(postponed_until.is_some(), Relaxed);
        async move {
            match postponed_until {
                Some(until) => PollResult::Postponed { until },
                None if was_postponed => services.forges.poll_after_long_pause(&access, &pull, waited).await,
                None => services.forges.poll(&access, &pull).await,
            }
        }
    }

    /// A pull request that is left in a queue could still merge, after its run has failed or been stopped.
    pub(super) async fn leave_merge_queue(&mut self, pull: &PullWatch) {
        if !pull.may_be_queued {
            return;
        }
        let leaving = async {
            let access = self.forge_access().await?;
            self.services.forges.leave_queue(&access, pull).await
        };
        if let Err(error) = leaving.await {
            self.log(Level::Error, format!("{} may still be in the merge queue, and merge: {error:#}", pull.url));
        }
    }

    /// For a delivery that is about to begin, since the token with which its worker started may have expired.
    pub(super) async fn renewed_token(&mut self) -> Option<Command> {
        let mut tries = 1;
        while self.loaded.as_ref().is_some_and(Loaded::may_have_expiring_token) {
            match self.forge_access().await {
                Ok(access) => {
                    return self.loaded.as_ref()?.may_have_expiring_token().then_some(Command::UseToken(access.token));
                }
                Err(error) if is_unavailable(&error) && tries < RENEWAL_TRIES => {
                    self.log_and_commit(Level::Warn, format!("Trying again to renew the token: {error:#}")).await;
                    self.handle.stop.token().run_until_cancelled(tokio::time::sleep(RENEWAL_PAUSE)).await?;
                    tries += 1;
                }
                Err(error) => {
                    self.log(Level::Debug, format!("The delivery keeps its worker's token: {error:#}"));
                    break;
                }
            }
        }
        None
    }

    async fn forge_access(&mut self) -> anyhow::Result<ForgeAccess> {
        let spec = self.try_spec().await?;
        let project = spec.source.project().context("its source is on no forge")?;
        let token = spec.token_for(&project).context("it no longer has a token for its forge")?.to_owned().into();
        Ok(ForgeAccess { project, token })
    }
}

fn is_unavailable(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(ServiceError::Unavailable(_)))
}
