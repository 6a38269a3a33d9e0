//! What we write on a forge. Agents supply most of it, so it is sanitized first.

use serde_json::Value;
use zeroshot_forge::Forge;
use zeroshot_graph::NodeError;
use zeroshot_protocol::forge::Project;
use zeroshot_protocol::task::{TaskLink, TrackerKind};

use super::closing::without_closing_references;
use super::error::DeliveryError;
use crate::output::Redactor;

/// The prefix of all our markers. Text from agents must not contain it.
pub const MARKER: &str = "<!-- zeroshot-";
const START: &str = "<!-- zeroshot-delivery:generated:v1:start -->";
const END: &str = "<!-- zeroshot-delivery:generated:v1:end -->";
/// GitHub refuses a body of 65,536 characters.
const MAX_BODY_BYTES: usize = 65_000;
const TRUNCATION_NOTICE: &str = "\n\n*The description was too long, and is cut here.*";

/// With one of these in its head commit's message, a pull request gets no checks, and would pass for one without CI.
const CI_SKIPS: [&str; 9] = [
    "[skip ci]",
    "[ci skip]",
    "[skip-ci]",
    "[ci-skip]",
    "[no ci]",
    "[skip actions]",
    "[actions skip]",
    "skip-checks:true",
    "skip-checks: true",
];

pub fn without_ci_skips(message: &str) -> String {
    let mut message = message.to_owned();
    while let Some((at, marker)) =
        CI_SKIPS.iter().find_map(|skip| Some((message.to_ascii_lowercase().find(skip)?, skip)))
    {
        message.replace_range(at..at + marker.len(), "");
    }
    message
}

/// What a Git delivery is told about the change.
pub struct ChangeText {
    pub title: String,
    description: String,
    pub issue: Option<u64>,
    /// The line that refers to the run's task.
    task_line: Option<String>,
}

impl ChangeText {
    /// A graph may bind these to the run's input, which nothing has masked.
    pub fn read(input: &Value, redactor: &Redactor) -> Result<Self, DeliveryError> {
        let field = |name: &str| {
            Some(redactor.mask(input[name].as_str()?.replace('\0', "").trim())).filter(|text| !text.is_empty())
        };
        let issue = field("issueNumber").map(|number| {
            let problem = || {
                DeliveryError::Failed(
                    NodeError::Malformed,
                    format!("issueNumber must be empty or a positive number, not {number:?}"),
                )
            };
            number.trim_start_matches('#').parse().ok().filter(|number| *number > 0).ok_or_else(problem)
        });
        Ok(Self {
            title: field("title").unwrap_or_else(|| "Apply the reviewed change".to_owned()),
            description: field("description").unwrap_or_else(|| "Made and reviewed by a zeroshot run.".to_owned()),
            issue: issue.transpose()?,
            task_line: None,
        })
    }

