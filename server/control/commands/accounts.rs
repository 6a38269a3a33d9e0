//! `user` and `key`. They share only the ledger with the server, which may be running, or may never have run.

use std::io::Write;

use anyhow::Context;

use crate::config::{KeyAction, KeyCommand, NewKey, NewPassword, Role, StorageOption, UserAction, UserCommand};
use crate::readable::utc;
use crate::storage::Storage;
use crate::store::{self, Ledger};
use crate::team::{Caller, UserChange, add_user, change_user, issue_key, new_password, revoke_key, user_name};

#[tokio::main(flavor = "current_thread")]
pub async fn user(UserCommand { storage, action }: UserCommand) -> anyhow::Result<()> {
    let ledger = open(&storage, matches!(action, UserAction::Add { .. })).await?;
    let outcome = run_user_action(&ledger, action).await;
    ledger.close().await;
    outcome
}

async fn run_user_action(ledger: &Ledger, action: UserAction) -> anyhow::Result<()> {
    let caller = &Caller::Operator;
    let (name, change) = match &action {
        UserAction::List => return list_users(ledger).await,
        UserAction::Add { name, admin, password } => {
            return with_password(password, async |password| {
                Ok(add_user(ledger, caller, name, *admin, Some(password)).await?)
            })
            .await;
        }
        UserAction::Password { name, password } => {
            return with_password(password, async |password| {
                Ok(change_user(ledger, caller, name, UserChange::Password(password)).await?)
            })
            .await;
        }
        UserAction::Role { name, role } => (name, UserChange::Role { is_admin: *role == Role::Admin }),
        UserAction::Disable { name } => (name, UserChange::Access { is_disabled: true }),
        UserAction::Enable { name } => (name, UserChange::Access { is_disabled: false }),
    };
    Ok(change_user(ledger, caller, name, change).await?)
}

#[tokio::main(flavor = "current_thread")]
pub async fn key(KeyCommand { storage, action }: KeyCommand) -> anyhow::Result<()> {
    let ledger = open(&storage, matches!(action, KeyAction::Create(_))).await?;
    let outcome = run_key_action(&ledger, action).await;
    ledger.close().await;
    outcome
}

async fn run_key_action(ledger: &Ledger, action: KeyAction) -> anyhow::Result<()> {
    let delegations = ledger.delegations(None).await?;
    let mut keys = delegations.iter().flat_map(|delegation| delegation.keys.iter().map(move |key| (delegation, key)));
    match action {
        KeyAction::Create(new) => create_key(ledger, new).await,
        KeyAction::List => {
            for (delegation, key) in keys {
                let owner = delegation.user_name.as_deref().unwrap_or("(organization)");
                let status =
                    delegation.why_invalid(key).map_or(format!("until {:.10}", utc(key.expires_at)), str::to_lowercase);
                writeln!(std::io::stdout(), "{}  {status:16}  {owner:24}  {}", key.prefix, key.name)?;
            }
            Ok(())
        }
        KeyAction::Revoke { key: given } => {
            let found = keys.find(|(_, key)| given.trim().starts_with(&key.prefix));
            let (_, key) = found.context("there is no such key; see `key list`")?;
            revoke_key(ledger, &Caller::Operator, key).await
        }
    }
}

async fn create_key(ledger: &Ledger, new: NewKey) -> anyhow::Result<()> {
    let name = user_name(&new.user)?;
    let caller = &Caller::Operator;
    if ledger.user(&name).await?.is_none() {
        add_user(ledger, caller, &name, false, None).await?;
        eprintln!("Added the member {name}, who has no password.");
    }
    let user =
        ledger.user(&name).await?.filter(|user| !user.is_disabled).with_context(|| format!("{name} is disabled"))?;
    let key = issue_key(ledger, caller, &user.id, &new.name, new.days).await?;
    Ok(writeln!(std::io::stdout(), "{}", key.secret)?)
}

async fn open(option: &StorageOption, may_create: bool) -> anyhow::Result<Ledger> {
    let path = option.path.as_deref();
    let storage = if may_create { Storage::created(path)? } else { Storage::existing(path)? };
    let ledger = Ledger::open(&storage, option.database.as_ref(), store::Role::Command).await?;
    if may_create && ledger.organization().await?.is_none() {
        eprintln!("Accounts count only for `serve --hosted`, which has not run on {} yet.", storage.path().display());
    }
    Ok(ledger)
}

/// Reads a password from standard input, or generates one. A generated password is printed once it has been stored.
async fn with_password(
    source: &NewPassword,
    store: impl AsyncFnOnce(&str) -> anyhow::Result<()>,
) -> anyhow::Result<()> {
    if source.password_stdin {
        let text = std::io::read_to_string(std::io::stdin())?;
        return store(text.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n'])).await;
    }
    let password = new_password();
    store(&password).await?;
    eprintln!("This password is shown once. Sign in with it at /ui/, where it can be changed.");
    Ok(writeln!(std::io::stdout(), "{password}")?)
}

async fn list_users(ledger: &Ledger) -> anyhow::Result<()> {
    for user in ledger.users().await? {
        let role = if user.is_admin { "admin" } else { "member" };
        let note = if user.is_disabled {
            "disabled"
        } else if user.password_hash.is_none() {
            "keys only"
        } else {
            ""
        };
        writeln!(std::io::stdout(), "{}", format!("{:24}  {role:6}  {note}", user.name).trim_end())?;
    }
    Ok(())
}
