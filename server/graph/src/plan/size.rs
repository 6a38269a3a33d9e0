//! The name of a machine size. The server decides which sizes exist.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::name::{Invalid, require};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Size(String);

impl Size {
    /// The only sizes that client 10.19 can ask for, or be told of.
    pub const CLASSIC: [&str; 3] = ["small", "medium", "large"];

    pub fn known(name: &'static str) -> Self {
        Self(name.to_owned())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Size {
    type Error = Invalid;

    fn try_from(name: String) -> Result<Self, Invalid> {
        require!(
            (1..=128).contains(&name.chars().count()) && !name.contains(char::is_control),
            "a size has 1 to 128 characters, and no control character"
        );
        Ok(match name.as_str() {
            "tiny" => Self::known("small"),
            "standard" => Self::known("medium"),
            _ => Self(name),
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
