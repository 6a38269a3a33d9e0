//! The encodings in which programs print a secret.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};

/// Masking a shorter value, such as `1` or `true`, would ruin ordinary text and give the value away.
pub const SHORTEST_SECRET: usize = 6;
/// A line of a longer secret is masked by itself from this length on.
pub const SHORTEST_LINE: usize = 16;

/// The lines of a secret that are long enough to be masked by themselves.
pub fn long_lines(secret: &str) -> impl Iterator<Item = &str> {
    let lines = secret.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"))
}

pub fn encodings(secret: &str) -> BTreeSet<String> {
    let trimmed = secret.trim_start_matches('\u{feff}').trim();
    if trimmed.len() < SHORTEST_SECRET {
        return BTreeSet::new();
    }
    let mut all = BTreeSet::from([
        trimmed.to_owned(),
        trimmed.split_whitespace().collect::<Vec<_>>().join(" "),
        trimmed.lines().collect::<Vec<_>>().join("\n"),
        trimmed.lines().collect::<Vec<_>>().join("\r\n"),
    ]);
    // In UTF-16 of either byte order, as PowerShell writes files.
    all.insert(Vec::from_iter(trimmed.chars().map(String::from)).join("\0"));
    all.extend(in_json(trimmed));
    all.extend(in_shell(trimmed));
    all.extend(in_url(trimmed));
    all.extend(in_base64(trimmed));
    all.retain(|encoding| encoding.len() >= SHORTEST_SECRET);
    all
}

/// Encoders differ in the characters that they write by number, in the case of their digits and in their slashes.
fn in_json(secret: &str) -> [String; 8] {
    let escape = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let numbering = |is_numbered: fn(char) -> bool, number: fn(&u16) -> String| -> String {
        let encode = |c: char| {
            if is_numbered(c) {
                c.encode_utf16(&mut [0; 2]).iter().map(number).collect()
            } else {
                escape(c.encode_utf8(&mut [0; 4]))
            }
        };
        secret.chars().map(encode).collect()
    };
    let lower = |unit: &u16| format!("\\u{unit:04x}");
    let once = escape(secret);
    let python = numbering(|c| !c.is_ascii(), lower);
    let go = numbering(|c| "<>&".contains(c), lower);
    let gson = numbering(|c| "<>&='".contains(c), lower);
    let dotnet = numbering(|c| !c.is_ascii() || "<>&'\"+`".contains(c), |unit| format!("\\u{unit:04X}"));
    [escape(&once), once.replace('/', "\\/"), python.replace('/', "\\/"), once, python, go, gson, dotnet]
}

/// As `set -x`, `export -p` and `printf %q` write it.
fn in_shell(secret: &str) -> [String; 4] {
    let escape = |special: &str| -> String {
        secret.chars().flat_map(|c| special.contains(c).then_some('\\').into_iter().chain([c])).collect()
    };
    [
        secret.replace('\'', "'\\''"),
        escape("\\'").replace('\n', "\\n").replace('\r', "\\r").replace('\t', "\\t"),
        escape("\\\"$`"),
        escape("\\\"$`' !&()*,;<>?[]^{|}"),
    ]
}

/// Encoders differ in the punctuation that they leave alone, in the case of their digits and in their spaces.
fn in_url(secret: &str) -> impl Iterator<Item = String> {
    ["-._~", "-._~/", "-._~!*'()", "-._*"].into_iter().flat_map(move |kept| {
        let encode = |escape: fn(u8) -> String| -> String {
            let is_kept = |byte: u8| byte.is_ascii_alphanumeric() || kept.as_bytes().contains(&byte);
            secret.bytes().map(|byte| if is_kept(byte) { char::from(byte).to_string() } else { escape(byte) }).collect()
        };
        let upper = encode(|byte| format!("%{byte:02X}"));
        [encode(|byte| format!("%{byte:02x}")), upper.replace("%20", "+"), upper]
    })
}

/// Alone, as `echo` writes it, and inside a longer text, where it may start at any of three offsets in a group.
fn in_base64(secret: &str) -> impl Iterator<Item = String> {
    let inside = [STANDARD_NO_PAD, URL_SAFE_NO_PAD].into_iter().flat_map(move |alphabet| {
        (0..3).map(move |offset: usize| {
            let encoded = alphabet.encode(" ".repeat(offset) + secret);
            // The first and last characters also depend on the neighbouring bytes.
            encoded[(offset * 8).div_ceil(6)..(offset + secret.len()) * 8 / 6].to_owned()
        })
    });
    inside.chain([STANDARD.encode(secret), STANDARD.encode(format!("{secret}\n"))])
}
