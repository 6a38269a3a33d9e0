//! What a base branch demands. Branch protection and rulesets say the same things in two shapes, and both apply.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::graphql::Nodes;

/// Rules that never block a merge, or whose effect shows in the checks, the reviews or the merge method. GitHub keeps
/// adding rules, so any other may be what blocks.
const UNDERSTOOD_RULES: [&str; 8] = [
    "COPILOT_CODE_REVIEW",
    "CREATION",
    "DELETION",
    "MERGE_QUEUE",
    "NON_FAST_FORWARD",
    "PULL_REQUEST",
    "REQUIRED_LINEAR_HISTORY",
    "REQUIRED_STATUS_CHECKS",
];

/// Rules that wait for the results of CI without naming a check.
const CI_RULES: [&str; 6] = [
    "CODE_COVERAGE",
    "CODE_QUALITY",
    "CODE_SCANNING",
    "LICENSE_COMPLIANCE_SCANNING",
    "REQUIRED_DEPLOYMENTS",
    "WORKFLOWS",
];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Rules {
    ref_update_rule: Option<Protection>,
    rules: Option<Nodes<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Protection {
    required_status_check_contexts: Option<Vec<Option<String>>>,
    requires_conversation_resolution: bool,
    requires_linear_history: bool,
    requires_signatures: bool,
}

#[derive(Deserialize)]
struct Rule {
    #[serde(rename = "type")]
    kind: String,
    parameters: Option<Parameters>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Parameters {
    allowed_merge_methods: Option<Vec<String>>,
    required_review_thread_resolution: bool,
    required_status_checks: Vec<RequiredCheck>,
}

#[derive(Deserialize)]
struct RequiredCheck {
    context: String,
}

impl Rules {
    pub const UNKNOWN: Self = Self { ref_update_rule: None, rules: None };

    pub fn required_checks(&self) -> impl Iterator<Item = &str> {
        let protected = self.ref_update_rule.iter().flat_map(|rule| &rule.required_status_check_contexts);
        let ruled = self.parameters().flat_map(|rule| &rule.required_status_checks).map(|check| &check.context);
        protected.flatten().flatten().chain(ruled).map(String::as_str)
    }

    pub fn requires_unnamed_checks(&self) -> bool {
        self.rules().any(|rule| CI_RULES.contains(&rule.kind.as_str()))
    }

    pub fn requires_resolved_threads(&self) -> bool {
        self.protects(|rule| rule.requires_conversation_resolution)
            || self.parameters().any(|rule| rule.required_review_thread_resolution)
    }

    /// The rules of which GitHub does not tell whether a pull request meets them.
    pub fn unverifiable(&self) -> BTreeSet<&str> {
        let kinds = self.rules().map(|rule| rule.kind.as_str());
        let mut kinds = BTreeSet::from_iter(kinds.filter(|kind| !UNDERSTOOD_RULES.contains(kind)));
        if self.protects(|rule| rule.requires_signatures) {
            kinds.insert("REQUIRED_SIGNATURES");
        }
        kinds
    }

    /// GitHub shows only the protection that binds the viewer, which an administrator may not be.
    pub fn hides_protection(&self) -> bool {
        self.ref_update_rule.is_none()
    }

    pub fn allows(&self, method: &str) -> bool {
        let is_linear = self.protects(|rule| rule.requires_linear_history)
            || self.rules().any(|rule| rule.kind == "REQUIRED_LINEAR_HISTORY");
        let mut lists = self.parameters().filter_map(|rule| rule.allowed_merge_methods.as_ref());
        !(is_linear && method == "MERGE")
            && lists.all(|list| list.iter().any(|allowed| allowed.eq_ignore_ascii_case(method)))
    }

    fn protects(&self, test: impl FnOnce(&Protection) -> bool) -> bool {
        self.ref_update_rule.as_ref().is_some_and(test)
    }

    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().flat_map(|rules| &rules.nodes)
    }

    fn parameters(&self) -> impl Iterator<Item = &Parameters> {
        self.rules().filter_map(|rule| rule.parameters.as_ref())
    }
}
