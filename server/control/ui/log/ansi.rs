//! Renders a line as a terminal would: with its ANSI colours, and only the last frame of a progress bar.

use zeroshot_protocol::text::{Sequence, terminal_sequence};

/// Text of one style. Its classes are in `log.css`.
#[derive(Debug, PartialEq)]
pub struct Span {
    pub classes: String,
    pub is_match: bool,
    pub text: String,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub struct Style {
    /// One of the sixteen colours, for each of which both themes have a legible shade.
    foreground: Option<u8>,
    background: Option<u8>,
    is_bold: bool,
    is_dim: bool,
    is_italic: bool,
    is_underlined: bool,
}

impl Style {
    /// Starts in the style `self`, and updates it to the style in which `text` ends. `needle` must be case-folded.
    pub fn render(&mut self, text: &str, needle: &str) -> Vec<Span> {
        let haystack = if needle.is_empty() { String::new() } else { fold_case(&strip_ansi(text)) };
        let mut matches = haystack.match_indices(needle).map(|(start, _)| start..start + needle.len()).peekable();
        let mut spans = Vec::<(Self, Span)>::new();
        let mut offset = 0;
        for token in tokens(text) {
            let character = match token {
                Token::Character(character) => character,
                Token::Sequence(sequence) => {
                    self.apply(sequence);
                    continue;
                }
            };
            matches.next_if(|found| found.end <= offset);
            let is_match = matches.peek().is_some_and(|found| found.contains(&offset));
            offset += character.len_utf8();
            match spans.last_mut() {
                Some((style, span)) if style == self && span.is_match == is_match => span.text.push(character),
                _ => spans.push((*self, Span { classes: self.classes(), is_match, text: character.into() })),
            }
        }
        spans.into_iter().map(|(_, span)| span).collect()
    }

    fn apply(&mut self, sequence: &str) {
        let Some(codes) = sequence.strip_prefix("\x1b[").and_then(|rest| rest.strip_suffix('m')) else { return };
        // In the form with colons, an empty field for the colour space comes before red, green and blue.
        let codes = codes.replace("::", ":");
        let mut codes = codes.split([';', ':']).map(|code| code.parse::<u8>().unwrap_or(0));
        while let Some(code) = codes.next() {
            match code {
                0 => *self = Self::default(),
                1 => self.is_bold = true,
                2 => self.is_dim = true,
                22 => {
                    self.is_bold = false;
                    self.is_dim = false;
                }
                3 | 23 => self.is_italic = code == 3,
                4 | 24 => self.is_underlined = code == 4,
                30..=37 => self.foreground = Some(code - 30),
                90..=97 => self.foreground = Some(code - 82),
                40..=47 => self.background = Some(code - 40),
                100..=107 => self.background = Some(code - 92),
                38 => self.foreground = nearest_colour(&mut codes),
                48 => self.background = nearest_colour(&mut codes),
                39 => self.foreground = None,
                49 => self.background = None,
                _ => {}
            }
        }
    }

    fn classes(self) -> String {
        let colours = [("fg", self.foreground), ("bg", self.background)];
        let colours = colours.into_iter().filter_map(|(layer, colour)| Some(format!("{layer}{}", colour? % 8)));
        let flags = [
            ("bold", self.is_bold),
            ("dim", self.is_dim),
            ("italic", self.is_italic),
            ("underlined", self.is_underlined),
        ];
        let flags = flags.into_iter().filter(|(_, is_set)| *is_set).map(|(name, _)| name.to_owned());
        Vec::from_iter(colours.chain(flags)).join(" ")
    }
}

/// Reads a colour of the 256-colour palette or an RGB colour, and returns the nearest basic colour.
fn nearest_colour(codes: &mut impl Iterator<Item = u8>) -> Option<u8> {
    let [red, green, blue] = match (codes.next()?, codes.next()?) {
        (5, basic @ ..16) => return Some(basic),
        (5, cube @ 16..232) => [36, 6, 1].map(|place| (cube - 16) / place % 6 * 51),
        (5, grey) => [(grey - 232) * 10; 3],
        (_, red) => [red, codes.next()?, codes.next()?],
    };
    let brightest = red.max(green).max(blue);
    let is_lit = |channel: u8| u8::from(brightest > 96 && channel > brightest / 2);
    Some(is_lit(red) | is_lit(green) << 1 | is_lit(blue) << 2)
}

enum Token<'a> {
    Character(char),
    Sequence(&'a str),
}

/// Skips control characters other than line feeds and tabs.
fn tokens(mut rest: &str) -> impl Iterator<Item = Token<'_>> {
    std::iter::from_fn(move || {
        loop {
            let character = rest.chars().next()?;
            if let Sequence::Whole(length) = terminal_sequence(rest.as_bytes()) {
                let (sequence, after) = rest.split_at(length);
                rest = after;
                return Some(Token::Sequence(sequence));
            }
            rest = &rest[character.len_utf8()..];
            if !character.is_control() || matches!(character, '\n' | '\t') {
                return Some(Token::Character(character));
            }
        }
    })
}

