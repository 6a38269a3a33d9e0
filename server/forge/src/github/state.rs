//! The answer to `state.graphql`, and what it means for a delivery.

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::checks::Checks;
use super::contexts::{Check, Context, Suite};
use super::graphql::Nodes;
use super::rules::Rules;
use crate::shared::{CHECKS_AFTER_FAILURE, waiting};
use crate::{Error, MoreChecks, PullState, Readiness, Removal, Result, Status};

pub const QUERY: &str = include_str!("state.graphql");

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Repository {
    merge_commit_allowed: bool,
    squash_merge_allowed: bool,
    rebase_merge_allowed: bool,
    /// The default branch's folder of workflows.
    #[serde(rename = "object")]
    workflows: Option<IgnoredAny>,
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
    review_requests: Option<Count>,
    review_threads: Option<Nodes<Thread>>,
    base_ref_name: Option<String>,
    /// Absent if GitHub has refused to show it.
    base_ref: Option<BaseRef>,
    timeline_items: Option<Nodes<RemovalEvent>>,
    recent_commits: Option<Nodes<PullCommit<Summary>>>,
    commits: Nodes<PullCommit<Commit>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Count {
    total_count: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Thread {
    is_resolved: bool,
    comments: Option<Nodes<ThreadComment>>,
}

#[derive(Deserialize)]
struct ThreadComment {
    id: Option<String>,
}

#[derive(Deserialize)]
struct BaseRef {
    target: Option<Summary>,
    #[serde(flatten)]
    rules: Rules,
}

#[derive(Deserialize)]
struct RemovalEvent {
    id: String,
    reason: Option<String>,
}

#[derive(Deserialize)]
struct PullCommit<C> {
    commit: C,
}

/// A commit with the overall state of its checks, if it has any.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Summary {
    status_check_rollup: Option<RollupState>,
}

#[derive(Deserialize)]
struct RollupState {
    state: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Commit {
    oid: String,
    check_suites: Option<Nodes<Suite>>,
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
    nodes: Option<Vec<Option<Context>>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct PageInfo {
    has_next_page: bool,
    end_cursor: Option<String>,
}

/// The head commit's checks, from all pages.
#[derive(Default)]
pub struct Reported {
    checks: Vec<Check>,
    runs: Vec<Check>,
    has_unreadable_check: bool,
}

impl Repository {
    pub fn merge_method(&self) -> Option<&'static str> {
        let rules = self.pull_request.rules();
        [
            ("MERGE", self.merge_commit_allowed),
            ("SQUASH", self.squash_merge_allowed),
            ("REBASE", self.rebase_merge_allowed),
        ]
        .into_iter()
        .find(|(method, is_allowed)| *is_allowed && rules.allows(method))
        .map(|(method, _)| method)
    }

    /// `required` has the names of required checks that this answer does not show.
    pub fn status(&self, reported: &Reported, mut required: Vec<String>) -> Result<Status> {
        let pull = &self.pull_request;
        let state = match (pull.state.as_str(), &pull.merge_commit) {
            ("MERGED", Some(commit)) => PullState::Merged(commit.oid.clone()),
            ("MERGED", None) => return Err(Error::transient("GitHub has not named the merge commit yet")),
            ("CLOSED", _) => PullState::Closed,
            _ => PullState::Open,
        };
        required.extend(pull.rules().required_checks().map(String::from));
        let checks = Checks::new(&reported.checks, &reported.runs, &required, pull.rules().requires_unnamed_checks());
        let more_checks = if !checks.counts_all() {
            MoreChecks::No
        } else if checks.is_empty() && self.shows_signs_of_ci() {
            MoreChecks::Likely
        } else {
            MoreChecks::Possible
        };
        Ok(Status {
            head: pull.head_ref_oid.clone(),
            base: pull.base_ref_name.clone(),
            state,
            readiness: pull.readiness(&checks, reported.has_unreadable_check),
            more_checks,
            has_queue: pull.is_merge_queue_enabled,
            last_removal: pull.last_removal(),
        })
    }

    fn shows_signs_of_ci(&self) -> bool {
        let pull = &self.pull_request;
        let base_tip = pull.base_ref.as_ref().and_then(|base| base.target.as_ref());
        self.workflows.is_some()
            || base_tip.is_some_and(|tip| tip.status_check_rollup.is_some())
            || pull.last_check_state().is_some()
    }
}

impl PullRequest {
    /// The commit that the checks belong to. Just after a push, that is still the previous head.
    pub fn checked_commit(&self) -> Option<&str> {
        self.commits.nodes.last().map(|node| node.commit.oid.as_str())
    }

    /// Moves this page of checks into `reported`, and gives the next page's cursor.
    pub fn take_checks(&mut self, reported: &mut Reported) -> Option<String> {
        let commit = &mut self.commits.nodes.last_mut()?.commit;
        let suites = commit.check_suites.take().map(|suites| suites.nodes).unwrap_or_default();
        reported.runs = suites.into_iter().filter_map(Suite::into_check).collect();
        let page = &mut commit.status_check_rollup.as_mut()?.contexts;
        for context in page.nodes.take().unwrap_or_default() {
            match context {
                Some(context) => reported.checks.push(context.into()),
                None => reported.has_unreadable_check = true,
            }
        }
        page.page_info.end_cursor.take().filter(|_| page.page_info.has_next_page)
    }

    /// The base branch, if it blocks the merge and its protection may be hidden from this answer.
    pub fn base_with_hidden_protection(&self) -> Option<&str> {
        let is_blocked = matches!(self.merge_state_status.as_str(), "BLOCKED" | "BEHIND");
        self.base_ref_name.as_deref().filter(|_| is_blocked && self.rules().hides_protection())
    }

    /// Whether the thread that begins with this comment must be resolved before a merge.
    pub fn is_blocked_by_thread(&self, comment_id: Option<&str>) -> bool {
        let begins_with_it = |thread: &Thread| {
            let first = thread.comments.as_ref().and_then(|comments| comments.nodes.first());
            first.and_then(|comment| comment.id.as_deref()) == comment_id
        };
        self.rules().requires_resolved_threads() && self.open_threads().any(begins_with_it)
    }

    fn rules(&self) -> &Rules {
        self.base_ref.as_ref().map_or(&Rules::UNKNOWN, |base| &base.rules)
    }

    fn open_threads(&self) -> impl Iterator<Item = &Thread> {
        self.review_threads.iter().flat_map(|threads| &threads.nodes).filter(|thread| !thread.is_resolved)
    }

    /// The state of the checks on the newest commit that has any.
    fn last_check_state(&self) -> Option<&str> {
        let mut commits = self.recent_commits.iter().flat_map(|commits| &commits.nodes).rev();
        commits.find_map(|node| node.commit.status_check_rollup.as_ref()).map(|rollup| rollup.state.as_str())
    }

    fn last_removal(&self) -> Option<Removal> {
        let event = self.timeline_items.as_ref()?.nodes.last()?;
        let reason = event.reason.clone().unwrap_or_else(|| "GitHub gave no reason".into());
        match reason.to_lowercase().as_str() {
            // A merge is a removal too.
            "merged" => None,
            kind => {
                let is_by_person = matches!(kind, "manual" | "queue_cleared");
                Some(Removal { id: event.id.clone(), reason, is_by_person })
            }
        }
    }

    fn readiness(&self, checks: &Checks, has_unreadable_check: bool) -> Readiness {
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
        if let Some(obstacle) = checks.obstacle() {
            return obstacle;
        }
        if checks.counts_all() {
            if self.merge_state_status == "UNSTABLE" && (checks.is_empty() || has_unreadable_check) {
                return waiting("a check that has not passed, and that GitHub does not show (UNSTABLE)");
            }
            if checks.is_empty() && matches!(self.last_check_state(), Some("FAILURE" | "ERROR")) {
                return waiting(CHECKS_AFTER_FAILURE);
            }
        }
        if self.mergeable != "MERGEABLE" {
            return waiting(format!("GitHub to work out whether it can be merged ({})", self.mergeable));
        }
        match self.merge_state_status.as_str() {
            _ if self.is_draft => Readiness::NeedsPeople("the draft to be marked as ready".into()),
            "BEHIND" if !self.is_merge_queue_enabled => Readiness::Behind,
            "BLOCKED" => self.blocked(),
            "BEHIND" if self.lacks_approval() || self.lacks_resolved_threads() => self.blocked(),
            "CLEAN" | "UNSTABLE" | "HAS_HOOKS" | "BEHIND" => Readiness::Ready,
            other => waiting(format!("GitHub's merge state to change from {other}")),
        }
    }

    fn lacks_approval(&self) -> bool {
        matches!(self.review_decision.as_deref(), Some("REVIEW_REQUIRED" | "CHANGES_REQUESTED"))
    }

    fn lacks_resolved_threads(&self) -> bool {
        self.rules().requires_resolved_threads() && self.open_threads().next().is_some()
    }

    /// GitHub does not say what blocks a pull request, so this names what it can be.
    fn blocked(&self) -> Readiness {
        // `reviewDecision` can be null while a code owner's review is awaited.
        let is_review_requested = self.review_requests.as_ref().is_some_and(|requests| requests.total_count > 0);
        let mut awaited = Vec::new();
        if self.lacks_approval() || (self.review_decision.is_none() && is_review_requested) {
            awaited.push("an approving review".to_owned());
        }
        let open_threads = self.open_threads().count();
        let may_hide_the_rule = awaited.is_empty() && self.rules().hides_protection();
        if open_threads > 0 && (self.rules().requires_resolved_threads() || may_hide_the_rule) {
            awaited.push(format!("conversations to be resolved ({open_threads} open)"));
        }
        let awaited = awaited.join(" and ");
        let rules = Vec::from_iter(self.rules().unverifiable()).join(", ");
        match (awaited.is_empty(), rules.is_empty()) {
            (false, true) => Readiness::NeedsPeople(awaited),
            (false, false) => Readiness::NeedsPeople(format!("{awaited}, and perhaps the base branch's rules {rules}")),
            (true, false) => Readiness::Blocked(format!("the base branch's rules to be met: {rules} (BLOCKED)")),
            (true, true) => Readiness::Blocked("a rule or a review that GitHub does not name (BLOCKED)".into()),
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
            "timelineItems": {"nodes": [null]}, "commits": {"nodes": [{"commit": {"oid": "new"}}]},
        });
        pull.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        let repository = json!({
            "mergeCommitAllowed": true, "squashMergeAllowed": true, "rebaseMergeAllowed": true, "pullRequest": pull,
        });
        serde_json::from_value(repository).unwrap()
    }

    #[track_caller]
    fn check(changes: Value, expected: &str) {
        let (mut repository, mut reported) = (repository(changes), Reported::default());
        repository.pull_request.take_checks(&mut reported);
        let status = format!("{:?}", repository.status(&reported, Vec::new()).unwrap());
        assert!(status.contains(expected), "{status}");
    }

    fn head_with(checks: &[Value]) -> Value {
        let contexts = json!({"pageInfo": {"hasNextPage": false}, "nodes": checks});
        json!({"nodes": [{"commit": {"oid": "new", "statusCheckRollup": {"contexts": contexts}}}]})
    }

    fn status(name: &str, state: &str, is_required: bool) -> Value {
        json!({"__typename": "StatusContext", "context": name, "state": state, "isRequired": is_required})
    }

    fn ruleset(kind: &str, parameters: Value) -> Value {
        json!({"rules": {"nodes": [null, {"type": kind, "parameters": parameters}]}})
    }

    #[test]
    fn maps_merge_states() {
        check(json!({}), "Ready");
        check(json!({"baseRef": null}), "Ready");
        check(json!({"mergeable": "CONFLICTING"}), "Conflict");
        check(json!({"mergeable": "UNKNOWN"}), "Waiting");
        check(json!({"headRefOid": "newer"}), "last push");
        check(json!({"isDraft": true}), "NeedsPeople(\"the draft");
        check(json!({"isInMergeQueue": true}), "Queued");
        check(json!({"mergeStateStatus": "BEHIND"}), "Behind");
        check(json!({"mergeStateStatus": "BEHIND", "isMergeQueueEnabled": true}), "Ready");
        check(json!({"mergeStateStatus": "NOVEL"}), "from NOVEL");
    }

    #[test]
    fn waits_for_a_required_check_that_has_not_reported() {
        for base in [
            json!({"refUpdateRule": {"requiredStatusCheckContexts": ["test"]}}),
            ruleset("REQUIRED_STATUS_CHECKS", json!({"requiredStatusChecks": [{"context": "test"}]})),
        ] {
            check(json!({"baseRef": base}), "not reported: test");
            check(json!({"baseRef": base, "commits": head_with(&[status("test", "SUCCESS", true)])}), "Ready");
        }
    }

    #[test]
    fn a_check_that_is_not_shown_has_not_passed() {
        let commits = head_with(&[Value::Null, status("test", "SUCCESS", false)]);
        check(json!({"commits": commits}), "Ready");
        check(json!({"commits": commits, "mergeStateStatus": "UNSTABLE"}), "does not show");
        check(json!({"mergeStateStatus": "UNSTABLE"}), "does not show");
    }

    #[test]
    fn expects_checks_where_there_are_signs_of_ci() {
        let checked = |state| json!({"statusCheckRollup": {"state": state}});
        let earlier = |state| json!({"recentCommits": {"nodes": [{"commit": checked(state)}, {"commit": {}}]}});
        check(json!({}), "more_checks: Possible");
        check(json!({"baseRef": {"target": checked("SUCCESS")}}), "Ready, more_checks: Likely");
        check(earlier("SUCCESS"), "Ready, more_checks: Likely");
        check(earlier("FAILURE"), CHECKS_AFTER_FAILURE);
        check(json!({"commits": head_with(&[status("test", "SUCCESS", true)])}), "more_checks: No");
    }

    #[test]
    fn a_rule_that_waits_for_ci_makes_every_check_count() {
        let commits = head_with(&[status("test", "SUCCESS", true), status("audit", "FAILURE", false)]);
        check(json!({"commits": commits}), "Ready");
        check(json!({"commits": commits, "baseRef": ruleset("WORKFLOWS", Value::Null)}), "ChecksFailed");
    }

    #[test]
    fn names_what_may_block() {
        let blocked = |decision: Option<&str>, base: Value, is_resolved: bool| {
            json!({
                "mergeStateStatus": "BLOCKED", "reviewDecision": decision, "baseRef": base,
                "reviewThreads": {"nodes": [{"isResolved": is_resolved}]},
            })
        };
        let (review, only_approval) = (Some("REVIEW_REQUIRED"), "NeedsPeople(\"an approving review\")");
        let strict = json!({"refUpdateRule": {"requiresLinearHistory": true, "requiresConversationResolution": true}});
        check(blocked(review, strict.clone(), true), only_approval);
        check(blocked(review, ruleset("REQUIRED_LINEAR_HISTORY", Value::Null), false), only_approval);
        check(blocked(review, strict.clone(), false), "review and conversations to be resolved (1 open)");
        check(blocked(Some("APPROVED"), strict.clone(), false), "NeedsPeople(\"conversations");
        check(blocked(review, ruleset("NOVEL", Value::Null), true), "perhaps the base branch's rules NOVEL");
        check(
            blocked(None, ruleset("UPDATE", Value::Null), true),
            "Blocked(\"the base branch's rules to be met: UPDATE",
        );
        check(blocked(None, json!({"refUpdateRule": {"requiresSignatures": true}}), true), "REQUIRED_SIGNATURES");
        check(blocked(None, strict, true), "Blocked(");
        check(json!({"mergeStateStatus": "BLOCKED", "reviewRequests": {"totalCount": 1}}), only_approval);
    }

    #[test]
    fn picks_the_first_merge_method_that_the_rules_allow() {
        let method = |base| repository(json!({"baseRef": base})).merge_method();
        assert_eq!(method(json!({})), Some("MERGE"));
        assert_eq!(method(ruleset("REQUIRED_LINEAR_HISTORY", Value::Null)), Some("SQUASH"));
        assert_eq!(method(ruleset("PULL_REQUEST", json!({"allowedMergeMethods": ["REBASE"]}))), Some("REBASE"));
    }
}
