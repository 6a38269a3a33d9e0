//! Which of a commit's statuses count, and what they add up to.

use serde::Deserialize;

use super::glob;
use crate::shared::{one_line, waiting};
use crate::{FailedCheck, Readiness};

/// Actions reports a cancelled job as a failure with these words.
const CANCELLED: &str = "Has been cancelled";
const MAX_NAME: usize = 200;

#[derive(Deserialize)]
pub struct Check {
    pub context: String,
    status: String,
    description: String,
    pub target_url: String,
    /// The Actions job behind it, once that has been looked up.
    #[serde(skip)]
    pub job: Option<u64>,
}

impl Check {
    pub fn has_failed(&self) -> bool {
        matches!(self.status.as_str(), "failure" | "error") && self.description != CANCELLED
    }

    fn has_passed(&self) -> bool {
        matches!(self.status.as_str(), "success" | "warning" | "skipped")
    }

    fn name(&self) -> String {
        one_line(&self.context, MAX_NAME)
    }
}

/// `None` if the checks allow the merge. `required` has the base's patterns, if it requires checks. With no pattern it
/// requires every check, and at least one.
pub fn obstacle(checks: &[Check], required: Option<&[String]>) -> Option<Readiness> {
    let patterns = required.unwrap_or_default();
    let counts =
        |check: &Check| patterns.is_empty() || patterns.iter().any(|pattern| glob::matches(pattern, &check.context));
    let mut counting = checks.iter().filter(|check| counts(check));
    if counting.clone().any(Check::has_failed) {
        let failed = checks.iter().filter(|check| check.has_failed()).map(|check| FailedCheck {
            name: check.name(),
            url: check.target_url.clone(),
            is_blocking: counts(check),
            details: check.description.clone(),
            job: check.job,
        });
        return Some(Readiness::ChecksFailed(failed.collect()));
    }
    if counting.clone().any(|check| check.status == "pending") {
        return Some(Readiness::ChecksRunning("the checks to finish".into()));
    }
    if let Some(check) = counting.find(|check| !check.has_passed()) {
        return Some(waiting(format!("the check {} to be run again", check.name())));
    }
    let is_reported = |pattern: &String| checks.iter().any(|check| glob::matches(pattern, &check.context));
    if let Some(pattern) = patterns.iter().find(|pattern| !is_reported(pattern)) {
        return Some(waiting(format!("the required check {} to report", one_line(pattern, MAX_NAME))));
    }
    (required.is_some() && checks.is_empty()).then(|| waiting("a check to report, since the base requires one"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn verdict(checks: &[(&str, &str)], required: Option<&[&str]>) -> String {
        let check = |(context, status): &(&str, &str)| Check {
            context: context.to_string(),
            status: status.replace("cancelled", "failure"),
            description: if *status == "cancelled" { CANCELLED.into() } else { String::new() },
            target_url: String::new(),
            job: None,
        };
        let required = required.map(|patterns| Vec::from_iter(patterns.iter().map(ToString::to_string)));
        match obstacle(&Vec::from_iter(checks.iter().map(check)), required.as_deref()) {
            None => "passed".into(),
            Some(Readiness::ChecksFailed(failed)) => {
                format!("{:?}", Vec::from_iter(failed.iter().map(|check| (&check.name, check.is_blocking))))
            }
            Some(Readiness::ChecksRunning(_)) => "running".into(),
            Some(Readiness::Waiting(_)) => "stalled".into(),
            Some(other) => panic!("{other:?}"),
        }
    }

    #[test]
    fn the_required_checks_count_or_else_all() {
        let ci = Some(&["ci/*"][..]);
        assert_eq!(verdict(&[], None), "passed");
        assert_eq!(verdict(&[], Some(&[])), "stalled");
        assert_eq!(verdict(&[("lint", "success")], ci), "stalled");
        assert_eq!(verdict(&[("ci/a", "skipped"), ("ci/b", "warning"), ("lint", "failure")], ci), "passed");
        assert_eq!(verdict(&[("ci/a", "success"), ("ci/b", "pending")], ci), "running");
        assert_eq!(verdict(&[("ci/a", "cancelled")], ci), "stalled");
        assert_eq!(verdict(&[("ci/a", "error"), ("lint", "failure")], ci), r#"[("ci/a", true), ("lint", false)]"#);
        assert_eq!(verdict(&[("ci/a", "pending"), ("lint", "failure")], None), r#"[("lint", true)]"#);
    }
}
