//! Finds and masks secrets in text, and in streams that may be cut anywhere.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use zeroshot_protocol::text::{Sequence, terminal_sequence};

use super::encodings::{encodings, long_lines};

const MASK: &str = "[REDACTED]";
/// Encoders wrap base64 at 60, 64 or 76 columns.
const WRAP_COLUMNS: usize = 60;
/// A bound on the terminal sequences that may lie within one secret, so that a stream holds back little.
const MAX_DECORATION_BYTES: usize = 16 << 10;
/// A large input is searched in pieces, which bounds the memory that a search takes.
const SEARCH_BYTES: usize = 256 << 10;

pub struct Redactor {
    matcher: AhoCorasick,
    /// Sorted, to find those that start with a given text.
    encodings: Vec<String>,
    /// The name of the secret that each encoding belongs to.
    names: Vec<String>,
}

/// One way of writing a secret, or a part of one.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Found<'a> {
    pub name: &'a str,
    encoding: usize,
}

struct Match {
    range: Range<usize>,
    /// An index into the redactor's encodings.
    encoding: usize,
}

impl Redactor {
    /// The redactor also masks each long line of a secret by itself, whatever that line holds.
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Self> {
        let all = secrets.into_iter().flat_map(|secret| long_lines(secret).map(String::from).chain(encodings(secret)));
        Self::of_encodings(all.map(|encoding| (encoding, "a secret")))
    }

    /// Takes pairs of a name and a value. Of two secrets with the same value, the first gives the name.
    pub fn named<'a>(secrets: impl IntoIterator<Item = (&'a str, &'a str)>) -> anyhow::Result<Self> {
        let encode = |(name, value)| encodings(value).into_iter().map(move |encoding| (encoding, name));
        Self::of_encodings(secrets.into_iter().flat_map(encode))
    }

    fn of_encodings<'a>(named_encodings: impl Iterator<Item = (String, &'a str)>) -> anyhow::Result<Self> {
        let mut name_by_encoding = BTreeMap::new();
        for (encoding, name) in named_encodings {
            name_by_encoding.entry(encoding).or_insert_with(|| name.to_owned());
        }
        let (encodings, names): (Vec<_>, Vec<_>) = name_by_encoding.into_iter().unzip();
        // The default for few patterns is a table that takes hundreds of megabytes for a long key.
        let matcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(&encodings)?;
        Ok(Self { matcher, encodings, names })
    }

    pub fn mask(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.stream().release(text.as_bytes(), true)).into_owned()
    }

    /// The name of a secret that [`Self::mask`] would hide in `bytes`.
    pub fn find(&self, bytes: &[u8]) -> Option<&str> {
        self.stream().find(bytes).first().map(|found| found.name)
    }

    pub fn stream(&self) -> Stream<'_> {
        Stream { redactor: self, buffer: Vec::new(), column: 0, masked_until: 0 }
    }

    /// Where the secrets are, and where the longest ending begins that could still grow into one.
    fn search(&self, bytes: &[u8]) -> (Vec<Match>, usize) {
        let found = self.matcher.find_overlapping_iter(bytes);
        let found = found.map(|found| Match { range: found.range(), encoding: found.pattern().as_usize() }).collect();
        let begins_a_secret = |ending: &[u8]| {
            let next = self.encodings.partition_point(|encoding| encoding.as_bytes() <= ending);
            self.encodings.get(next).is_some_and(|encoding| encoding.as_bytes().starts_with(ending))
        };
        let earliest = bytes.len().saturating_sub(self.matcher.max_pattern_len());
        (found, (earliest..bytes.len()).find(|at| begins_a_secret(&bytes[*at..])).unwrap_or(bytes.len()))
    }

    /// Like [`Self::search`], as if the `gaps` were not there.
    fn search_around<'a>(&self, bytes: &[u8], gaps: impl Iterator<Item = &'a Gap>) -> (Vec<Match>, usize) {
        // Where each piece starts, in what is visible and in `bytes`.
        let mut visible = Vec::new();
        let mut starts = vec![(0, 0)];
        let mut next = 0;
        for gap in gaps {
            visible.extend_from_slice(&bytes[next..gap.range.start]);
            next = gap.range.end;
            starts.push((visible.len(), next));
        }
        visible.extend_from_slice(&bytes[next..]);
        let original = |at: usize| {
            let (start, original_start) = starts[starts.partition_point(|(start, _)| *start <= at) - 1];
            original_start + at - start
        };
        let (mut found, open) = self.search(&visible);
        for Match { range, .. } in &mut found {
            *range = original(range.start)..original(range.end - 1) + 1;
        }
        (found, original(open))
    }
}

