//! What the executions of one worker share: their allowance, and their connections to providers.

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use reqwest::{Client, redirect};
use tokio::sync::Semaphore;
use url::Url;
use uuid::Uuid;
use zeroshot_agents::Variables;
use zeroshot_forge::client;
use zeroshot_protocol::link::Settings;
use zeroshot_protocol::model_wait::Allowance;
use zeroshot_protocol::prices::Prices;
use zeroshot_protocol::spending::Cost;

use super::in_either_case;

/// A request is kept until it has been answered, so that it can be sent again.
const MAX_KEPT_BYTES: usize = 128 << 20;
const MAX_REDIRECTS: usize = 5;
/// Longer than any CLI waits by itself.
const SILENCE_TIMEOUT: Duration = Duration::from_mins(15);
/// Gateways close idle connections soon, and a request that meets such a close would pass for an outage.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Models {
    /// Every token begins with it, so that the log can mask tokens that do not exist yet.
    pub token_prefix: String,
    pub prices: Prices,
    /// A permit is a byte of a request.
    pub(super) request_memory: Arc<Semaphore>,
    operators_network: Variables,
    /// By their settings, and whether they are for HTTPS.
    clients: tokio::sync::Mutex<BTreeMap<(Variables, bool), Client>>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    spent: Cost,
    ceiling: Option<Cost>,
    /// When each ends.
    backoffs: BTreeMap<String, Instant>,
    /// The keys whose providers have answered, if only with an error.
    reached: HashSet<String>,
}

impl Models {
    pub fn new(settings: &Settings) -> Self {
        Self {
            token_prefix: format!("zs-{}", Uuid::new_v4().simple()),
            prices: settings.prices.clone(),
            request_memory: Arc::new(Semaphore::new(MAX_KEPT_BYTES)),
            operators_network: settings.network.clone(),
            clients: Default::default(),
            state: Mutex::default(),
        }
    }

    pub fn allow(&self, allowance: Allowance) {
        let mut state = self.state();
        // Control lacks the charges that are on their way to it.
        state.spent = state.spent.max(allowance.spent);
        state.ceiling = allowance.ceiling;
        let ends =
            allowance.backoffs.into_iter().filter_map(|(key, left)| Some((key, Instant::now().checked_add(left)?)));
        state.backoffs = ends.collect();
    }

    pub fn has_budget(&self) -> bool {
        self.state().ceiling.is_some()
    }

    pub(super) fn spend(&self, cost: Cost) {
        let mut state = self.state();
        state.spent = state.spent.plus(cost);
    }

    pub(super) fn is_budget_spent(&self) -> bool {
        let state = self.state();
        state.ceiling.is_some_and(|ceiling| state.spent >= ceiling)
    }

    /// How much longer no request is to be sent with this key.
    pub(super) fn backoff_for(&self, key: &str) -> Option<Duration> {
        self.state().backoffs.get(key)?.checked_duration_since(Instant::now())
    }

    pub(super) fn note_reached(&self, key: &str) {
        self.state().reached.insert(key.to_owned());
    }

    pub(super) fn has_reached(&self, key: &str) -> bool {
        self.state().reached.contains(key)
    }

    /// A run may choose its own outbound proxy only for HTTPS, where that cannot read the key. It never chooses the
    /// trusted certificates.
    pub(super) fn network_for(&self, provider: &Url, variables: &Variables) -> Variables {
        let mut network = self.operators_network.clone();
        let open_to_runs: &[&str] =
            if provider.scheme() == "https" { &["https_proxy", "all_proxy", "no_proxy"] } else { &["no_proxy"] };
        for name in open_to_runs {
            network.remove(*name);
            network.extend(in_either_case(variables, name).map(|value| ((*name).to_owned(), value.to_owned())));
        }
        network
    }

    /// It is made on first use, since reading the trusted certificates takes milliseconds.
    pub(super) async fn client(&self, provider: &Url, network: &Variables) -> anyhow::Result<Client> {
        let settings = (network.clone(), provider.scheme() == "https");
        let mut clients = self.clients.lock().await;
        if let Some(client) = clients.get(&settings) {
            return Ok(client.clone());
        }
        let (network, is_https) = settings.clone();
        let building = tokio::task::spawn_blocking(move || {
            let builder = if is_https { client::for_https(&network)? } else { client::for_plain_http(&network)? };
            anyhow::Ok(
                builder
                    .redirect(redirect::Policy::custom(within_origin))
                    .read_timeout(SILENCE_TIMEOUT)
                    .pool_idle_timeout(IDLE_TIMEOUT)
                    .build()?,
            )
        });
        let client = building.await??;
        clients.insert(settings, client.clone());
        Ok(client)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The key goes to one origin only.
fn within_origin(attempt: redirect::Attempt) -> redirect::Action {
    let is_same_origin = attempt.previous().iter().all(|url| url.origin() == attempt.url().origin());
    if is_same_origin && attempt.previous().len() <= MAX_REDIRECTS { attempt.follow() } else { attempt.stop() }
}
