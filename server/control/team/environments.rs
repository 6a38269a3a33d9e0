//! The environment that a repository's runs get when they bring none.

use zeroshot_protocol::environment::Environment;
use zeroshot_protocol::json;
use zeroshot_protocol::source::Source;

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
        let repository = repository_key(repository);
        if !repository.contains('/') || repository.contains(char::is_whitespace) {
            return Err(ServiceError::invalid(
                "a repository is OWNER/NAME on github.com, or the address of a Git remote",
            ));
        }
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

/// The repository's host and path, which are the same over HTTPS and SSH.
fn repository_key(repository: &str) -> String {
    let repository = repository.trim().to_lowercase();
    let repository = repository.trim_end_matches('/').trim_end_matches(".git");
    let address = match repository.split_once("://") {
        Some((_, address)) => address.to_owned(),
        None if repository.contains('@') => repository.replacen(':', "/", 1),
        None if repository.split_once('/').is_some_and(|(owner, _)| !owner.contains(['.', ':'])) => {
            format!("github.com/{repository}")
        }
        None => repository.to_owned(),
    };
    let (login_and_host, _) = address.split_once('/').unwrap_or_default();
    address[login_and_host.find('@').map_or(0, |at| at + 1)..].to_owned()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_address_of_a_repository_has_the_same_key() {
        let addresses = [
            "Acme/App",
            " https://github.com/acme/app.git/",
            "git@github.com:acme/app.git",
            "ssh://git@github.com/acme/app",
            "github.com/acme/app",
        ];
        assert_eq!(addresses.map(super::repository_key), ["github.com/acme/app"; 5]);
    }
}
