//! The scalars of the graph language. Each is checked as it is read, so every value is well formed.

use std::borrow::Borrow;
use std::collections::BTreeSet;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

const MAX_NAME_BYTES: usize = 128;
const MAX_REFERENCE_BYTES: usize = 256;
const MAX_PATH_FIELDS: usize = 64;
const MAX_LIST_ENTRIES: usize = 4096;
pub(crate) const MAX_COUNT: u64 = (1 << 53) - 1;

/// The error for a malformed value. Its text states the rule that was broken.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub(crate) String);

/// Returns an [`Invalid`] with the given message unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err($crate::name::Invalid(format!($($message)+)));
        }
    };
}
pub(crate) use require;

/// Whether `text` starts with a letter or `_`, and goes on with letters, digits and `punctuation`.
pub(crate) fn is_identifier(text: &str, punctuation: &str) -> bool {
    text.starts_with(|first: char| first.is_ascii_alphabetic() || first == '_')
        && text.chars().all(|next| next.is_ascii_alphanumeric() || punctuation.contains(next))
}

/// The name of a node, a field, a label or a reason.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(Arc<str>);

impl Name {
    /// For names that are spelled out in this crate.
    pub(crate) fn known(text: &'static str) -> Self {
        Self(text.into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl std::str::FromStr for Name {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        require!(text.len() <= MAX_NAME_BYTES, "a name has at most {MAX_NAME_BYTES} bytes");
        require!(
            is_identifier(text, "_.-"),
            "{text:?} is not a name: use letters, digits, `_`, `.` and `-`, and start with a letter or `_`"
        );
        Ok(Self(text.into()))
    }
}

impl TryFrom<String> for Name {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        text.parse()
    }
}

impl Borrow<str> for Name {
    fn borrow(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// A sorted, non-empty set of names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "List<Name>")]
pub struct Labels(Arc<BTreeSet<Name>>);

impl Labels {
    /// For labels that are spelled out in this crate.
    pub(crate) fn known(labels: &[&'static str]) -> Self {
        Self(Arc::new(labels.iter().copied().map(Name::known).collect()))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Name> {
        self.0.iter()
    }

    pub fn contains(&self, label: &str) -> bool {
        self.0.contains(label)
    }

    pub(crate) fn is_disjoint(&self, other: &Self) -> bool {
        self.0.is_disjoint(&other.0)
    }

    pub(crate) fn is_subset(&self, other: &Self) -> bool {
        self.0.is_subset(&other.0)
    }
}

impl TryFrom<List<Name>> for Labels {
    type Error = Invalid;

    fn try_from(list: List<Name>) -> Result<Self, Invalid> {
        let mut labels = BTreeSet::new();
        for label in list.0 {
            require!(labels.insert(label.clone()), "the label {label} is listed twice");
        }
        Ok(Self(Arc::new(labels)))
    }
}

/// Lists the first few labels, for messages.
impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let shown: Vec<_> = self.iter().take(SHOWN).map(Name::as_str).collect();
        write!(f, "{}{}", shown.join(", "), if self.0.len() > SHOWN { ", ..." } else { "" })
    }
}

/// A list that is neither empty nor longer than the language allows.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Vec<T>")]
pub(crate) struct List<T>(pub Vec<T>);

impl<T> TryFrom<Vec<T>> for List<T> {
    type Error = Invalid;

    fn try_from(entries: Vec<T>) -> Result<Self, Invalid> {
        require!(!entries.is_empty(), "the list must not be empty");
        require!(entries.len() <= MAX_LIST_ENTRIES, "a list has at most {MAX_LIST_ENTRIES} entries");
        Ok(Self(entries))
    }
}

/// The fields that lead from a record to a value inside it. A path sorts just before those below it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "Vec<Name>")]
pub(crate) struct Path(Arc<[Name]>);

impl Path {
    /// The path of a whole value, which a graph cannot spell.
    pub fn root() -> Self {
        Self(Arc::default())
    }

    pub fn child(&self, field: &Name) -> Self {
        Self(self.iter().chain([field]).cloned().collect())
    }

    pub fn value_in<'v>(&self, value: &'v serde_json::Value) -> Option<&'v serde_json::Value> {
        self.iter().try_fold(value, |value, name| value.get(name.as_str()))
    }

    pub fn overlaps(&self, other: &[Name]) -> bool {
        self.starts_with(other) || other.starts_with(self)
    }

    /// What two paths have in common, which is the longer one if they overlap.
    pub fn intersection<'a>(&'a self, other: &'a Self) -> Option<&'a Self> {
        self.overlaps(other).then_some(if self.len() > other.len() { self } else { other })
    }
}

impl TryFrom<Vec<Name>> for Path {
    type Error = Invalid;

    fn try_from(fields: Vec<Name>) -> Result<Self, Invalid> {
        require!((1..=MAX_PATH_FIELDS).contains(&fields.len()), "a path has 1 to {MAX_PATH_FIELDS} fields");
        Ok(Self(fields.into()))
    }
}

impl Deref for Path {
    type Target = [Name];

    fn deref(&self) -> &[Name] {
        &self.0
    }
}

impl Borrow<[Name]> for Path {
    fn borrow(&self) -> &[Name] {
        &self.0
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("."))
    }
}

/// A positive integer that every JSON reader holds exactly. `1.0` is taken as 1.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(try_from = "serde_json::Number")]
pub(crate) struct Count(pub u64);

impl TryFrom<serde_json::Number> for Count {
    type Error = Invalid;

    fn try_from(number: serde_json::Number) -> Result<Self, Invalid> {
        let value = number.as_f64().unwrap_or_default();
        require!(
            value.fract() == 0.0 && (1.0..=MAX_COUNT as f64).contains(&value),
            "{number} is not a whole number from 1 to {MAX_COUNT}"
        );
        Ok(Self(value as u64))
    }
}

/// A worker or a policy, as `NAME@VERSION`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub(crate) struct Reference(pub String);

impl TryFrom<String> for Reference {
    type Error = Invalid;

    fn try_from(text: String) -> Result<Self, Invalid> {
        require!(text.len() <= MAX_REFERENCE_BYTES, "a reference has at most {MAX_REFERENCE_BYTES} bytes");
        let (name, version) = text.split_once('@').unwrap_or_default();
        let is_version = version.starts_with(|first| ('1'..='9').contains(&first))
            && version.bytes().all(|digit| digit.is_ascii_digit());
        require!(is_identifier(name, "_.-") && is_version, "{text:?} is not of the form NAME@VERSION");
        Ok(Self(text))
    }
}
