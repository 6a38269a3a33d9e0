//! Cuts a program's bytes into masked lines of valid text.

use std::collections::VecDeque;
use std::fmt;

use zeroshot_protocol::text::plain;

use super::redactor::{Redactor, Stream};

/// Even if every character needs escaping, a labelled line this long fits the client's limit.
pub const MAX_LINE_BYTES: usize = 8000;

/// A line keeps its end, which is LF, CRLF or the CR with which a progress bar is redrawn.
pub struct Lines<'a> {
    redactor: Stream<'a>,
    /// The first bytes of a character.
    undecoded: Vec<u8>,
    unfinished: String,
}

impl<'a> Lines<'a> {
    pub fn new(redactor: &'a Redactor) -> Self {
        Self { redactor: redactor.stream(), undecoded: Vec::new(), unfinished: String::new() }
    }

    pub fn push(&mut self, bytes: &[u8]) -> Vec<String> {
        self.undecoded.extend(self.redactor.release(bytes, false));
        let incomplete = match self.undecoded.utf8_chunks().last().map(|chunk| chunk.invalid()) {
            Some(ending) if str::from_utf8(ending).is_err_and(|error| error.error_len().is_none()) => ending.len(),
            _ => 0,
        };
        self.split(self.undecoded.len() - incomplete)
    }

    /// Takes the last bytes, and returns everything that is left.
    pub fn finish(&mut self, bytes: &[u8]) -> Vec<String> {
        self.undecoded.extend(self.redactor.release(bytes, true));
        let mut lines = self.split(self.undecoded.len());
        lines.extend(self.take_unfinished());
        lines
    }

    pub fn has_unfinished(&self) -> bool {
        !self.unfinished.is_empty()
    }

    pub fn take_unfinished(&mut self) -> Option<String> {
        self.has_unfinished().then(|| std::mem::take(&mut self.unfinished))
    }

    fn split(&mut self, decodable: usize) -> Vec<String> {
        self.unfinished.push_str(&String::from_utf8_lossy(&self.undecoded[..decodable]));
        self.undecoded.drain(..decodable);
        let mut lines = Vec::new();
        let mut rest = self.unfinished.as_str();
        while let Some(length) = first_line(rest) {
            lines.push(rest[..length].to_owned());
            rest = &rest[length..];
        }
        self.unfinished = rest.to_owned();
        lines
    }
}

fn first_line(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let Some(end) = bytes.iter().take(MAX_LINE_BYTES + 1).position(|byte| matches!(byte, b'\n' | b'\r')) else {
        return (bytes.len() > MAX_LINE_BYTES).then(|| text.floor_char_boundary(MAX_LINE_BYTES));
    };
    match &bytes[end..] {
        [b'\r'] => None,
        [b'\r', b'\n', ..] => Some(end + 2),
        _ => Some(end + 1),
    }
}

/// A program's last lines, for a failure's cause.
#[derive(Default)]
pub struct LastLines(VecDeque<String>);

impl LastLines {
    const KEPT: usize = 10;

    pub fn extend<'a>(&mut self, lines: impl IntoIterator<Item = &'a String, IntoIter: DoubleEndedIterator>) {
        let non_empty = lines.into_iter().map(|line| line.trim()).filter(|line| !line.is_empty());
        let newest: Vec<_> = non_empty.rev().take(Self::KEPT).collect();
        self.0.extend(newest.into_iter().rev().map(|line| plain(line, 500).into_owned()));
        self.0.drain(..self.0.len().saturating_sub(Self::KEPT));
    }

    /// The lines after `label`, or an empty string if there are none.
    pub fn labelled(&self, label: &str) -> String {
        if self.0.is_empty() { String::new() } else { format!("{label}{self}") }
    }
}

impl fmt::Display for LastLines {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from(self.0.clone()).join(" | "))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn lines_of<'a>(chunks: impl IntoIterator<Item = &'a [u8]>) -> Vec<String> {
        let redactor = Redactor::new([]).unwrap();
        let mut lines = Lines::new(&redactor);
        let mut all: Vec<_> = chunks.into_iter().flat_map(|chunk| lines.push(chunk)).collect();
        all.extend(lines.finish(b""));
        all
    }

    #[test]
    fn a_line_ends_at_lf_crlf_or_cr() {
        assert_eq!(lines_of([&b"a\nb\r"[..], b"\n10%\r20%\rend"]), ["a\n", "b\r\n", "10%\r", "20%\r", "end"]);
    }

    #[test]
    fn a_long_line_is_cut_between_characters() {
        let text = format!("x{}", "é".repeat(MAX_LINE_BYTES));
        let lines = lines_of([text.as_bytes()]);
        assert!(lines.iter().all(|line| line.len() <= MAX_LINE_BYTES));
        assert_eq!(lines.concat(), text);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_chunking_gives_the_same_lines(
            bytes in prop::collection::vec(prop::sample::select(b"a\r\n\0\xff\xf0\x9f\x98\x80\xc3\xa9".to_vec()), 0..80),
            size in 1..9usize,
        ) {
            let whole = lines_of([&bytes[..]]);
            prop_assert_eq!(&lines_of(bytes.chunks(size)), &whole);
            prop_assert_eq!(whole.concat(), String::from_utf8_lossy(&bytes));
        }
    }
}
