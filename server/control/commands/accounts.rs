//! `user` and `key`. They meet the server only in the ledger, so it may be running, or may never have run.

use std::io::Write;

use anyhow::Context;

use crate::ledger::Ledger;
use crate::options::{KeyCommand, NewPassword, Role, StorageOption, UserAction, UserCommand};
use crate::storage::Storage;
use crate::team::{Caller, UserChange, add_user, change_user, issue_key, new_password, user_name};

#[tokio::main(flavor = "current_thread")]
pub async fn user(UserCommand { storage, action }: UserCommand) -> anyhow::Result<()> {
    let (ledger, by) = (&open(&storage, matches!(action, UserAction::Add { .. })).await?, &Caller::Operator);
    let (name, change) = match &action {
        UserAction::List => return list(ledger).await,
        UserAction::Add { name, admin, password } => {
            return with_password(password, async |password| {
                Ok(add_user(ledger, by, name, *admin, Some(password)).await?)
            })
            .await;
        }
        UserAction::Password { name, password } => {
            return with_password(password, async |password| {
                Ok(change_user(ledger, by, name, UserChange::Password(password)).await?)
            })
            .await;
        }
        UserAction::Role { name, role } => (name, UserChange::Role { is_admin: *role == Role::Admin }),
        UserAction::Disable { name } => (name, UserChange::Access { is_disabled: true }),
        UserAction::Enable { name } => (name, UserChange::Access { is_disabled: false }),
    };
    Ok(change_user(ledger, by, name, change).await?)
}

#[tokio::main(flavor = "current_thread")]
pub async fn key(KeyCommand::Create(new): KeyCommand) -> anyhow::Result<()> {
    let (name, by) = (user_name(&new.user)?, &Caller::Operator);
    let ledger = &open(&new.storage, true).await?;
    if ledger.user(&name).await?.is_none() {
        add_user(ledger, by, &name, false, None).await?;
        eprintln!("Added the member {name}, who has no password.");
    }
    let user =
        ledger.user(&name).await?.filter(|user| !user.is_disabled).with_context(|| format!("{name} is disabled"))?;
    let key = issue_key(ledger, by, &user.id, &new.name, new.days).await?;
    Ok(writeln!(std::io::stdout(), "{}", key.secret)?)
}

async fn open(option: &StorageOption, may_create: bool) -> anyhow::Result<Ledger> {
    let path = option.path.as_deref();
    Ledger::open(&if may_create { Storage::created(path)? } else { Storage::existing(path)? }.ledger()).await
}

/// One that we make up is printed, once it has been stored.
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

async fn list(ledger: &Ledger) -> anyhow::Result<()> {
    for user in ledger.users().await? {
        let role = if user.is_admin { "admin" } else { "member" };
        let note = if user.is_disabled { "disabled" } else { user.password_hash.map_or("keys only", |_| "") };
        writeln!(std::io::stdout(), "{}", format!("{:24}  {role:6}  {note}", user.name).trim_end())?;
    }
    Ok(())
}
