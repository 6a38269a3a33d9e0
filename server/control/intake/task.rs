//! Reads a new run's task from its tracker, with the token that is for that host.

use anyhow::anyhow;
use tokio::time::timeout;
use url::Url;
use zeroshot_forge::{Error, Task, TaskAddress, TrackerLogin, read_task};
use zeroshot_protocol::secrets::Secrets;
use zeroshot_protocol::submission::InvalidSubmission;
use zeroshot_protocol::task::TrackerKind;

use super::address::Address;
use super::repository::prefix_in;
use super::{Intake, REMOTE_TIMEOUT};
use crate::error::ServiceError;
use crate::team::{Caller, CredentialKind, HostConnection};

/// Before an issue's address, these ask for what the issue does.
const OPENING_WORDS: [&str; 6] = ["please", "fix", "close", "resolve", "implement", "do"];

/// Where a task is, and the connection for that tracker.
pub struct TaskSource {
    pub address: TaskAddress,
    pub host: Url,
    connection: Option<HostConnection>,
}

impl TaskSource {
    /// For prose such as "Fix ADDRESS, and keep it small". An address further on may only be an example.
    pub fn at_start_of(task: &str, hosts: &[HostConnection]) -> Option<Self> {
        let is_opening = |word: &&str| OPENING_WORDS.contains(&word.trim_end_matches(':').to_lowercase().as_str());
        let address = task.split_whitespace().find(|word| !is_opening(word))?;
        Self::find(address.trim_end_matches([',', '.', ':', ';']), hosts).ok()
    }

    pub fn find(text: &str, hosts: &[HostConnection]) -> Result<Self, ServiceError> {
        let mut known = None;
        if let Ok(Address::Https(url)) = Address::parse(text) {
            if !TaskAddress::is_hosted_service(&url) && !hosts.iter().any(|host| host.is_at(&url)) {
                let host = url.origin().ascii_serialization();
                let message = format!(
                    "cannot tell which tracker {host} is: store a token for it, with that address as ZEROSHOT_FORGE_URL"
                );
                return Err(ServiceError::NeedsToken { host, message });
            }
            let readings = hosts.iter().filter(|host| host.is_at(&url)).filter_map(|host| {
                let base = url.origin().ascii_serialization() + prefix_in(&url, host.address.as_ref()?);
                Some(TaskAddress::parse(text, Some((tracker_of(host.kind)?, &base))))
            });
            // If none can read the address, a tracker's own refusal says which form it should have.
            known = readings.min_by_key(Result::is_err);
        }
        let address = known.unwrap_or_else(|| TaskAddress::parse(text, None)).map_err(ServiceError::invalid)?;
        let host = Url::parse(&address.base).map_err(ServiceError::invalid)?;
        let candidates = hosts.iter().filter(|own| own.is_at(&host) && tracker_of(own.kind) == Some(address.tracker));
        // Azure's organizations share a host, and each may have a token of its own.
        let is_for_other_path = |own: &&HostConnection| {
            own.address.as_ref().is_some_and(|own| !host.path().starts_with(own.path().trim_end_matches('/')))
        };
        let connection = candidates.min_by_key(is_for_other_path);
        Ok(Self { connection: connection.cloned(), address, host })
    }
}

fn tracker_of(kind: CredentialKind) -> Option<TrackerKind> {
    match kind {
        CredentialKind::GitHub => Some(TrackerKind::GitHub),
        CredentialKind::GitLab => Some(TrackerKind::GitLab),
        CredentialKind::Gitea => Some(TrackerKind::Gitea),
        CredentialKind::Jira => Some(TrackerKind::Jira),
        CredentialKind::AzureDevOps => Some(TrackerKind::AzureDevOps),
        CredentialKind::GitLogin | CredentialKind::SshKey => None,
    }
}

impl Intake {
    pub(super) async fn read_task(
        &self,
        source: &TaskSource,
        caller: &Caller,
        sent: &Secrets,
        as_of: Option<i64>,
    ) -> Result<Task, ServiceError> {
        let mut login = None;
        if let Some(connection) = &source.connection {
            let project = source.address.project();
            let found =
                self.runs.services.connections.login_of(connection, project.as_ref(), caller.owner(), sent).await?;
            login = Some(TrackerLogin { user: found.user, token: found.token.expose().to_owned() });
        }
        let host = source.address.base.clone();
        let error =
            match timeout(REMOTE_TIMEOUT, read_task(&source.address, login.as_ref(), &self.network, as_of)).await {
                Ok(Ok(task)) => return Ok(task),
                Ok(Err(error)) => error,
                Err(_) => return Err(anyhow!("{host} has not answered within {} s", REMOTE_TIMEOUT.as_secs()).into()),
            };
        let message = match (&source.connection, &login) {
            (Some(connection), Some(login)) => {
                let cause = error.to_string().replace(&login.token, "[REDACTED]");
                format!("cannot read the task with the connection {}: {cause}", connection.key)
            }
            _ => format!("cannot read the task without a token, and no connection is for {host}: {error}"),
        };
        Err(match error {
            Error::Transient { .. } => anyhow!(message).into(),
            // To a stranger, a private issue looks like a missing one.
            Error::Refused(_) if login.is_some() => InvalidSubmission::Rejected(message).into(),
            Error::Refused(_) | Error::Denied(_) => ServiceError::NeedsToken { host, message },
        })
    }
}
