//! Polls the pull requests of waiting runs, within each token's rate limit.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};
use zeroshot_forge::{Access, Error, PullPoller, PullState, REQUESTS_PER_POLL, STALLED_LIMIT};
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::secrets::Secret;
use zeroshot_protocol::wait::PullWatch;

use super::machine::PollResult;
use super::rate_limit::{Rate, RateLimiter};
use crate::store::now;

/// GitHub allows a token 5,000 requests an hour. These two rates come to at most 4,000, and leave the rest to workers.
const RATE_FOR_NEW_WAITS: Rate = Rate { per_hour: 1500, burst: 1250 };
const RATE_FOR_OLD_WAITS: Rate = Rate { per_hour: 1000, burst: 250 };
/// New waits have a rate of their own, so that a run's CI is not polled behind a thousand pull requests that nobody
/// looks at.
const NEW_WAIT: Duration = Duration::from_secs(30 * 60);
const TIME_TO_RECOMPUTE: Duration = Duration::from_secs(5);
/// A person waits for the answer.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_CLIENTS: usize = 32;
/// With the three seconds that a process gets, this still fits in the ten that Docker gives the server.
const LEAVE_QUEUE_TIMEOUT: Duration = Duration::from_secs(5);
const LEAVE_QUEUE_RETRY: Duration = Duration::from_millis(500);

/// Where a run's pull request is, and what opens it.
#[derive(Clone)]
pub struct ForgeAccess {
    pub project: Project,
    pub token: Secret,
}

impl ForgeAccess {
    /// The same for all requests that count against one limit. A GitHub App's tokens share that of their installation.
    pub fn rate_limit_holder(&self) -> (&str, &str) {
        let token = self.token.expose();
        let account = self.project.repository.split('/').next().unwrap_or_default();
        (&self.project.base, if token.starts_with("ghs_") { account } else { token })
    }
}

pub struct Forges {
    /// The operator's proxy and certificates.
    network: BTreeMap<String, String>,
    /// The keys of the two maps are hashes, so that they hold no token.
    hasher: RandomState,
    limiters: Mutex<HashMap<u64, RateLimiter>>,
    /// Making a client reads the system's certificates, which costs more than a poll.
    clients: Mutex<HashMap<u64, Arc<PullPoller>>>,
}

impl Forges {
    pub fn new(network: BTreeMap<String, String>) -> Self {
        Self { network, hasher: RandomState::new(), limiters: Mutex::default(), clients: Mutex::default() }
    }

    /// Reserves a turn for one poll. Returns its time, unless that is now.
    pub fn reserve_poll(&self, access: &ForgeAccess, waited: Duration) -> Option<i64> {
        let now = now();
        let turn =
            self.with_limiter(access, waited < NEW_WAIT, |limiter| limiter.reserve(REQUESTS_PER_POLL.into(), now));
        (turn > now).then_some(turn)
    }

    pub async fn poll(&self, access: &ForgeAccess, pull: &PullWatch) -> PollResult {
        let polling = async { self.client(access).await?.poll(pull).await };
        match polling.await {
            Ok(Some(awaited)) => PollResult::Waiting(awaited),
            Err(Error::Transient { cause, retry_after, .. }) => {
                if let Some(pause) = retry_after {
                    self.pause(access, pause);
                }
                PollResult::Unavailable { cause: cause.replace(access.token.expose(), "[REDACTED]"), retry_after }
            }
            Ok(None) | Err(Error::Denied(_) | Error::Refused(_)) => PollResult::Changed,
        }
    }

    /// After the base has moved, a forge works out a pull request's state only when it is asked. A run whose polls are
    /// far apart could get "not known yet" every time, so it asks again.
    pub async fn poll_after_long_pause(&self, access: &ForgeAccess, pull: &PullWatch, waited: Duration) -> PollResult {
        match self.poll(access, pull).await {
            PollResult::Waiting(awaited) if awaited.limit == Some(STALLED_LIMIT) => {
                // The second poll does not wait for its turn, but it puts later turns off.
                self.reserve_poll(access, waited);
                sleep(TIME_TO_RECOMPUTE).await;
                self.poll(access, pull).await
            }
            result => result,
        }
    }

    /// How a pull request has ended and where its base is now, or `None` if it is open.
    pub async fn ending_of(
        &self,
        access: &ForgeAccess,
        pull: u64,
        base: &str,
    ) -> Result<Option<(PullState, String)>, Error> {
        let asking = async {
            let client = self.client(access).await?;
            match client.state(pull).await? {
                PullState::Open => Ok::<_, Error>(None),
                state => Ok(Some((state, client.branch_tip(base).await?))),
            }
        };
        let masked = |error: &Error| error.to_string().replace(access.token.expose(), "[REDACTED]");
        match timeout(LOOKUP_TIMEOUT, asking).await {
            Ok(Ok(ending)) => Ok(ending),
            Ok(Err(error @ Error::Denied(_))) => Err(Error::Denied(masked(&error))),
            Ok(Err(error)) => Err(Error::Refused(masked(&error))),
            Err(_) => Err(Error::Refused("the forge did not answer".to_owned())),
        }
    }

    /// Takes the pull request out of a merge queue, trying for a few seconds.
    pub async fn leave_queue(&self, access: &ForgeAccess, pull: &PullWatch) -> anyhow::Result<()> {
        let leaving = async {
            let client = self.client(access).await?;
            loop {
                match client.leave_queue(pull.number).await {
                    Err(Error::Transient { .. }) => sleep(LEAVE_QUEUE_RETRY).await,
                    left => return left,
                }
            }
        };
        match timeout(LEAVE_QUEUE_TIMEOUT, leaving).await {
            Ok(left) => Ok(left?),
            Err(_) => anyhow::bail!("the forge could not be reached"),
        }
    }

    /// A forge that asks for a pause means the token, not one run.
    fn pause(&self, access: &ForgeAccess, pause: Duration) {
        let until = now().saturating_add(i64::try_from(pause.as_millis()).unwrap_or(i64::MAX));
        for is_new_wait in [true, false] {
            self.with_limiter(access, is_new_wait, |limiter| limiter.pause_until(until));
        }
    }

    fn with_limiter<T>(
        &self,
        access: &ForgeAccess,
        is_new_wait: bool,
        use_it: impl FnOnce(&mut RateLimiter) -> T,
    ) -> T {
        let key = self.hasher.hash_one((access.rate_limit_holder(), is_new_wait));
        let rate = if is_new_wait { RATE_FOR_NEW_WAITS } else { RATE_FOR_OLD_WAITS };
        let now = now();
        let mut limiters = lock(&self.limiters);
        limiters.retain(|_, limiter| !limiter.is_rested(now));
        use_it(limiters.entry(key).or_insert_with(|| RateLimiter::new(rate)))
    }

    async fn client(&self, access: &ForgeAccess) -> Result<Arc<PullPoller>, Error> {
        let key = self.hasher.hash_one((&access.project.base, &access.project.repository, access.token.expose()));
        if let Some(client) = lock(&self.clients).get(&key) {
            return Ok(client.clone());
        }
        let project = access.project.clone();
        let access = Access { token: access.token.expose().to_owned(), network: self.network.clone() };
        let connecting = spawn_blocking(move || PullPoller::connect(&project, &access));
        let client = Arc::new(connecting.await.map_err(|error| Error::Refused(error.to_string()))??);
        let mut clients = lock(&self.clients);
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(key, client.clone());
        Ok(client)
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
