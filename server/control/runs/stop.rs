//! Tells a run to stop: by a user's force-stop, or because the server is stopping.

use std::time::Duration;

use tokio_util::sync::CancellationToken;
use zeroshot_protocol::event::Reason;

use super::machine::Interruption;

pub struct Stop {
    token: CancellationToken,
    forced: CancellationToken,
}

impl Stop {
    pub fn new(shutdown: &CancellationToken) -> Self {
        Self { token: shutdown.child_token(), forced: CancellationToken::new() }
    }

    pub fn force(&self) {
        self.forced.cancel();
        self.token.cancel();
    }

    pub fn is_forced(&self) -> bool {
        self.forced.is_cancelled()
    }

    /// Returns `delay` after a force-stop, or after its first poll if that is later.
    pub async fn forced_for(&self, delay: Duration) {
        self.forced.cancelled().await;
        tokio::time::sleep(delay).await;
    }

    /// Cancelled by either kind of stop.
    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    pub fn check(&self) -> Result<(), Interruption> {
        if self.token.is_cancelled() { Err(self.interruption()) } else { Ok(()) }
    }

    /// The stop wins a tie, so that a process that it has ended is never taken for a process that failed.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Interruption> {
        tokio::select! {
            biased;
            () = self.token.cancelled() => Err(self.interruption()),
            outcome = work => Ok(outcome),
        }
    }

    fn interruption(&self) -> Interruption {
        if self.is_forced() {
            Reason::ForceStopped.because("The run was force-stopped").into()
        } else {
            Interruption::ServerStopping
        }
    }
}
