//! Who is calling, what they may do, and what they have stored. A direct target uses only callers,
//! connections and project files.

mod caller;
mod connections;
mod credentials;
mod devices;
mod environments;
mod github_apps;
mod hosts;
mod keys;
mod passwords;
mod project_files;
mod provenance;
mod repository_key;
mod shared_credentials;
mod sign_in_limits;
#[cfg(test)]
mod tests;
mod trust;
mod users;
mod vault;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::caller::{Caller, Scope};
pub use self::connections::Connections;
pub use self::credentials::Kind;
use self::devices::Devices;
pub use self::devices::{DEVICE_CODE_LIFETIME, Poll};
pub use self::hosts::{CredentialKind, GITHUB_KEY, HostConnection, HostLogin, keep_declared_credentials};
pub use self::keys::{IssuedKey, issue_key, revoke_key};
pub use self::passwords::{DEVICE_COOKIE_LIFETIME, new_password};
pub use self::project_files::{delete_project_file, store_project_file, stored_project_file};
pub use self::provenance::Provenance;
use self::sign_in_limits::SignInLimits;
pub use self::trust::TrustLevel;
pub use self::users::{UserChange, add_user, change_user, set_user_budget, user_name};
pub use self::vault::{LazyVault, Vault};
use crate::config::TeamOptions;
use crate::storage::{Storage, write_private};
use crate::store::{Ledger, Principal, now};

/// The commands `user` and `key` revoke from another process, so the ledger is polled, but only while a stream is open.
const REVOCATION_POLL_INTERVAL: Duration = Duration::from_millis(200);

pub struct Team {
    pub ledger: Ledger,
    pub organization: String,
    pub devices: Devices,
    pub trust_level: TrustLevel,
    pub vault: Arc<Vault>,
    sign_in_limits: SignInLimits,
    revocations: watch::Sender<i64>,
}

impl Team {
    pub async fn open(
        ledger: Ledger,
        storage: &Storage,
        options: &TeamOptions,
        trust_level: TrustLevel,
    ) -> anyhow::Result<Self> {
        let organization = ledger.organization().await?;
        let may_make_key = organization.is_none() || options.forget_unreadable_connections;
        let vault = Vault::open(storage, options.secret_key_file.as_deref(), may_make_key)?;
        if organization.is_none() {
            connections::take_over_from_direct_target(&ledger, storage, &vault).await?;
        }
        connections::check_secret_key(&ledger, &vault, options.forget_unreadable_connections).await?;
        let organization = match organization {
            Some(id) => id,
            None => ledger.create_organization().await?,
        };
        write_team_marker(storage).await?;
        if ledger.users().await?.is_empty() {
            tracing::warn!("there is no user yet; make one with `zeroshot-target user add NAME --admin`");
        }
        let revocations = watch::Sender::new(0);
        tokio::spawn(poll_revocations(ledger.clone(), revocations.clone()));
        Ok(Self {
            ledger,
            organization,
            devices: Devices::default(),
            trust_level,
            vault: Arc::new(vault),
            sign_in_limits: SignInLimits::default(),
            revocations,
        })
    }

    /// Returns when `principal` has lost its credential or changed its role. The expiry of a derived token does not
    /// count.
    pub fn revoked(&self, principal: Principal) -> impl Future<Output = ()> + use<> {
        let ledger = self.ledger.clone();
        let mut revocations = self.revocations.subscribe();
        async move {
            while let Ok(Some(current)) = ledger.principal(&principal.hash).await
                && current.is_admin == principal.is_admin
            {
                let until_expiry = Duration::from_millis((principal.expires_at - now()).try_into().unwrap_or(0));
                let _ = tokio::time::timeout(until_expiry, revocations.changed()).await;
            }
        }
    }
}

async fn poll_revocations(ledger: Ledger, revocations: watch::Sender<i64>) {
    loop {
        tokio::time::sleep(REVOCATION_POLL_INTERVAL).await;
        if revocations.receiver_count() > 0
            && let Ok(count) = ledger.revocations().await
        {
            revocations.send_if_modified(|last| std::mem::replace(last, count) != count);
        }
    }
}

async fn write_team_marker(storage: &Storage) -> anyhow::Result<()> {
    let marker = storage.team_marker();
    if tokio::fs::try_exists(&marker).await? {
        return Ok(());
    }
    spawn_blocking(move || write_private(&marker, b"").with_context(|| format!("cannot write {}", marker.display())))
        .await?
}

/// Adds to the audit trail, in team mode. The action has already happened, so a failure here is only logged.
pub async fn audit(ledger: &Ledger, caller: &Caller, action: &str, subject: impl ToString) {
    let Some(actor) = caller.actor() else { return };
    let subject = subject.to_string();
    tracing::info!(actor, action, subject, "audit");
    if let Err(error) = ledger.add_audit_entry(&actor, action, &subject).await {
        tracing::error!("cannot add to the audit trail: {error:#}");
    }
}
