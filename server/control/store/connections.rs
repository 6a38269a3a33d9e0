//! A team's stored connections. Their values are sealed, and the names of their fields are not.

use super::{Ledger, Owner};

impl Ledger {
    /// Each connection's key, and the names of its fields.
    pub async fn connections(&self, owner: &Owner) -> anyhow::Result<Vec<(String, Vec<String>)>> {
        let query = sqlx::query_as("SELECT key, fields FROM connections WHERE owner = $1 ORDER BY key").bind(&owner.0);
        let rows: Vec<(String, String)> = query.fetch_all(&self.readers).await?;
        rows.into_iter().map(|(key, fields)| Ok((key, serde_json::from_str(&fields)?))).collect()
    }

    pub async fn sealed_connection(&self, owner: &Owner, key: &str) -> anyhow::Result<Option<Vec<u8>>> {
        let query = sqlx::query_scalar("SELECT sealed FROM connections WHERE owner = $1 AND key = $2");
        Ok(query.bind(&owner.0).bind(key).fetch_optional(&self.readers).await?)
    }

    /// Everyone's connections, each with its owner and key.
    pub async fn sealed_connections(&self) -> anyhow::Result<Vec<(Owner, String, Vec<u8>)>> {
        let rows = sqlx::query_as("SELECT owner, key, sealed FROM connections").fetch_all(&self.readers).await?;
        Ok(rows.into_iter().map(|(owner, key, sealed)| (Owner(owner), key, sealed)).collect())
    }

    pub async fn set_connection(
        &self,
        owner: &Owner,
        key: &str,
        fields: &[&str],
        sealed: &[u8],
    ) -> anyhow::Result<bool> {
        let query = sqlx::query(
            "INSERT INTO connections (owner, key, fields, sealed) VALUES ($1, $2, $3, $4)
             ON CONFLICT (owner, key) DO UPDATE SET fields = $3, sealed = $4",
        );
        self.edit(query.bind(&owner.0).bind(key).bind(serde_json::to_string(fields)?).bind(sealed)).await
    }

    pub async fn delete_connection(&self, owner: &Owner, key: &str) -> anyhow::Result<bool> {
        self.edit(sqlx::query("DELETE FROM connections WHERE owner = $1 AND key = $2").bind(&owner.0).bind(key)).await
    }
}
