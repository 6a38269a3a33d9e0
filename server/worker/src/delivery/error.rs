//! How a step of a delivery fails.

use std::time::Duration;

use zeroshot_graph::NodeError;

/// The variant says what can mend the failure.
pub enum DeliveryError {
    /// A retry may succeed.
    Transient { cause: String, retry_after: Option<Duration>, had_no_effect: bool },
    /// An agent can mend it in another round.
    Repairable(String),
    /// The remote has declined the commits with this message. An agent may mend that in another round.
    Declined(String),
    /// Nobody has decided on this tree, which needs a person's approval.
    Unapproved { tree: String },
    /// A person has objected to the tree. An agent may mend that in another round.
    Objected(String),
    /// Only a person can mend it, so the node fails.
    Failed(NodeError, String),
}

impl DeliveryError {
    pub fn crash(cause: impl Into<String>) -> Self {
        Self::Failed(NodeError::Crash, cause.into())
    }

    pub fn refusal(cause: impl Into<String>) -> Self {
        Self::Failed(NodeError::Refusal, cause.into())
    }

    pub fn transient(cause: impl Into<String>) -> Self {
        Self::Transient { cause: cause.into(), retry_after: None, had_no_effect: false }
    }
}

impl From<anyhow::Error> for DeliveryError {
    fn from(error: anyhow::Error) -> Self {
        Self::crash(format!("{error:#}"))
    }
}

impl From<zeroshot_forge::Error> for DeliveryError {
    fn from(error: zeroshot_forge::Error) -> Self {
        match error {
            zeroshot_forge::Error::Transient { cause, retry_after, had_no_effect } => {
                Self::Transient { cause, retry_after, had_no_effect }
            }
            zeroshot_forge::Error::Denied(cause) => {
                Self::refusal(format!("{cause}. Resume the run with a token that may do this"))
            }
            zeroshot_forge::Error::Refused(cause) => Self::crash(cause),
        }
    }
}
