//! Adding and changing users, for an admin's page and the command line alike.

use zeroshot_protocol::spending::Cost;

use super::passwords::hash_password;
use super::{Caller, audit};
use crate::error::ServiceError;
use crate::store::{Ledger, Owner, User};

const MAX_NAME_BYTES: usize = 64;

pub enum UserChange<'a> {
    Role { is_admin: bool },
    Access { is_disabled: bool },
    Password(&'a str),
}

/// Validates a typed name, and returns its canonical form.
pub fn user_name(typed: &str) -> Result<String, ServiceError> {
    let name = typed.trim().to_ascii_lowercase();
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "-._@+".contains(character);
    let starts_alphanumeric = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if name.len() > MAX_NAME_BYTES || !starts_alphanumeric || !name.chars().all(is_allowed) {
        return Err(ServiceError::invalid(format!(
            "a user's name has 1 to {MAX_NAME_BYTES} letters, digits and characters of -._@+ and starts with a letter or digit"
        )));
    }
    Ok(name)
}

pub async fn add_user(
    ledger: &Ledger,
    caller: &Caller,
    name: &str,
    is_admin: bool,
    password: Option<&str>,
) -> Result<(), ServiceError> {
    check_may_manage(caller)?;
    let name = user_name(name)?;
    let hash = match password {
        Some(password) => Some(hash_password(password).await?),
        None => None,
    };
    if !ledger.add_user(&name, is_admin, hash.as_deref()).await? {
        return Err(ServiceError::Conflict(format!("there is a user named {name} already")));
    }
    audit(ledger, caller, if is_admin { "added the admin" } else { "added the member" }, name).await;
    Ok(())
}

pub async fn change_user(
    ledger: &Ledger,
    caller: &Caller,
    name: &str,
    change: UserChange<'_>,
) -> Result<(), ServiceError> {
    check_may_manage(caller)?;
    let user = find_user(ledger, name).await?;
    // This guarantees that one admin always remains.
    if caller.owner() == Some(&user.id) {
        return Err(ServiceError::Forbidden("ask another admin to change your own account".to_owned()));
    }
    let action = match change {
        UserChange::Role { is_admin } => {
            ledger.set_admin(&user.id, is_admin).await?;
            if is_admin { "made an admin of" } else { "made a member of" }
        }
        UserChange::Access { is_disabled } => {
            ledger.set_disabled(&user.id, is_disabled).await?;
            if is_disabled { "disabled" } else { "enabled" }
        }
        UserChange::Password(password) => {
            ledger.set_password(&user.id, &hash_password(password).await?, None).await?;
            "set the password of"
        }
    };
    audit(ledger, caller, action, user.name).await;
    Ok(())
}

/// Returns the user's ID. An admin may set their own budget too.
pub async fn set_user_budget(
    ledger: &Ledger,
    caller: &Caller,
    name: &str,
    budget: Option<Cost>,
) -> Result<Owner, ServiceError> {
    check_may_manage(caller)?;
    let user = find_user(ledger, name).await?;
    ledger.set_user_budget(&user.id, budget).await?;
    let amount = budget.map_or("the default".to_owned(), |budget| budget.to_string());
    audit(ledger, caller, "set the monthly budget of", format!("{} to {amount}", user.name)).await;
    Ok(user.id)
}

async fn find_user(ledger: &Ledger, name: &str) -> Result<User, ServiceError> {
    let name = user_name(name)?;
    ledger.user(&name).await?.ok_or_else(|| ServiceError::NotFound(format!("there is no user named {name}")))
}

fn check_may_manage(caller: &Caller) -> Result<(), ServiceError> {
    caller.must_be_admin("manage users")?;
    caller.must_be_person("manage users")
}
