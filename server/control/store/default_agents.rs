//! The agent that each owner's new runs get when they name none.

use super::{Ledger, Owner};

impl Ledger {
    pub async fn default_agent(&self, owner: &Owner) -> anyhow::Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT body FROM default_agents WHERE owner = $1");
        Ok(query.bind(&owner.0).fetch_optional(&self.readers).await?)
    }

    pub async fn set_default_agent(&self, owner: &Owner, body: &str) -> anyhow::Result<bool> {
        let query = sqlx::query(
            "INSERT INTO default_agents (owner, body) VALUES ($1, $2) ON CONFLICT (owner) DO UPDATE SET body = $2",
        );
        self.edit(query.bind(&owner.0).bind(body)).await
    }

    pub async fn delete_default_agent(&self, owner: &Owner) -> anyhow::Result<bool> {
        self.edit(sqlx::query("DELETE FROM default_agents WHERE owner = $1").bind(&owner.0)).await
    }
}
