//! A check, as the project file defines it.

use std::fmt;
use std::time::Duration;

use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::fields;

const MAX_NAME_CHARS: usize = 64;
const USUAL_TIMEOUT: Duration = Duration::from_mins(20);
const MAX_TIMEOUT: Duration = Duration::from_hours(24);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, expecting = "a check, with `name` and `run`")]
pub struct Check {
    #[serde(deserialize_with = "name")]
    pub name: String,
    /// A script for Bash.
    #[serde(deserialize_with = "script")]
    pub run: String,
    #[serde(default = "usual_timeout", deserialize_with = "timeout", serialize_with = "write_timeout")]
    pub timeout: Duration,
    /// The [`PathPatterns`](super::PathPatterns) of the files that are this check's tests.
    #[serde(default, deserialize_with = "patterns")]
    pub tests: Vec<String>,
}

/// Reads a list like any other. Its error tells how one is written, since `[checks]` is an easy mistake.
pub(super) fn list<'de, D: Deserializer<'de>, T: Deserialize<'de>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    struct Tables<T>(Vec<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Tables<T> {
        type Value = Vec<T>;

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("tables that each begin with [[checks]]")
        }

        fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Vec<T>, A::Error> {
            while let Some(item) = items.next_element()? {
                self.0.push(item);
            }
            Ok(self.0)
        }
    }

    deserializer.deserialize_seq(Tables(Vec::new()))
}

fn name<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    let name = String::deserialize(deserializer)?.trim().to_owned();
    let is_allowed = |c: char| c.is_alphanumeric() || " ._-:/+()".contains(c);
    if !name.starts_with(char::is_alphanumeric)
        || !name.chars().all(is_allowed)
        || name.chars().count() > MAX_NAME_CHARS
    {
        return Err(Error::custom(format!(
            "a check's name starts with a letter or a digit, and has up to {MAX_NAME_CHARS} of those, spaces and ._-:/+()"
        )));
    }
    Ok(name)
}

fn script<'de, D: Deserializer<'de>>(deserializer: D) -> Result<String, D::Error> {
    fields::script(deserializer, "a check")
}

fn usual_timeout() -> Duration {
    USUAL_TIMEOUT
}

fn timeout<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let timeout = String::deserialize(deserializer).ok().and_then(|text| humantime::parse_duration(text.trim()).ok());
    timeout
        .filter(|timeout| !timeout.is_zero() && *timeout <= MAX_TIMEOUT)
        .ok_or_else(|| Error::custom(r#"a timeout is text with a unit, such as "90s" or "20m", and at most "24h""#))
}

fn write_timeout<S: Serializer>(timeout: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&humantime::format_duration(*timeout))
}

fn patterns<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<String>, D::Error> {
    fields::patterns(deserializer, r#"`tests` is a list of patterns, such as ["tests/**"]"#)
}
