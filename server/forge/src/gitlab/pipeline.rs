//! A pipeline and its failed jobs.

use std::fmt;

use serde::Deserialize;

use crate::shared::waiting;
use crate::{FailedCheck, Readiness};

/// The values of a job's `failure_reason` that no change to the code can mend.
const INFRASTRUCTURE_FAILURES: [&str; 8] = [
    "api_failure",
    "ci_quota_exceeded",
    "data_integrity_failure",
    "no_matching_runner",
    "runner_system_failure",
    "runner_unsupported",
    "scheduler_failure",
    "stuck_or_timeout_failure",
];

#[derive(Deserialize)]
pub struct Pipeline {
    pub id: u64,
    pub sha: String,
    #[serde(rename = "ref")]
    reference: String,
    pub status: String,
    web_url: String,
    yaml_errors: Option<String>,
}

#[derive(Deserialize)]
pub struct ListedPipeline {
    pub id: u64,
    pub status: String,
}

#[derive(Deserialize)]
pub struct Job {
    id: u64,
    name: String,
    web_url: String,
    allow_failure: bool,
    failure_reason: Option<String>,
}

impl Job {
    fn infrastructure_failure(&self) -> Option<String> {
        let reason = self.failure_reason.as_deref().filter(|reason| INFRASTRUCTURE_FAILURES.contains(reason))?;
        Some(format!("{} ({reason})", self.name))
    }

    fn into_failure(self) -> FailedCheck {
        FailedCheck {
            name: self.name,
            url: self.web_url,
            is_blocking: !self.allow_failure,
            details: String::new(),
            job: Some(self.id),
        }
    }
}

impl Pipeline {
    /// Merged-results and train pipelines run on a merge commit that GitLab has made.
    pub fn runs_on_a_merge(&self) -> bool {
        self.reference.starts_with("refs/merge-requests/") && !self.reference.ends_with("/head")
    }

    pub fn as_failure(&self) -> FailedCheck {
        FailedCheck {
            name: self.to_string(),
            url: self.web_url.clone(),
            is_blocking: true,
            details: self.yaml_errors.clone().unwrap_or_default(),
            job: None,
        }
    }

    /// What a pipeline that did not succeed means for a delivery, given its failed jobs.
    pub fn classify_failure(&self, failed: Vec<Job>) -> Readiness {
        let blocking = Vec::from_iter(failed.iter().filter(|job| !job.allow_failure));
        let not_run = Vec::from_iter(blocking.iter().filter_map(|job| job.infrastructure_failure()));
        let mut checks = Vec::new();
        if blocking.is_empty() {
            // No job is to blame: the pipeline was skipped, or is invalid, or a child of it failed.
            checks.push(self.as_failure());
        } else if not_run.len() == blocking.len() {
            return waiting(format!("another run of jobs that GitLab could not run: {}", not_run.join(", ")));
        }
        checks.extend(failed.into_iter().map(Job::into_failure));
        Readiness::ChecksFailed(checks)
    }
}

impl fmt::Display for Pipeline {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "pipeline {} ({})", self.id, self.status)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn only_a_job_that_ran_is_blamed_on_the_code() {
        let classify_failure = |reasons: &[&str]| {
            let pipeline =
                json!({"id": 9, "sha": "", "ref": "", "status": "failed", "web_url": "", "yaml_errors": "No stage"});
            let job = |reason| {
                json!({
                    "id": 1, "name": "test", "web_url": "", "allow_failure": false, "failure_reason": reason,
                })
            };
            let jobs = from_value(reasons.iter().map(job).collect()).unwrap();
            format!("{:?}", from_value::<Pipeline>(pipeline).unwrap().classify_failure(jobs))
        };
        assert!(classify_failure(&["ci_quota_exceeded"]).starts_with("Waiting"));
        assert!(classify_failure(&["ci_quota_exceeded", "script_failure"]).starts_with("ChecksFailed"));
        assert!(classify_failure(&[]).contains("No stage"));
    }
}
