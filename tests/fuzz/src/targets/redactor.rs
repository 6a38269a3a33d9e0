//! The input describes some secrets, a program that prints them among other things, and where the reads are cut.
//!
//! The spellings are those that `docs/security.md` promises, written here without the worker's code.

use std::ops::Range;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, URL_SAFE};
use libfuzzer_sys::arbitrary::{Result, Unstructured};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

use crate::output::Redactor;
use crate::output::lines::{Lines, MAX_LINE_BYTES};
use crate::output::encodings::SHORTEST_SECRET;

const MASK: &str = "[REDACTED]";
/// Stands on both sides of a printed secret and nowhere else, so that we can tell what became of it.
const FENCE: char = '\x01';
const COLOURS: [&str; 5] = ["\x1b[m", "\x1b[01;31m\x1b[K", "\x1b(B", "\x1b]0;title\x07", "\x1b]8;;\x1b\\"];
const LONG_WORD: &str = "0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ+/";

/// A secret in some spelling, and the part of that which must not be shown.
struct Print {
    text: String,
    telling: Range<usize>,
}

pub fn check(input: &[u8]) {
    let _ = play(&mut Unstructured::new(input));
}

fn play(dice: &mut Unstructured) -> Result<()> {
    let sizes = dice.arbitrary::<[u8; 3]>()?.map(|size| usize::from(size) + 1);
    let (mut secrets, mut prints, mut output) = (Vec::new(), Vec::new(), Vec::new());
    while !dice.is_empty() && prints.len() < 3 {
        let secret = format!("{:x<SHORTEST_SECRET$}", words(dice)?.trim_start_matches('\u{feff}').trim());
        let mut print = spell(&secret, &mut secrets, dice)?;
        for _ in 0..dice.int_in_range(0..=3)? {
            let at = print.text.floor_char_boundary(dice.choose_index(print.text.len())?);
            // Not within another colour, or a CRLF.
            if !print.text[..at].contains('\x1b') && !print.text[..at].ends_with('\r') {
                print.insert(at, dice.choose(&COLOURS)?);
            }
        }
        output.extend(noise(&secret, dice)?);
        output.extend(format!("{FENCE}{}{FENCE}", print.text).bytes());
        output.extend(noise(&secret, dice)?);
        secrets.push(secret);
        prints.push(print);
    }

    let redactor = Redactor::new(secrets.iter().map(String::as_str)).unwrap();
    let shown = show(&redactor, &output, &sizes);
    assert_eq!(shown, show(&redactor, &output, &[usize::MAX]), "the reads' sizes matter, with {secrets:?}");
    for (print, shown) in prints.iter().zip(shown.split(FENCE).skip(1).step_by(2)) {
        let Print { text, telling } = print;
        assert!(shown.replace(MASK, "").len() <= text.len() - telling.len(), "{secrets:?} as {text:?} gave {shown:?}");
    }
    for secret in secrets.iter().filter(|secret| !secret.contains(char::REPLACEMENT_CHARACTER)) {
        assert!(!shown.split(MASK).any(|unmasked| unmasked.contains(secret)), "{secret:?} is in {shown:?}");
    }
    Ok(())
}

fn show(redactor: &Redactor, mut output: &[u8], sizes: &[usize]) -> String {
    let (mut lines, mut shown, mut sizes) = (Lines::new(redactor), Vec::new(), sizes.iter().cycle());
    while let Some(chunk) = output.split_off(..*sizes.next().unwrap()) {
        shown.extend(lines.push(chunk));
    }
    shown.extend(lines.finish(output));
    assert!(shown.iter().all(|line| line.trim_end_matches(['\r', '\n']).len() <= MAX_LINE_BYTES));
    shown.concat()
}

