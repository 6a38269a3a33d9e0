//! API keys, and the delegations that hold them.

use std::time::Duration;

use super::credentials::{Kind, NewToken};
use super::{Caller, Scope, Team, audit};
use crate::error::ServiceError;
use crate::store::{Delegation, Key, Ledger, NewCredential, Owner};

const MAX_NAME_CHARACTERS: usize = 100;

pub struct IssuedKey {
    pub delegation: String,
    pub id: String,
    /// Only its hash is stored, so it cannot be shown again.
    pub secret: String,
}

/// Makes a delegation with its first key.
pub async fn issue_key(
    ledger: &Ledger,
    caller: &Caller,
    owner: &Owner,
    name: &str,
    days: u64,
) -> Result<IssuedKey, ServiceError> {
    let name = validate(name, days)?;
    let delegation = ledger.add_delegation(owner, name).await?;
    add_key(ledger, caller, owner, delegation, name, days).await
}

async fn add_key(
    ledger: &Ledger,
    caller: &Caller,
    owner: &Owner,
    delegation: String,
    name: &str,
    days: u64,
) -> Result<IssuedKey, ServiceError> {
    let name = validate(name, days)?;
    let secret = NewToken::new(Kind::Key);
    let record = secret.record(owner, name, Duration::from_secs(days * 24 * 60 * 60));
    let subject = format!("{name} ({}, {}…)", owner.scope(), record.prefix);
    let id = ledger.add_credential(NewCredential { delegation: Some(&delegation), ..record }).await?;
    audit(ledger, caller, "made the key", subject).await;
    Ok(IssuedKey { delegation, id, secret: secret.0 })
}

pub async fn revoke_key(ledger: &Ledger, caller: &Caller, key: &Key) -> anyhow::Result<()> {
    if ledger.revoke(&key.id).await? {
        audit(ledger, caller, "revoked the key", format!("{} ({}…)", key.name, key.prefix)).await;
    }
    Ok(())
}

/// Returns the trimmed name.
fn validate(name: &str, days: u64) -> Result<&str, ServiceError> {
    let name = name.trim();
    if !(1..=MAX_NAME_CHARACTERS).contains(&name.chars().count()) || name.contains(char::is_control) {
        return Err(ServiceError::invalid(format!(
            "a key's name has 1 to {MAX_NAME_CHARACTERS} characters, on one line"
        )));
    }
    if !(1..=365).contains(&days) {
        return Err(ServiceError::invalid("a key lasts 1 to 365 days"));
    }
    Ok(name)
}

impl Team {
    pub fn key_owner(&self, caller: &Caller, scope: Scope) -> Result<Owner, ServiceError> {
        caller.must_be_person("manage keys")?;
        caller.store_to_write(scope, "keys")
    }

    /// A delegation that the caller may see and disable. An admin may do so with anyone's.
    pub async fn delegation(&self, caller: &Caller, id: &str) -> Result<Delegation, ServiceError> {
        caller.must_be_person("manage keys")?;
        let found = self
            .ledger
            .delegation(id)
            .await?
            .filter(|delegation| caller.is_admin() || caller.may_write(&delegation.owner));
        found.ok_or_else(|| ServiceError::NotFound(format!("you have no delegation {id}")))
    }

    pub async fn rotate(
        &self,
        caller: &Caller,
        id: &str,
        name: Option<&str>,
        days: u64,
    ) -> Result<IssuedKey, ServiceError> {
        let Delegation { id, name: own_name, owner, disabled_at, .. } = self.delegation(caller, id).await?;
        if !caller.may_write(&owner) {
            return Err(ServiceError::Forbidden("only its owner may add a key to a delegation".to_owned()));
        }
        if disabled_at.is_some() {
            return Err(ServiceError::Conflict(format!("the delegation {own_name} is disabled")));
        }
        add_key(&self.ledger, caller, &owner, id, name.unwrap_or(&own_name), days).await
    }

    pub async fn disable(&self, caller: &Caller, id: &str) -> Result<(), ServiceError> {
        let delegation = self.delegation(caller, id).await?;
        if self.ledger.disable_delegation(&delegation.id).await? {
            audit(&self.ledger, caller, "disabled the delegation", delegation.name).await;
        }
        Ok(())
    }

    pub async fn revoke_key(&self, caller: &Caller, delegation: &str, id: &str) -> Result<(), ServiceError> {
        let key = self.delegation(caller, delegation).await?.keys.into_iter().find(|key| key.id == id);
        let key = key.ok_or_else(|| ServiceError::NotFound(format!("the delegation has no key {id}")))?;
        Ok(revoke_key(&self.ledger, caller, &key).await?)
    }
}
