//! Keeps an agent's words from closing issues. A forge acts on a keyword that a reference follows, as in `Fixes #7`.

use zeroshot_protocol::task::is_jira_key;

/// Those of GitHub, GitLab, Gitea and Azure Boards together.
const KEYWORDS: [&str; 20] = [
    "close",
    "closes",
    "closed",
    "closing",
    "fix",
    "fixes",
    "fixed",
    "fixing",
    "resolve",
    "resolves",
    "resolved",
    "resolving",
    "implement",
    "implements",
    "implemented",
    "implementing",
    "reopen",
    "reopens",
    "reopened",
    "done",
];
const PAGES: [&str; 6] = ["/issues/", "/pull/", "/pulls/", "/work_items/", "/merge_requests/", "/browse/"];
/// Names such as `UTF-8` have the form of a Jira key.
const STANDARDS: [&str; 8] = ["AES-", "CVE-", "CWE-", "ISO-", "PEP-", "RFC-", "SHA-", "UTF-"];
const MAX_REFERENCE_BYTES: usize = 1024;

/// `Fixes #7` becomes `Fixes item #7`, which still links to the issue. Code is changed too, since a commit's message
/// has none.
pub fn without_closing_references(text: &str) -> String {
    let mut result = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = rest.find(|c: char| c.is_ascii_alphabetic()) {
        let end = rest[start..].find(|c: char| !c.is_ascii_alphabetic()).map_or(rest.len(), |length| start + length);
        let is_keyword = KEYWORDS.iter().any(|keyword| keyword.eq_ignore_ascii_case(&rest[start..end]));
        result += &rest[..end];
        rest = &rest[end..];
        if is_keyword && starts_with_reference(rest) {
            result += " item";
        }
    }
    result += rest;
    result.split_inclusive('\n').map(without_smart_commands).collect()
}

/// Whether a reference comes next, after any punctuation or emphasis.
fn starts_with_reference(text: &str) -> bool {
    let is_filler = |c: char| !c.is_alphanumeric() && !"#!&".contains(c);
    let next = text.trim_start_matches(is_filler);
    // The keyword is only part of a name, such as `fix-login` in an address.
    let gap = &text[..text.len() - next.len()];
    if matches!(gap, "-" | "_" | "/" | ".") {
        return false;
    }
    let after_noun = ["issues", "issue"].iter().find_map(|noun| next.strip_prefix(noun));
    is_reference(next)
        || after_noun.is_some_and(|rest| rest.starts_with(':') || is_reference(rest.trim_start_matches(is_filler)))
}

fn is_reference(text: &str) -> bool {
    let word =
        text[..text.floor_char_boundary(MAX_REFERENCE_BYTES)].split(char::is_whitespace).next().unwrap_or_default();
    let has_number = word.split(['#', '!']).skip(1).any(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
    let is_short_form = word.get(..3).is_some_and(|start| start.eq_ignore_ascii_case("gh-"));
    let has_entity = word.contains("&#") || word.contains("&num;");
    has_number
        || is_short_form
        || has_entity
        || PAGES.iter().any(|page| word.contains(page))
        || starts_with_jira_key(word)
}

fn starts_with_jira_key(word: &str) -> bool {
    let name = word.split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c)).next().unwrap_or_default();
    is_jira_key(name.trim_end_matches(['-', '_'])) && !STANDARDS.iter().any(|standard| name.starts_with(standard))
}

/// Jira takes `APP-7 #done` in a commit's message as an order to move that issue.
fn without_smart_commands(line: &str) -> String {
    let mut is_after_key = false;
    let mut result = String::with_capacity(line.len());
    for word in line.split_inclusive(char::is_whitespace) {
        match word.strip_prefix('#').filter(|name| is_after_key && name.starts_with(char::is_alphabetic)) {
            Some(name) => result += &format!("# {name}"),
            None => result += word,
        }
        is_after_key |= starts_with_jira_key(word.trim_start_matches(|c: char| !c.is_alphanumeric()));
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_keyword_is_left_before_a_reference() {
        for (text, safe) in [
            ("Fixes #1, CLOSES: acme/app#2", "Fixes item #1, CLOSES item: acme/app#2"),
            ("**resolved**\n[#3](x) fix gh-4", "**resolved item**\n[#3](x) fix item gh-4"),
            ("Closing issues #5 and #6", "Closing item issues #5 and #6"),
            ("é fix <https://git.test/a/b/-/issues/7>", "é fix item <https://git.test/a/b/-/issues/7>"),
            ("Implements APP-8. Fixed AB#9, closes !10", "Implements item APP-8. Fixed item AB#9, closes item !10"),
            ("[APP-8] Greet #done", "[APP-8] Greet # done"),
        ] {
            assert_eq!(without_closing_references(text), safe);
            assert_eq!(without_closing_references(safe), safe);
        }
    }

    #[test]
    fn other_text_stays() {
        for text in
            ["Fix UTF-8 in the prefix #1", "See https://git.test/a/fix-it/issues/7", "Fixed!\n\n#include <a>", "fix"]
        {
            assert_eq!(without_closing_references(text), text);
        }
    }
}
