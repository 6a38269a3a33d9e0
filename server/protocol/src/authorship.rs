//! The author and co-author of a run's commits.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

const MAX_BYTES: usize = 256;

/// What a request asks for. Without an identity, the commits have the server's identity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Authorship {
    pub identity: Option<Author>,
    pub co_author: Option<Author>,
}

impl Authorship {
    pub fn or(self, earlier: Self) -> Self {
        Self { identity: self.identity.or(earlier.identity), co_author: self.co_author.or(earlier.co_author) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Author {
    pub name: AuthorField,
    pub email: AuthorField,
}

impl FromStr for Author {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (name, email) = text.trim().strip_suffix('>').and_then(|text| text.split_once('<')).unwrap_or_default();
        match (AuthorField::try_from(name.to_owned()), AuthorField::try_from(email.to_owned())) {
            (Ok(name), Ok(email)) => Ok(Self { name, email }),
            _ => Err("it must have the form: Name <email>"),
        }
    }
}

/// A name or an email address, without the characters that would break a Git identity.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct AuthorField(pub String);

impl TryFrom<String> for AuthorField {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let text = text.trim();
        let is_plain =
            (1..=MAX_BYTES).contains(&text.len()) && !text.contains(|c: char| c.is_control() || "<>".contains(c));
        is_plain.then(|| Self(text.to_owned())).ok_or("must be 1 to 256 bytes, without <, > or a control character")
    }
}
