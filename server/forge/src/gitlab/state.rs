//! A merge request, and what its state means for a delivery.

use serde::Deserialize;

use super::pipeline::Pipeline;
use crate::shared::{CHECKS_AFTER_FAILURE, waiting};
use crate::{Pull, PullState, Readiness};

#[derive(Deserialize)]
pub struct Settings {
    only_allow_merge_if_pipeline_succeeds: Option<bool>,
    allow_merge_on_skipped_pipeline: Option<bool>,
    merge_trains_enabled: Option<bool>,
    squash_option: Option<String>,
    pub path_with_namespace: String,
}

impl Settings {
    pub fn has_trains(&self) -> bool {
        self.merge_trains_enabled == Some(true)
    }

    pub fn requires_squash(&self) -> bool {
        self.squash_option.as_deref() == Some("always")
    }

    pub fn squashes_by_default(&self) -> bool {
        matches!(self.squash_option.as_deref(), Some("always" | "default_on"))
    }
}

#[derive(Deserialize)]
pub struct MergeRequest {
    pub iid: u64,
    web_url: String,
    pub title: String,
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
    /// This may still be an earlier commit's pipeline.
    pub head_pipeline: Option<Pipeline>,
    pub diff_refs: Option<DiffRefs>,
}

#[derive(Deserialize)]
pub struct DiffRefs {
    pub start_sha: Option<String>,
    pub head_sha: Option<String>,
}

impl MergeRequest {
    pub fn has_branches(&self, head: &str, base: Option<&str>) -> bool {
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
        let head = self.head();
        let state = self.pull_state();
        let body = self.description.unwrap_or_default();
        Pull { number: self.iid, url: self.web_url, title: self.title, body, head, state }
    }

    pub fn needs_pipeline(&self, settings: &Settings) -> bool {
        settings.only_allow_merge_if_pipeline_succeeds == Some(true)
            || matches!(self.detailed_merge_status.as_deref(), Some("ci_must_pass" | "ci_still_running"))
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
        let needs_pipeline = self.needs_pipeline(settings);
        let may_skip = !needs_pipeline || settings.allow_merge_on_skipped_pipeline == Some(true);
        let has_failed_before = self.head_pipeline.as_ref().is_some_and(|earlier| earlier.status == "failed");
        match pipeline.map(|pipeline| (pipeline, pipeline.status.as_str())) {
            None if needs_pipeline => return waiting("a pipeline for the last commit"),
            None if has_failed_before => return waiting(CHECKS_AFTER_FAILURE),
            None | Some((_, "success")) => {}
            Some((_, "skipped")) if may_skip => {}
            Some((pipeline, "failed" | "skipped")) => return Readiness::ChecksFailed(vec![pipeline.as_failure()]),
            Some((pipeline, "canceled" | "canceling")) => return waiting(format!("another run of {pipeline}")),
            Some((pipeline, "manual")) => {
                let what = format!("someone to start the manual job of {pipeline}");
                return if needs_pipeline { waiting(what) } else { Readiness::NeedsPeople(what) };
            }
            Some((pipeline, _)) => return Readiness::ChecksRunning(pipeline.to_string()),
        }
        let people = |what: &str| Readiness::NeedsPeople(what.to_owned());
        match status {
            _ if self.draft => people("the draft to be marked as ready"),
            "mergeable" => Readiness::Ready,
            "discussions_not_resolved" => people("its threads to be resolved"),
            "not_approved" | "requested_changes" if self.blocking_discussions_resolved == Some(false) => {
                people("an approving review, and its threads to be resolved")
            }
            "not_approved" | "requested_changes" => people("an approving review"),
            "jira_association_missing"
            | "locked_lfs_files"
            | "locked_paths"
            | "merge_request_blocked"
            | "merge_time"
            | "security_policy_violations"
            | "title_regex" => Readiness::Blocked(format!("the project's rules to be met ({status})")),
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
            ("mergeable", false, Some("failed"), "ChecksFailed"),
            ("mergeable", false, Some("running"), "ChecksRunning"),
            ("mergeable", false, Some("canceled"), "Waiting(\"another run of pipeline 9"),
            ("mergeable", false, Some("manual"), "NeedsPeople"),
            ("mergeable", false, Some("skipped"), "Ready"),
            ("mergeable", true, Some("success"), "Ready"),
            ("mergeable", true, None, "a pipeline for the last commit"),
            ("checking", true, Some("success"), "(checking)"),
            ("ci_must_pass", true, Some("failed"), "ChecksFailed"),
            ("ci_must_pass", true, Some("skipped"), "ChecksFailed"),
            ("ci_must_pass", true, Some("manual"), "Waiting(\"someone to start"),
            ("not_approved", true, Some("running"), "ChecksRunning(\"pipeline 9 (running)"),
            ("not_approved", true, Some("canceled"), "Waiting"),
            ("not_approved", true, Some("success"), "NeedsPeople"),
            ("discussions_not_resolved", true, Some("success"), "NeedsPeople"),
            ("merge_request_blocked", true, Some("success"), "Blocked"),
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
    fn a_failed_pipeline_is_not_mended_by_having_none() {
        let failed = json!({"id": 9, "sha": "earlier", "ref": "run", "status": "failed", "web_url": ""});
        let request = request(json!({"detailed_merge_status": "mergeable", "head_pipeline": failed}));
        let readiness = request.readiness(&from_value(json!({"path_with_namespace": "a/b"})).unwrap(), None);
        assert!(matches!(readiness, Readiness::Waiting(_)), "{readiness:?}");
    }

    #[test]
    fn names_the_commit_of_each_kind_of_merge() {
        for (merge, squash, expected) in [(Some("m"), Some("s"), "m"), (None, Some("s"), "s"), (None, None, "head")] {
            let merged = request(json!({"state": "merged", "merge_commit_sha": merge, "squash_commit_sha": squash}));
            assert_eq!(merged.pull_state(), PullState::Merged(expected.into()));
        }
    }
}
