//! Picks the lines of a failed script's output that tell why it failed.

use std::collections::VecDeque;

use zeroshot_protocol::text::plain;

/// How far back from the end an error is looked for.
const WINDOW_BYTES: usize = 256 << 10;
const MAX_LINE_BYTES: usize = 400;
const LAST_LINES: usize = 10;
/// The number of last lines when error lines are shown before them.
const FEWER_LAST_LINES: usize = 4;
const MAX_ERROR_LINES: usize = 10;

/// npm starts every line of its report with such a prefix, the usage text too. The first few lines name the error.
const NPM_PREFIXES: [&str; 2] = ["npm error", "npm err!"];
const NPM_HEAD_LINES: usize = 4;
/// In lower case, as are the marks.
const ERROR_STARTS: [&str; 8] = ["error ", "e: ", "err_", "fatal ", "failed ", "failure:", "× ", "* what went wrong"];
const ERROR_MARKS: [&str; 17] = [
    "error:",
    "error[",
    "error]",
    "error)",
    ": error ",
    "exception:",
    "fatal:",
    "panic:",
    "panicked at",
    "caused by:",
    ": *** ",
    "undefined reference",
    "command not found",
    ": not found",
    "no such file",
    "permission denied",
    "unmet dependencies",
];

/// The end of the output. It is examined only after a failure, so that a long log costs no more than a copy.
#[derive(Default)]
pub struct Excerpt(VecDeque<u8>);

impl<'a> Extend<&'a String> for Excerpt {
    fn extend<T: IntoIterator<Item = &'a String>>(&mut self, lines: T) {
        for line in lines {
            self.0.extend(line.as_bytes());
            if !line.ends_with('\n') {
                self.0.push_back(b'\n');
            }
        }
        self.0.drain(..self.0.len().saturating_sub(WINDOW_BYTES));
    }
}

impl Excerpt {
    /// The error lines and the last lines after `label`, or an empty string if there was no output.
    pub fn labelled(mut self, label: &str) -> String {
        let text = String::from_utf8_lossy(self.0.make_contiguous());
        let mut lines: Vec<_> = text.lines().map(|line| plain(line.trim(), MAX_LINE_BYTES).trim().to_owned()).collect();
        lines.retain(|line| !line.is_empty() && !NPM_PREFIXES.contains(&line.to_lowercase().as_str()));

        let mut errors = error_lines(&lines);
        let mut first_of_last = lines.len().saturating_sub(LAST_LINES);
        if errors.first().is_some_and(|first| *first < first_of_last) {
            first_of_last = lines.len() - FEWER_LAST_LINES;
        }
        errors.retain(|index| *index < first_of_last);
        // An earlier error may be an error from which the script recovered.
        errors.drain(..errors.len().saturating_sub(MAX_ERROR_LINES));

        let mut shown = Vec::new();
        let mut previous = None;
        for index in errors.into_iter().chain(first_of_last..lines.len()) {
            if previous.is_some_and(|previous| previous + 1 < index) {
                shown.push("…");
            }
            shown.push(&lines[index]);
            previous = Some(index);
        }
        if shown.is_empty() { String::new() } else { format!("{label}{}", shown.join(" | ")) }
    }
}

/// The indices of the lines that name an error. Each comes with the next line, which often has its place or its reason.
fn error_lines(lines: &[String]) -> Vec<usize> {
    let mut indices = Vec::new();
    let mut npm_lines = 0;
    let mut follows_an_error = false;
    for (index, line) in lines.iter().enumerate() {
        let line = line.to_lowercase();
        let from_npm = NPM_PREFIXES.iter().find_map(|prefix| line.strip_prefix(prefix));
        npm_lines = if from_npm.is_some() { npm_lines + 1 } else { 0 };
        let is_error = names_an_error(from_npm.unwrap_or(&line).trim_start());
        if is_error || follows_an_error || (1..=NPM_HEAD_LINES).contains(&npm_lines) {
            indices.push(index);
        }
        follows_an_error = is_error;
    }
    indices
}

/// `line` must be in lower case.
pub(super) fn names_an_error(line: &str) -> bool {
    // As in Python's `subprocess.CalledProcessError`, or `requests.exceptions.ConnectTimeout: …`.
    let is_exception = line.split_once(": ").is_some_and(|(name, _)| !name.contains(' ') && name.contains("exception"));
    is_exception
        || ERROR_STARTS.iter().any(|start| line.starts_with(start))
        || ERROR_MARKS.iter().any(|mark| line.contains(mark))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn excerpt_of(output: &str) -> String {
        let mut excerpt = Excerpt::default();
        excerpt.extend(&Vec::from_iter(output.split_inclusive('\n').map(String::from)));
        excerpt.labelled("")
    }

    fn chatter(prefix: &str) -> String {
        (0..40).map(|number| format!("{prefix}line {number}\n")).collect()
    }

    #[test]
    fn an_error_is_shown_however_much_follows_it() {
        for error in [
            "E: Unable to locate package libnope",
            "The following packages have unmet dependencies:\nlibnope : Depends: libc7",
            "error: externally-managed-environment",
            "ERROR: No matching distribution found for nope",
            "ModuleNotFoundError: No module named 'nope'",
            "requests.exceptions.ConnectTimeout: no answer",
            "error[E0308]: mismatched types\n--> src/main.rs:1:20",
            "Caused by:\nno matching package named `nope`",
            "a.c:1:10: fatal error: nope.h: No such file or directory",
            "make[1]: *** No rule to make target 'all'.  Stop.",
            "Error: Cannot find module 'nope'",
            "./configure: line 3: nope: command not found",
        ] {
            let shown = excerpt_of(&format!("{}\x1b[31m{error}\x1b[m\n{}", chatter("early "), chatter("")));
            assert!(shown.starts_with(&error.replace('\n', " | ")), "{shown}");
            assert!(shown.ends_with("… | line 36 | line 37 | line 38 | line 39"), "{shown}");
        }
    }

    #[test]
    fn of_npms_report_the_start_and_the_errors_are_shown() {
        for prefix in ["npm error ", "npm ERR! "] {
            let report = format!("{prefix}code 1\n{prefix}\n{0}{prefix}make: g++: No such file\n{0}", chatter(prefix));
            let shown = excerpt_of(&report).replace(prefix, "");
            assert!(shown.starts_with("code 1 | line 0 | line 1 | line 2 | … | make: g++: No such file"), "{shown}");
        }
    }

    #[test]
    fn without_an_earlier_error_the_last_lines_are_shown() {
        let shown = excerpt_of(&format!("{}{}error: late", "Compiling thiserror v2\n".repeat(20_000), chatter("")));
        assert!(shown.starts_with("line 31 | ") && shown.ends_with("line 39 | error: late"), "{shown}");
        assert_eq!(excerpt_of(" \n"), "");
    }
}
