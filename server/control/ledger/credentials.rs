//! API keys with their delegations, logins, cookies and tokens. The ledger has only their hashes.

use sqlx::Row;
use uuid::Uuid;

use super::{Ledger, Owner, now};

pub struct NewCredential<'a> {
    pub hash: String,
    pub prefix: &'a str,
    pub owner: &'a Owner,
    pub root: Option<&'a str>,
    pub delegation: Option<&'a str>,
    pub label: &'a str,
    pub expires_at: i64,
}

/// Who stands behind a credential that is in force.
#[derive(Clone, PartialEq)]
pub struct Holder {
    pub owner: Owner,
    /// Nothing, for the organization.
    pub user_name: Option<String>,
    pub is_admin: bool,
    /// The ID of the key, login or cookie.
    pub root: String,
    pub root_expires_at: i64,
    /// Its name, if the root is a key.
    pub delegation: Option<String>,
}

pub struct Delegation {
    pub id: String,
    pub name: String,
    pub owner: Owner,
    pub created_at: i64,
    pub disabled_at: Option<i64>,
    pub keys: Vec<Key>,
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
    /// Returns its ID.
    pub async fn add_credential(&self, new: NewCredential<'_>) -> anyhow::Result<String> {
        let expired = sqlx::query("DELETE FROM credentials WHERE delegation IS NULL AND expires_at < $1");
        self.edit(expired.bind(now())).await?;
        let id = Uuid::new_v4().to_string();
        let query = sqlx::query(
            "INSERT INTO credentials (id, hash, prefix, owner, root, delegation, label, created_at, expires_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9)",
        );
        let query = query.bind(&id).bind(new.hash).bind(new.prefix).bind(&new.owner.0).bind(new.root);
        self.edit(query.bind(new.delegation).bind(new.label).bind(now()).bind(new.expires_at)).await.map(|_| id)
    }

    /// Takes a credential's hash or its ID. Also returns its label, and when its root was last used.
    pub async fn holder(&self, of: &str) -> anyhow::Result<Option<(Holder, String, Option<i64>)>> {
        let query = sqlx::query(
            "SELECT root.owner, users.name AS user_name, COALESCE(users.is_admin, 0) AS is_admin, root.id,
                    root.expires_at, root.last_used_at, delegations.name AS delegation, own.label
             FROM credentials AS own
             JOIN credentials AS root ON root.id = COALESCE(own.root, own.id)
             LEFT JOIN users ON users.id = root.owner
             LEFT JOIN delegations ON delegations.id = root.delegation
             WHERE (own.hash = $1 OR own.id = $1) AND own.expires_at > $2 AND root.expires_at > $2
               AND root.revoked_at IS NULL AND users.disabled_at IS NULL AND delegations.disabled_at IS NULL",
        );
        let Some(row) = query.bind(of).bind(now()).fetch_optional(&self.readers).await? else { return Ok(None) };
        let holder = Holder {
            owner: Owner(row.try_get("owner")?),
            user_name: row.try_get("user_name")?,
            is_admin: row.try_get("is_admin")?,
            root: row.try_get("id")?,
            root_expires_at: row.try_get("expires_at")?,
            delegation: row.try_get("delegation")?,
        };
        Ok(Some((holder, row.try_get("label")?, row.try_get("last_used_at")?)))
    }

    pub async fn note_use(&self, credential: &str) -> anyhow::Result<bool> {
        self.edit(sqlx::query("UPDATE credentials SET last_used_at = $2 WHERE id = $1").bind(credential).bind(now()))
            .await
    }

    pub async fn revoke(&self, credential: &str) -> anyhow::Result<bool> {
        let query = sqlx::query("UPDATE credentials SET revoked_at = $2 WHERE id = $1 AND revoked_at IS NULL");
        self.edit(query.bind(credential).bind(now())).await
    }

    /// Returns its ID.
    pub async fn add_delegation(&self, owner: &Owner, name: &str) -> anyhow::Result<String> {
        let id = Uuid::new_v4().to_string();
        let query = sqlx::query("INSERT INTO delegations (id, name, owner, created_at) VALUES ($1, $2, $3, $4)");
        self.edit(query.bind(&id).bind(name).bind(&owner.0).bind(now())).await.map(|_| id)
    }

    pub async fn disable_delegation(&self, id: &str) -> anyhow::Result<bool> {
        let query = sqlx::query("UPDATE delegations SET disabled_at = $2 WHERE id = $1 AND disabled_at IS NULL");
        self.edit(query.bind(id).bind(now())).await
    }

    /// Takes an owner, or one delegation's ID. The newest come first, of both delegations and keys.
    pub async fn delegations(&self, of: &str) -> anyhow::Result<Vec<Delegation>> {
        let query = sqlx::query_as(
            "SELECT id, name, owner, created_at, disabled_at FROM delegations WHERE owner = $1 OR id = $1
             ORDER BY created_at DESC",
        );
        let rows: Vec<(String, _, _, _, _)> = query.bind(of).fetch_all(&self.readers).await?;
        let mut delegations = Vec::new();
        for (id, name, owner, created_at, disabled_at) in rows {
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
            delegations.push(Delegation { id, name, owner: Owner(owner), created_at, disabled_at, keys });
        }
        Ok(delegations)
    }
}
