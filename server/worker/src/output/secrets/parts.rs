//! Finds the credentials within a longer secret, which programs print by themselves.

use std::collections::BTreeMap;

use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use percent_encoding::percent_decode_str;
use serde_json::Value;

use super::address::{Address, is_address};
use super::names::{Role, is_map_of_secrets, role_of};
use super::pairs::pairs;
use super::shapes::{is_location, is_number, is_path, is_placeholder, is_setting, looks_random};
use crate::output::encodings::{SHORTEST_LINE, SHORTEST_SECRET};

/// Enough for a URL in a JSON file in base64 in a dotenv file.
const MAX_DEPTH: usize = 6;
/// Several times the longest secret. It bounds the size of the redactors.
const MAX_EXAMINED_BYTES: usize = 512 << 10;
/// Every OpenSSH key of one kind begins with the same line.
const OPENSSH_KEY_START: &str = "b3BlbnNzaC1rZXktdjE";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Certainty {
    /// The part may be an identifier, which a repository is free to hold.
    Possible,
    Certain,
}

#[derive(Default)]
pub struct Parts {
    pub found: BTreeMap<String, Certainty>,
    depth: usize,
    /// How many more bytes may be examined. Each level of a nested value is examined anew.
    budget: usize,
}

impl Parts {
    pub fn of(role: Role, value: &str) -> Self {
        let mut parts = Self { budget: MAX_EXAMINED_BYTES, ..Self::default() };
        parts.split(role, value);
        parts
    }

    pub fn of_proxy(proxy: &str) -> Self {
        let mut parts = Self::default();
        let (scheme, rest) = proxy.split_once("://").unwrap_or(("http", proxy));
        parts.login(&Address::parse(scheme, rest));
        parts
    }

    fn add(&mut self, part: &str, certainty: Certainty) {
        if !part.is_empty() && !is_placeholder(part) {
            let known = self.found.entry(part.to_owned()).or_insert(certainty);
            *known = certainty.max(*known);
        }
    }

    /// Judges a value that was found within another, and then its own parts.
    fn value(&mut self, role: Role, value: &str) {
        let value = value.trim();
        let Some(budget) = self.budget.checked_sub(value.len()) else { return };
        self.budget = budget;
        let is_base_address = is_address(value) && Address::all_in(value).iter().all(|address| address.path.is_empty());
        match role {
            Role::Secret if !is_base_address && !is_path(value) => self.add(value, Certainty::Certain),
            Role::Unknown if looks_random(value) && !is_address(value) && !is_setting(value) => {
                self.add(value, Certainty::Certain);
            }
            Role::KeyId if looks_random(value) => self.add(value, Certainty::Possible),
            _ => {}
        }
        if self.depth < MAX_DEPTH {
            self.depth += 1;
            self.split(role, value);
            self.depth -= 1;
        }
    }

    fn split(&mut self, role: Role, text: &str) {
        if let Ok(json @ (Value::Object(_) | Value::Array(_) | Value::String(_))) = serde_json::from_str(text) {
            self.json("", if json.is_string() { role } else { Role::Unknown }, &json);
        } else if let Some(decoded) = decode_base64(text) {
            self.value(role, &decoded);
        } else if text.contains('\n') {
            self.netrc(text);
            self.lines(text);
        } else {
            self.netrc(text);
            self.line(role, text);
        }
    }

    fn json(&mut self, name: &str, role: Role, json: &Value) {
        match json {
            Value::String(text) => self.value(role, text),
            Value::Number(number) => self.value(role, &number.to_string()),
            Value::Array(items) => {
                for item in items {
                    self.json(name, role, item);
                }
            }
            Value::Object(members) => {
                for (key, member) in members {
                    // As in `{"name": "DB_PASSWORD", "value": "…"}`.
                    let label = members.get("name").and_then(Value::as_str).filter(|_| key == "value");
                    let role = match role_of(label.unwrap_or(key), member.as_str().unwrap_or_default()) {
                        Role::Unknown if is_map_of_secrets(name) => Role::Secret,
                        role => role,
                    };
                    self.json(key, role, member);
                }
            }
            Value::Null | Value::Bool(_) => {}
        }
    }

    fn netrc(&mut self, text: &str) {
        let words: Vec<_> = text.split_whitespace().collect();
        if words.contains(&"machine") || words.contains(&"login") {
            for pair in words.windows(2).filter(|pair| pair[0] == "password") {
                self.value(Role::Secret, pair[1].trim_matches('"'));
            }
        }
    }

    fn lines(&mut self, text: &str) {
        // In YAML, a name with no value beside it names the lines below.
        let mut block_role = Role::Unknown;
        let mut is_in_public_pem = false;
        for line in text.lines().map(str::trim) {
            if line.contains("-----BEGIN ") {
                is_in_public_pem = line.contains("CERTIFICATE") || line.contains("PUBLIC KEY");
            }
            if is_in_public_pem {
                is_in_public_pem = !line.contains("-----END ");
            } else if is_one_word(line) {
                let is_key_material = line.len() >= SHORTEST_LINE && !is_setting(line);
                if !line.starts_with(OPENSSH_KEY_START) {
                    self.value(
                        if is_key_material && block_role != Role::Setting { Role::Secret } else { block_role },
                        line,
                    );
                }
            } else if let Some((name, value)) = pairs(line).last() {
                let opens_a_block = value.trim_matches(['|', '>', '-']).is_empty();
                block_role = if opens_a_block { role_of(name, "") } else { Role::Unknown };
                self.line(Role::Unknown, line);
            } else if let Some(item) = line.strip_prefix("- ") {
                self.value(block_role, item.trim_matches(['"', '\'']));
            } else {
                self.line(Role::Unknown, line);
            }
        }
    }

