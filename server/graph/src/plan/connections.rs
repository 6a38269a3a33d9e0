//! The secrets that a node or a hook declares, by name.

use std::borrow::Borrow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::name::{Invalid, is_identifier, require};

const MAX_KEY_BYTES: usize = 128;
const MAX_VARIABLE_BYTES: usize = 128;
const MAX_VARIABLES: usize = 64;

/// The environment variables that a node or a hook asks for, by the key of the connection that holds them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Vec<VariableName>>")]
pub struct Connections(BTreeMap<String, Vec<VariableName>>);

impl Connections {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[VariableName])> {
        self.0.iter().map(|(key, names)| (key.as_str(), names.as_slice()))
    }
}

impl TryFrom<BTreeMap<String, Vec<VariableName>>> for Connections {
    type Error = Invalid;

    fn try_from(connections: BTreeMap<String, Vec<VariableName>>) -> Result<Self, Invalid> {
        let mut seen = BTreeSet::new();
        for (key, names) in &connections {
            require!(
                (1..=MAX_KEY_BYTES).contains(&key.len()) && !key.contains(char::is_control),
                "a connection's key has 1 to {MAX_KEY_BYTES} bytes, and no control character"
            );
            require!(!names.is_empty(), "the connection {key:?} names no variable");
            for name in names {
                require!(seen.insert(name), "the variable {name} is listed twice");
            }
        }
        require!(seen.len() <= MAX_VARIABLES, "at most {MAX_VARIABLES} variables may be listed");
        Ok(Self(connections))
    }
}

/// The name of an environment variable.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct VariableName(String);

impl VariableName {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for VariableName {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        // The text is not quoted: a secret put here by mistake would end up in the message.
        require!(
            text.len() <= MAX_VARIABLE_BYTES && is_identifier(&text, "_"),
            "a variable's name has at most {MAX_VARIABLE_BYTES} letters, digits and `_`, and no digit first"
        );
        Ok(Self(text))
    }
}

impl std::str::FromStr for VariableName {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        text.to_owned().try_into()
    }
}

impl Borrow<str> for VariableName {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for VariableName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
