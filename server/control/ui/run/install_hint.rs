//! Shows how a slow startup can become a cached install.

use zeroshot_protocol::submission::Submission;

use super::view::{Phase, RunView};
use crate::ui::components::{Status, TimeSpan};

/// A startup that is quicker would gain too little.
const SLOW_MILLISECONDS: i64 = 5000;

pub struct InstallHint {
    pub startup: TimeSpan,
    /// The project file that runs the same script as its install.
    pub project_file: String,
}

impl InstallHint {
    /// `None` unless the startup was slow, and the project has no install.
    pub fn of(view: &RunView, submission: &Submission) -> Option<Self> {
        let phase = |source: &str| view.before.iter().find(|phase| phase.source == source);
        let has_succeeded = |phase: &&Phase| matches!(phase.badge.status, Status::Succeeded);
        let startup = phase("@startup").filter(has_succeeded).filter(|_| phase("@install").is_none())?.span;
        let script = submission.environment.startup.as_deref()?;
        let is_slow = startup.length() >= SLOW_MILLISECONDS;
        is_slow.then(|| Self { startup, project_file: zeroshot_protocol::project::text_with_install(script) })
    }
}
