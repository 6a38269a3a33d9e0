//! What a driver asks of the forge while its run waits.

use std::sync::atomic::Ordering::Relaxed;

use tokio_util::task::AbortOnDropHandle;
use zeroshot_protocol::event::{Failure, Level, Reason};
use zeroshot_protocol::wait::PullWatch;

use super::Driver;
use crate::runs::forges::ForgeAccess;
use crate::runs::machine::{Input, Poll, PollResult};

impl Driver {
    /// The poll is a task of its own, so that it goes on while the driver does something else.
    pub(super) async fn start_poll(&mut self, poll: Poll) -> Result<(), Failure> {
        let Poll { execution, pull, waited } = poll;
        let access = self.forge_access().await?;
        let services = self.services.clone();
        let postponed_until =
            if self.handle.has_poll_turn.load(Relaxed) { None } else { services.forges.reserve_poll(&access, waited) };
        self.handle.has_poll_turn.store(postponed_until.is_some(), Relaxed);
        let polling = async move {
            let result = match postponed_until {
                Some(until) => PollResult::Postponed { until },
                None => services.forges.poll(&access, &pull).await,
            };
            Input::Polled { execution, result }
        };
        self.poll = Some(AbortOnDropHandle::new(tokio::spawn(polling)));
        Ok(())
    }

    /// A pull request that is left in a queue could still merge, after its run has failed or been stopped.
    pub(super) async fn leave_merge_queue(&mut self, pull: &PullWatch) {
        if !pull.may_be_queued {
            return;
        }
        let left = match self.forge_access().await {
            Ok(access) => self.services.forges.leave_queue(&access, pull).await.map_err(|error| format!("{error:#}")),
            Err(failure) => Err(failure.cause),
        };
        if let Err(problem) = left {
            self.log(Level::Error, format!("{} may still be in the merge queue, and merge: {problem}", pull.url));
        }
    }

    async fn forge_access(&mut self) -> Result<ForgeAccess, Failure> {
        let spec = self.spec().await?;
        let access = spec.source.project().and_then(|project| {
            let token = spec.token_for(&project)?.to_owned().into();
            Some(ForgeAccess { project, token })
        });
        access.ok_or_else(|| Reason::RuntimeLost.because("The run no longer has a token for its forge"))
    }
}
