//! Team mode: who is calling, what they may do, and what they have stored.

mod caller;
mod connections;
mod credentials;
mod devices;
mod environments;
mod forge_credentials;
mod keys;
mod passwords;
mod sign_in_limits;
#[cfg(test)]
mod tests;
mod trust;
mod users;
mod vault;

use std::time::Duration;

use anyhow::Context;
use tokio::sync::watch;
use tokio::task::spawn_blocking;

pub use self::caller::{Caller, Scope};
pub use self::connections::Provenance;
pub use self::credentials::Kind;
use self::devices::Devices;
pub use self::devices::{DEVICE_LIFE, Poll};
pub use self::keys::{IssuedKey, issue_key, revoke_key};
pub use self::passwords::{DEVICE_COOKIE_LIFE, new_password};
use self::sign_in_limits::SignInLimits;
pub use self::trust::TrustLevel;
pub use self::users::{UserChange, add_user, change_user, user_name};
use self::vault::Vault;
use crate::config::TeamOptions;
use crate::storage::{Storage, write_private};
use crate::store::{Ledger, Principal, now};

/// Another process can take a right too, so the ledger is asked, but only while some stream is open.
const REVOCATION_CHECK: Duration = Duration::from_millis(200);

pub struct Team {
    pub ledger: Ledger,
    pub organization: String,
    pub devices: Devices,
    reach: TrustLevel,
    vault: Vault,
    sign_in_limits: SignInLimits,
    revocations: watch::Sender<i64>,
}

impl Team {
    pub async fn open(
        ledger: Ledger,
        storage: &Storage,
        options: &TeamOptions,
        reach: TrustLevel,
    ) -> anyhow::Result<Self> {
        let organization = ledger.organization().await?;
        let may_make_key = organization.is_none() || options.forget_unreadable_connections;
        let vault = Vault::open(storage, options.secret_key_file.as_deref(), may_make_key)?;
        connections::check_sealing(&ledger, &vault, options.forget_unreadable_connections).await?;
        let organization = match organization {
            Some(id) => id,
            None => ledger.found_organization().await?,
        };
        mark_as_a_teams(storage).await?;
        if ledger.users().await?.is_empty() {
            tracing::warn!("there is no user yet; make one with `zeroshot-target user add NAME --admin`");
        }
        let revocations = watch::Sender::new(0);
        let (counting, counted) = (ledger.clone(), revocations.clone());
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(REVOCATION_CHECK).await;
                if counted.receiver_count() > 0
                    && let Ok(count) = counting.revocations().await
                {
                    counted.send_if_modified(|last| std::mem::replace(last, count) != count);
                }
            }
        });
        Ok(Self {
            ledger,
            organization,
            devices: Devices::default(),
            reach,
            vault,
            sign_in_limits: SignInLimits::default(),
            revocations,
        })
    }

    /// Returns when `principal` has lost its credential or changed its role. A token that merely runs out ends nothing.
    pub fn dismissal(&self, principal: Principal) -> impl Future<Output = ()> + use<> {
        let (ledger, mut revocations) = (self.ledger.clone(), self.revocations.subscribe());
        async move {
            while ledger
                .principal(&principal.hash)
                .await
                .is_ok_and(|now| now.is_some_and(|now| now.is_admin == principal.is_admin))
            {
                let left = Duration::from_millis((principal.expires_at - now()).try_into().unwrap_or(0));
                let _ = tokio::time::timeout(left, revocations.changed()).await;
            }
        }
    }
}

async fn mark_as_a_teams(storage: &Storage) -> anyhow::Result<()> {
    let marker = storage.team_marker();
    if tokio::fs::try_exists(&marker).await? {
        return Ok(());
    }
    spawn_blocking(move || write_private(&marker, b"").with_context(|| format!("cannot write {}", marker.display())))
        .await?
}

/// Adds to the audit trail, in team mode. What was done stays done, so a full disk leaves it to the server's log.
pub async fn audit(ledger: &Ledger, caller: &Caller, action: &str, subject: impl ToString) {
    let (Some(actor), subject) = (caller.actor(), subject.to_string()) else { return };
    tracing::info!(actor, action, subject, "audit");
    if let Err(error) = ledger.record_deed(&actor, action, &subject).await {
        tracing::error!("cannot add to the audit trail: {error:#}");
    }
}
