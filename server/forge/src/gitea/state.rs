//! Works out a pull request's readiness. Gitea reports none, so the base's rules are applied here.

use std::sync::atomic::Ordering;

use serde::Deserialize;

use super::Gitea;
use super::checks::{self, Check};
use super::pull::PullRequest;
use super::reviews::Review;
use crate::http::segment;
use crate::shared::{CHECKS_AFTER_FAILURE, waiting};
use crate::{Error, MoreChecks, Readiness, Result};

/// How many of the pull request's commits are searched for checks when its head has none.
const SEARCHED_COMMITS: usize = 10;

#[derive(Deserialize)]
pub struct Branch {
    pub commit: Tip,
    protected: bool,
    required_approvals: usize,
    enable_status_check: bool,
    status_check_contexts: Option<Vec<String>>,
    /// Empty unless the token's user is an administrator of the repository.
    effective_branch_protection_name: String,
}

#[derive(Deserialize)]
pub struct Tip {
    pub id: String,
}

/// The rules that only an administrator can read.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Protection {
    block_on_rejected_reviews: bool,
    block_on_official_review_requests: bool,
    block_on_outdated_branch: bool,
    ignore_stale_approvals: bool,
}

impl Protection {
    /// Where the rules cannot be read, people are awaited whenever a rule could ask for that.
    const ASSUMED: Self = Self {
        block_on_rejected_reviews: true,
        block_on_official_review_requests: true,
        block_on_outdated_branch: false,
        ignore_stale_approvals: true,
    };

    fn awaited_from_people(&self, required_approvals: usize, reviews: &[Review]) -> Option<&'static str> {
        let has = |state| reviews.iter().any(|review| review.counts_as(state));
        let is_approval =
            |review: &&Review| review.counts_as("APPROVED") && !(review.stale && self.ignore_stale_approvals);
        if self.block_on_rejected_reviews && has("REQUEST_CHANGES") {
            Some("the approval of a reviewer who has requested changes")
        } else if reviews.iter().filter(is_approval).count() < required_approvals {
            Some("an approval")
        } else if self.block_on_official_review_requests && has("REQUEST_REVIEW") {
            Some("a review that has been requested")
        } else {
            None
        }
    }
}

impl Gitea {
    pub(super) async fn branch(&self, name: &str) -> Result<Branch> {
        self.api.get(&format!("{}/branches/{}", self.repo, segment(name))).await
    }

    pub(super) async fn is_behind(&self, request: &PullRequest) -> Result<bool> {
        Ok(!self.commits_between(&request.head.sha, &request.base.sha, 1).await?.is_empty())
    }

    /// For an open pull request.
    pub(super) async fn readiness(&self, request: &PullRequest) -> Result<(Readiness, MoreChecks)> {
        if !request.mergeable && !request.draft {
            return Ok((Readiness::PossibleConflict, MoreChecks::Possible));
        }
        let base = self.branch(request.base.branch()).await?;
        let required = base.status_check_contexts.as_deref().unwrap_or_default();
        let required = base.enable_status_check.then_some(required);
        let mut checks = self.checks(&request.head.sha).await?;
        self.find_jobs(&request.head.sha, &mut checks).await;
        for check in checks.iter_mut().filter(|check| check.target_url.starts_with('/')) {
            if let Ok(whole) = self.base.join(&check.target_url) {
                check.target_url = whole.into();
            }
        }
        let mut more_checks = match required {
            Some([_, ..]) => MoreChecks::No,
            _ => MoreChecks::Possible,
        };
        if let Some(readiness) = checks::obstacle(&checks, required) {
            return Ok((readiness, more_checks));
        }
        if checks.is_empty() {
            let earlier = self.earlier_checks(request).await?;
            if earlier.iter().any(Check::has_failed) {
                return Ok((waiting(CHECKS_AFTER_FAILURE), MoreChecks::Likely));
            }
            if !earlier.is_empty() || !self.checks(&base.commit.id).await?.is_empty() {
                more_checks = MoreChecks::Likely;
            }
        }
        Ok((self.readiness_after_checks(request, &base).await?, more_checks))
    }

