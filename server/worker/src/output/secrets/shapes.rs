//! What a value's own form says about it.

const MODEL_PREFIXES: &str = "anthropic claude codestral deepseek gemini gemma gpt grok kimi llama mistral openai qwen";
const DIRECTIONS: &str = "central east north northeast northwest south southeast southwest west";

/// Whether the value looks generated, as a token does, and not composed of words and numbers.
pub fn looks_random(value: &str) -> bool {
    if value.contains(char::is_whitespace) {
        return false;
    }
    let bytes = value.as_bytes();
    let count = |is_change: fn(u8, u8) -> bool| bytes.windows(2).filter(|pair| is_change(pair[0], pair[1])).count();
    let digit_changes = count(|a, b| {
        a.is_ascii_alphanumeric() && b.is_ascii_alphanumeric() && a.is_ascii_digit() != b.is_ascii_digit()
    });
    let case_changes = count(|a, b| a.is_ascii_lowercase() && b.is_ascii_uppercase());
    let longest_run = value.split(|c: char| !c.is_ascii_alphanumeric()).map(str::len).max().unwrap_or(0);
    let has_digit = bytes.iter().any(u8::is_ascii_digit);

    let mixes_digits = value.len() >= 10 && digit_changes >= 4 || longest_run >= 20 && digit_changes >= 1;
    let mixes_cases = case_changes >= 4 && case_changes * 6 >= value.len();
    let mixes_symbols = value.len() >= 8 && has_digit && value.contains(['!', '#', '$', '^']);
    mixes_digits || mixes_cases || mixes_symbols || longest_run >= 32
}

/// Whether the value is so common in ordinary text that finding it there proves nothing.
pub fn is_common(value: &str) -> bool {
    let is_word = value.len() <= 10 && value.bytes().all(|byte| byte.is_ascii_lowercase());
    is_word || is_switch(value) || value.len() <= 7 && is_number(value)
}

/// Whether the value only stands in for a secret, as `${TOKEN}` does.
pub fn is_placeholder(value: &str) -> bool {
    let is_reference = value.strip_prefix('$').is_some_and(|name| {
        name.starts_with('{') && name.ends_with('}')
            || name.bytes().all(|byte| byte.is_ascii_uppercase() || byte == b'_')
    });
    let is_pem_boundary = value.starts_with("-----") && value.matches("-----").count() <= 2 && value.ends_with("-----");
    is_reference || is_pem_boundary || value == "x-oauth-basic"
}

/// Whether the value is a setting whatever its name.
pub fn is_setting(value: &str) -> bool {
    is_switch(value) || is_number(value) || is_region(value) || is_model(value) || is_location(value)
}

fn is_switch(value: &str) -> bool {
    ["disabled", "enabled", "false", "true"].iter().any(|word| value.eq_ignore_ascii_case(word))
}

/// A host, an email address, a file or a cloud resource.
pub fn is_location(value: &str) -> bool {
    let is_email = value.split_once('@').is_some_and(|(user, host)| !user.contains([':', ' ']) && is_host(host));
    value.split(',').all(is_host) || is_email || is_path(value) || value.starts_with("arn:")
}

pub fn is_local_address(value: &str) -> bool {
    url::Url::parse(value).is_ok_and(|url| matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")))
}

pub fn is_path(value: &str) -> bool {
    let is_plain = |part: &str| !looks_random(part) && !part.contains(['+', '=', '\n']);
    ["/", "./", "~/"].iter().any(|start| value.starts_with(start)) && value.split('/').all(is_plain)
}

pub fn is_number(value: &str) -> bool {
    value.len() <= 21 && value.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.') && value.parse::<f64>().is_ok()
}

pub fn is_uuid(value: &str) -> bool {
    value.len() == 36 && uuid::Uuid::try_parse(value).is_ok()
}

/// A host name or an IP address, with or without a port.
fn is_host(value: &str) -> bool {
    let (host, has_port) = match value.rsplit_once(':') {
        Some((host, port)) if port.parse::<u16>().is_ok() => (host, true),
        _ => (value, false),
    };
    let is_name = host.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b".-".contains(&byte));
    let has_domain = host.rsplit_once('.').is_some_and(|(_, top)| !top.is_empty() && is_common(top) && !is_number(top));
    host.trim_matches(['[', ']']).parse::<std::net::IpAddr>().is_ok() || is_name && (has_port || has_domain)
}

/// Such as `us-east-1` or `europe-west4`.
fn is_region(value: &str) -> bool {
    let is_direction = |word: &str| {
        let word = word.trim_end_matches(|c: char| c.is_ascii_digit());
        DIRECTIONS.split(' ').any(|direction| direction == word)
    };
    let words: Vec<_> = value.split('-').collect();
    let is_short = words.len() <= 4 && value.len() <= 25 && value.ends_with(|c: char| c.is_ascii_digit());
    is_short && words.iter().skip(1).any(|word| is_direction(word)) && !looks_random(value)
}

/// Such as `gpt-5.1` or `anthropic/claude-sonnet-4-5`.
fn is_model(value: &str) -> bool {
    let is_plain = value
        .split(['-', '.', '/', ':'])
        .all(|word| word.len() <= 9 && word.bytes().all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit()));
    let has_version = value.contains(|c: char| c.is_ascii_digit());
    is_plain && has_version && MODEL_PREFIXES.split(' ').any(|prefix| value.starts_with(prefix))
}
