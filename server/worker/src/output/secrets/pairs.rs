//! Reads the names and values in one line of a connection string, or of dotenv, INI, TOML, YAML or XML text.

/// A bound on the search for the next name, so that a long line is read in linear time.
const MAX_NAME_BYTES: usize = 64;

/// Where the syntax leaves a value's end or its escapes in doubt, the name comes once for each reading.
pub fn pairs(line: &str) -> Vec<(&str, String)> {
    if let Some((name, value)) = xml_element(line) {
        return vec![(name, value.to_owned())];
    }
    let mut found = Vec::new();
    let mut rest = line;
    while let Some(at) = assignment_in(rest) {
        let before = rest[..at].trim_end_matches([' ', '\t', '"', '\'']);
        let name = before.rsplit(|c| !is_in_name(c)).next().unwrap_or_default();
        let after = rest[at + 1..].trim_start();
        let length = match quoted_length(after) {
            Some(length) => {
                found.push((name, after[1..length - 1].to_owned()));
                found.extend(unescape(&after[..length]).map(|value| (name, value)));
                length
            }
            None => {
                let length = bare_length(after);
                let value = after[..length].trim_start_matches(['"', '\'']);
                let closers: &[char] = if value.contains('{') { &[' ', ';', ','] } else { &[' ', ';', ',', '}'] };
                if value.contains(" #") {
                    found.push((name, value.to_owned()));
                }
                let without_comment = value.split(" #").next().unwrap_or_default();
                found.push((name, without_comment.trim_end_matches(closers).to_owned()));
                length
            }
        };
        rest = &after[length..];
    }
    found.dedup();
    found
}

fn xml_element(line: &str) -> Option<(&str, &str)> {
    let (name, rest) = line.strip_prefix('<')?.split_once('>')?;
    Some((name, rest.strip_suffix(&format!("</{name}>"))?))
}

fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || "_-.".contains(character)
}

/// The first `=`, or the first `:` that is not part of an address.
fn assignment_in(text: &str) -> Option<usize> {
    text.match_indices(['=', ':']).map(|(at, _)| at).find(|at| is_assignment(&text[*at..]))
}

fn is_assignment(text: &str) -> bool {
    matches!(text.as_bytes(), [b'=', ..] | [b':'] | [b':', b' ' | b'\t' | b'"' | b'\'', ..])
}

/// The length of a quoted value, with both quotes. ODBC quotes with braces, and SQL and YAML write a quote within as
/// two.
fn quoted_length(text: &str) -> Option<usize> {
    let bytes = text.as_bytes();
    let closing = match bytes.first()? {
        b'{' => b'}',
        quote @ (b'"' | b'\'') => *quote,
        _ => return None,
    };
    let mut at = 1;
    while let Some(&byte) = bytes.get(at) {
        if byte == b'\\' || byte == closing && bytes.get(at + 1) == Some(&closing) {
            at += 2;
        } else if byte == closing {
            return Some(at + 1);
        } else {
            at += 1;
        }
    }
    None
}

fn unescape(quoted: &str) -> Option<String> {
    let within = &quoted[1..quoted.len() - 1];
    match quoted.as_bytes()[0] {
        b'"' => serde_json::from_str(quoted).ok().or_else(|| Some(within.replace("\"\"", "\""))),
        b'\'' => Some(within.replace("''", "'").replace("\\'", "'")),
        _ => Some(within.replace("}}", "}")),
    }
}

/// A separator ends a value only if another name follows, since a password may contain a separator.
fn bare_length(text: &str) -> usize {
    let starts_a_pair = |(at, separator): &(usize, &str)| {
        let next = &text[at + 1..];
        // As in `;User ID=`.
        let is_part = |c: char| is_in_name(c) || "\"'".contains(c) || c == ' ' && *separator != " ";
        let name_length = next.chars().take(MAX_NAME_BYTES).take_while(|c| is_part(*c)).count();
        let after_name = &next[name_length..];
        // The padding of base64, as in `Basic dXNlcg==`, is no assignment.
        let is_padding = *separator == " " && after_name.trim_start_matches('=').is_empty();
        name_length > 0 && is_assignment(after_name) && !is_padding
    };
    text.match_indices([';', '&', ',', ' ']).find(starts_a_pair).map_or(text.len(), |(at, _)| at)
}
