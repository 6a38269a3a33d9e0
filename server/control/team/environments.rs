//! The environment that a repository's runs get when they bring none.

use zeroshot_protocol::environment::Environment;
use zeroshot_protocol::json;
use zeroshot_protocol::source::Source;

use super::repository_key::{checked_repository_key, repository_key};
use super::{Caller, Team, audit};
use crate::error::ServiceError;

impl Team {
    /// An empty text removes the default.
    pub async fn set_default_environment(
        &self,
        caller: &Caller,
        repository: &str,
        text: &str,
    ) -> Result<(), ServiceError> {
        caller.must_be_admin("set a default environment")?;
        let text = Some(text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty());
        if let Some(text) = text {
            let environment: Environment = json::parse("environment", text).map_err(ServiceError::invalid)?;
            environment.check().map_err(ServiceError::invalid)?;
            if !environment.context_repositories.is_empty() {
                return Err(ServiceError::invalid(
                    "a default environment has no contextRepositories, since only a client pins them",
                ));
            }
        }
        let repository = checked_repository_key(repository)?;
        self.ledger.set_default_environment(&repository, text).await?;
        let action =
            if text.is_some() { "set the default environment of" } else { "removed the default environment of" };
        audit(&self.ledger, caller, action, repository).await;
        Ok(())
    }

    pub async fn default_environment(&self, source: &Source) -> anyhow::Result<Option<String>> {
        self.ledger.default_environment(&repository_key(&source.url())).await
    }
}
