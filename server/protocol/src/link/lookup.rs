//! What a helper worker asks a remote before a run is admitted.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Lookup {
    /// The first of these that the remote has is the branch. With none, it is the default branch.
    pub branches: Vec<String>,
    /// A commit ID, or its first digits. By default the branch's tip.
    pub revision: Option<String>,
    pub needs_push: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum LookupOutcome {
    Found {
        branch: String,
        revision: String,
    },
    /// The remote shows no such repository to this credential. Most hosts do not tell a private one from a missing one.
    Unreadable {
        cause: String,
    },
    Unwritable {
        cause: String,
    },
}
