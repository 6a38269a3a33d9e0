//! Masks secrets in text, and in streams that may be cut anywhere.

use std::collections::BTreeSet;
use std::ops::Range;

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use zeroshot_protocol::text::{Sequence, terminal_sequence};

use super::spellings::spellings;

const MASK: &str = "[REDACTED]";
/// Encoders wrap base64 at 60, 64 or 76 columns.
const WRAP_COLUMNS: usize = 60;
/// A bound on the terminal sequences that may lie within one secret, so that a stream holds back little.
const MAX_DECORATION_BYTES: usize = 16 << 10;

pub struct Redactor {
    matcher: AhoCorasick,
    /// Sorted, to find those that start with a given text.
    spellings: Vec<String>,
}

impl Redactor {
    pub fn new<'a>(secrets: impl IntoIterator<Item = &'a str>) -> anyhow::Result<Self> {
        let spellings = Vec::from_iter(secrets.into_iter().flat_map(spellings).collect::<BTreeSet<_>>());
        // The default for few patterns is a table that takes hundreds of megabytes for a long key.
        let matcher = AhoCorasick::builder().kind(Some(AhoCorasickKind::ContiguousNFA)).build(&spellings)?;
        Ok(Self { matcher, spellings })
    }

    pub fn mask(&self, text: &str) -> String {
        String::from_utf8_lossy(&self.stream().release(text.as_bytes(), true)).into_owned()
    }

    pub fn stream(&self) -> Stream<'_> {
        Stream { redactor: self, buffer: Vec::new(), start: 0, masked_until: 0 }
    }

    /// Where the secrets are, and where the longest ending begins that could still grow into one.
    fn search(&self, bytes: &[u8]) -> (Vec<Range<usize>>, usize) {
        let found = self.matcher.find_overlapping_iter(bytes).map(|found| found.range()).collect();
        let begins_a_secret = |ending: &[u8]| {
            let next = self.spellings.partition_point(|spelling| spelling.as_bytes() <= ending);
            self.spellings.get(next).is_some_and(|spelling| spelling.as_bytes().starts_with(ending))
        };
        let earliest = bytes.len().saturating_sub(self.matcher.max_pattern_len());
        (found, (earliest..bytes.len()).find(|at| begins_a_secret(&bytes[*at..])).unwrap_or(bytes.len()))
    }
}

pub struct Stream<'a> {
    redactor: &'a Redactor,
    /// A little of what has gone out, to recognise a wrapped line, and from `start` on what is held back.
    buffer: Vec<u8>,
    start: usize,
    /// Held bytes before this belong to a mask that has gone out.
    masked_until: usize,
}

impl Stream<'_> {
    /// Returns what is now safe to show. Unless these are the `last` bytes, an ending that could begin a secret waits.
    pub fn release(&mut self, bytes: &[u8], last: bool) -> Vec<u8> {
        self.buffer.extend_from_slice(bytes);
        let (mut secrets, undecided) = self.search();
        let most_held = self.redactor.matcher.max_pattern_len() * 2 + MAX_DECORATION_BYTES;
        let end = if last { self.buffer.len() } else { undecided.max(self.buffer.len().saturating_sub(most_held)) };

        secrets.sort_unstable_by_key(|secret| secret.start);
        let mut shown = Vec::with_capacity(end - self.start);
        let mut done = self.start.max(self.masked_until);
        for secret in secrets.into_iter().take_while(|secret| secret.start < end) {
            if secret.start >= done {
                shown.extend_from_slice(&self.buffer[done..secret.start]);
                shown.extend_from_slice(MASK.as_bytes());
            }
            done = done.max(secret.end);
        }
        shown.extend_from_slice(&self.buffer[done.min(end)..end]);

        let forgotten = end.saturating_sub(WRAP_COLUMNS + 1);
        self.buffer.drain(..forgotten);
        (self.start, self.masked_until) = (end - forgotten, done.saturating_sub(forgotten));
        shown
    }

    /// Searches the held bytes as they are, and as a reader would see them: without colours and base64's line breaks.
    fn search(&self) -> (Vec<Range<usize>>, usize) {
        let (found, undecided) = self.redactor.search(&self.buffer[self.start..]);
        let mut secrets: Vec<_> = found.into_iter().map(|at| self.start + at.start..self.start + at.end).collect();
        let mut undecided = self.start + undecided;

        let (pieces, parsed_until) = visible_pieces(&self.buffer, self.start);
        if pieces.len() > 1 {
            let (mut visible, mut starts) = (Vec::new(), Vec::new());
            for piece in &pieces {
                starts.push(visible.len());
                visible.extend_from_slice(&self.buffer[piece.clone()]);
            }
            let original = |at: usize| {
                let piece = starts.partition_point(|start| *start <= at) - 1;
                pieces[piece].start + at - starts[piece]
            };
            let (found, open) = self.redactor.search(&visible);
            secrets.extend(found.into_iter().map(|at| original(at.start)..original(at.end - 1) + 1));
            undecided = undecided.min(original(open)).min(parsed_until);
        }
        (secrets, undecided)
    }
}

/// The ranges between the things that a reader does not see, and where an unfinished one of those begins.
fn visible_pieces(bytes: &[u8], start: usize) -> (Vec<Range<usize>>, usize) {
    let ends_a_wrapped_line = |at: usize| {
        let is_base64 = |byte: &u8| byte.is_ascii_alphanumeric() || b"+/-_".contains(byte);
        at.checked_sub(WRAP_COLUMNS).is_some_and(|from| bytes[from..at].iter().rev().all(is_base64))
    };
    let (mut pieces, mut piece_start, mut at) = (Vec::new(), start, start);
    while let Some(offset) = bytes[at..].iter().position(|byte| matches!(byte, 0x1b | b'\n' | b'\r')) {
        at += offset;
        let hidden = match &bytes[at..] {
            [0x1b, ..] => terminal_sequence(&bytes[at..]),
            _ if !ends_a_wrapped_line(at) => Sequence::None,
            [b'\n', ..] => Sequence::Whole(1),
            [b'\r', b'\n', ..] => Sequence::Whole(2),
            [b'\r'] => Sequence::Unfinished,
            _ => Sequence::None,
        };
        match hidden {
            Sequence::None => at += 1,
            Sequence::Whole(length) => {
                pieces.push(piece_start..at);
                at += length;
                piece_start = at;
            }
            Sequence::Unfinished => {
                pieces.extend([piece_start..at, at..at]);
                return (pieces, at);
            }
        }
    }
    pieces.push(piece_start..bytes.len());
    (pieces, bytes.len())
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
        let (mut stream, mut shown, mut rest) = (redactor.stream(), Vec::new(), text.as_bytes());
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
    fn leaves_ordinary_text_alone() {
        let pem = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADANBgkqhkiG9w0BAQEFAASC\n-----END PRIVATE KEY-----";
        let text = "true, 1 test: sk-test is a prefix\n\x1b[1m-----BEGIN PRIVATE KEY-----\x1b[0m\n";
        assert_eq!(Redactor::new([TOKEN, pem, "true", "1", "      "]).unwrap().mask(text), text);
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
