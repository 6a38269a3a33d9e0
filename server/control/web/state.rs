//! The state that all handlers share.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio_util::task::TaskTracker;

use super::Clients;
use crate::config::Origin;
use crate::error::ServiceError;
use crate::intake::Intake;
use crate::intake::triggers::Triggers;
use crate::runs::Runs;
use crate::team::Team;

pub struct AppState {
    pub runs: Arc<Runs>,
    pub intake: Intake,
    pub triggers: Arc<Triggers>,
    pub port: u16,
    pub public_origin: Option<Origin>,
    pub ping_interval: Duration,
    pub started_at: i64,
    pub clients: Clients,
    pub sockets: TaskTracker,
    /// The operator's proxy and certificates.
    pub network: BTreeMap<String, String>,
}

impl AppState {
    pub fn team(&self) -> Result<&Team, ServiceError> {
        self.runs
            .services
            .team
            .as_ref()
            .ok_or_else(|| ServiceError::NotFound("this server is not in team mode".to_owned()))
    }
}
