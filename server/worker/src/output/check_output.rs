//! Picks the part of a check's output that an agent needs to repair a failure: the first errors, and the end.

use std::collections::VecDeque;

use zeroshot_protocol::text::{abridge, plain, without_terminal_sequences};

use super::excerpt::names_an_error;

const MAX_LINE_BYTES: usize = 1000;
const MAX_ERROR_BYTES: usize = 8 << 10;
const MAX_TAIL_BYTES: usize = 8 << 10;
const BRIEF_LINES: usize = 6;
const MAX_BRIEF_LINE_BYTES: usize = 240;
const LINES_BEFORE_ERROR: usize = 3;
const LINES_AFTER_ERROR: usize = 6;
/// How test runners mark a failure. In lower case, these words are also in the names of tests that pass.
const FAILURE_MARKS: [&str; 9] =
    ["FAIL", "Traceback (", "AssertionError", "assertion ", "not ok ", "✗", "✕", "✖", "● "];

#[derive(Default)]
pub struct CheckOutput {
    /// Lines with their numbers: the errors with the lines around them.
    errors: Vec<(u64, String)>,
    error_bytes: usize,
    tail: VecDeque<(u64, String)>,
    tail_bytes: usize,
    count: u64,
    /// How many of the next lines belong to the last error.
    context_left: usize,
}

impl<'a> Extend<&'a String> for CheckOutput {
    fn extend<T: IntoIterator<Item = &'a String>>(&mut self, lines: T) {
        for line in lines {
            self.push(abridge(without_terminal_sequences(line).trim_end(), MAX_LINE_BYTES).replace('\0', ""));
        }
    }
}

impl CheckOutput {
    fn push(&mut self, line: String) {
        let is_error = self.error_bytes < MAX_ERROR_BYTES && names_a_failure(&line);
        self.count += 1;
        self.tail_bytes += line.len() + 1;
        self.tail.push_back((self.count, line));
        if is_error {
            self.keep_last(LINES_BEFORE_ERROR + 1);
            self.context_left = LINES_AFTER_ERROR;
        } else if self.context_left > 0 {
            self.keep_last(1);
            self.context_left -= 1;
        }
        while self.tail_bytes > MAX_TAIL_BYTES
            && let Some((_, oldest)) = self.tail.pop_front()
        {
            self.tail_bytes -= oldest.len() + 1;
        }
    }

    fn keep_last(&mut self, lines: usize) {
        for (number, line) in self.tail.range(self.tail.len().saturating_sub(lines)..) {
            if self.errors.last().is_none_or(|(kept, _)| kept < number) {
                self.error_bytes += line.len() + 1;
                self.errors.push((*number, line.clone()));
            }
        }
    }

    /// It says where lines are left out.
    pub fn into_text(self) -> String {
        let mut text = String::new();
        let mut last = 0;
        let tail_start = self.tail.front().map_or(u64::MAX, |(number, _)| *number);
        for (number, line) in self.errors.into_iter().take_while(|(number, _)| *number < tail_start).chain(self.tail) {
            if number > last + 1 {
                text += &format!("[{} lines are left out]\n", number - last - 1);
            }
            text += &line;
            text.push('\n');
            last = number;
        }
        text
    }
}

/// The first failures and the last lines of such a text, on one line.
pub fn in_brief(text: &str) -> String {
    let lines = Vec::from_iter(text.lines().map(str::trim).filter(|line| !line.is_empty()));
    let (earlier, last) = lines.split_at(lines.len().saturating_sub(BRIEF_LINES));
    let failures = earlier.iter().filter(|line| names_a_failure(line)).take(BRIEF_LINES);
    let gap = Some(&"…").filter(|_| !earlier.is_empty());
    Vec::from_iter(failures.chain(gap).chain(last).map(|line| plain(line, MAX_BRIEF_LINE_BYTES))).join(" | ")
}

fn names_a_failure(line: &str) -> bool {
    // pytest starts each line of an explanation with `E`.
    line.starts_with("E   ")
        || FAILURE_MARKS.iter().any(|mark| line.contains(mark))
        || names_an_error(line.trim_start().to_lowercase().as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn text_of(output: &str) -> String {
        let mut kept = CheckOutput::default();
        kept.extend(&Vec::from_iter(output.split_inclusive('\n').map(String::from)));
        kept.into_text()
    }

    fn passes(count: usize) -> String {
        (0..count).map(|number| format!("test_failure_{number} ... ok\n")).collect()
    }

    #[test]
    fn short_output_is_kept_whole_with_its_indentation() {
        let output = format!("{0}FAIL: test_sum\n    assert 1 == 2\n\n{0}", passes(20));
        assert_eq!(text_of(&output.replace("FAIL", "\x1b[31mFAIL\x1b[0m")), output);
    }

    #[test]
    fn a_failure_is_kept_however_much_surrounds_it() {
        for failure in ["--- FAIL: TestSum\n    sum_test.go:9: got 3", "E       assert 1 == 2", "not ok 7 - sums"] {
            let text = text_of(&format!("{0}{failure}\n{0}1 failed\n", passes(50_000)));
            assert!(text.starts_with("[49997 lines are left out]\n") && text.ends_with("1 failed\n"), "{text}");
            assert!(text.contains(failure), "{text}");
            assert!(in_brief(&text).starts_with(failure.lines().next().unwrap()), "{}", in_brief(&text));
        }
    }

    #[test]
    fn a_flood_of_errors_is_bounded() {
        let text = text_of(&format!("error: {}\n", "é".repeat(5000)).repeat(1000));
        assert!(text.len() < 2 * (MAX_ERROR_BYTES + MAX_TAIL_BYTES), "{}", text.len());
    }
}
