//! Repositories' default environments.

use super::Ledger;

impl Ledger {
    /// Each repository with its environment.
    pub async fn default_environments(&self) -> anyhow::Result<Vec<(String, String)>> {
        let query = sqlx::query_as("SELECT repository, body FROM default_environments ORDER BY repository");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn default_environment(&self, repository: &str) -> anyhow::Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT body FROM default_environments WHERE repository = $1");
        Ok(query.bind(repository).fetch_optional(&self.readers).await?)
    }

    pub async fn set_default_environment(&self, repository: &str, body: Option<&str>) -> anyhow::Result<bool> {
        let query = match body {
            Some(body) => sqlx::query(
                "INSERT INTO default_environments (repository, body) VALUES ($1, $2)
                 ON CONFLICT (repository) DO UPDATE SET body = $2",
            )
            .bind(repository)
            .bind(body),
            None => sqlx::query("DELETE FROM default_environments WHERE repository = $1").bind(repository),
        };
        self.edit(query).await
    }
}
