//! A merge request, and what its state means for a delivery.

use serde::Deserialize;

use crate::shared::waiting;
use crate::{FailedCheck, Pull, PullState, Readiness};

#[derive(Deserialize)]
pub struct Settings {
    only_allow_merge_if_pipeline_succeeds: Option<bool>,
    allow_merge_on_skipped_pipeline: Option<bool>,
    merge_trains_enabled: Option<bool>,
    pub path_with_namespace: String,
}

impl Settings {
    pub fn has_trains(&self) -> bool {
        self.merge_trains_enabled == Some(true)
    }
}

#[derive(Deserialize)]
pub struct MergeRequest {
    iid: u64,
    web_url: String,
    title: String,
    description: Option<String>,
    state: String,
    #[serde(default)]
    pub draft: bool,
    /// Absent while GitLab prepares a new merge request.
    pub sha: Option<String>,
    merge_commit_sha: Option<String>,
    squash_commit_sha: Option<String>,
    pub source_branch: String,
    pub target_branch: String,
    pub source_project_id: Option<u64>,
    pub target_project_id: u64,
    detailed_merge_status: Option<String>,
    has_conflicts: Option<bool>,
    blocking_discussions_resolved: Option<bool>,
    /// It may still be that of an earlier commit.
    pub head_pipeline: Option<Pipeline>,
    pub diff_refs: Option<DiffRefs>,
}

#[derive(Deserialize)]
pub struct DiffRefs {
    pub start_sha: Option<String>,
    pub head_sha: Option<String>,
}

#[derive(Deserialize)]
pub struct Pipeline {
    pub id: u64,
    pub sha: String,
    #[serde(rename = "ref")]
    reference: String,
    status: String,
    web_url: String,
}

impl Pipeline {
    /// Merged-results and train pipelines run on a commit of GitLab's making.
    pub fn runs_on_a_merge(&self) -> bool {
        self.reference.starts_with("refs/merge-requests/") && !self.reference.ends_with("/head")
    }

    fn as_failure(&self) -> Readiness {
        let name = format!("pipeline {} ({})", self.id, self.status);
        Readiness::ChecksFailed(vec![FailedCheck { name, url: self.web_url.clone(), is_required: true, job: None }])
    }

    fn as_wait(&self) -> Readiness {
        waiting(format!("pipeline {} ({})", self.id, self.status))
    }
}

impl MergeRequest {
    pub fn joins(&self, head: &str, base: Option<&str>) -> bool {
        self.source_branch == head && base.is_none_or(|base| self.target_branch == base) && !self.is_from_fork()
    }

    pub fn is_from_fork(&self) -> bool {
        self.source_project_id != Some(self.target_project_id)
    }

    pub fn head(&self) -> String {
        self.sha.clone().unwrap_or_default()
    }

    pub fn pull_state(&self) -> PullState {
        match self.state.as_str() {
            // A fast-forward makes no commit of its own.
            "merged" => PullState::Merged(
                self.merge_commit_sha.clone().or_else(|| self.squash_commit_sha.clone()).unwrap_or_else(|| self.head()),
            ),
            "closed" => PullState::Closed,
            _ => PullState::Open,
        }
    }

    pub fn into_pull(self) -> Pull {
        let (head, state, body) = (self.head(), self.pull_state(), self.description.unwrap_or_default());
        Pull { number: self.iid, url: self.web_url, title: self.title, body, head, state }
    }

