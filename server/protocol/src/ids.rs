//! The names by which a run, a place in its history and one of its executions are known.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};
use uuid::Uuid;
use zeroshot_graph::{Execution, Name};

/// A UUIDv7 that the client chose. Only one spelling is accepted, so it is safe as a folder's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct RunId(Uuid);

#[derive(Debug, thiserror::Error)]
#[error("a run ID must be a UUIDv7 in lower case")]
pub struct InvalidRunId;

impl RunId {
    /// When the ID was made, by the client's clock.
    pub fn unix_millis(self) -> u64 {
        self.0.as_u64_pair().0 >> 16
    }
}

impl FromStr for RunId {
    type Err = InvalidRunId;

    fn from_str(text: &str) -> Result<Self, InvalidRunId> {
        let id = Uuid::try_parse(text).map_err(|_| InvalidRunId)?;
        let is_v7 = id.get_version_num() == 7 && id.get_variant() == uuid::Variant::RFC4122;
        (is_v7 && id.to_string() == text).then_some(Self(id)).ok_or(InvalidRunId)
    }
}

impl TryFrom<String> for RunId {
    type Error = InvalidRunId;

    fn try_from(text: String) -> Result<Self, InvalidRunId> {
        text.parse()
    }
}

impl From<RunId> for String {
    fn from(id: RunId) -> Self {
        id.to_string()
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// How many of a run's events a reader has read. Every log line counts as one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
pub struct Cursor(pub u64);

impl TryFrom<String> for Cursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let number = text.trim().strip_prefix("v2:").and_then(|digits| digits.parse().ok());
        number.map(Self).ok_or("a cursor has the form v2:NUMBER")
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "v2:{}", self.0)
    }
}

impl Serialize for Cursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A cursor as a client sees it. If a run has parts, the cursor also names the part whose events it counts.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct PartCursor {
    pub cursor: Cursor,
    pub part: Option<RunId>,
}

impl TryFrom<String> for PartCursor {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let (cursor, part) = text.trim().split_once('@').map_or((&*text, None), |(cursor, part)| (cursor, Some(part)));
        let part = part.map(str::parse).transpose().map_err(|_| "a cursor's part is a run ID")?;
        Ok(Self { cursor: cursor.to_owned().try_into()?, part })
    }
}

impl fmt::Display for PartCursor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.cursor)?;
        if let Some(part) = self.part {
            write!(f, "@{part}")?;
        }
        Ok(())
    }
}

impl Serialize for PartCursor {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// One execution of a run. Users see and type it as `NODE-NUMBER`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExecutionRef {
    pub number: u64,
    pub node: Name,
}

impl ExecutionRef {
    /// The number in a reference as a user typed it.
    pub fn number_in(text: &str) -> Option<u64> {
        text.rsplit_once('-')?.1.parse().ok()
    }
}

impl From<&Execution> for ExecutionRef {
    fn from(execution: &Execution) -> Self {
        Self { number: execution.number, node: execution.node.clone() }
    }
}

impl fmt::Display for ExecutionRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // The client takes 128 bytes, which a node's name may fill by itself.
        write!(f, "{:.100}-{}", self.node.as_str(), self.number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_id_has_one_spelling() {
        let id = "01a2ce26-7204-7f03-a1de-f871b9d5d1b0";
        assert_eq!(id.parse::<RunId>().unwrap().to_string(), id);
        for other in [&id.to_uppercase(), &id.replace('-', ""), &id.replace("-7f", "-4f"), "../x"] {
            assert!(other.parse::<RunId>().is_err(), "{other}");
        }
    }

    #[test]
    fn the_longest_node_name_still_gives_a_reference_that_the_client_takes() {
        let node = serde_json::from_value("n-".repeat(64).into()).unwrap();
        let reference = ExecutionRef { number: 131_072, node }.to_string();
        assert!(reference.len() <= 128);
        assert_eq!(ExecutionRef::number_in(&reference), Some(131_072));
    }
}
