//! The kinds of value that several of the project file's tables have.

use std::fmt;
use std::marker::PhantomData;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::de::value::MapAccessDeserializer;
use serde::de::{Error, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

/// Patterns with the rules of a `.gitignore` file in the repository's root.
pub struct PathPatterns(Gitignore);

impl PathPatterns {
    pub fn new(patterns: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, ignore::Error> {
        let mut builder = GitignoreBuilder::new(".");
        for pattern in patterns {
            let pattern = pattern.as_ref().trim();
            builder.add_line(None, if pattern.starts_with("./") { &pattern[1..] } else { pattern })?;
        }
        Ok(Self(builder.build()?))
    }

    /// `file` is relative to the root.
    pub fn has(&self, file: &str) -> bool {
        self.0.matched_path_or_any_parents(file.trim_start_matches('/'), false).is_ignore()
    }
}

/// Serde would also read a list of tables, taking each for one of the fields, and then complain about that field.
pub(super) fn table<'de, D: Deserializer<'de>, T: Deserialize<'de>>(
    deserializer: D,
    name: &str,
) -> Result<T, D::Error> {
    struct Table<'a, T>(&'a str, PhantomData<T>);

    impl<'de, T: Deserialize<'de>> Visitor<'de> for Table<'_, T> {
        type Value = T;

        fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
            write!(out, "a table [{}], in single brackets", self.0)
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<T, A::Error> {
            T::deserialize(MapAccessDeserializer::new(map))
        }
    }

    deserializer.deserialize_map(Table(name, PhantomData))
}

pub(super) fn script<'de, D: Deserializer<'de>>(deserializer: D, whose: &str) -> Result<String, D::Error> {
    let script = String::deserialize(deserializer)?.trim().replace("\r\n", "\n");
    if script.is_empty() {
        return Err(Error::custom(format!("{whose} needs a command to run")));
    }
    Ok(script)
}

/// Reads a list of [`PathPatterns`], or a single one. `expected` is the error for any other value.
pub(super) fn patterns<'de, D: Deserializer<'de>>(deserializer: D, expected: &str) -> Result<Vec<String>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Patterns {
        One(String),
        Many(Vec<String>),
    }

    let patterns = match Patterns::deserialize(deserializer).map_err(|_| Error::custom(expected))? {
        Patterns::One(pattern) => vec![pattern],
        Patterns::Many(patterns) => patterns,
    };
    PathPatterns::new(&patterns).map_err(Error::custom)?;
    Ok(patterns)
}
