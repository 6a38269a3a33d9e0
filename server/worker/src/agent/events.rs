//! Reads an agent's output as JSON events, losing none to text that is not valid Unicode.

use std::borrow::Cow;

use serde_json::Value;

pub const MAX_EVENT_BYTES: usize = 64 << 20;

#[derive(Debug, PartialEq)]
pub enum Line {
    Event(Value),
    /// A line that is not a JSON object. It is kept as printed, with its line end, since it may be a part of a secret.
    Text(String),
    Oversized {
        bytes: usize,
    },
}

/// Splits output into events. By default, each line is an event.
#[derive(Default)]
pub struct Events {
    line: Vec<u8>,
    length: usize,
    is_framed: bool,
    /// How many bytes of the current frame are still to come. A frame has no line end.
    awaited: Option<usize>,
}

impl Events {
    /// For output in which each event follows a `Content-Length` header and an empty line.
    pub fn framed() -> Self {
        Self { is_framed: true, ..Self::default() }
    }

    pub fn push(&mut self, mut bytes: &[u8]) -> Vec<Line> {
        let mut lines = Vec::new();
        while !bytes.is_empty() {
            let end = self.awaited.or_else(|| Some(bytes.iter().position(|byte| *byte == b'\n')? + 1));
            let (piece, rest) = bytes.split_at(end.unwrap_or(usize::MAX).min(bytes.len()));
            bytes = rest;
            self.length += piece.len();
            self.awaited = self.awaited.map(|awaited| awaited - piece.len());
            if self.length <= MAX_EVENT_BYTES {
                self.line.extend_from_slice(piece);
            } else {
                self.line = Vec::new();
            }
            if end == Some(piece.len()) {
                lines.extend(self.finish());
            }
        }
        lines
    }

    /// Ends the current line.
    pub fn finish(&mut self) -> Option<Line> {
        let line = std::mem::take(&mut self.line);
        let length = std::mem::take(&mut self.length);
        let line = String::from_utf8_lossy(&line);
        let announced = line.strip_prefix("Content-Length:").and_then(|bytes| bytes.trim().parse::<usize>().ok());
        self.awaited = announced.filter(|_| self.is_framed).map(|bytes| bytes.saturating_add("\r\n".len()));
        match line.trim() {
            _ if self.awaited.is_some() => None,
            _ if length > MAX_EVENT_BYTES => Some(Line::Oversized { bytes: length }),
            _ if length == 0 => None,
            text => Some(
                parse(text).ok().filter(Value::is_object).map_or_else(|| Line::Text(line.to_string()), Line::Event),
            ),
        }
    }
}

/// JavaScript programs cut strings in the middle of a surrogate pair, and then write the half as an escape.
pub fn parse(text: &str) -> serde_json::Result<Value> {
    serde_json::from_str(&without_lone_surrogates(text))
}

fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    let unit_at = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let mut repaired = Cow::Borrowed(json);
    let mut at = 0;
    while let Some(offset) = json.as_bytes().get(at..).and_then(|rest| rest.iter().position(|byte| *byte == b'\\')) {
        at += offset;
        match unit_at(at) {
            Some(0xd800..=0xdbff) if matches!(unit_at(at + 6), Some(0xdc00..=0xdfff)) => at += 6,
            Some(0xd800..=0xdfff) => repaired.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
        at += 2;
    }
    repaired
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn invalid_unicode_costs_a_replacement_character() {
        let lines =
            Events::default().push(b"{\"a\": [\"\xff\", \"\\ud83d!\", \"\\ude00\\ud83d\\ude00\", \"\\\\ud83d\"]}\n");
        assert_eq!(lines, [Line::Event(json!({"a": ["\u{fffd}", "\u{fffd}!", "\u{fffd}😀", "\\ud83d"]}))]);
    }

    #[test]
    fn events_may_be_split_and_mixed_with_other_text() {
        let mut events = Events::default();
        assert_eq!(events.push(b"hello \\\n\n{\"a\""), ["hello \\\n", "\n"].map(|text| Line::Text(text.to_owned())));
        assert_eq!(events.push(b":1}"), []);
        assert_eq!(events.finish(), Some(Line::Event(json!({"a": 1}))));
    }

    #[test]
    fn frames_may_be_cut_anywhere() {
        let output = "hello\nContent-Length: 9\r\n\r\n{\n\"é\":1}Content-Length: 2\r\n\r\n{}".as_bytes();
        for size in 1..=output.len() {
            let mut events = Events::framed();
            let lines = Vec::from_iter(output.chunks(size).flat_map(|chunk| events.push(chunk)));
            assert_eq!(lines, [Line::Text("hello\n".to_owned()), Line::Event(json!({"é": 1})), Line::Event(json!({}))]);
        }
    }
}
