//! The triggers' clients, and their share of each token's rate limit.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use zeroshot_forge::{Access, EventFeed};
use zeroshot_protocol::forge::ForgeKind;

use crate::runs::{ForgeAccess, Rate, RateLimiter};
use crate::store::now;

/// GitHub allows a token 5,000 requests an hour, of which waiting runs may take 4,000. An answer of "not modified" is free.
const RATE_ON_GITHUB: Rate = Rate { per_hour: 500, burst: 250 };
/// The others count by the minute if at all, and allow more. Gitea answers every request in full.
const RATE_ELSEWHERE: Rate = Rate { per_hour: 7200, burst: 1000 };
/// A token that is renewed leaves its client behind.
const MAX_CLIENTS: usize = 256;

pub struct Feeds {
    network: BTreeMap<String, String>,
    /// The keys of the two maps are hashes, so that they hold no token.
    hasher: RandomState,
    clients: Mutex<HashMap<u64, Arc<EventFeed>>>,
    limiters: Mutex<HashMap<u64, RateLimiter>>,
}

impl Feeds {
    pub fn new(network: BTreeMap<String, String>) -> Self {
        Self { network, hasher: RandomState::new(), clients: Mutex::default(), limiters: Mutex::default() }
    }

    pub async fn open(&self, access: &ForgeAccess) -> anyhow::Result<Arc<EventFeed>> {
        let key = self.hasher.hash_one((&access.project.base, &access.project.repository, access.token.expose()));
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&key) {
            return Ok(client.clone());
        }
        let project = access.project.clone();
        let access = Access { token: access.token.expose().to_owned(), network: self.network.clone() };
        let client = Arc::new(spawn_blocking(move || EventFeed::connect(&project, &access)).await??);
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        clients.insert(key, client.clone());
        Ok(client)
    }

    pub async fn may_poll(&self, access: &ForgeAccess) -> bool {
        self.with_limiter(access, |limiter, now| limiter.reserve(0, now) <= now).await
    }

    /// What a poll costs is known only afterwards, so it puts off the next ones. `pause` is what the forge has asked for.
    pub async fn charge(&self, access: &ForgeAccess, requests: u32, pause: Option<Duration>) {
        self.with_limiter(access, |limiter, now| {
            limiter.reserve(requests.into(), now);
            if let Some(pause) = pause {
                limiter.pause_until(now.saturating_add(i64::try_from(pause.as_millis()).unwrap_or(i64::MAX)));
            }
        })
        .await;
    }

    async fn with_limiter<T>(&self, access: &ForgeAccess, use_it: impl FnOnce(&mut RateLimiter, i64) -> T) -> T {
        let key = self.hasher.hash_one(access.rate_limit_holder());
        let rate = if access.project.kind == ForgeKind::GitHub { RATE_ON_GITHUB } else { RATE_ELSEWHERE };
        let mut limiters = self.limiters.lock().await;
        let now = now();
        limiters.retain(|_, limiter| !limiter.is_rested(now));
        use_it(limiters.entry(key).or_insert_with(|| RateLimiter::new(rate)), now)
    }
}