    async fn readiness_after_checks(&self, request: &PullRequest, base: &Branch) -> Result<Readiness> {
        let protection = self.protection(base).await?;
        let needs_base_tip = protection.block_on_outdated_branch || self.needs_base_tip.load(Ordering::Relaxed);
        // A draft hides its conflicts, and with one the update would fail.
        if request.draft {
            return Ok(Readiness::NeedsPeople("the draft to be marked as ready".into()));
        }
        if needs_base_tip && self.is_behind(request).await? {
            return Ok(Readiness::Behind);
        }
        if base.protected {
            let reviews = self.reviews(request.number).await?;
            if let Some(what) = protection.awaited_from_people(base.required_approvals, &reviews) {
                return Ok(Readiness::NeedsPeople(what.into()));
            }
        }
        // Until then, what Gitea says of conflicts and approvals is about the commit before.
        if self.recorded_head(request.number).await?.as_ref() != Some(&request.head.sha) {
            return Ok(waiting("the forge to take in the last push"));
        }
        Ok(Readiness::Ready)
    }

    async fn protection(&self, base: &Branch) -> Result<Protection> {
        if !base.protected {
            return Ok(Protection::default());
        }
        if base.effective_branch_protection_name.is_empty() {
            return Ok(Protection::ASSUMED);
        }
        let path = format!("{}/branch_protections/{}", self.repo, segment(&base.effective_branch_protection_name));
        match self.api.find(&path).await {
            Ok(Some(protection)) => Ok(protection),
            Ok(None) | Err(Error::Denied(_)) => Ok(Protection::ASSUMED),
            Err(error) => Err(error),
        }
    }

    /// The newest status of each context.
    async fn checks(&self, commit: &str) -> Result<Vec<Check>> {
        #[derive(Deserialize)]
        struct Combined {
            statuses: Option<Vec<Check>>,
        }
        let path = format!("{}/commits/{}/status", self.repo, segment(commit));
        self.list(&path, |page: Option<Combined>| page.and_then(|page| page.statuses).unwrap_or_default()).await
    }

    /// Those of the pull request's last commit that has any.
    async fn earlier_checks(&self, request: &PullRequest) -> Result<Vec<Check>> {
        let commits = self.commits_between(&request.base.sha, &request.head.sha, SEARCHED_COMMITS).await?;
        for commit in commits.iter().filter(|commit| commit.sha != request.head.sha) {
            let checks = self.checks(&commit.sha).await?;
            if !checks.is_empty() {
                return Ok(checks);
            }
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn reviews_hold_a_merge_back_as_the_rules_say() {
        let review = |state: &str, flag: &str| -> Review {
            let review = json!({
                "id": 1, "state": state, "body": "", "comments_count": 0,
                "official": flag != "unofficial", "stale": flag == "stale", "dismissed": flag == "dismissed",
            });
            from_value(review).unwrap()
        };
        for (reviews, expected) in [
            (vec![], [true, true]),
            (vec![review("APPROVED", "")], [false, false]),
            (vec![review("APPROVED", "unofficial"), review("APPROVED", "dismissed")], [true, true]),
            (vec![review("APPROVED", "stale")], [false, true]),
            (vec![review("APPROVED", ""), review("REQUEST_CHANGES", "")], [false, true]),
            (vec![review("APPROVED", ""), review("REQUEST_CHANGES", "unofficial")], [false, false]),
            (vec![review("APPROVED", ""), review("REQUEST_REVIEW", "")], [false, true]),
        ] {
            let waits = |rules: Protection| rules.awaited_from_people(1, &reviews).is_some();
            assert_eq!([Protection::default(), Protection::ASSUMED].map(waits), expected);
        }
    }
}
