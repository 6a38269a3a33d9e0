//! Stored connections. Their values go in, and come out only into a run.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use zeroshot_graph::VariableName;
use zeroshot_protocol::forge::ForgeKind;
use zeroshot_protocol::secrets::{Secret, Secrets};
use zeroshot_protocol::submission::Submission;

use super::{Caller, Scope, Team, audit};
use crate::ledger::Owner;
use crate::runs::Denial;

const MAX_KEY_BYTES: usize = 128;
const MAX_FIELDS: usize = 64;
const MAX_BYTES: usize = 256 << 10;
const GITHUB: &str = "github";

type Fields = BTreeMap<String, Secret>;

impl Team {
    /// Replaces the whole of it. Returns the names of its fields.
    pub async fn set_connection(
        &self,
        caller: &Caller,
        scope: Scope,
        key: &str,
        values: Fields,
    ) -> Result<Vec<String>, Denial> {
        let owner = caller.store_to_write(scope, "connections")?;
        if !(1..=MAX_KEY_BYTES).contains(&key.len()) || key.contains(char::is_control) {
            return Err(Denial::invalid(format!("a connection's key has 1 to {MAX_KEY_BYTES} bytes, on one line")));
        }
        let bytes: usize = values.values().map(|value| value.expose().len()).sum();
        if !(1..=MAX_FIELDS).contains(&values.len()) || bytes > MAX_BYTES {
            return Err(Denial::invalid(format!(
                "a connection has 1 to {MAX_FIELDS} fields, and {} KiB",
                MAX_BYTES >> 10
            )));
        }
        for (name, value) in &values {
            name.parse::<VariableName>().map_err(Denial::invalid)?;
            value.check(name).map_err(Denial::invalid)?;
        }
        let sealed =
            self.vault.seal(&place(&owner, key), serde_json::to_vec(&values).context("cannot write its values")?)?;
        self.ledger.set_connection(&owner, key, &Vec::from_iter(values.keys().map(String::as_str)), &sealed).await?;
        audit(&self.ledger, caller, "set the connection", format!("{}:{key}", owner.scope())).await;
        Ok(values.into_keys().collect())
    }

    pub async fn delete_connection(&self, caller: &Caller, scope: Scope, key: &str) -> Result<bool, Denial> {
        let owner = caller.store_to_write(scope, "connections")?;
        let was_there = self.ledger.delete_connection(&owner, key).await?;
        if was_there {
            audit(&self.ledger, caller, "deleted the connection", format!("{}:{key}", owner.scope())).await;
        }
        Ok(was_there)
    }

    /// Gives a run of `owner`'s what its request lacks. Returns whether it needs nothing that came with the request.
    ///
    /// Each connection comes whole from one place. A stored key must never be joined to an address that a caller chose.
    pub async fn provide(&self, owner: &Owner, submission: &Submission, secrets: &mut Secrets) -> Result<bool, Denial> {
        let mut is_all_stored = true;
        for (key, names) in submission.declared_connections() {
            if names.iter().all(|name| secrets.field(&key, name).is_some()) {
                is_all_stored = false;
                continue;
            }
            let Some(fields) = self.stored(owner, &key, &names).await? else {
                let names = Vec::from_iter(names);
                return Err(Denial::NoConnection(format!(
                    "the run needs the connection {key} with {}. Store it: zeroshot connection set {key} --field {} \
                     --target NAME",
                    names.join(" and "),
                    names.join(" --field ")
                )));
            };
            secrets.connections.insert(key, fields);
        }
        // The client sends its own token whether or not the run has a use for it.
        let github = ForgeKind::GitHub.public_base();
        match (&secrets.github_token, submission.source.project().is_some_and(|project| project.base == github)) {
            (None, true) => secrets.github_token = self.github_token(owner).await?,
            (Some(_), true) => is_all_stored = false,
            (_, false) => {}
        }
        Ok(is_all_stored)
    }

    pub async fn github_token(&self, owner: &Owner) -> Result<Option<Secret>, Denial> {
        let fields = self.stored(owner, GITHUB, &[ForgeKind::GitHub.token_field().to_owned()].into()).await?;
        Ok(fields.and_then(|fields| fields.into_values().next()))
    }

    /// Just those fields, from the owner's connection if it has them all, or else from the organization's.
    async fn stored(&self, owner: &Owner, key: &str, names: &BTreeSet<String>) -> Result<Option<Fields>, Denial> {
        for store in [owner, &Owner::organization()] {
            let Some(mut sealed) = self.ledger.sealed_connection(store, key).await? else { continue };
            let unreadable = || {
                Denial::NoConnection(format!(
                    "the connection {}:{key} was stored under another --secret-key-file; give the server that, or set it again",
                    store.scope()
                ))
            };
            let bytes = self.vault.unseal(&place(store, key), &mut sealed);
            let mut fields: Fields =
                bytes.and_then(|bytes| serde_json::from_slice(bytes).ok()).ok_or_else(unreadable)?;
            fields.retain(|name, _| names.contains(name));
            if fields.len() == names.len() {
                return Ok(Some(fields));
            }
        }
        Ok(None)
    }
}

fn place(owner: &Owner, key: &str) -> String {
    format!("{}\n{key}", owner.as_str())
}