    fn line(&mut self, role: Role, line: &str) {
        for address in Address::all_in(line) {
            self.address(role, &address);
        }
        if is_address(line) || is_one_word(line) {
            return;
        }
        for (name, value) in pairs(line) {
            self.encoded_value(role_of(name, &value), &value);
        }
        let is_scheme = |word: &str| ["basic", "bearer", "token"].contains(&word.to_lowercase().as_str());
        match line.split_once(' ') {
            Some((scheme, token)) if is_scheme(scheme) && !token.trim().contains(' ') => {
                self.value(Role::Secret, token)
            }
            None if role != Role::Setting && !line.contains("://") => self.user_and_password(role, line),
            _ => {}
        }
    }

    fn address(&mut self, role: Role, address: &Address) {
        self.login(address);
        for (name, value) in address.parameters.split(['&', ';', '#', '?']).filter_map(|pair| pair.split_once('=')) {
            self.encoded_value(role_of(name, value), value);
        }
        for segment in address.path.split('/').filter(|segment| is_web(address.scheme) && is_token_in_path(segment)) {
            self.add(segment, if role == Role::Secret { Certainty::Certain } else { Certainty::Possible });
        }
    }

    fn login(&mut self, Address { scheme, user, password, path, .. }: &Address) {
        let password = password.filter(|password| !password.is_empty() && !is_placeholder(password));
        if let Some(password) = password {
            // As in `postgres://app_test:app_test@db/app_test`.
            let is_also_a_name = [scheme, user, path].contains(&&password);
            self.add_encoded(password, if is_also_a_name { Certainty::Possible } else { Certainty::Certain });
        }
        // Git hosts and many APIs take a token as the user name, with no password or a dummy such as `x`.
        let stands_alone = password.is_none_or(|password| password.len() < SHORTEST_SECRET);
        let may_be_token = is_web(scheme) && stands_alone && !user.contains(['.', '%']);
        if stands_alone && looks_random(user) || may_be_token && user.len() >= 20 {
            self.add_encoded(user, Certainty::Certain);
        } else if looks_random(user) || may_be_token && user.len() >= 12 {
            self.add_encoded(user, Certainty::Possible);
        }
    }

    fn add_encoded(&mut self, part: &str, certainty: Certainty) {
        self.add(part, certainty);
        self.add(&percent_decode_str(part).decode_utf8_lossy(), certainty);
    }

    /// A value that may be percent-encoded.
    fn encoded_value(&mut self, role: Role, value: &str) {
        self.value(role, value);
        let decoded = percent_decode_str(value).decode_utf8_lossy();
        if decoded != value {
            self.value(role, &decoded);
        }
    }

    /// `user:password`, alone, before `@host`, or as the end of a line of `.pgpass`.
    fn user_and_password(&mut self, role: Role, text: &str) {
        let Some((user, password)) = text.split_once(':') else { return };
        if user.contains(['=', '/', '"', '<']) || is_location(text) || text.ends_with(".git") {
            return;
        }
        let is_host = |host: &str| host.contains(['.', ':', '/', '(']) || host == "localhost";
        match text.splitn(5, ':').collect::<Vec<_>>()[..] {
            [_, port, _, _, password] if port == "*" || is_number(port) => self.add(password, Certainty::Certain),
            _ if password.rsplit_once('@').is_some_and(|(_, host)| is_host(host)) => {
                self.address(Role::Unknown, &Address::parse("", text));
            }
            _ if password == user => self.add(password, Certainty::Possible),
            _ if role == Role::Secret || looks_random(password) => self.add(password, Certainty::Certain),
            _ => {}
        }
    }
}

/// A token or a line of base64, as opposed to a line with some syntax.
fn is_one_word(line: &str) -> bool {
    let unpadded = line.trim_end_matches('=');
    let is_word = unpadded.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/-_.".contains(&byte));
    is_word && (unpadded == line || looks_random(unpadded))
}

fn is_web(scheme: &str) -> bool {
    matches!(scheme, "http" | "https" | "ws" | "wss")
}

fn is_token_in_path(segment: &str) -> bool {
    let is_one_long_word = segment.len() >= 24 && segment.bytes().all(|byte| byte.is_ascii_alphanumeric());
    is_one_long_word || segment.len() >= 16 && looks_random(segment) && !segment.contains(['.', '%', '@'])
}

/// `None` unless `text` is base64 that encodes text.
fn decode_base64(text: &str) -> Option<String> {
    let unwrapped = text.replace(['\r', '\n'], "").replace('-', "+").replace('_', "/");
    let decoded = String::from_utf8(STANDARD_NO_PAD.decode(unwrapped.trim_end_matches('=')).ok()?).ok()?;
    let is_text = !decoded.contains(|c: char| c.is_control() && !c.is_ascii_whitespace());
    (decoded.len() >= 6 && is_text).then_some(decoded)
}
