//! Profiles: named graphs with their runtime plans. On a direct target, they all belong to the organization.

mod draft;

use std::collections::BTreeMap;

use anyhow::Context;
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

pub use self::draft::{Draft, Findings};
use crate::error::ServiceError;
use crate::store::{Expected, Ledger, Profile};
use crate::team::{Caller, Scope, audit};

/// The client's own rule.
const MAX_NAME_BYTES: usize = 64;
/// The client's limit on a response, less the room for the JSON around the profile.
const MAX_HOSTED_BYTES: usize = 63 << 10;

/// The profiles that one caller sees.
pub struct Profiles<'a> {
    ledger: &'a Ledger,
    caller: &'a Caller,
}

impl<'a> Profiles<'a> {
    pub fn of(ledger: &'a Ledger, caller: &'a Caller) -> Self {
        Self { ledger, caller }
    }

    pub async fn list(&self, scope: Scope) -> anyhow::Result<Vec<Profile>> {
        match self.caller.store(scope) {
            Some(owner) => self.ledger.profiles(&owner).await,
            None => Ok(Vec::new()),
        }
    }

    pub async fn find(&self, scope: Scope, name: &str) -> Result<Profile, ServiceError> {
        let missing = || ServiceError::NotFound(format!("there is no profile named {name}"));
        self.ledger.profile(&self.caller.store(scope).ok_or_else(missing)?, name).await?.ok_or_else(missing)
    }

    pub async fn save(
        &self,
        scope: Scope,
        name: &str,
        expected: Expected<'_>,
        draft: Draft,
    ) -> Result<(), ServiceError> {
        let owner = self.caller.store_to_write(scope, "profiles")?;
        let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-._".contains(character);
        if !(1..=MAX_NAME_BYTES).contains(&name.len()) || !name.chars().all(is_allowed) || name.starts_with(['-', '.'])
        {
            return Err(ServiceError::invalid(format!(
                "a name has 1 to {MAX_NAME_BYTES} letters, digits, hyphens, dots and underscores, and no hyphen or dot first"
            )));
        }
        let is_hosted = self.caller.principal().is_some();
        let checking = tokio::task::spawn_blocking(move || validate(draft.normalized(), is_hosted));
        let Draft { graph, runtime, edition } = checking.await.context("cannot check the profile")??;
        if !self.ledger.save_profile(&owner, name, expected, &graph, &runtime, edition).await? {
            return Err(ServiceError::Conflict(match expected {
                Expected::Revision(_) => format!(
                    "someone has changed or deleted {name} since you opened it, so nothing was saved. To keep your \
                     version, save it under another name"
                ),
                _ => format!("there is a profile named {name} already"),
            }));
        }
        audit(self.ledger, self.caller, "saved the profile", format!("{}:{name}", owner.scope())).await;
        Ok(())
    }

    /// With a `revision`, deletes the profile only if it has that revision. Returns whether it was deleted.
    pub async fn delete(&self, scope: Scope, name: &str, revision: Option<&str>) -> Result<bool, ServiceError> {
        let owner = self.caller.store_to_write(scope, "profiles")?;
        let was_deleted = self.ledger.delete_profile(&owner, name, revision).await?;
        if was_deleted {
            audit(self.ledger, self.caller, "deleted the profile", format!("{}:{name}", owner.scope())).await;
        }
        Ok(was_deleted)
    }

    pub async fn set_default(&self, scope: Scope, name: Option<&str>) -> Result<(), ServiceError> {
        let owner = self.caller.store_to_write(scope, "profiles")?;
        if let Some(name) = name {
            self.find(scope, name).await?;
        }
        self.ledger.set_default_profile(&owner, name).await?;
        let subject = format!("{}:{}", owner.scope(), name.unwrap_or("none"));
        audit(self.ledger, self.caller, "set the default profile to", subject).await;
        Ok(())
    }
}

fn validate(draft: Draft, is_hosted: bool) -> Result<Draft, ServiceError> {
    if let Some(problem) = draft.check().problems.first() {
        return Err(ServiceError::invalid(format!("a run of this profile would be refused: {problem}")));
    }
    let minified_bytes = |text: &String| serde_json::from_str(text).map_or(0, |value: Value| value.to_string().len());
    if is_hosted && minified_bytes(&draft.graph) + minified_bytes(&draft.runtime) > MAX_HOSTED_BYTES {
        return Err(ServiceError::invalid(format!(
            "the client cannot read back a profile of more than {} KiB",
            MAX_HOSTED_BYTES >> 10
        )));
    }
    Ok(draft)
}

/// Adds the profile's graph and plan to a submission's other `fields`. Each part stays as it was written.
pub fn submission_of(
    profile: Profile,
    mut fields: BTreeMap<String, Box<RawValue>>,
) -> serde_json::Result<Box<RawValue>> {
    fields.insert("graph".to_owned(), RawValue::from_string(profile.graph)?);
    fields.insert("runtime".to_owned(), RawValue::from_string(profile.runtime)?);
    to_raw_value(&fields)
}
