//! The project file that an admin stores for a repository, which its own file cannot take anything from.

use anyhow::anyhow;
use zeroshot_protocol::project::{MAX_BYTES, ProjectFile};
use zeroshot_protocol::source::Source;

use super::repository_key::{checked_repository_key, repository_key};
use super::{Caller, audit};
use crate::error::ServiceError;
use crate::store::Ledger;

const FILE_NAME: &str = "the stored project file";

/// Returns the key under which it is stored.
pub async fn store_project_file(
    ledger: &Ledger,
    caller: &Caller,
    repository: &str,
    text: &str,
) -> Result<String, ServiceError> {
    caller.must_be_admin("store a project file")?;
    let repository = checked_repository_key(repository)?;
    if text.len() as u64 > MAX_BYTES {
        return Err(ServiceError::invalid(format!("the text has {} bytes; the limit is {MAX_BYTES}", text.len())));
    }
    ProjectFile::parse("the text", text).map_err(ServiceError::invalid)?;
    ledger.store_project_file(&repository, text).await?;
    audit(ledger, caller, "stored the project file of", &repository).await;
    Ok(repository)
}

pub async fn delete_project_file(ledger: &Ledger, caller: &Caller, repository: &str) -> Result<(), ServiceError> {
    caller.must_be_admin("delete a project file")?;
    let repository = checked_repository_key(repository)?;
    if ledger.delete_project_file(&repository).await? {
        audit(ledger, caller, "deleted the project file of", repository).await;
    }
    Ok(())
}

pub async fn stored_project_file(ledger: &Ledger, source: &Source) -> anyhow::Result<Option<ProjectFile>> {
    let Some(text) = ledger.stored_project_file(&repository_key(&source.url())).await? else { return Ok(None) };
    ProjectFile::parse(FILE_NAME, &text).map(Some).map_err(|problem| anyhow!(problem))
}
