//! The answer to `state.graphql`, and what it means for a delivery.

use serde::Deserialize;

use super::checks::{self, Context};
use super::graphql::Nodes;
use super::rules::BaseRef;
use crate::shared::waiting;
use crate::{Error, PullState, Readiness, Removal, Result, Status};

pub const QUERY: &str = include_str!("state.graphql");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repository {
    merge_commit_allowed: bool,
    squash_merge_allowed: bool,
    rebase_merge_allowed: bool,
    pub pull_request: PullRequest,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PullRequest {
    pub id: String,
    pub head_ref_oid: String,
    pub is_in_merge_queue: bool,
    pub is_merge_queue_enabled: bool,
    state: String,
    merge_commit: Option<Commit>,
    mergeable: String,
    merge_state_status: String,
    review_decision: Option<String>,
    is_draft: bool,
    base_ref_name: Option<String>,
    base_ref: Option<BaseRef>,
    timeline_items: Option<Nodes<RemovalEvent>>,
    commits: Nodes<PullCommit>,
}

#[derive(Deserialize)]
struct RemovalEvent {
    id: String,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct PullCommit {
    commit: Commit,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    oid: String,
    status_check_rollup: Option<Rollup>,
}

#[derive(Deserialize)]
struct Rollup {
    contexts: Contexts,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Contexts {
    page_info: PageInfo,
    nodes: Vec<Context>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageInfo {
    has_next_page: bool,
    end_cursor: Option<String>,
}

impl Repository {
    pub fn merge_method(&self) -> Option<&'static str> {
        let base = self.pull_request.base_ref.as_ref();
        [
            ("MERGE", self.merge_commit_allowed),
            ("SQUASH", self.squash_merge_allowed),
            ("REBASE", self.rebase_merge_allowed),
        ]
        .into_iter()
        .find(|(method, is_allowed)| *is_allowed && base.is_none_or(|base| base.allows(method)))
        .map(|(method, _)| method)
    }
}

impl PullRequest {
    /// The commit that the checks belong to. Just after a push it is not the head yet.
    pub fn checked_commit(&self) -> Option<&str> {
        self.commits.nodes.last().map(|node| node.commit.oid.as_str())
    }

    /// Moves this page of checks into `checks`, and gives the next page's cursor.
    pub fn take_checks(&mut self, checks: &mut Vec<Context>) -> Option<String> {
        let page = &mut self.commits.nodes.last_mut()?.commit.status_check_rollup.as_mut()?.contexts;
        checks.append(&mut page.nodes);
        page.page_info.end_cursor.take().filter(|_| page.page_info.has_next_page)
    }

    pub fn hides_protection(&self) -> bool {
        self.base_ref.as_ref().is_some_and(BaseRef::hides_protection)
    }

    pub fn status(&self, checks: &[Context]) -> Result<Status> {
        let state = match (self.state.as_str(), &self.merge_commit) {
            ("MERGED", Some(commit)) => PullState::Merged(commit.oid.clone()),
            ("MERGED", None) => return Err(Error::passing("GitHub has not named the merge commit yet")),
            ("CLOSED", _) => PullState::Closed,
            _ => PullState::Open,
        };
        let removal = self.timeline_items.as_ref().and_then(|events| events.nodes.last()).map(|event| Removal {
            id: event.id.clone(),
            reason: event.reason.clone().unwrap_or_else(|| "GitHub gave no reason".into()),
        });
        // A merge is a removal too.
        let last_removal = removal.filter(|removal| !removal.reason.eq_ignore_ascii_case("merged"));
        Ok(Status {
            head: self.head_ref_oid.clone(),
            base: self.base_ref_name.clone(),
            state,
            readiness: self.readiness(checks),
            last_removal,
        })
    }

    fn readiness(&self, checks: &[Context]) -> Readiness {
        if self.state != "OPEN" {
            return waiting(format!("a pull request in the state {}", self.state));
        }
        if self.is_in_merge_queue {
            return Readiness::Queued;
        }
        if self.checked_commit() != Some(&self.head_ref_oid) {
            return waiting("GitHub to take in the last push");
        }
        if self.mergeable == "CONFLICTING" || self.merge_state_status == "DIRTY" {
            return Readiness::Conflict;
        }
        let Some(base) = &self.base_ref else { return waiting("the base branch, which is gone") };
        if let Some(obstacle) = checks::obstacle(checks, base.required_checks()) {
            return obstacle;
        }
        if self.is_draft {
            return waiting("the draft to be marked as ready");
        }
        if self.mergeable != "MERGEABLE" {
            return waiting(format!("GitHub to work out whether it can be merged ({})", self.mergeable));
        }
        let lacks_approval = matches!(self.review_decision.as_deref(), Some("REVIEW_REQUIRED" | "CHANGES_REQUESTED"));
        match self.merge_state_status.as_str() {
            "BEHIND" if !self.is_merge_queue_enabled => Readiness::Behind,
            "BLOCKED" | "BEHIND" if lacks_approval && base.asks_only_for_approval() => Readiness::NeedsApproval,
            "BLOCKED" | "BEHIND" if lacks_approval => {
                waiting("an approval, and whatever else the base branch's rules ask for (BLOCKED)")
            }
            "BLOCKED" => {
                waiting("the base branch's rules to be met, such as signed commits or resolved conversations (BLOCKED)")
            }
            "CLEAN" | "UNSTABLE" | "HAS_HOOKS" | "BEHIND" => Readiness::Ready,
            other => waiting(format!("GitHub's merge state to change from {other}")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn repository(changes: Value) -> Repository {
        let mut pull = json!({
            "id": "PR", "state": "OPEN", "headRefOid": "new", "mergeable": "MERGEABLE", "mergeStateStatus": "CLEAN",
            "isDraft": false, "isInMergeQueue": false, "isMergeQueueEnabled": false, "baseRef": {},
            "timelineItems": {"nodes": []}, "commits": {"nodes": [{"commit": {"oid": "new"}}]},
        });
        pull.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let repository = json!({
            "mergeCommitAllowed": true, "squashMergeAllowed": true, "rebaseMergeAllowed": true, "pullRequest": pull,
        });
        serde_json::from_value(repository).unwrap()
    }

    #[track_caller]
    fn check(changes: Value, checks: &[Value], expected: &str) {
        let checks: Vec<Context> = serde_json::from_value(checks.into()).unwrap();
        let readiness = format!("{:?}", repository(changes).pull_request.readiness(&checks));
        assert!(readiness.contains(expected), "{readiness}");
    }

    fn run(id: u64, name: &str, conclusion: Option<&str>, is_required: bool) -> Value {
        json!({
            "__typename": "CheckRun", "databaseId": id, "name": name, "conclusion": conclusion,
            "status": conclusion.map_or("QUEUED", |_| "COMPLETED"), "isRequired": is_required,
        })
    }

    fn ruleset(kind: &str, parameters: Value) -> Value {
        json!({"rules": {"nodes": [{"type": kind, "parameters": parameters}]}})
    }

    #[test]
    fn maps_merge_states() {
        check(json!({}), &[], "Ready");
        check(json!({"mergeable": "CONFLICTING"}), &[], "Conflict");
        check(json!({"mergeable": "UNKNOWN"}), &[], "Waiting");
        check(json!({"isDraft": true}), &[], "draft");
        check(json!({"isInMergeQueue": true}), &[], "Queued");
        check(json!({"mergeStateStatus": "BEHIND"}), &[], "Behind");
        check(json!({"mergeStateStatus": "BEHIND", "isMergeQueueEnabled": true}), &[], "Ready");
        check(json!({"mergeStateStatus": "NOVEL"}), &[], "from NOVEL");
    }

    #[test]
    fn counts_the_newest_required_checks_of_the_head() {
        check(json!({}), &[run(1, "lint", Some("FAILURE"), false), run(2, "docs", None, false)], "Ready");
        check(json!({}), &[run(1, "test", Some("TIMED_OUT"), true)], "ChecksFailed");
        check(json!({}), &[run(2, "test", None, true), run(1, "test", Some("FAILURE"), true)], "checks: test");
        check(json!({"headRefOid": "newer"}), &[run(1, "test", Some("SUCCESS"), true)], "last push");
        let status = json!({"__typename": "StatusContext", "context": "test", "state": "ERROR", "isRequired": true});
        check(json!({}), &[status, run(1, "test", Some("SUCCESS"), true)], "ChecksFailed");
    }

    #[test]
    fn waits_for_a_required_check_that_has_not_reported() {
        for base in [
            json!({"refUpdateRule": {"requiredStatusCheckContexts": ["test"]}}),
            ruleset("REQUIRED_STATUS_CHECKS", json!({"requiredStatusChecks": [{"context": "test"}]})),
        ] {
            check(json!({"baseRef": base}), &[], "checks: test");
            check(json!({"baseRef": base}), &[run(1, "test", Some("SUCCESS"), false)], "checks: test");
            check(json!({"baseRef": base}), &[run(1, "test", Some("SKIPPED"), true)], "Ready");
        }
    }

    #[test]
    fn blames_approval_only_when_nothing_else_can_block() {
        let blocked =
            |base| json!({"mergeStateStatus": "BLOCKED", "reviewDecision": "REVIEW_REQUIRED", "baseRef": base});
        let approval = json!({"requiredApprovingReviewCount": 1});
        check(blocked(json!({"refUpdateRule": approval})), &[], "NeedsApproval");
        check(blocked(ruleset("PULL_REQUEST", approval)), &[], "NeedsApproval");
        let signed = json!({"requiredApprovingReviewCount": 1, "requiresSignatures": true});
        check(blocked(json!({"refUpdateRule": signed})), &[], "Waiting");
        check(blocked(json!({"refUpdateRule": {}})), &[], "Waiting");
        check(blocked(json!({})), &[], "NeedsApproval");
    }

    #[test]
    fn picks_the_first_merge_method_that_the_rules_allow() {
        let method = |base| repository(json!({"baseRef": base})).merge_method();
        assert_eq!(method(json!({})), Some("MERGE"));
        assert_eq!(method(ruleset("REQUIRED_LINEAR_HISTORY", Value::Null)), Some("SQUASH"));
        assert_eq!(method(ruleset("PULL_REQUEST", json!({"allowedMergeMethods": ["REBASE"]}))), Some("REBASE"));
    }
}
