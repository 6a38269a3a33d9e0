//! The name under which an admin's settings for a repository are stored.

use crate::error::ServiceError;

/// The key of a repository as a person has typed it.
pub(super) fn checked_repository_key(repository: &str) -> Result<String, ServiceError> {
    let key = repository_key(repository);
    if !key.contains('/') || key.contains(|c: char| c.is_whitespace() || c.is_control()) {
        return Err(ServiceError::invalid("a repository is OWNER/NAME on github.com, or the address of a Git remote"));
    }
    Ok(key)
}

/// The repository's host and path, which are the same over HTTPS and SSH.
pub(super) fn repository_key(repository: &str) -> String {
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
