//! What starts runs without a client. It builds a submission from a few parameters, and hands that to `runs`.

mod address;
mod agent;
mod lookup;
mod params;
mod plan;
mod repository;
mod start;
mod task;
pub mod triggers;
pub mod workflows;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use zeroshot_protocol::secrets::Secrets;

pub use self::agent::Agent;
pub use self::params::NewRunParams;
use self::repository::Repository;
use crate::error::ServiceError;
use crate::runs::{ForgeAccess, Runs};
use crate::store::Owner;

/// How long a tracker may take to answer, and then a repository. A person waits for both.
const REMOTE_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Clone)]
pub struct Intake {
    runs: Arc<Runs>,
    /// The operator's proxy and certificates.
    network: BTreeMap<String, String>,
}

impl Intake {
    pub fn new(runs: Arc<Runs>, network: BTreeMap<String, String>) -> Self {
        Self { runs, network }
    }

    /// A repository as pasted, with its forge and the stored token for its host.
    pub async fn forge_access(&self, repository: &str, owner: Option<&Owner>) -> Result<ForgeAccess, ServiceError> {
        let connections = &self.runs.services.connections;
        let sent = Secrets::default();
        let repository = Repository::find(repository, &connections.hosts(owner, &sent).await?)?;
        let Some(project) = repository.project.clone() else {
            return Err(repository.needs_token(format!(
                "no forge is known at {}: store a connection with its token, and its address as ZEROSHOT_FORGE_URL",
                repository.host.origin().ascii_serialization()
            )));
        };
        let Some(token) = &repository.token else { return Err(repository.lacks_token("the server", &project)) };
        let login = connections.login_of(token, Some(&project), owner, &sent).await?;
        Ok(ForgeAccess { project, token: login.token })
    }
}
