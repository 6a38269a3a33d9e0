//! JSON values that share their parts, so that every group, branch and item can have a copy of the state.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value;

use crate::name::Name;
use crate::types::Type;

#[derive(Clone, Debug, Serialize)]
#[serde(untagged)]
pub(crate) enum Data {
    Null,
    Boolean(bool),
    Number(serde_json::Number),
    String(Arc<str>),
    Array(Arc<[Data]>),
    Record(Arc<BTreeMap<Arc<str>, Data>>),
}

impl Data {
    pub fn field(&self, name: &str) -> Option<&Self> {
        match self {
            Self::Record(fields) => fields.get(name),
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
        if !matches!(self, Self::Record(_)) {
            *self = Self::Record(Arc::default());
        }
        if let Self::Record(fields) = self {
            Arc::make_mut(fields).entry(name.as_str().into()).or_insert(Self::Null).set(rest, value);
        }
    }

    /// Adds the required fields that are missing, where their type has an empty value.
    pub fn pad(&mut self, ty: &Type) {
        let (Self::Record(values), Type::Record { fields }) = (self, ty) else { return };
        let values = Arc::make_mut(values);
        for (name, field) in fields {
            if let Some(value) = values.get_mut(name.as_str()) {
                value.pad(&field.ty);
            } else if field.required {
                values.extend(Self::empty(&field.ty).map(|empty| (name.as_str().into(), empty)));
            }
        }
    }

    fn empty(ty: &Type) -> Option<Self> {
        let mut empty = match ty {
            Type::Null => Self::Null,
            Type::String => Self::String(Arc::default()),
            Type::Array { .. } => Self::Array(Arc::default()),
            Type::Record { .. } => Self::Record(Arc::default()),
            Type::Boolean | Type::Integer | Type::Number | Type::Enum { .. } => return None,
        };
        empty.pad(ty);
        Some(empty)
    }

    /// The length as JSON, unless it is above `limit`. Shared parts can add up to any size, so this stops early.
    pub fn json_bytes(&self, limit: usize) -> Option<usize> {
        let mut room = Room(limit);
        serde_json::to_writer(&mut room, self).ok().map(|()| limit - room.0)
    }
}

/// A writer that only counts down.
struct Room(usize);

impl io::Write for Room {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0 = self.0.checked_sub(bytes.len()).ok_or(io::ErrorKind::StorageFull)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl From<Value> for Data {
    fn from(value: Value) -> Self {
        match value {
            Value::Null => Self::Null,
            Value::Bool(flag) => Self::Boolean(flag),
            Value::Number(number) => Self::Number(number),
            Value::String(text) => Self::String(text.into()),
            Value::Array(items) => Self::Array(items.into_iter().map(Self::from).collect()),
            Value::Object(fields) => Self::Record(Arc::new(
                fields.into_iter().map(|(key, value)| (key.into(), value.into())).collect(),
            )),
        }
    }
}

impl From<&Data> for Value {
    fn from(data: &Data) -> Self {
        match data {
            Data::Null => Self::Null,
            Data::Boolean(flag) => Self::Bool(*flag),
            Data::Number(number) => Self::Number(number.clone()),
            Data::String(text) => Self::String(text.to_string()),
            Data::Array(items) => items.iter().map(Self::from).collect(),
            Data::Record(fields) => {
                fields.iter().map(|(key, value)| (key.to_string(), Self::from(value))).collect()
            }
        }
    }
}
