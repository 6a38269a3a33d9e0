//! Payload types, and the check of a JSON value against one.

use std::collections::{BTreeMap, btree_map};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::name::{Invalid, Labels, Name};
use crate::tagged::tagged;

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Type {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Enum { values: Labels },
    Array { items: Box<Type> },
    Record { fields: BTreeMap<Name, Field> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Field {
    #[serde(rename = "type")]
    pub ty: Type,
    pub required: bool,
}

/// The first place where a value does not match its type.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("${place} {problem}")]
pub struct ValueMismatch {
    place: String,
    problem: String,
}

impl ValueMismatch {
    fn new(problem: String) -> Self {
        Self { place: String::new(), problem }
    }

    fn inside(mut self, step: &str) -> Self {
        self.place.insert_str(0, step);
        self
    }
}

impl Type {
    /// A record whose fields are all required.
    pub(crate) fn record(fields: impl IntoIterator<Item = (Name, Type)>) -> Self {
        let fields = fields.into_iter().map(|(name, ty)| (name, Field { ty, required: true }));
        Self::Record { fields: fields.collect() }
    }

    pub fn check(&self, value: &Value) -> Result<(), ValueMismatch> {
        match (self, value) {
            (Self::Null, Value::Null)
            | (Self::Boolean, Value::Bool(_))
            | (Self::Number, Value::Number(_))
            | (Self::String, Value::String(_)) => Ok(()),
            (Self::Integer, Value::Number(number)) if number.as_f64().is_some_and(|n| n.fract() == 0.0) => Ok(()),
            (Self::Enum { values }, Value::String(label)) if values.contains(label) => Ok(()),
            (Self::Array { items }, Value::Array(values)) => {
                values.iter().enumerate().try_for_each(|(index, value)| {
                    items.check(value).map_err(|mismatch| mismatch.inside(&format!("[{index}]")))
                })
            }
            (Self::Record { fields }, Value::Object(object)) => check_record(fields, object),
            _ => Err(ValueMismatch::new(format!("must be {}", self.describe()))),
        }
    }

    /// The type's outermost layer in words, such as "an integer".
    pub(crate) fn describe(&self) -> String {
        match self {
            Self::Null => "null",
            Self::Boolean => "a boolean",
            Self::Integer => "an integer",
            Self::Number => "a number",
            Self::String => "a string",
            Self::Enum { values } => return format!("one of {values}"),
            Self::Array { .. } => "an array",
            Self::Record { .. } => "an object",
        }
        .to_owned()
    }
}

fn check_record(fields: &BTreeMap<Name, Field>, object: &Map<String, Value>) -> Result<(), ValueMismatch> {
    for (name, field) in fields {
        match object.get(name.as_str()) {
            Some(value) => field.ty.check(value).map_err(|mismatch| mismatch.inside(&format!(".{name}")))?,
            None if field.required => return Err(ValueMismatch::new(format!("lacks the required field {name}"))),
            None => {}
        }
    }
    match object.keys().find(|key| !fields.contains_key(key.as_str())) {
        Some(key) => {
            Err(ValueMismatch::new(format!("has the undeclared field {:.128}", key.escape_debug().to_string())))
        }
        None => Ok(()),
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Null,
    Boolean,
    Integer,
    Number,
    String,
    Enum,
    Array,
    Record,
}

tagged! {
    struct TypeSlots {
        "kind" => kind: Kind,
        "values" => values: Labels,
        "items" => items: Box<Type>,
        "fields" => fields: BTreeMap<Name, Field>,
    }
    impl Type = build;
}

impl TypeSlots {
    fn build(&mut self) -> Result<Type, Invalid> {
        Ok(match self.kind.take()? {
            Kind::Null => Type::Null,
            Kind::Boolean => Type::Boolean,
            Kind::Integer => Type::Integer,
            Kind::Number => Type::Number,
            Kind::String => Type::String,
            Kind::Enum => Type::Enum { values: self.values.take()? },
            Kind::Array => Type::Array { items: self.items.take()? },
            Kind::Record => Type::Record { fields: self.fields.take()? },
        })
    }
}

/// What a path leads to inside a type.
#[derive(Clone, Copy)]
pub(crate) struct Found<'a> {
    pub ty: &'a Type,
    /// Whether every field along the path is required.
    pub required: bool,
}

impl Type {
    pub(crate) fn find(&self, path: &[Name]) -> Option<Found<'_>> {
        path.iter().try_fold(Found { ty: self, required: true }, |found, name| {
            let Self::Record { fields } = found.ty else { return None };
            let field = fields.get(name)?;
            Some(Found { ty: &field.ty, required: found.required && field.required })
        })
    }

    /// A record's fields. Other types have none.
    pub fn fields(&self) -> btree_map::Iter<'_, Name, Field> {
        match self {
            Self::Record { fields } => fields.iter(),
            _ => btree_map::Iter::default(),
        }
    }

    pub(crate) fn items(&self) -> Option<&Self> {
        match self {
            Self::Array { items } => Some(items),
            _ => None,
        }
    }

    /// Adds the required fields that a value lacks, where their type has an empty value.
    pub(crate) fn pad(&self, value: &mut Value) {
        let Value::Object(object) = value else { return };
        for (name, field) in self.fields() {
            if let Some(present) = object.get_mut(name.as_str()) {
                field.ty.pad(present);
            } else if field.required
                && let Some(empty) = field.ty.empty_value()
            {
                object.insert(name.to_string(), empty);
            }
        }
    }

    pub(crate) fn empty_value(&self) -> Option<Value> {
        match self {
            Self::Null => Some(Value::Null),
            Self::String => Some("".into()),
            Self::Array { .. } => Some(Value::Array(Vec::new())),
            Self::Record { fields } => {
                let required = fields.iter().filter(|(_, field)| field.required);
                required.map(|(name, field)| Some((name.as_str(), field.ty.empty_value()?))).collect()
            }
            Self::Boolean | Self::Integer | Self::Number | Self::Enum { .. } => None,
        }
    }

    pub(crate) fn requires(&self, path: &[Name]) -> bool {
        self.find(path).is_some_and(|found| found.required)
    }
}
