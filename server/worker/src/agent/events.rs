//! Reads an agent's output as JSON events, one a line, losing none to text that is not valid Unicode.

use std::borrow::Cow;

use serde_json::Value;

pub const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Debug, PartialEq)]
pub enum Line {
    Event(Value),
    /// Not JSON.
    Text(String),
    Oversized {
        bytes: usize,
    },
}

#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    length: usize,
}

impl Events {
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Line> {
        let mut lines = Vec::new();
        for piece in bytes.split_inclusive(|byte| *byte == b'\n') {
            self.length += piece.len();
            match self.length <= MAX_EVENT_BYTES {
                true => self.line.extend_from_slice(piece),
                false => self.line = Vec::new(),
            }
            if piece.ends_with(b"\n") {
                lines.extend(self.finish());
            }
        }
        lines
    }

    /// Ends the current line.
    pub fn finish(&mut self) -> Option<Line> {
        let Self { line, length } = std::mem::take(self);
        let line = String::from_utf8_lossy(&line);
        match line.trim() {
            _ if length > MAX_EVENT_BYTES => Some(Line::Oversized { bytes: length }),
            "" => None,
            text => Some(parse(text).map_or_else(|_| Line::Text(text.to_owned()), Line::Event)),
        }
    }
}

/// JavaScript programs cut strings in the middle of a surrogate pair, and then write the half as an escape.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(&without_lone_surrogates(text))
}

fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    let unit_at = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut at) = (Cow::Borrowed(json), 0);
    while let Some(offset) = json.as_bytes().get(at..).and_then(|rest| rest.iter().position(|byte| *byte == b'\\')) {
        at += offset;
        match unit_at(at) {
            Some(0xd800..=0xdbff) if matches!(unit_at(at + 6), Some(0xdc00..=0xdfff)) => at += 6,
            Some(0xd800..=0xdfff) => mended.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
        at += 2;
    }
    mended
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn invalid_unicode_costs_a_replacement_character() {
        let lines = Events::default().push(b"[\"\xff\", \"\\ud83d!\", \"\\ude00\\ud83d\\ude00\", \"\\\\ud83d\"]\n");
        assert_eq!(lines, [Line::Event(json!(["\u{fffd}", "\u{fffd}!", "\u{fffd}😀", "\\ud83d"]))]);
    }

    #[test]
    fn events_may_be_split_and_mixed_with_other_text() {
        let mut events = Events::default();
        assert_eq!(events.push(b"hello \\\n\n{\"a\""), [Line::Text("hello \\".to_owned())]);
        assert_eq!(events.push(b":1}"), []);
        assert_eq!(events.finish(), Some(Line::Event(json!({"a": 1}))));
    }
}