pub struct Stream<'a> {
    redactor: &'a Redactor,
    /// What is held back. It never starts within a gap.
    buffer: Vec<u8>,
    /// How many characters of base64 a reader sees just before `buffer`.
    column: usize,
    /// Held bytes before this belong to a mask that has gone out.
    masked_until: usize,
}

impl<'a> Stream<'a> {
    /// The secrets that end in `bytes`. They may have begun in earlier ones.
    pub fn find(&mut self, bytes: &[u8]) -> BTreeSet<Found<'a>> {
        let mut found = BTreeSet::new();
        for piece in bytes.chunks(SEARCH_BYTES).filter(|_| !self.redactor.encodings.is_empty()) {
            let (layout, secrets, end) = self.take(piece, false);
            found.extend(
                secrets
                    .iter()
                    .map(|secret| Found { name: &self.redactor.names[secret.encoding], encoding: secret.encoding }),
            );
            self.forget(&layout, end);
        }
        found
    }

    /// Returns what is now safe to show. Unless these are the `last` bytes, an ending that could begin a secret waits.
    pub fn release(&mut self, bytes: &[u8], last: bool) -> Vec<u8> {
        let (layout, secrets, end) = self.take(bytes, last);
        let mut shown = Vec::with_capacity(end);
        let mut done = self.masked_until;
        for secret in secrets.into_iter().map(|secret| secret.range).take_while(|secret| secret.start < end) {
            if secret.start >= done {
                shown.extend_from_slice(&self.buffer[done..secret.start]);
                shown.extend_from_slice(MASK.as_bytes());
            }
            done = done.max(secret.end);
        }
        shown.extend_from_slice(&self.buffer[done.min(end)..end]);

        self.masked_until = done.saturating_sub(end);
        self.forget(&layout, end);
        shown
    }

    /// Adds `bytes` to those held. Returns their layout, the secrets in order, and how many need be held no longer.
    fn take(&mut self, bytes: &[u8], last: bool) -> (Layout, Vec<Match>, usize) {
        self.buffer.extend_from_slice(bytes);
        let layout = Layout::of(&self.buffer, self.buffer.len(), self.column);
        let (mut secrets, undecided) = self.search(&layout);
        let most_held = self.redactor.matcher.max_pattern_len() * 2 + MAX_DECORATION_BYTES;
        let end = if last { self.buffer.len() } else { undecided.max(self.buffer.len().saturating_sub(most_held)) };
        let end = layout.gaps.iter().find(|gap| gap.range.contains(&end)).map_or(end, |gap| gap.range.start);
        secrets.sort_unstable_by_key(|secret| secret.range.start);
        (layout, secrets, end)
    }

    /// Drops the held bytes before `end`.
    fn forget(&mut self, layout: &Layout, end: usize) {
        self.column = if end == layout.end { layout.column } else { Layout::of(&self.buffer, end, self.column).column };
        self.buffer.drain(..end);
    }

    /// Searches the held bytes as they are, without colours, and also without base64's line breaks. The second is not
    /// part of the third, since a line break that looks like base64's may be the secret's own.
    fn search(&self, Layout { gaps, end, .. }: &Layout) -> (Vec<Match>, usize) {
        let (mut secrets, mut undecided) = self.redactor.search(&self.buffer);
        for skips_wraps in [false, true] {
            // An unfinished gap may yet turn out to lie within a secret.
            if gaps.iter().any(|gap| gap.is_wrap == skips_wraps) || *end < self.buffer.len() {
                let skipped = gaps.iter().filter(|gap| skips_wraps || !gap.is_wrap);
                let (found, open) = self.redactor.search_around(&self.buffer[..*end], skipped);
                secrets.extend(found);
                undecided = undecided.min(open);
            }
        }
        (secrets, undecided)
    }
}

/// Bytes that a reader does not see.
struct Gap {
    range: Range<usize>,
    /// Whether the gap is a line break in base64, and not a terminal sequence.
    is_wrap: bool,
}

struct Layout {
    gaps: Vec<Gap>,
    /// How far the bytes were read, which is no further than the start of an unfinished gap.
    end: usize,
    /// How many characters of base64 a reader sees just before `end`, up to the width of a wrapped line.
    column: usize,
}

