//! API keys with their delegations, logins and cookies. The ledger has only their hashes.

use sqlx::Row;
use uuid::Uuid;

use super::{Ledger, Owner, flag, now};

pub struct NewCredential<'a> {
    pub hash: String,
    pub prefix: &'a str,
    pub owner: &'a Owner,
    pub delegation: Option<&'a str>,
    pub label: &'a str,
    pub expires_at: i64,
}

/// The holder of a valid credential.
#[derive(Clone)]
pub struct Principal {
    pub owner: Owner,
    /// `None` for the organization.
    pub user_name: Option<String>,
    pub is_admin: bool,
    /// The ID of the key, login or cookie.
    pub credential: String,
    pub hash: String,
    pub expires_at: i64,
    pub last_used_at: Option<i64>,
    /// The delegation's name, if the credential is a key.
    pub delegation: Option<String>,
}

pub struct Delegation {
    pub id: String,
    pub name: String,
    pub owner: Owner,
    /// `None` for the organization.
    pub user_name: Option<String>,
    pub created_at: i64,
    pub disabled_at: Option<i64>,
    pub keys: Vec<Key>,
}

impl Delegation {
    pub fn why_invalid(&self, key: &Key) -> Option<&'static str> {
        if key.revoked_at.is_some() {
            Some("Revoked")
        } else if self.disabled_at.is_some() {
            Some("Disabled")
        } else if key.expires_at < now() {
            Some("Expired")
        } else {
            None
        }
    }
}

pub struct Key {
    pub id: String,
    pub name: String,
    pub prefix: String,
    pub created_at: i64,
    pub expires_at: i64,
    pub last_used_at: Option<i64>,
    pub revoked_at: Option<i64>,
}

impl Ledger {
    /// Returns the credential's ID.
    pub async fn add_credential(&self, new: NewCredential<'_>) -> anyhow::Result<String> {
        self.make_room().await;
        let expired = sqlx::query("DELETE FROM credentials WHERE delegation IS NULL AND expires_at < $1");
        self.edit(expired.bind(now())).await?;
        let id = Uuid::new_v4().to_string();
        let query = sqlx::query(
            "INSERT INTO credentials (id, hash, prefix, owner, delegation, label, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING",
        );
        let query = query.bind(&id).bind(new.hash).bind(new.prefix).bind(&new.owner.0).bind(new.delegation);
        self.edit(query.bind(new.label).bind(now()).bind(new.expires_at)).await?;
        Ok(id)
    }

    pub async fn hash_of(&self, credential: &str) -> anyhow::Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT hash FROM credentials WHERE id = $1").bind(credential);
        Ok(query.fetch_optional(&self.readers).await?)
    }

    pub async fn principal(&self, hash: &str) -> anyhow::Result<Option<Principal>> {
        let query = sqlx::query(
            "SELECT it.id, it.owner, it.expires_at, it.last_used_at, users.name AS user_name,
                    COALESCE(users.is_admin, 0) AS is_admin, delegations.name AS delegation
             FROM credentials AS it
             LEFT JOIN users ON users.id = it.owner
             LEFT JOIN delegations ON delegations.id = it.delegation
             WHERE hash = $1 AND expires_at > $2
               AND revoked_at IS NULL AND users.disabled_at IS NULL AND delegations.disabled_at IS NULL",
        );
        let Some(row) = query.bind(hash).bind(now()).fetch_optional(&self.readers).await? else { return Ok(None) };
        Ok(Some(Principal {
            owner: Owner(row.try_get("owner")?),
            user_name: row.try_get("user_name")?,
            is_admin: flag(&row, "is_admin")?,
            credential: row.try_get("id")?,
            hash: hash.to_owned(),
            expires_at: row.try_get("expires_at")?,
            last_used_at: row.try_get("last_used_at")?,
            delegation: row.try_get("delegation")?,
        }))
    }

    pub async fn record_use(&self, credential: &str) -> anyhow::Result<bool> {
        self.edit(sqlx::query("UPDATE credentials SET last_used_at = $2 WHERE id = $1").bind(credential).bind(now()))
            .await
    }

    pub async fn revoke(&self, credential: &str) -> anyhow::Result<bool> {
        self.make_room().await;
        let query = sqlx::query("UPDATE credentials SET revoked_at = $2 WHERE id = $1 AND revoked_at IS NULL");
        self.edit(query.bind(credential).bind(now())).await
    }

    /// Returns the delegation's ID.
    pub async fn add_delegation(&self, owner: &Owner, name: &str) -> anyhow::Result<String> {
        let id = Uuid::new_v4().to_string();
        let query = sqlx::query(
            "INSERT INTO delegations (id, name, owner, created_at) VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        );
        self.edit(query.bind(&id).bind(name).bind(&owner.0).bind(now())).await?;
        Ok(id)
    }

    pub async fn disable_delegation(&self, id: &str) -> anyhow::Result<bool> {
        self.make_room().await;
        let query = sqlx::query("UPDATE delegations SET disabled_at = $2 WHERE id = $1 AND disabled_at IS NULL");
        self.edit(query.bind(id).bind(now())).await
    }

    /// One owner's delegations, or everyone's. Delegations and keys are sorted newest first.
    pub async fn delegations(&self, owner: Option<&Owner>) -> anyhow::Result<Vec<Delegation>> {
        self.delegations_with(owner.map(Owner::as_str), None).await
    }

    pub async fn delegation(&self, id: &str) -> anyhow::Result<Option<Delegation>> {
        Ok(self.delegations_with(None, Some(id)).await?.pop())
    }

    async fn delegations_with(&self, owner: Option<&str>, id: Option<&str>) -> anyhow::Result<Vec<Delegation>> {
        let query = sqlx::query_as(
            "SELECT it.id, it.name, it.owner, users.name, it.created_at, it.disabled_at
             FROM delegations AS it LEFT JOIN users ON users.id = it.owner
             WHERE it.owner = COALESCE($1, it.owner) AND it.id = COALESCE($2, it.id) ORDER BY it.created_at DESC",
        );
        let rows: Vec<(String, _, _, _, _, _)> = query.bind(owner).bind(id).fetch_all(&self.readers).await?;
        let mut delegations = Vec::new();
        for (id, name, owner, user_name, created_at, disabled_at) in rows {
            let keys = sqlx::query_as(
                "SELECT id, label, prefix, created_at, expires_at, last_used_at, revoked_at FROM credentials
                 WHERE delegation = $1 ORDER BY created_at DESC",
            );
            let key = |(id, name, prefix, created_at, expires_at, last_used_at, revoked_at)| Key {
                id,
                name,
                prefix,
                created_at,
                expires_at,
                last_used_at,
                revoked_at,
            };
            let keys = keys.bind(&id).fetch_all(&self.readers).await?.into_iter().map(key).collect();
            delegations.push(Delegation { id, name, owner: Owner(owner), user_name, created_at, disabled_at, keys });
        }
        Ok(delegations)
    }
}
