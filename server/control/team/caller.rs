//! Who is asking, and the rules of what they may do.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::ServiceError;
use crate::store::{Attempt, Owner, Principal};

#[derive(Clone)]
pub enum Caller {
    /// On a direct target, whoever reaches the port. They may do everything.
    Anyone,
    /// Someone at the server's own command line, who has full access to its storage anyway.
    Operator,
    Known(Principal),
    /// An admin's trigger, on behalf of someone on a forge.
    Trigger {
        owner: Option<Owner>,
        name: String,
    },
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    User,
    Org,
}

impl Caller {
    pub fn principal(&self) -> Option<&Principal> {
        if let Self::Known(principal) = self { Some(principal) } else { None }
    }

    pub fn owner(&self) -> Option<&Owner> {
        match self {
            Self::Trigger { owner, .. } => owner.as_ref(),
            _ => self.principal().map(|principal| &principal.owner),
        }
    }

    /// The caller's name in a run's record and in the audit trail.
    pub fn actor(&self) -> Option<String> {
        match self {
            Self::Anyone => None,
            Self::Operator => Some("the command line".to_owned()),
            Self::Trigger { name, .. } => Some(name.clone()),
            Self::Known(Principal { user_name, delegation, .. }) => {
                let name = user_name.as_deref().unwrap_or("the organization");
                Some(delegation.as_ref().map_or(name.to_owned(), |key| format!("{name} (key {key})")))
            }
        }
    }

    pub fn is_admin(&self) -> bool {
        match self {
            Self::Anyone | Self::Operator | Self::Trigger { .. } => true,
            Self::Known(principal) => principal.is_admin,
        }
    }

    pub fn must_be_admin(&self, action: &str) -> Result<(), ServiceError> {
        if !self.is_admin() {
            return Err(ServiceError::Forbidden(format!("only an admin may {action}")));
        }
        Ok(())
    }

    /// A key that leaks must not be able to create more keys, or a login.
    pub fn must_be_person(&self, action: &str) -> Result<(), ServiceError> {
        let is_key = self.principal().is_some_and(|principal| principal.delegation.is_some());
        if is_key {
            return Err(ServiceError::Forbidden(format!("an API key may not {action}; log in for that")));
        }
        Ok(())
    }

    pub fn may_change(&self, run: &Attempt) -> bool {
        self.is_admin() || self.owner() == run.owner.as_ref()
    }

    /// Unlike the patch, an archive has ignored files too, such as a `.env` that a hook wrote from the owner's secrets.
    pub fn check_workspace_download(&self, run: &Attempt) -> Result<(), ServiceError> {
        if !self.may_change(run) {
            return Err(ServiceError::Forbidden(
                "only a run's owner or an admin may download its workspace".to_owned(),
            ));
        }
        Ok(())
    }

    /// The owner whose data the caller reads in this scope. `None` in the user scope if the caller is not a user.
    pub fn store(&self, scope: Scope) -> Option<Owner> {
        match scope {
            Scope::Org => Some(Owner::organization()),
            Scope::User => self.owner().filter(|owner| owner.user_id().is_some()).cloned(),
        }
    }

    /// For a caller who names none.
    pub fn usual_scope(&self) -> Scope {
        if self.store(Scope::User).is_some() { Scope::User } else { Scope::Org }
    }

    /// The owners whose data the caller reads: the caller first, then the organization.
    pub fn stores(&self) -> Vec<Owner> {
        [Scope::User, Scope::Org].into_iter().filter_map(|scope| self.store(scope)).collect()
    }

    pub fn may_write(&self, store: &Owner) -> bool {
        self.owner() == Some(store) || (self.is_admin() && store.user_id().is_none())
    }

    /// Like [`Self::store`], for writing. `what` names the data in the error, such as `connections`.
    pub fn store_to_write(&self, scope: Scope, what: &str) -> Result<Owner, ServiceError> {
        let store = self
            .store(scope)
            .ok_or_else(|| ServiceError::Forbidden(format!("only a user has {what} of scope user")))?;
        if !self.may_write(&store) {
            return Err(ServiceError::Forbidden(format!("only an admin may change the organization's {what}")));
        }
        Ok(store)
    }
}
