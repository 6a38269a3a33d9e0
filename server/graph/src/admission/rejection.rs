//! The reasons for which a submission is refused.

use std::fmt;

use crate::name::Name;

const MAX_PROBLEMS: usize = 20;

/// Everything that admission found wrong, in the order of finding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rejection {
    problems: Vec<String>,
    truncated: bool,
}

impl Rejection {
    pub(super) fn add(&mut self, problem: impl fmt::Display) {
        if self.problems.len() == MAX_PROBLEMS {
            self.truncated = true;
            return;
        }
        let problem = problem.to_string();
        if !self.problems.contains(&problem) {
            self.problems.push(problem);
        }
    }

    pub(super) fn at(&mut self, node: &Name, problem: impl fmt::Display) {
        self.add(format_args!("node {node}: {problem}"));
    }

    pub(super) fn is_empty(&self) -> bool {
        self.problems.is_empty()
    }
}

impl fmt::Display for Rejection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.problems.join("; "), if self.truncated { "; and more" } else { "" })
    }
}

impl std::error::Error for Rejection {}