fn words(dice: &mut Unstructured) -> Result<String> {
    let mut text = String::new();
    for _ in 0..dice.int_in_range(1..=12)? {
        match dice.arbitrary()? {
            byte @ 0x20..0x7f => text.push(char::from(byte)),
            other => text += [LONG_WORD, "\n", "\r\n", "\t", "é", "😀", "-----", "m"][usize::from(other % 8)],
        }
    }
    Ok(text)
}

/// Any bytes, with a liking for parts of the secret and of terminal sequences.
fn noise(secret: &str, dice: &mut Unstructured) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for _ in 0..dice.int_in_range(0..=6)? {
        let filler = "x".repeat(MAX_LINE_BYTES - 20);
        let whole = match dice.arbitrary::<u8>()? {
            0..100 => secret.as_bytes(),
            100..150 => dice.choose(&COLOURS)?.as_bytes(),
            150..170 => LONG_WORD.as_bytes(),
            170..190 => b"\r\n",
            190 => filler.as_bytes(),
            _ => &dice.arbitrary::<[u8; 4]>()?,
        };
        let (head, tail) = whole.split_at(dice.int_in_range(0..=whole.len())?);
        bytes.extend(*dice.choose(&[whole, head, tail])?);
    }
    bytes.retain(|byte| char::from(*byte) != FENCE);
    Ok(bytes)
}

fn spell(secret: &str, secrets: &mut Vec<String>, dice: &mut Unstructured) -> Result<Print> {
    let text = match dice.int_in_range(0..=9)? {
        0 => secret.to_owned(),
        1 => secret.replace("\r\n", "\n").replace('\n', "\r\n"),
        2 => in_json(&in_json(secret)),
        3 => in_json_of_another_language(secret, dice)?,
        4 => secret.replace('\'', r"'\''"),
        5 => {
            let kept = const { &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~') };
            utf8_percent_encode(secret, kept).to_string().replace("%20", dice.choose(&["%20", "+"])?)
        }
        6 => {
            let (head, shared) = secret.split_at(secret.floor_char_boundary(dice.choose_index(secret.len())?));
            let overlapping = format!("{shared}{}xxxxxx", words(dice)?);
            secrets.push(overlapping.trim().to_owned());
            format!("{head}{overlapping}")
        }
        _ => return in_base64(secret, dice),
    };
    Ok(Print { telling: 0..text.len(), text })
}

fn in_json(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

fn in_json_of_another_language(secret: &str, dice: &mut Unstructured) -> Result<String> {
    let json = in_json(secret);
    let escaping = |is_escaped: fn(char) -> bool| -> String {
        let escape = |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
        json.chars().map(|c| if is_escaped(c) { escape(c) } else { c.to_string() }).collect()
    };
    let (python, go) = (escaping(|c| !c.is_ascii()), escaping(|c| "<>&".contains(c)));
    let (php, gson) = (python.replace('/', "\\/"), escaping(|c| "<>&='".contains(c)));
    dice.choose(&[python, go, php, gson, json]).cloned()
}

fn in_base64(secret: &str, dice: &mut Unstructured) -> Result<Print> {
    let (before, after) = (dice.int_in_range(0..=100)?, dice.int_in_range(0..=3)?);
    let text = dice.choose(&[STANDARD, URL_SAFE])?.encode(".".repeat(before) + secret + &".".repeat(after));
    let mut print = Print { text, telling: (before * 8).div_ceil(6)..(before + secret.len()) * 8 / 6 };
    let (columns, line_end) = (*dice.choose(&[60, 64, 76, usize::MAX])?, dice.choose(&["\n", "\r\n"])?);
    for at in (0..print.text.len()).step_by(columns).skip(1).rev() {
        print.insert(at, line_end);
    }
    Ok(print)
}

impl Print {
    fn insert(&mut self, at: usize, unseen: &str) {
        self.text.insert_str(at, unseen);
        self.telling.start += if at <= self.telling.start { unseen.len() } else { 0 };
        self.telling.end += if at < self.telling.end { unseen.len() } else { 0 };
    }
}
