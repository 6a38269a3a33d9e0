//! GitLab acts on text: a line such as `/merge` is a quick action, and a title can make a draft.

use crate::shared::{one_line, title_without};

const MAX_TITLE: usize = 255;
const DRAFT_PREFIXES: [&str; 3] = ["draft:", "[draft]", "(draft)"];

pub fn sanitize_title(title: &str) -> String {
    title_without(&DRAFT_PREFIXES, title, MAX_TITLE)
}

pub fn draft_title(title: &str) -> String {
    one_line(&format!("Draft: {title}"), MAX_TITLE)
}

/// Code blocks are escaped too: where one ends is for GitLab's parser to say, and that has changed between versions.
pub fn sanitize_text(text: &str) -> String {
    // GitLab drops these characters before it looks for actions, which could join the text around them into an action.
    let text = text.replace("\r\n", "\n").replace('\r', "\n").replace('\0', "\u{fffd}");
    let lines = text.split('\n').map(|line| match line.trim_start().strip_prefix('/') {
        Some(word) if word.starts_with(char::is_alphanumeric) => line.replacen('/', "\\/", 1),
        _ => line.to_owned(),
    });
    Vec::from_iter(lines).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_quick_action_survives() {
        for (text, sanitized) in [
            ("/merge", "\\/merge"),
            ("Done.\r\n/Approve now\r\n", "Done.\n\\/Approve now\n"),
            ("\r/close", "\n\\/close"),
            ("/\rclose <!-\r-", "/\nclose <!-\n-"),
            ("  /close", "  \\/close"),
            ("```\n/close\n// a/b\n```", "```\n\\/close\n// a/b\n```"),
        ] {
            assert_eq!(sanitize_text(text), sanitized);
            assert_eq!(sanitize_text(sanitized), sanitized);
        }
    }

    #[test]
    fn no_title_makes_a_draft() {
        assert_eq!(sanitize_title("\u{feff} DRAFT: [Draft](draft)\nFix  it\r\n"), "Fix it");
        assert_eq!(sanitize_title("Drafting é"), "Drafting é");
        assert_eq!(sanitize_title("Draft:"), "Untitled change");
        assert_eq!(sanitize_title(&"é".repeat(300)).chars().count(), 255);
    }
}
