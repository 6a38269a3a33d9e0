//! Named graphs with their runtime plans. A change names the revision that it starts from, so none is overwritten.

use uuid::Uuid;

use super::{Ledger, now};

pub struct Profile {
    pub name: String,
    pub revision: String,
    pub graph: String,
    pub runtime: String,
}

impl Ledger {
    /// Each one's name, the time of its last save and its runtime plan.
    pub async fn profiles(&self) -> anyhow::Result<Vec<(String, i64, String)>> {
        let query = sqlx::query_as("SELECT name, saved_at, runtime FROM profiles ORDER BY lower(name), name");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn profile(&self, name: &str) -> anyhow::Result<Option<Profile>> {
        let query = sqlx::query_as("SELECT name, revision, graph, runtime FROM profiles WHERE name = $1").bind(name);
        let found = query.fetch_optional(&self.readers).await?;
        Ok(found.map(|(name, revision, graph, runtime)| Profile { name, revision, graph, runtime }))
    }

    /// Replaces the revision `of`, or with none, takes a free name. Returns false if that is not what is there.
    pub async fn save_profile(&self, name: &str, of: Option<&str>, graph: &str, runtime: &str) -> anyhow::Result<bool> {
        let query = sqlx::query(match of {
            Some(_) => {
                "UPDATE profiles SET revision = $2, saved_at = $3, graph = $4, runtime = $5
                 WHERE name = $1 AND revision = $6"
            }
            None => {
                "INSERT INTO profiles (name, revision, saved_at, graph, runtime) VALUES ($1, $2, $3, $4, $5)
                 ON CONFLICT DO NOTHING"
            }
        });
        let query = query.bind(name).bind(Uuid::now_v7().to_string()).bind(now()).bind(graph).bind(runtime).bind(of);
        Ok(query.execute(&mut self.own_connection().await?).await?.rows_affected() > 0)
    }

    /// Returns false if that revision is not what is there.
    pub async fn delete_profile(&self, name: &str, revision: &str) -> anyhow::Result<bool> {
        let query = sqlx::query("DELETE FROM profiles WHERE name = $1 AND revision = $2").bind(name).bind(revision);
        Ok(query.execute(&mut self.own_connection().await?).await?.rows_affected() > 0)
    }
}
