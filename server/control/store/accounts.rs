//! The organization, its users, and the audit trail.

use sqlx::Row;
use sqlx::any::AnyRow;
use uuid::Uuid;
use zeroshot_protocol::spending::Cost;

use super::{Ledger, flag, now};

/// A user's ID, or the organization.
#[derive(Clone, Debug, PartialEq)]
pub struct Owner(pub(super) String);

impl Owner {
    const ORGANIZATION: &str = "org";

    pub fn organization() -> Self {
        Self(Self::ORGANIZATION.to_owned())
    }

    pub fn user_id(&self) -> Option<&str> {
        Some(&*self.0).filter(|id| *id != Self::ORGANIZATION)
    }

    /// The scope's name, as the client spells it.
    pub fn scope(&self) -> &'static str {
        if self.user_id().is_some() { "user" } else { "org" }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

pub struct User {
    pub id: Owner,
    pub name: String,
    pub is_admin: bool,
    pub password_hash: Option<String>,
    pub is_disabled: bool,
    /// For a month, in place of the operator's.
    pub budget: Option<Cost>,
}

pub struct AuditEntry {
    pub number: i64,
    pub at: i64,
    pub actor: String,
    pub action: String,
    pub subject: String,
}

impl Ledger {
    /// The organization's ID, if this storage has ever been served with `--hosted`.
    pub async fn organization(&self) -> anyhow::Result<Option<String>> {
        Ok(sqlx::query_scalar("SELECT id FROM organization").fetch_optional(&self.readers).await?)
    }

    pub async fn create_organization(&self) -> anyhow::Result<String> {
        let id = Uuid::new_v4().to_string();
        self.edit(sqlx::query("INSERT INTO organization (id) VALUES ($1) ON CONFLICT DO NOTHING").bind(&id)).await?;
        Ok(id)
    }

    pub async fn revocations(&self) -> anyhow::Result<i64> {
        Ok(sqlx::query_scalar("SELECT revocations FROM organization").fetch_one(&self.readers).await?)
    }

    pub async fn users(&self) -> anyhow::Result<Vec<User>> {
        sqlx::query("SELECT * FROM users ORDER BY name")
            .fetch_all(&self.readers)
            .await?
            .iter()
            .map(user_from_row)
            .collect()
    }

    pub async fn user(&self, name: &str) -> anyhow::Result<Option<User>> {
        let query = sqlx::query("SELECT * FROM users WHERE name = $1").bind(name);
        query.fetch_optional(&self.readers).await?.as_ref().map(user_from_row).transpose()
    }

    pub async fn is_admin(&self, owner: &Owner) -> anyhow::Result<bool> {
        let query = sqlx::query("SELECT 1 FROM users WHERE id = $1 AND is_admin = 1").bind(&owner.0);
        Ok(query.fetch_optional(&self.readers).await?.is_some())
    }

    /// Returns false if the name is taken.
    pub async fn add_user(&self, name: &str, is_admin: bool, password_hash: Option<&str>) -> anyhow::Result<bool> {
        let query = sqlx::query(
            "INSERT INTO users (id, name, is_admin, password, created_at) VALUES ($1, $2, $3, $4, $5)
             ON CONFLICT DO NOTHING",
        );
        self.edit(
            query.bind(Uuid::new_v4().to_string()).bind(name).bind(i64::from(is_admin)).bind(password_hash).bind(now()),
        )
        .await
    }

    pub async fn set_admin(&self, user: &Owner, is_admin: bool) -> anyhow::Result<bool> {
        self.edit(sqlx::query("UPDATE users SET is_admin = $2 WHERE id = $1").bind(&user.0).bind(i64::from(is_admin)))
            .await
    }

    pub async fn user_budget(&self, user: &Owner) -> anyhow::Result<Option<Cost>> {
        let row = sqlx::query("SELECT * FROM users WHERE id = $1").bind(&user.0).fetch_optional(&self.readers).await?;
        Ok(row.as_ref().map(user_from_row).transpose()?.and_then(|user| user.budget))
    }

    pub async fn set_user_budget(&self, user: &Owner, budget: Option<Cost>) -> anyhow::Result<bool> {
        let budget = budget.map(|budget| i64::try_from(budget.0)).transpose()?;
        self.edit(sqlx::query("UPDATE users SET budget = $2 WHERE id = $1").bind(&user.0).bind(budget)).await
    }

    pub async fn set_disabled(&self, user: &Owner, is_disabled: bool) -> anyhow::Result<bool> {
        self.make_room().await;
        let query = sqlx::query("UPDATE users SET disabled_at = $2 WHERE id = $1");
        self.edit(query.bind(&user.0).bind(is_disabled.then(now))).await
    }

    /// A trigger ends the user's logins and cookies. With `old`, nothing changes unless that is still the hash.
    pub async fn set_password(&self, user: &Owner, hash: &str, old: Option<&str>) -> anyhow::Result<bool> {
        let query = sqlx::query("UPDATE users SET password = $2 WHERE id = $1 AND ($3 IS NULL OR password = $3)");
        self.edit(query.bind(&user.0).bind(hash).bind(old)).await
    }

    pub async fn add_audit_entry(&self, actor: &str, action: &str, subject: &str) -> anyhow::Result<()> {
        let query = sqlx::query("INSERT INTO audit (at, actor, action, subject) VALUES ($1, $2, $3, $4)");
        self.edit(query.bind(now()).bind(actor).bind(action).bind(subject)).await?;
        Ok(())
    }

    /// The latest entries come first.
    pub async fn audit_entries(&self, before: i64, limit: usize) -> anyhow::Result<Vec<AuditEntry>> {
        let query = sqlx::query_as(
            "SELECT number, at, actor, action, subject FROM audit WHERE number < $1 ORDER BY number DESC LIMIT $2",
        );
        let rows = query.bind(before).bind(limit as i64).fetch_all(&self.readers).await?;
        Ok(rows
            .into_iter()
            .map(|(number, at, actor, action, subject)| AuditEntry { number, at, actor, action, subject })
            .collect())
    }
}

fn user_from_row(row: &AnyRow) -> anyhow::Result<User> {
    Ok(User {
        id: Owner(row.try_get("id")?),
        name: row.try_get("name")?,
        is_admin: flag(row, "is_admin")?,
        password_hash: row.try_get("password")?,
        is_disabled: row.try_get::<Option<i64>, _>("disabled_at")?.is_some(),
        budget: row.try_get::<Option<i64>, _>("budget")?.map(|budget| Cost(budget.unsigned_abs())),
    })
}
