//! What the operator decides for every run.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SetupImageUse;
use crate::authorship::Author;
use crate::prices::Prices;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    pub path: String,
    /// The variables that name a proxy and trusted certificates.
    pub network: BTreeMap<String, String>,
    /// The image's variables, which hooks and agents get unless the run overrides them.
    pub variables: BTreeMap<String, String>,
    /// A Docker daemon for the run's own commands.
    pub docker_host: Option<String>,
    /// The limit of the worker's control group, as text for messages.
    pub memory_limit: Option<String>,
    /// If set, the run's programs start in a sandbox.
    pub confinement: Option<Confinement>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub setup_image: Option<SetupImageUse>,
    pub max_log_bytes: u64,
    pub git_stall_timeout: Duration,
    pub commit_author: Author,
    pub prices: Prices,
    /// How long an agent waits for its model's provider.
    pub provider_wait: Duration,
}

/// What a confined run may reach, beside the system, its programs and its own folders.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Confinement {
    /// The home of the server's user. Like the hidden paths, it is closed even inside a path that is open.
    pub home: Option<PathBuf>,
    /// The storage, and the server's secret files.
    pub hidden: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
}
