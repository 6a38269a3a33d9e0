//! Classifies a failed call to the remote by Git's message, since hosts give no error codes.

use zeroshot_protocol::secrets::FORWARDING;

use super::error::DeliveryError;
use crate::git;

/// GitHub and GitLab also answer `[remote rejected]` for faults of their own. All patterns are in lower case.
const HOST_FAULTS: [&str; 11] = [
    "internal server error",
    "internal api",
    "service unavailable",
    "bad gateway",
    "(failure)",
    "(failed)",
    "due to timeout",
    "fatal error in commit_refs",
    "(unpacker error)",
    "(failed to update ref)",
    "but expected",
];

/// Rules about the branch, the repository or who pushes, which no change to the files can satisfy.
const FIXED_RULES: [&str; 10] = [
    "protected branch hook declined",
    "not allowed to push code",
    "creations being restricted",
    "must be made through a pull request",
    "hidden ref",
    "exists; cannot create",
    "verified signatures",
    "email privacy",
    "is not a member of team",
    "was archived",
];
/// A line with one of these subjects is a fixed rule only if it also has one of [`DEMANDS`], since a hook may report
/// success.
const FIXED_SUBJECTS: [&str; 8] = [
    "branch name",
    "protected branch",
    "protected ref",
    "be signed",
    "author email",
    "author's email",
    "committer email",
    "committer's email",
];
const DEMANDS: [&str; 6] = ["must", "does not", "not allowed", "cannot", "not verified", "failed"];

pub fn is_host_fault(message: &str) -> bool {
    let message = message.to_lowercase();
    let is_rejection = message.contains("[remote rejected]") && !message.contains("exists; cannot create");
    is_rejection && HOST_FAULTS.iter().any(|pattern| message.contains(pattern))
}

pub fn is_fixed_rule(message: &str) -> bool {
    let message = message.to_lowercase();
    let has = |text: &str, patterns: &[&str]| patterns.iter().any(|pattern| text.contains(pattern));
    has(&message, &FIXED_RULES) || message.split(" | ").any(|line| has(line, &FIXED_SUBJECTS) && has(line, &DEMANDS))
}

/// An error that is neither transient nor about the commits ends the run, since no agent could mend it.
pub fn classify(error: &anyhow::Error) -> DeliveryError {
    let message = format!("{error:#}");
    if let Some((_, rest)) = message.split_once("[remote rejected]") {
        // A hook's own output comes before this reason, and may mention permissions too.
        let reason = rest.split(" | ").next().unwrap_or_default().to_lowercase();
        let lacks_right = reason.contains("permission") || reason.contains("refusing to allow");
        return if lacks_right { DeliveryError::refusal(message) } else { DeliveryError::Declined(message) };
    }
    if message.contains("[rejected]") || git::may_pass(error) {
        DeliveryError::transient(message)
    } else if message.contains("could not read Username") {
        DeliveryError::refusal(format!(
            "the remote needs a login: use --source-connection, or GH_TOKEN for github.com{FORWARDING}: {message}"
        ))
    } else {
        DeliveryError::refusal(message)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rejected(remote: &str, reason: &str) -> String {
        format!("remote: {remote} | To https://git.test/app.git | ! [remote rejected] work -> work ({reason})")
    }

    #[test]
    fn a_hosts_own_fault_is_no_verdict_on_the_commits() {
        let timeout = "Unable to determine if workflow can be created or updated due to timeout";
        for reason in ["Internal Server Error", "failure", timeout] {
            assert!(is_host_fault(&rejected("", reason)), "{reason}");
        }
        assert!(is_host_fault(&rejected("GitLab: Internal API unreachable", "pre-receive hook declined")));
        assert!(!is_host_fault(&rejected("error: GH001: Large files detected", "pre-receive hook declined")));
    }

    #[test]
    fn only_a_rule_about_the_files_is_worth_a_round() {
        let by_rule = |remote| rejected(remote, "push declined due to repository rule violations");
        assert!(is_fixed_rule(&by_rule("- Commits must have verified signatures.")));
        assert!(is_fixed_rule(&by_rule("- Cannot create ref due to creations being restricted.")));
        assert!(!is_fixed_rule(&by_rule("- Push cannot contain secrets")));
        assert!(!is_fixed_rule(&by_rule("Checking branch name... ok | remote: app.py must have a licence header")));
        assert!(!is_fixed_rule(&by_rule("You are not allowed to push files larger than 5 MB")));

        let taken = rejected(
            "error: 'refs/heads/zeroshot' exists; cannot create 'refs/heads/zeroshot/x'",
            "failed to update ref",
        );
        assert!(is_fixed_rule(&taken) && !is_host_fault(&taken));
    }
}
