//! What checks have shown about a run's trees. All but [`CheckPlan`] are part of the ledger's stored format.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::project::Check;

/// One run of a check.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CheckResult {
    pub name: String,
    pub tree: String,
    /// A digest of the check's script.
    pub command: String,
    /// A digest of what the check depends on beside the tree, such as the run's variables and tools.
    pub environment: String,
    pub outcome: CheckOutcome,
    pub duration: Duration,
    /// Whether the tree is the change's tests with the old code.
    pub is_on_old_code: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CheckOutcome {
    Passed,
    Failed,
    TimedOut,
    NotStarted,
}

impl CheckResult {
    pub fn has_passed(&self) -> bool {
        self.outcome == CheckOutcome::Passed
    }

    /// Whether it stands in for another run. A failure may be tried again, except where failing is the aim.
    pub fn is_reusable(&self) -> bool {
        self.has_passed() || (self.is_on_old_code && self.outcome == CheckOutcome::Failed)
    }

    /// Such as `0.4 s` or `2 min 05 s`.
    pub fn time(&self) -> String {
        match self.duration.as_secs() {
            ..60 => format!("{:.1} s", self.duration.as_secs_f64()),
            seconds => format!("{} min {:02} s", seconds / 60, seconds % 60),
        }
    }
}

impl CheckOutcome {
    pub fn in_words(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::Failed => "failed",
            Self::TimedOut => "timed out",
            Self::NotStarted => "could not start",
        }
    }
}

/// A tree on which every check has passed, and what else reviewers and people should know of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Assessment {
    pub tree: String,
    /// Empty if the project has no checks, or the run has changed nothing and so needs none.
    pub results: Vec<CheckResult>,
    pub findings: Vec<Finding>,
}

/// It informs, and holds nothing back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Finding {
    /// How the check ended with the change's tests and the old code.
    OnOldCode {
        check: String,
        outcome: CheckOutcome,
    },
    DeletedTests(Paths),
    /// Files of tests that have fewer lines than before.
    ShrunkenTests(Paths),
    EditedCi(Paths),
    EditedProjectFile,
    /// Files of the change that a check has edited, as a formatter does. The change lacks those edits.
    RewrittenByCheck(Paths),
    /// Changed files that the project calls critical. A graph can ask for this, and add reviews.
    CriticalPaths(Paths),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paths {
    pub first: Vec<String>,
    pub more: usize,
}

impl Finding {
    /// A sentence. Agents choose the paths, so the reader's `quote` must make each one safe to show.
    pub fn describe(&self, quote: impl Fn(&str) -> String) -> String {
        let listed = |Paths { first, more }: &Paths| {
            let named = Vec::from_iter(first.iter().map(|path| quote(path))).join(", ");
            if *more == 0 { named } else { format!("{named}, and {more} more") }
        };
        match self {
            Self::OnOldCode { check, outcome } => {
                let check = quote(check);
                match outcome {
                    CheckOutcome::Failed => {
                        format!("Check {check}: the new tests fail on the old code, as they should.")
                    }
                    CheckOutcome::Passed => {
                        format!(
                            "Check {check}: the new tests pass on the old code too, so they do not prove the change."
                        )
                    }
                    other => format!("Check {check}: on the old code it {}, which proves nothing.", other.in_words()),
                }
            }
            Self::DeletedTests(paths) => format!("The change deletes tests: {}.", listed(paths)),
            Self::ShrunkenTests(paths) => format!("The change shrinks tests: {}.", listed(paths)),
            Self::CriticalPaths(paths) => format!("The change touches critical paths: {}.", listed(paths)),
            Self::EditedCi(paths) => format!("The change edits CI files: {}.", listed(paths)),
            Self::RewrittenByCheck(paths) => {
                format!("A check passed after editing files, and the change lacks those edits: {}.", listed(paths))
            }
            Self::EditedProjectFile => format!(
                "The change edits the project file {}, which takes effect only for later runs.",
                quote(crate::project::PATH)
            ),
        }
    }

    pub fn is_warning(&self) -> bool {
        !matches!(self, Self::OnOldCode { outcome: CheckOutcome::Failed, .. })
    }
}

/// What a worker needs to run a project's checks. It comes with each command, since a worker may be a new one.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct CheckPlan {
    pub checks: Vec<Check>,
    /// Lists of patterns. A path is critical if any one list has it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub critical: Vec<Vec<String>>,
    /// The latest results that [can be reused](CheckResult::is_reusable).
    pub stored: Vec<CheckResult>,
    /// Of the files as they are, unless an agent has worked on them since.
    pub assessment: Option<Assessment>,
    /// The commit of the base branch that delivery last merged in.
    pub merged_base: Option<String>,
}
