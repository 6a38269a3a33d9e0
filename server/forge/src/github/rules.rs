//! What a base branch demands. Branch protection and rulesets say the same things in two shapes, and both apply.

use serde::Deserialize;

use super::graphql::Nodes;

/// Rules that may block a pull request without its checks or reviews showing it.
const UNSEEN_BLOCKERS: [&str; 5] =
    ["CODE_SCANNING", "REQUIRED_DEPLOYMENTS", "REQUIRED_LINEAR_HISTORY", "REQUIRED_SIGNATURES", "UPDATE"];

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BaseRef {
    ref_update_rule: Option<Protection>,
    rules: Option<Nodes<Rule>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Protection {
    required_approving_review_count: Option<u64>,
    required_status_check_contexts: Option<Vec<Option<String>>>,
    requires_code_owner_reviews: bool,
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
    require_code_owner_review: bool,
    required_approving_review_count: u64,
    required_review_thread_resolution: bool,
    required_status_checks: Vec<RequiredCheck>,
}

#[derive(Deserialize)]
struct RequiredCheck {
    context: String,
}

impl BaseRef {
    pub fn required_checks(&self) -> impl Iterator<Item = &str> {
        let protected = self.ref_update_rule.iter().flat_map(|rule| &rule.required_status_check_contexts);
        let ruled = self.parameters().flat_map(|rule| &rule.required_status_checks).map(|check| &check.context);
        protected.flatten().flatten().chain(ruled).map(String::as_str)
    }

    /// Whether, once the checks have passed, a missing approval is all that can block a pull request.
    pub fn asks_only_for_approval(&self) -> bool {
        let asks_for_approval = self
            .protects(|rule| rule.required_approving_review_count.unwrap_or(0) > 0 || rule.requires_code_owner_reviews)
            || self.parameters().any(|rule| rule.required_approving_review_count > 0 || rule.require_code_owner_review);
        let asks_for_more = self.protects(|rule| {
            rule.requires_conversation_resolution || rule.requires_linear_history || rule.requires_signatures
        }) || self.parameters().any(|rule| rule.required_review_thread_resolution)
            || self.rules().any(|rule| UNSEEN_BLOCKERS.contains(&rule.kind.as_str()));
        (asks_for_approval || self.hides_protection()) && !asks_for_more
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
