//! Which values are secret, and the shapes in which programs print them.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::{STANDARD, STANDARD_NO_PAD, URL_SAFE_NO_PAD};
use percent_encoding::percent_decode_str;
use zeroshot_protocol::secrets::Secrets;

use crate::run::Variables;

/// Masking a shorter value, such as `1` or `true`, would ruin ordinary text and give the value away.
pub const SHORTEST_SECRET: usize = 6;
/// A line of a longer secret is masked by itself from this length on.
const SHORTEST_LINE: usize = 16;

/// Each value to mask, with the name under which the user knows it.
pub fn confidential_values(secrets: &Secrets, network: &Variables) -> Vec<(String, String)> {
    let fields = secrets.connections.values().flatten().map(|(name, value)| (name.as_str(), value.expose()));
    let token = secrets.github_token.iter().map(|token| ("GH_TOKEN", token.expose()));
    let mut values: Vec<_> = fields
        .chain(token)
        .filter(|(name, value)| !is_public(name, value))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect();
    for (name, proxy) in network.iter().filter(|(name, _)| name.ends_with("_PROXY")) {
        let login = proxy.rsplit_once('@').map(|(login, _)| login.split_once("://").map_or(login, |(_, rest)| rest));
        let Some((_, password)) = login.and_then(|login| login.split_once(':')) else { continue };
        let forms = BTreeSet::from([password.into(), percent_decode_str(password).decode_utf8_lossy()]);
        values.extend(forms.into_iter().map(|form| (format!("The password in {name}"), form.into_owned())));
    }
    values
}

/// Fields that travel with a connection but are settings. Some hosts take a token as the user name, hence the length.
fn is_public(name: &str, value: &str) -> bool {
    matches!(name, "AWS_REGION" | "GATEWAY_API" | "GIT_SSH_KNOWN_HOSTS") || name == "GIT_USERNAME" && value.len() < 20
}

pub fn is_plain_word(value: &str) -> bool {
    value.len() <= 10 && value.bytes().all(|byte| byte.is_ascii_lowercase())
}

pub fn spellings(secret: &str) -> BTreeSet<String> {
    let trimmed = secret.trim_start_matches('\u{feff}').trim();
    if trimmed.len() < SHORTEST_SECRET {
        return BTreeSet::new();
    }
    let lines = trimmed.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE && !line.starts_with("-----"));
    let mut all: BTreeSet<String> = lines.map(String::from).collect();
    all.extend([
        trimmed.to_owned(),
        trimmed.split_whitespace().collect::<Vec<_>>().join(" "),
        trimmed.lines().collect::<Vec<_>>().join("\n"),
        trimmed.lines().collect::<Vec<_>>().join("\r\n"),
    ]);
    all.extend(in_json(trimmed));
    all.extend(in_shell(trimmed));
    all.extend(in_url(trimmed));
    all.extend(in_base64(trimmed));
    all.retain(|spelling| spelling.len() >= SHORTEST_SECRET);
    all
}

/// Encoders differ in the characters that they write by number, in the case of their digits and in their slashes.
fn in_json(secret: &str) -> [String; 8] {
    let escape = |text: &str| {
        let quoted = serde_json::Value::from(text).to_string();
        quoted[1..quoted.len() - 1].to_owned()
    };
    let numbering = |is_numbered: fn(char) -> bool, number: fn(&u16) -> String| -> String {
        let spell = |c: char| match is_numbered(c) {
            true => c.encode_utf16(&mut [0; 2]).iter().map(number).collect(),
            false => escape(c.encode_utf8(&mut [0; 4])),
        };
        secret.chars().map(spell).collect()
    };
    let lower = |unit: &u16| format!("\\u{unit:04x}");
    let (once, python) = (escape(secret), numbering(|c| !c.is_ascii(), lower));
    let (go, gson) = (numbering(|c| "<>&".contains(c), lower), numbering(|c| "<>&='".contains(c), lower));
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_password_is_secret_as_written_and_as_sent() {
        for proxy in ["http://me:pass%40word@proxy.test:3128", "me:pass%40word@proxy.test:3128"] {
            let secrets = Secrets { connections: Default::default(), github_token: None };
            let values = confidential_values(&secrets, &[("HTTPS_PROXY".to_owned(), proxy.to_owned())].into());
            assert_eq!(Vec::from_iter(values.iter().map(|(_, value)| value)), ["pass%40word", "pass@word"]);
        }
    }
}
