//! What a driver asks of the forge while its run waits.

use std::future::ready;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::Context;
use futures_util::FutureExt;
use tokio_util::task::AbortOnDropHandle;
use zeroshot_protocol::event::{Failure, Level};
use zeroshot_protocol::wait::PullWatch;

use super::Driver;
use super::load::cannot_go_on;
use crate::error::ServiceError;
use crate::runs::forges::ForgeAccess;
use crate::runs::machine::{Input, Poll, PollResult};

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

    async fn forge_access(&mut self) -> anyhow::Result<ForgeAccess> {
        let spec = self.try_spec().await?;
        let project = spec.source.project().context("its source is on no forge")?;
        let token = spec.token_for(&project).context("it no longer has a token for its forge")?.to_owned().into();
        Ok(ForgeAccess { project, token })
    }
}
