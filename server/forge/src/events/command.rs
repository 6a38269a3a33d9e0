//! Tells the comments that concern triggers from reviewers' feedback.

use crate::Feedback;

pub const COMMAND: &str = "/zeroshot";
/// A trigger's status comment begins with it. The author says nothing, since the token may be a person's own.
pub const STATUS_MARKER: &str = "<!-- zeroshot-trigger:status:v1 -->";

/// The text after the command's name, if the comment begins with that. No comment of the server's does.
pub fn command_in(comment: &str) -> Option<&str> {
    let comment = comment.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let (name, rest) = comment.split_at_checked(COMMAND.len())?;
    let text = rest.strip_prefix([':', ',']).unwrap_or(rest);
    let ends_name = text.is_empty() || text.starts_with(char::is_whitespace);
    (name.eq_ignore_ascii_case(COMMAND) && ends_name).then(|| text.trim())
}

/// A trigger takes commands from the conversation only. In a review, the same words stay feedback.
pub fn is_for_triggers(item: &Feedback) -> bool {
    item.id.starts_with("issue_comment:") && (command_in(&item.body).is_some() || item.body.starts_with(STATUS_MARKER))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_the_first_word_of_a_comment() {
        for (comment, text) in [
            ("/zeroshot Rename it", Some("Rename it")),
            (" \r\n/Zeroshot:\r\nOne\r\nTwo\r\n", Some("One\r\nTwo")),
            ("/zeroshot", Some("")),
            ("/zeroshot-target is the server", None),
            ("> /zeroshot Rename it\n\nWhy?", None),
            ("Try /zeroshot here", None),
            ("/zeroshoé", None),
        ] {
            assert_eq!(command_in(comment), text, "{comment}");
        }
    }

    #[test]
    fn commands_and_statuses_in_the_conversation_are_no_feedback() {
        let status = format!("{STATUS_MARKER}\nThe run is at work.");
        for (id, body, expected) in [
            ("issue_comment:1", "/zeroshot Rename it", true),
            ("issue_comment:1", &status, true),
            ("issue_comment:1", &format!("> {status}\n\nRename it"), false),
            ("review_comment:1", "/zeroshot Rename it", false),
        ] {
            let item = Feedback { id: id.into(), author: "a".into(), body: body.into(), location: None };
            assert_eq!(is_for_triggers(&item), expected, "{id} {body}");
        }
    }
}
