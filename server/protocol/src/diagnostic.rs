//! The heading of a Git delivery's diagnostic. The next agent reads it, and a summary for people leaves it out.

const FIRST_LABEL: &str = "sourceRevision: ";

/// A value that is not known is empty.
pub struct DeliveryHeading<'a> {
    pub source_revision: &'a str,
    pub review_base_revision: &'a str,
    pub repository: &'a str,
    pub target_branch: &'a str,
    pub run_branch: &'a str,
    pub head_revision: &'a str,
    pub pull_request_id: &'a str,
}

impl DeliveryHeading<'_> {
    /// The templates' instructions refer to the first two labels, and stored diagnostics have this form.
    pub fn prepend_to(&self, message: &str) -> String {
        let Self {
            source_revision,
            review_base_revision,
            repository,
            target_branch,
            run_branch,
            head_revision,
            pull_request_id,
        } = self;
        format!(
            "{FIRST_LABEL}{source_revision}\n\
             reviewBaseRevision: {review_base_revision}\n\
             repository: {repository}\n\
             targetBranch: {target_branch}\n\
             runBranch: {run_branch}\n\
             headRevision: {head_revision}\n\
             pullRequestId: {pull_request_id}\n\
             \n\
             {message}"
        )
    }

    /// The text without its heading, if it has one.
    pub fn strip(text: &str) -> &str {
        match text.split_once("\n\n") {
            Some((heading, message)) if heading.starts_with(FIRST_LABEL) => message,
            _ => text,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_heading_is_stripped() {
        let heading = DeliveryHeading {
            source_revision: "a",
            review_base_revision: "b",
            repository: "acme/app",
            target_branch: "main",
            run_branch: "work",
            head_revision: "",
            pull_request_id: "",
        };
        let message = "Checks have failed.\n\nThe log follows.";
        let text = heading.prepend_to(message);
        assert!(text.starts_with("sourceRevision: a\nreviewBaseRevision: b\nrepository: acme/app\n"));
        assert_eq!(DeliveryHeading::strip(&text), message);
        assert_eq!(DeliveryHeading::strip(message), message);
    }
}