    /// `pipeline` is the head commit's own, if it has one.
    pub fn readiness(&self, settings: &Settings, pipeline: Option<&Pipeline>) -> Readiness {
        if self.state != "opened" {
            return waiting(format!("a merge request in the state {}", self.state));
        }
        let status = self.detailed_merge_status.as_deref().unwrap_or("unchecked");
        match status {
            "checking" | "unchecked" | "preparing" | "approvals_syncing" => {
                return waiting(format!("GitLab to work out whether it can be merged ({status})"));
            }
            "conflict" | "need_rebase" => return Readiness::Conflict,
            "commits_status" => return waiting("the branch to have commits (commits_status)"),
            // The status names only the first of its obstacles.
            _ if self.has_conflicts == Some(true) => return Readiness::Conflict,
            _ => {}
        }
        let needs_pipeline = settings.only_allow_merge_if_pipeline_succeeds == Some(true)
            || matches!(status, "ci_must_pass" | "ci_still_running");
        match pipeline.map(|pipeline| (pipeline, pipeline.status.as_str())) {
            None if needs_pipeline => return waiting("a pipeline for the last commit"),
            None | Some((_, "success")) => {}
            Some((_, "skipped")) if settings.allow_merge_on_skipped_pipeline == Some(true) => {}
            Some((pipeline, "failed" | "canceled" | "skipped")) if needs_pipeline => {
                return pipeline.as_failure();
            }
            Some((_, "failed" | "canceled" | "skipped" | "manual")) if !needs_pipeline => {}
            // A train takes nobody whose pipeline is still running.
            Some((pipeline, _)) if needs_pipeline || settings.has_trains() => return pipeline.as_wait(),
            Some(_) => {}
        }
        match status {
            _ if self.draft => waiting("the draft to be marked as ready"),
            "mergeable" => Readiness::Ready,
            "discussions_not_resolved" => waiting("its threads to be resolved"),
            "not_approved" | "requested_changes" if self.blocking_discussions_resolved == Some(false) => {
                waiting("an approval, and its threads to be resolved")
            }
            "not_approved" | "requested_changes" => Readiness::NeedsApproval,
            other => waiting(format!("GitLab's merge status to change from {other}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn request(changes: Value) -> MergeRequest {
        let mut request = json!({
            "iid": 1, "web_url": "", "title": "", "state": "opened", "sha": "head",
            "source_branch": "run", "target_branch": "main", "source_project_id": 1, "target_project_id": 1,
        });
        request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        from_value(request).unwrap()
    }

    #[test]
    fn maps_merge_statuses_and_pipelines() {
        for (status, needs_pipeline, pipeline, expected) in [
            ("mergeable", false, None, "Ready"),
            ("mergeable", false, Some("failed"), "Ready"),
            ("mergeable", false, Some("running"), "Ready"),
            ("mergeable", true, Some("success"), "Ready"),
            ("mergeable", true, None, "a pipeline for the last commit"),
            ("checking", true, Some("success"), "(checking)"),
            ("ci_must_pass", true, Some("failed"), "ChecksFailed"),
            ("ci_must_pass", true, Some("skipped"), "ChecksFailed"),
            ("ci_must_pass", true, Some("manual"), "Waiting(\"pipeline 9 (manual)"),
            ("not_approved", true, Some("running"), "Waiting(\"pipeline 9 (running)"),
            ("not_approved", true, Some("canceled"), "ChecksFailed"),
            ("not_approved", true, Some("success"), "NeedsApproval"),
            ("need_rebase", true, None, "Conflict"),
            ("novel", false, None, "from novel"),
        ] {
            let settings =
                json!({"only_allow_merge_if_pipeline_succeeds": needs_pipeline, "path_with_namespace": "a/b"});
            let pipeline: Option<Pipeline> = pipeline.map(|status| {
                from_value(json!({"id": 9, "sha": "head", "ref": "run", "status": status, "web_url": ""})).unwrap()
            });
            let request = request(json!({"detailed_merge_status": status}));
            let readiness = format!("{:?}", request.readiness(&from_value(settings).unwrap(), pipeline.as_ref()));
            assert!(readiness.contains(expected), "{status}: {readiness}");
        }
    }

    #[test]
    fn names_the_commit_of_each_kind_of_merge() {
        for (merge, squash, expected) in [(Some("m"), Some("s"), "m"), (None, Some("s"), "s"), (None, None, "head")] {
            let merged = request(json!({"state": "merged", "merge_commit_sha": merge, "squash_commit_sha": squash}));
            assert_eq!(merged.pull_state(), PullState::Merged(expected.into()));
        }
    }
}
