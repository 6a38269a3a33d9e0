//! What a pull request and a run's page say about how a change was verified.

use serde::{Deserialize, Serialize};

use crate::checks::Assessment;
use crate::spending::Spending;

const MAX_SHOWN_REVIEWS: usize = 12;

/// The part of a receipt that only control knows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Receipt {
    /// Those since the last step, in order.
    pub reviews: Vec<Review>,
    /// `None` unless the server has a public address.
    pub run_url: Option<String>,
    /// Of all attempts so far.
    pub spending: Spending,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Review {
    pub node: String,
    pub model: String,
    /// The labels of its signals, or its error.
    pub verdict: String,
}

/// Who has approved a tree.
#[derive(Clone, Copy)]
pub enum Approval<'a> {
    None,
    /// A direct target knows no names.
    By(Option<&'a str>),
}

impl Approval<'_> {
    pub fn describe(self, quote: impl Fn(&str) -> String) -> Option<String> {
        match self {
            Self::None => None,
            Self::By(None) => Some("Approved by a person on the server.".to_owned()),
            Self::By(Some(name)) => Some(format!("Approved by {}.", quote(name))),
        }
    }
}

impl Receipt {
    pub fn to_markdown(&self, commit: &str, assessment: &Assessment, approval: Approval) -> String {
        let mut lines = vec!["### Receipt".to_owned(), String::new()];
        let opening = if assessment.results.is_empty() {
            format!("The project has no checks. This is about the files of {commit}.")
        } else {
            format!("The server ran these checks on the files of {commit}.")
        };
        lines.extend([opening, String::new()]);
        for result in &assessment.results {
            lines.push(format!(
                "- ✅ Check {} {} in {}.",
                code(&result.name),
                result.outcome.in_words(),
                result.time()
            ));
        }
        for finding in &assessment.findings {
            let mark = if finding.is_warning() { "⚠️" } else { "✅" };
            lines.push(format!("- {mark} {}", finding.describe(code)));
        }
        for Review { node, model, verdict } in self.reviews.iter().take(MAX_SHOWN_REVIEWS) {
            lines.push(format!("- Review {} by {}: {}.", code(node), code(model), code(verdict)));
        }
        match self.reviews.len() {
            0 => lines.push("- No review came after the last step.".to_owned()),
            count if count > MAX_SHOWN_REVIEWS => lines.push(format!("- {} more reviews.", count - MAX_SHOWN_REVIEWS)),
            _ => {}
        }
        lines.extend(approval.describe(code).map(|sentence| format!("- {sentence}")));
        lines.extend(self.spending.cost_in_words().map(|cost| format!("- The models have cost {cost}.")));
        if let Some(url) = &self.run_url {
            lines.extend([String::new(), format!("[The run]({url})")]);
        }
        lines.join("\n")
    }
}

/// In a code span, a forge takes nothing for markup, a mention or a command. A `<` could begin one of our markers.
pub fn code(text: &str) -> String {
    format!("`{}`", text.replace(|c: char| c.is_control() || c == '`' || c == '<', "?"))
}
