//! Why a request was not carried out. HTTP and JSON-RPC each have their own codes for these.

use zeroshot_protocol::ids::RunId;
use zeroshot_protocol::submission::InvalidSubmission;

#[derive(Debug, thiserror::Error)]
pub enum ServiceError {
    #[error(transparent)]
    Refused(#[from] InvalidSubmission),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Forbidden(String),
    /// A hosted target lacks a connection that the run needs.
    #[error("{0}")]
    NoConnection(String),
    /// A token for the forge or the tracker at `host` is missing, or has been refused.
    #[error("{message}")]
    NeedsToken { host: String, message: String },
    #[error("{0}")]
    TooMany(String),
    #[error("run {0} already exists")]
    IdInUse(RunId),
    #[error("{0:#}")]
    Unavailable(#[from] anyhow::Error),
}

impl ServiceError {
    pub fn invalid(message: impl ToString) -> Self {
        InvalidSubmission::Invalid(message.to_string()).into()
    }
}
