//! The client ends a command at the first control character or oversized text. These functions make any text safe.

use std::borrow::Cow;

const ESCAPE: u8 = 0x1b;

/// `text` on one line of at most `limit` bytes, without terminal sequences or control characters.
pub fn plain(text: &str, limit: usize) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return abridge(text, limit);
    }
    let mut line = String::with_capacity(text.len());
    for character in without_terminal_sequences(text).replace("\r\n", "\n").chars() {
        match character {
            '\n' => line.push_str("\\n"),
            '\t' => line.push_str("\\t"),
            _ if character.is_control() => line.push(' '),
            _ => line.push(character),
        }
    }
    Cow::Owned(abridge(&line, limit).into_owned())
}

/// `text` without the colours and the like that come along when someone pastes a terminal's output.
pub fn without_terminal_sequences(text: &str) -> String {
    let mut kept = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(character) = rest.chars().next() {
        let mut length = character.len_utf8();
        match terminal_sequence(rest.as_bytes()) {
            Sequence::Whole(whole) => length = whole,
            Sequence::Unfinished | Sequence::None => kept.push(character),
        }
        rest = &rest[length..];
    }
    kept
}

/// `text` within `limit` bytes. The middle is cut out, since a message's cause tends to come last.
pub fn abridge(text: &str, limit: usize) -> Cow<'_, str> {
    const GAP: &str = " … ";
    if text.len() <= limit {
        return Cow::Borrowed(text);
    }
    let half = limit.saturating_sub(GAP.len()) / 2;
    let head = text.floor_char_boundary(half);
    let tail = text.ceil_char_boundary(text.len() - half);
    Cow::Owned(format!("{}{GAP}{}", &text[..head], &text[tail..]))
}

#[derive(Debug, PartialEq)]
pub enum Sequence {
    /// A complete sequence, this many bytes long.
    Whole(usize),
    /// More bytes could complete a sequence.
    Unfinished,
    None,
}

/// Recognises a colour, cursor, title or link sequence at the start of `bytes`.
pub fn terminal_sequence(bytes: &[u8]) -> Sequence {
    const MAX_BYTES: usize = 512;
    let [ESCAPE, rest @ ..] = bytes else { return Sequence::None };
    let (start, body) = match rest.first() {
        Some(b'[') => (2, 0x20..=0x3f),
        Some(b']') => (2, 0x20..=0xff),
        _ => (1, 0x20..=0x2f),
    };
    let end = start + bytes[start..].iter().take(MAX_BYTES).take_while(|byte| body.contains(*byte)).count();
    match (rest.first(), &bytes[end..]) {
        (_, []) | (Some(b']'), [ESCAPE]) => Sequence::Unfinished,
        (Some(b']'), [0x07, ..]) => Sequence::Whole(end + 1),
        (Some(b']'), [ESCAPE, b'\\', ..]) => Sequence::Whole(end + 2),
        (Some(b']'), _) => Sequence::None,
        (_, [0x30..=0x7e, ..]) => Sequence::Whole(end + 1),
        _ => Sequence::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_text_has_no_control_character_and_no_part_of_a_sequence() {
        for (printed, shown) in [
            ("a\tb\r\nc\n", "a\\tb\\nc\\n"),
            ("\x1b[1;31mred\x1b(B\x1b[m\x1b[K", "red"),
            ("\x1b]8;;https://é.test\x1b\\link\x1b]8;;\x07", "link"),
            ("nul\0next\u{85}end\x1b", "nul next end "),
            ("\x1bé \x1b[é", " é  [é"),
        ] {
            assert_eq!(plain(printed, 100), shown);
        }
    }

    #[test]
    fn a_long_text_keeps_both_ends_and_whole_characters() {
        assert_eq!(abridge("ééééé and ààààà", 12), "é … à");
        assert!(plain(&"\n".repeat(100), 64).len() <= 64);
    }
}