impl Layout {
    fn of(bytes: &[u8], until: usize, mut column: usize) -> Self {
        let is_base64 = |byte: &&u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
        let mut gaps = Vec::new();
        let mut at = 0;
        while at < until {
            let text = bytes[at..until].split(|byte| matches!(byte, 0x1b | b'\n' | b'\r')).next().unwrap_or_default();
            let run = text.iter().rev().take(WRAP_COLUMNS).take_while(is_base64).count();
            column = if run == text.len() { WRAP_COLUMNS.min(column + run) } else { run };
            at += text.len();
            let (hidden, is_wrap) = match &bytes[at..] {
                _ if at == until => break,
                [0x1b, ..] => (terminal_sequence(&bytes[at..]), false),
                _ if column < WRAP_COLUMNS => (Sequence::None, false),
                [b'\n', ..] => (Sequence::Whole(1), true),
                [b'\r', b'\n', ..] => (Sequence::Whole(2), true),
                [b'\r'] => (Sequence::Unfinished, true),
                _ => (Sequence::None, false),
            };
            match hidden {
                Sequence::None => {
                    at += 1;
                    column = 0;
                }
                Sequence::Whole(length) => {
                    gaps.push(Gap { range: at..at + length, is_wrap });
                    at += length;
                    if is_wrap {
                        column = 0;
                    }
                }
                Sequence::Unfinished => break,
            }
        }
        Self { gaps, end: at, column }
    }
}

#[cfg(test)]
mod tests {
    use base64::Engine;
    use base64::engine::general_purpose::STANDARD;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const TOKEN: &str = "sk-test/0123456789+abcdef";

    fn masked(secret: &str, text: &str) -> String {
        Redactor::new([secret]).unwrap().mask(text)
    }

    fn streamed(redactor: &Redactor, text: &str, sizes: &[usize]) -> String {
        let mut stream = redactor.stream();
        let mut shown = Vec::new();
        let mut rest = text.as_bytes();
        for size in sizes.iter().cycle() {
            let (chunk, later) = rest.split_at(rest.len().min(*size));
            shown.extend(stream.release(chunk, later.is_empty()));
            rest = later;
            if rest.is_empty() {
                break;
            }
        }
        String::from_utf8(shown).unwrap()
    }

    #[test]
    fn masks_each_way_of_printing_a_secret() {
        let key = "first 'line'\nsecond \"é\" line\n";
        for (secret, printed) in [
            (TOKEN, "sk-test%2F0123456789%2Babcdef"),
            (TOKEN, "sk-test\\/0123456789+abcdef"),
            (TOKEN, "c2stdGVzdC8wMTIzNDU2Nzg5K2FiY2RlZgo="),
            (TOKEN, "sk-\x1b[01;31m\x1b[Ktest\x1b[m\x1b[K/0123456789+abcdef"),
            (key, "first 'line'\r\nsecond \"é\" line"),
            (key, "first 'line' second \"é\" line"),
            (key, "first '\\''line'\\''\nsecond \"é\" line"),
            (key, "first \\'line\\'\\nsecond \"é\" line"),
            (key, "first 'line'\\nsecond \\\"\\u00e9\\\" line"),
            (key, "second \"é\" line"),
        ] {
            assert_eq!(masked(secret, &format!("<{printed}>")), "<[REDACTED]>", "{printed}");
        }
    }

    #[test]
    fn masks_the_json_of_other_languages() {
        for printed in
            [r"p\u0026ss=é/w+rd", r"p\u0026ss\u003dé/w+rd", r"p&ss=\u00e9\/w+rd", r"p\u0026ss=\u00E9/w\u002Brd"]
        {
            assert_eq!(masked("p&ss=é/w+rd", printed), MASK, "{printed}");
        }
    }

    fn assert_masked_however_cut(secret: &str, text: &str, expected: &str) {
        let redactor = Redactor::new([secret]).unwrap();
        for size in 1..=text.len() {
            assert_eq!(streamed(&redactor, text, &[size]), expected, "in pieces of {size}");
        }
    }

    #[test]
    fn base64_may_be_both_wrapped_and_coloured() {
        let (before, encoded) = ("Li4u".repeat(13), STANDARD.encode(TOKEN));
        let (first, second) = encoded.split_at(8);
        for line_end in ["\x1b[m\n\x1b[32m", "\x1b[m\x1b[K\r\n"] {
            let text = format!("\x1b[32m{before}{first}{line_end}{second}");
            assert_masked_however_cut(TOKEN, &text, &format!("\x1b[32m{before}{MASK}"));
        }
    }

    #[test]
    fn a_coloured_key_keeps_none_of_its_short_last_line() {
        let line = "MIIE".repeat(16);
        assert_masked_however_cut(&format!("{line}\nAbCd0123"), &format!("{line}\n\x1b[32mAbCd0123"), MASK);
    }

