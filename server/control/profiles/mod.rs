//! Profiles: named graphs with their runtime plans. A direct target's are all the organization's.

mod draft;

use anyhow::Context;
use serde_json::Value;

pub use self::draft::{Draft, Findings};
use crate::error::ServiceError;
use crate::store::{Expected, Ledger, Profile};
use crate::team::{Caller, Scope, audit};

/// The client's own rule.
const MAX_NAME_BYTES: usize = 64;
/// With what is around it, the most that the client takes back.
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
        let checking = tokio::task::spawn_blocking(move || admissible(draft.tidied(), is_hosted));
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

    /// With a revision, only if that is what is there. Returns whether it was.
    pub async fn delete(&self, scope: Scope, name: &str, revision: Option<&str>) -> Result<bool, ServiceError> {
        let owner = self.caller.store_to_write(scope, "profiles")?;
        let was_there = self.ledger.delete_profile(&owner, name, revision).await?;
        if was_there {
            audit(self.ledger, self.caller, "deleted the profile", format!("{}:{name}", owner.scope())).await;
        }
        Ok(was_there)
    }

    pub async fn set_default(&self, scope: Scope, name: Option<&str>) -> Result<(), ServiceError> {
        let owner = self.caller.store_to_write(scope, "profiles")?;
        if let Some(name) = name {
            self.find(scope, name).await?;
        }
        self.ledger.set_default_profile(&owner, name).await?;
        audit(
            self.ledger,
            self.caller,
            "set the default profile to",
            format!("{}:{}", owner.scope(), name.unwrap_or("none")),
        )
        .await;
        Ok(())
    }
}

fn admissible(draft: Draft, is_hosted: bool) -> Result<Draft, ServiceError> {
    if let Some(problem) = draft.examine().problems.first() {
        return Err(ServiceError::invalid(format!("a run of this profile would be refused: {problem}")));
    }
    let packed = |text: &String| serde_json::from_str(text).map_or(0, |value: Value| value.to_string().len());
    if is_hosted && packed(&draft.graph) + packed(&draft.runtime) > MAX_HOSTED_BYTES {
        return Err(ServiceError::invalid(format!(
            "the client cannot read back a profile of more than {} KiB",
            MAX_HOSTED_BYTES >> 10
        )));
    }
    Ok(draft)
}
