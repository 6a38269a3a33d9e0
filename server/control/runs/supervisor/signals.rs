//! What a supervisor waits on beside its worker: a turn, and an order to stop.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};
use zeroshot_protocol::event::{Failure, Reason};

/// A place in line for one of a semaphore's permits. The place is taken at once, not when a task first gets to wait.
pub enum Ticket {
    Called(OwnedSemaphorePermit),
    Waiting(BoxFuture<'static, OwnedSemaphorePermit>),
}

impl Ticket {
    pub fn take(line: &Arc<Semaphore>) -> Self {
        let acquiring = tokio::task::coop::unconstrained(line.clone().acquire_owned());
        let mut waiting = acquiring.map(|permit| permit.expect("these semaphores are never closed")).boxed();
        (&mut waiting).now_or_never().map_or(Self::Waiting(waiting), Self::Called)
    }

    pub fn is_called(&self) -> bool {
        matches!(self, Self::Called(_))
    }

    pub async fn called(self) -> OwnedSemaphorePermit {
        match self {
            Self::Called(permit) => permit,
            Self::Waiting(waiting) => waiting.await,
        }
    }
}

/// Lets a run set out for each processor, and one more for the time that they wait for the disk. More would end no
/// sooner, and all hold memory.
pub struct Ramp(Arc<Semaphore>);

impl Ramp {
    /// A run that is not prepared by then is waiting for its hooks or the network.
    const LONGEST_TURN: Duration = Duration::from_millis(300);

    pub fn new() -> Self {
        Self(Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from) + 1)))
    }

    pub async fn enter(&self) -> DropGuard {
        let (turn, left) = (Ticket::take(&self.0).called().await, CancellationToken::new());
        tokio::spawn(timeout(Self::LONGEST_TURN, left.clone().cancelled_owned()).map(|_| drop(turn)));
        left.drop_guard()
    }
}

/// Ends a run early: by a user's force-stop, or because the server is stopping.
#[derive(Clone)]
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

    pub async fn forced(&self) -> Failure {
        self.forced.cancelled().await;
        force_stopped()
    }

    /// Returns `delay` after a force-stop, or after its first poll if that is later.
    pub async fn forced_for(&self, delay: Duration) {
        self.forced.cancelled().await;
        tokio::time::sleep(delay).await;
    }

    pub fn token(&self) -> &CancellationToken {
        &self.token
    }

    /// The stop wins a tie, so that a process that it ended is never taken for one that failed.
    pub async fn unless_stopped<T>(&self, work: impl Future<Output = T>) -> Result<T, Failure> {
        tokio::select! {
            biased;
            () = self.token.cancelled() => Err(match self.is_forced() {
                true => force_stopped(),
                false => server_stopped(),
            }),
            outcome = work => Ok(outcome),
        }
    }
}

fn force_stopped() -> Failure {
    Reason::ForceStopped.because("The run was force-stopped")
}

pub fn server_stopped() -> Failure {
    Reason::RuntimeLost.because("The server was stopped while the run was unfinished")
}
