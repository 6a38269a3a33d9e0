//! The reasons for which a submission is refused.

use std::fmt;

use crate::name::Name;

const MAX_PROBLEMS: usize = 500;
const PROBLEMS_IN_A_MESSAGE: usize = 20;

/// Everything that admission found wrong, in the order of finding.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GraphErrors {
    problems: Vec<String>,
}

impl GraphErrors {
    /// The first 500 problems.
    pub fn into_problems(self) -> Vec<String> {
        self.problems
    }

    pub(super) fn add(&mut self, problem: impl fmt::Display) {
        if self.problems.len() == MAX_PROBLEMS {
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

impl fmt::Display for GraphErrors {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, omitted) = self.problems.split_at(self.problems.len().min(PROBLEMS_IN_A_MESSAGE));
        write!(f, "{}{}", shown.join("; "), if omitted.is_empty() { "" } else { "; and more" })
    }
}

impl std::error::Error for GraphErrors {}