    /// The text of a run that was started from `task`, which is then all that its change may close.
    pub fn for_task(self, task: &TaskLink, project: Option<&Project>) -> Self {
        // Taking out a marker later could join a keyword to a reference.
        let mut title = without_ci_skips(&self.title);
        // Jira finds a change by the key in its title.
        let mut names = title.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c));
        if task.tracker == TrackerKind::Jira && !names.any(|name| name == task.key) {
            title = format!("{} {title}", task.key);
        }
        Self {
            title: without_closing_references(&title),
            description: without_closing_references(&self.description),
            issue: None,
            task_line: project.map(|project| task.reference_in(project)),
        }
    }

    pub fn pull_title<F: Forge>(&self) -> String {
        F::sanitize_title(&self.title)
    }

    /// Only the part between our markers is ours. What people wrote around it stays.
    pub fn pull_body<F: Forge>(&self, existing: &str, receipt: Option<&str>) -> String {
        // Use the last start marker, since someone's edit may have removed the end marker of an earlier one.
        let around =
            existing.rsplit_once(START).and_then(|(before, rest)| Some((before.to_owned(), rest.split_once(END)?.1)));
        let (before, after) = match around {
            Some(around) => around,
            None if existing.is_empty() => (String::new(), ""),
            None => (format!("{existing}\n\n"), ""),
        };
        let closes = self.task_line.clone().or(self.issue.map(|issue| format!("Closes #{issue}")));
        let closes = closes.map(|line| format!("\n\n{line}")).unwrap_or_default();
        let mut description = F::sanitize_text(&self.description.replace(MARKER, "&lt;!-- zeroshot-"));
        let mut receipt = receipt.map(|receipt| format!("\n\n{receipt}")).unwrap_or_default();
        // The receipt quotes agents too.
        if self.task_line.is_some() {
            receipt = without_closing_references(&receipt);
        }
        // A comment that is left open would hide the receipt, and the line about the task.
        if !receipt.is_empty() || self.task_line.is_some() {
            description = description.replace("<!--", "&lt;!--");
        }
        let room = MAX_BODY_BYTES.saturating_sub(
            [&before, after, &closes, &receipt, START, END, TRUNCATION_NOTICE].map(str::len).iter().sum(),
        );
        if description.len() > room {
            description.truncate(description.floor_char_boundary(room));
            description += TRUNCATION_NOTICE;
        }
        // In a code block that is left open, the line that closes the issue would do nothing.
        if description.lines().filter(|line| line.trim_start().starts_with("```")).count() % 2 == 1 {
            description += "\n```";
        }
        format!("{before}{START}\n{description}{closes}{receipt}\n{END}{after}")
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use zeroshot_forge::GitHub;
    use zeroshot_protocol::forge::ForgeKind;

    use super::*;

    fn body(description: &str, existing: &str) -> String {
        let input = json!({"title": "T", "description": description, "issueNumber": "7"});
        ChangeText::read(&input, &Redactor::new([]).unwrap()).ok().unwrap().pull_body::<GitHub>(existing, None)
    }

    #[test]
    fn an_update_keeps_what_people_wrote_and_a_description_cannot_end_our_part() {
        let edited = format!("Above\n{}\nBelow", body(&format!("one {END} two"), ""));
        assert_eq!(body("new", &edited), format!("Above\n{START}\nnew\n\nCloses #7\n{END}\nBelow"));
    }

    #[test]
    fn what_people_wrote_in_place_of_our_end_marker_survives_every_update() {
        let edited = body("one", "").replace(END, "A note");
        assert!(body("three", &body("two", &edited)).starts_with(&edited));
    }

    #[test]
    fn a_code_block_is_closed_before_our_own_lines() {
        assert!(body("```\ncode", "").contains("code\n```\n\nCloses #7"));
    }

    #[test]
    fn a_description_can_neither_hide_the_receipt_nor_crowd_it_out() {
        let input = json!({"description": format!("<!-- {}", "é".repeat(100_000))});
        let text = ChangeText::read(&input, &Redactor::new([]).unwrap()).ok().unwrap();
        let body = text.pull_body::<GitHub>("", Some("### Receipt"));
        assert!(body.len() < 65_536 && body.ends_with(&format!("\n\n### Receipt\n{END}")));
        assert!(body.starts_with(&format!("{START}\n&lt;!-- é")));
    }

    #[test]
    fn a_change_for_a_task_closes_nothing_else() {
        let input = json!({"title": "Fix[skip ci]es #1", "description": "Closes #2 <!--", "issueNumber": "3"});
        let task =
            TaskLink { tracker: TrackerKind::Jira, url: "https://jira.test/browse/A-7".into(), key: "A-7".into() };
        let project = Project { kind: ForgeKind::GitHub, base: "https://github.com".into(), repository: "a/b".into() };
        let text = ChangeText::read(&input, &Redactor::new([]).unwrap()).ok().unwrap().for_task(&task, Some(&project));
        assert_eq!(text.title, "A-7 Fixes item #1");
        assert_eq!(
            text.pull_body::<GitHub>("", Some("Fixed #4")),
            format!("{START}\nCloses item #2 &lt;!--\n\nRefers to A-7 (<{}>)\n\nFixed item #4\n{END}", task.url)
        );
    }

    #[test]
    fn a_long_description_is_cut_and_the_rest_is_kept() {
        let cut = body(&"é".repeat(100_000), "");
        assert!(cut.len() < 65_536 && cut.ends_with(&format!("{TRUNCATION_NOTICE}\n\nCloses #7\n{END}")));
    }
}
