//! Finds the Actions jobs behind failed checks. A check's link has a job's place in its run, and its log needs its ID.

use serde::Deserialize;

use super::Gitea;
use super::checks::Check;
use crate::Result;
use crate::http::segment;

#[derive(Deserialize)]
struct Runs {
    workflow_runs: Vec<Run>,
}

#[derive(Deserialize)]
struct Run {
    id: u64,
    html_url: String,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Jobs {
    Forgejo(Vec<Job>),
    Gitea { jobs: Vec<Job> },
}

#[derive(Deserialize)]
struct Job {
    id: u64,
    name: String,
}

impl Run {
    /// A check's link may lack the host.
    fn has_reported(&self, check: &Check) -> bool {
        let run = check.target_url.rsplit_once("/jobs/");
        check.has_failed() && run.is_some_and(|(run, _)| run.contains("/actions/runs/") && self.html_url.ends_with(run))
    }
}

impl Gitea {
    /// Errors are ignored, since a failed check is worth reporting without its log. Older servers have no API for this,
    /// and Gitea 1.25 lists runs only to the repository's owners.
    pub(super) async fn find_jobs(&self, commit: &str, checks: &mut [Check]) {
        if checks.iter().any(|check| check.has_failed() && check.target_url.contains("/actions/runs/")) {
            let _ = self.try_to_find_jobs(commit, checks).await;
        }
    }

    async fn try_to_find_jobs(&self, commit: &str, checks: &mut [Check]) -> Result<()> {
        let page = format!("limit={}&page=1", super::PAGE_SIZE);
        let runs: Runs =
            self.api.get(&format!("{}/actions/runs?head_sha={}&{page}", self.repo, segment(commit))).await?;
        for run in runs.workflow_runs {
            if !checks.iter().any(|check| run.has_reported(check)) {
                continue;
            }
            let (Jobs::Forgejo(jobs) | Jobs::Gitea { jobs }) =
                self.api.get(&format!("{}/actions/runs/{}/jobs?{page}", self.repo, run.id)).await?;
            for check in checks.iter_mut().filter(|check| run.has_reported(check)) {
                // The context is `WORKFLOW / JOB (EVENT)`.
                let name = check.context.rsplit_once(" (").map_or("", |(name, _)| name);
                check.job = jobs.iter().find(|job| name.ends_with(&format!(" / {}", job.name))).map(|job| job.id);
            }
        }
        Ok(())
    }
}
