//! JSON values that share their parts, so that every group, branch and item can have a copy of the state.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::Value;

use crate::name::Name;

#[derive(Clone, Debug, Default)]
pub(crate) enum Data {
    #[default]
    Null,
    /// A boolean, a number or a string, with its length as JSON.
    Scalar(Arc<Value>, usize),
    Array(Arc<[Data]>),
    Record(Record),
}

type Fields = BTreeMap<Arc<str>, Data>;

/// Changed fields are kept apart, so that writing one field of a wide record does not copy the rest.
#[derive(Clone, Debug, Default)]
pub(crate) struct Record {
    original: Arc<Fields>,
    changed: Arc<Fields>,
}

impl Record {
    fn get(&self, name: &str) -> Option<&Data> {
        self.changed.get(name).or_else(|| self.original.get(name))
    }

    fn get_mut(&mut self, name: &str) -> &mut Data {
        let original = || self.original.get(name).cloned().unwrap_or_default();
        Arc::make_mut(&mut self.changed).entry(name.into()).or_insert_with(original)
    }

    fn iter(&self) -> impl Iterator<Item = (&Arc<str>, &Data)> {
        self.original.iter().filter(|(name, _)| !self.changed.contains_key(*name)).chain(self.changed.iter())
    }
}

impl Data {
    pub fn as_str(&self) -> Option<&str> {
        match self {
            Self::Scalar(value, _) => value.as_str(),
            _ => None,
        }
    }

    pub fn field(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Record(record) => record.get(name),
            _ => None,
        }
    }

    pub fn get(&self, path: &[Name]) -> Option<&Self> {
        path.iter().try_fold(self, |data, name| data.field(name.as_str()))
    }

    /// Replaces what is at `path`, and makes whatever is above it a record.
    pub fn set(&mut self, path: &[Name], value: Self) {
        let Some((name, rest)) = path.split_first() else {
            *self = value;
            return;
        };
        let mut record = match std::mem::take(self) {
            Self::Record(record) => record,
            _ => Record::default(),
        };
        record.get_mut(name.as_str()).set(rest, value);
        *self = Self::Record(record);
    }

    /// The length as JSON, or `None` above `limit`. Shared parts can add up to any size, so this stops early.
    pub fn json_bytes(&self, limit: usize) -> Option<usize> {
        let add = |bytes: usize, data: &Self| Some(bytes + data.json_bytes(limit.checked_sub(bytes)?)?);
        // Each entry comes with one byte before it: the opening bracket, or a comma.
        let bytes = match self {
            Self::Null => "null".len(),
            Self::Scalar(_, bytes) => *bytes,
            Self::Array(items) => items.iter().try_fold(1, |bytes, item| add(bytes + 1, item))?.max("[]".len()),
            Self::Record(record) => {
                let entry =
                    |bytes: usize, (name, value): (&Arc<str>, _)| add(bytes + r#","":"#.len() + name.len(), value);
                record.iter().try_fold(1, entry)?.max("{}".len())
            }
        };
        (bytes <= limit).then_some(bytes)
    }

    /// Whether arrays and records are nested at most `levels` deep.
    pub fn nests_within(&self, levels: usize) -> bool {
        match self {
            Self::Null | Self::Scalar(..) => true,
            _ if levels == 0 => false,
            Self::Array(items) => items.iter().all(|item| item.nests_within(levels - 1)),
            Self::Record(record) => record.iter().all(|(_, value)| value.nests_within(levels - 1)),
        }
    }
}

impl From<Value> for Data {
    fn from(value: Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Array(items) => Self::Array(items.into_iter().map(Self::from).collect()),
            Value::Object(fields) => {
                let fields = fields.into_iter().map(|(name, value)| (name.into(), value.into()));
                Self::Record(Record { original: Arc::new(fields.collect()), changed: Arc::default() })
            }
            scalar => {
                let bytes = scalar.to_string().len();
                Self::Scalar(Arc::new(scalar), bytes)
            }
        }
    }
}

impl From<&Data> for Value {
    fn from(data: &Data) -> Self {
        match data {
            Data::Null => Self::Null,
            Data::Scalar(value, _) => Self::clone(value),
            Data::Array(items) => items.iter().map(Self::from).collect(),
            Data::Record(record) => record.iter().map(|(name, value)| (name.to_string(), Self::from(value))).collect(),
        }
    }
}