pub fn strip_ansi(text: &str) -> String {
    let character = |token| if let Token::Character(character) = token { Some(character) } else { None };
    tokens(text).filter_map(character).collect()
}

/// Lowers each character whose lower case has the same length, so that a match has the same offset in `text`.
pub fn fold_case(text: &str) -> String {
    let lower = |upper: char| upper.to_lowercase().find(|lower| lower.len_utf8() == upper.len_utf8()).unwrap_or(upper);
    text.chars().map(lower).collect()
}

/// Of each line that was overwritten, keeps the last frame that is not blank, in the style that the earlier frames
/// left. Also drops the final line end.
pub fn last_frames(text: &str) -> String {
    let text = text.strip_suffix('\n').unwrap_or(text).replace("\x1b[1G", "\r").replace("\x1b[G", "\r");
    let last_frame = |line: &str| {
        let frames = Vec::from_iter(line.split('\r'));
        let last = frames[1..].iter().rposition(|frame| !strip_ansi(frame).trim().is_empty());
        let (hidden, shown) = frames.split_at(last.map_or(0, |index| index + 1));
        lasting_styles(hidden) + &shown.concat()
    };
    Vec::from_iter(text.split('\n').map(last_frame)).join("\n")
}

/// The latest sequences that set a style. A progress bar repeats a few sequences thousands of times, and only the last
/// use of each matters.
fn lasting_styles(frames: &[&str]) -> String {
    const MAX_SEQUENCES: usize = 16;
    let mut kept = Vec::new();
    for token in frames.iter().flat_map(|frame| tokens(frame)) {
        if let Token::Sequence(sequence) = token
            && sequence.ends_with('m')
        {
            kept.retain(|earlier| *earlier != sequence);
            kept.push(sequence);
            kept.drain(..kept.len().saturating_sub(MAX_SEQUENCES));
        }
    }
    kept.concat()
}

/// Gives each frame a line of its own.
pub fn all_frames(text: &str) -> String {
    text.trim_end_matches(['\r', '\n']).replace("\r\n", "\n").replace('\r', "\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rendered(text: &str, needle: &str) -> String {
        let shown = |span: Span| format!("<{}{}|{}>", span.classes, if span.is_match { "*" } else { "" }, span.text);
        Style::default().render(text, &fold_case(needle)).into_iter().map(shown).collect()
    }

    #[test]
    fn colours_become_classes_and_other_sequences_vanish() {
        assert_eq!(rendered("\x1b[1;31mred\x1b[22m\x1b[K!\x1b[m\x07\0 ok", ""), "<fg1 bold|red><fg1|!><| ok>");
        assert_eq!(rendered("\x1b[38;5;46ma\x1b[38:2::250:0:240;44mb\x1b[38;5m", ""), "<fg2|a><fg5 bg4|b>");
        assert_eq!(rendered("\x1b]8;;javascript:x\x07link\x1b]8;;\x07", ""), "<|link>");
    }

    #[test]
    fn a_match_is_found_in_any_case_and_across_colours() {
        assert_eq!(rendered("İ É\x1b[31mtéÉté", "étÉ"), "<|İ ><*|É><fg1*|téÉté>");
    }

    #[test]
    fn a_progress_bar_leaves_its_last_frame() {
        assert_eq!(last_frames("10%\r20%\r\x1b[0m\r\n"), "20%\x1b[0m");
        assert_eq!(last_frames("a\r\n\x1b[1G1\x1b[1G2\n\nb"), "a\n2\n\nb");
    }

    #[test]
    fn a_style_outlasts_the_frame_that_set_it() {
        assert_eq!(rendered(&last_frames("\x1b[32m1%\r2%"), ""), "<fg2|2%>");
        let bar = "\x1b[31m#\x1b[0m\x1b[K\x1b[1m\r".repeat(1000) + "done";
        assert_eq!(last_frames(&bar), "\x1b[31m\x1b[0m\x1b[1mdone");
    }
}
