//! A stored connection with a GitHub App's ID and private key stands for one with `GH_TOKEN`. The key stays in control.

use std::collections::{BTreeMap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use zeroshot_forge::{Error, GitHubApp, InstallationToken};
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::secrets::Secret;

use crate::error::ServiceError;
use crate::locks::Locks;

pub const ID_FIELD: &str = "GITHUB_APP_ID";
pub const KEY_FIELD: &str = "GITHUB_APP_PRIVATE_KEY";

/// A token with less time left is replaced, so that whoever gets one can use it for about that long.
const MIN_TIME_LEFT: Duration = Duration::from_secs(45 * 60);
/// A person may be waiting for the answer.
const MINT_TIMEOUT: Duration = Duration::from_secs(15);

/// What a connection has of an app.
#[derive(Clone, Hash)]
pub struct AppLogin {
    id: String,
    private_key: String,
}

impl AppLogin {
    pub fn of(fields: &BTreeMap<String, Secret>) -> Option<Self> {
        let field = |name: &str| fields.get(name).map(|value| value.expose().to_owned());
        Some(Self { id: field(ID_FIELD)?, private_key: field(KEY_FIELD)? })
    }

    pub fn check(&self) -> Result<(), ServiceError> {
        let app = GitHubApp::new(&self.id, &self.private_key);
        app.map(drop).map_err(|error| ServiceError::invalid(format!("{KEY_FIELD}: {error}")))
    }
}

/// Whether a token that expires then should be replaced before it is handed on.
pub fn is_due_for_renewal(expires_at: SystemTime) -> bool {
    expires_at < SystemTime::now() + MIN_TIME_LEFT
}

pub struct AppTokens {
    /// The operator's proxy and certificates.
    network: BTreeMap<String, String>,
    /// The keys are hashes of a login and a repository, so that they hold no private key.
    hasher: RandomState,
    minted: Mutex<HashMap<u64, InstallationToken>>,
    /// Runs that need a token at the same moment share one.
    locks: Locks<u64>,
}

impl AppTokens {
    pub fn new(network: BTreeMap<String, String>) -> Self {
        Self { network, hasher: RandomState::new(), minted: Mutex::default(), locks: Locks::new() }
    }

    /// A token for that one repository. `None` if the app is not installed there.
    pub async fn token_for(
        &self,
        login: &AppLogin,
        project: &Project,
    ) -> Result<Option<InstallationToken>, ServiceError> {
        let key = self.hasher.hash_one((login, &project.base, project.repository.to_lowercase()));
        let minting = async {
            let _lock = self.locks.lock(key).await;
            if let Some(token) = self.fresh_tokens().get(&key) {
                return Ok(Some(token.clone()));
            }
            let token = self.mint(login.clone(), project.clone()).await?;
            self.fresh_tokens().extend(token.clone().map(|token| (key, token)));
            Ok(token)
        };
        timeout(MINT_TIMEOUT, minting).await.context("GitHub has not answered its app")?
    }

    async fn mint(&self, login: AppLogin, project: Project) -> Result<Option<InstallationToken>, ServiceError> {
        let network = self.network.clone();
        let signing_in =
            spawn_blocking(move || GitHubApp::new(&login.id, &login.private_key)?.sign_in(&project, &network));
        let session = signing_in.await.context("cannot sign in as the GitHub App")?;
        let minted = async { session?.mint_token().await }.await;
        minted.map_err(|error| {
            let message = format!("the GitHub App gets no token: {error}");
            match error {
                Error::Transient { .. } => ServiceError::Unavailable(anyhow!(message)),
                Error::Denied(_) | Error::Refused(_) => ServiceError::NoConnection(message),
            }
        })
    }

    fn fresh_tokens(&self) -> MutexGuard<'_, HashMap<u64, InstallationToken>> {
        let mut minted = self.minted.lock().unwrap_or_else(PoisonError::into_inner);
        minted.retain(|_, token| !is_due_for_renewal(token.expires_at));
        minted
    }
}
