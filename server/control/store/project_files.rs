//! The project files that admins have stored for repositories.

use super::Ledger;

impl Ledger {
    /// Each repository with its text.
    pub async fn stored_project_files(&self) -> anyhow::Result<Vec<(String, String)>> {
        let query = sqlx::query_as("SELECT repository, body FROM project_files ORDER BY repository");
        Ok(query.fetch_all(&self.readers).await?)
    }

    pub async fn stored_project_file(&self, repository: &str) -> anyhow::Result<Option<String>> {
        let query = sqlx::query_scalar("SELECT body FROM project_files WHERE repository = $1");
        Ok(query.bind(repository).fetch_optional(&self.readers).await?)
    }

    pub async fn store_project_file(&self, repository: &str, body: &str) -> anyhow::Result<bool> {
        let query = sqlx::query(
            "INSERT INTO project_files (repository, body) VALUES ($1, $2)
             ON CONFLICT (repository) DO UPDATE SET body = $2",
        );
        self.edit(query.bind(repository).bind(body)).await
    }

    pub async fn delete_project_file(&self, repository: &str) -> anyhow::Result<bool> {
        self.edit(sqlx::query("DELETE FROM project_files WHERE repository = $1").bind(repository)).await
    }
}