    #[test]
    fn a_colour_may_end_as_a_secret_begins() {
        assert_masked_however_cut("made-up-key", "\x1b[1m\x1b[Kade-up-key", "\x1b[1m\x1b[Kade-up-key");
    }

    #[test]
    fn leaves_ordinary_text_alone() {
        let pem = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----";
        let text = "true, 1 test: sk-test is a prefix\n\x1b[1m-----BEGIN PRIVATE KEY-----\x1b[0m\n";
        assert_eq!(Redactor::new([TOKEN, pem, "true", "1", "      "]).unwrap().mask(text), text);
    }

    #[test]
    fn names_the_secret_that_it_finds_wherever_the_bytes_are_cut() {
        let redactor = Redactor::named([("OTHER", "made-up-key"), ("TOKEN", TOKEN)]).unwrap();
        let encoded = STANDARD.encode(format!("{}{TOKEN}", ".".repeat(39)));
        let wrapped = format!("{}\n{}", &encoded[..64], &encoded[64..]);
        for size in 1..=wrapped.len() {
            let mut stream = redactor.stream();
            let found = wrapped.as_bytes().chunks(size).find_map(|chunk| stream.find(chunk).pop_first());
            assert_eq!(found.map(|found| found.name), Some("TOKEN"));
        }
        let large = [&vec![0xff; SEARCH_BYTES - 4][..], b"made-up-key"].concat();
        assert_eq!(redactor.find(&large), Some("OTHER"));
        assert_eq!(redactor.find(&large[..large.len() - 1]), None);
    }

    #[test]
    fn overlapping_secrets_share_one_mask() {
        assert_eq!(Redactor::new(["abcdefgh", "efghijkl"]).unwrap().mask("<abcdefghijkl>"), "<[REDACTED]>");
    }

    #[test]
    fn holds_back_only_what_could_begin_a_secret() {
        let redactor = Redactor::new([TOKEN]).unwrap();
        let mut stream = redactor.stream();
        assert_eq!(stream.release(b"12 tests\n", false), b"12 tests\n");
        assert_eq!(stream.release(b"key: sk-te", false), b"key: ");
        assert_eq!(stream.release(b"a\n", false), b"sk-tea\n");
    }

    #[test]
    fn an_endless_secret_is_not_an_endless_buffer() {
        let redactor = Redactor::new(["aaaaaaaa"]).unwrap();
        let mut stream = redactor.stream();
        let shown: Vec<u8> = (0..100).flat_map(|_| stream.release(&[b'a'; 1000], false)).collect();
        assert_eq!(shown, MASK.as_bytes());
        assert!(stream.buffer.len() < 100);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn any_chunking_masks_alike_and_leaves_no_secret(
            secrets in prop::collection::vec("[abé]{6,9}", 1..4),
            parts in prop::collection::vec((0..6usize, "([abé \n\r]|\x1b\\[1m|x{60}){0,6}"), 0..12),
            sizes in prop::collection::vec(1..20usize, 1..8),
        ) {
            let redactor = Redactor::new(secrets.iter().map(String::as_str)).unwrap();
            let text: String = parts.iter().flat_map(|(pick, filler)| secrets.get(*pick).into_iter().chain([filler])).cloned().collect();
            let whole = redactor.mask(&text);
            prop_assert_eq!(&streamed(&redactor, &text, &sizes), &whole);
            prop_assert_eq!(redactor.find(text.as_bytes()).is_some(), whole != text);
            prop_assert!(secrets.iter().all(|secret| !whole.replace("\x1b[1m", "").contains(secret)));
        }

        #[test]
        fn wrapped_base64_keeps_none_of_a_secret_at_any_offset(
            secret in "[a-zA-Z0-9]{20,120}",
            before in 0..130usize,
            columns in prop::sample::select(vec![60, 64, 76]),
            sizes in prop::collection::vec(1..90usize, 1..8),
        ) {
            let encoded = STANDARD.encode(format!("{}{secret}..", ".".repeat(before)));
            let wrapped = encoded.as_bytes().chunks(columns).collect::<Vec<_>>().join(&b'\n');
            let redactor = Redactor::new([secret.as_str()]).unwrap();
            let shown = streamed(&redactor, str::from_utf8(&wrapped).unwrap(), &sizes).replace('\n', "");
            prop_assert_eq!(shown.matches(MASK).count(), 1);
            prop_assert!(shown.len() - MASK.len() <= encoded.len() - secret.len() * 8 / 6 + 1);
        }
    }
}
