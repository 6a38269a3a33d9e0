//! Reads objects whose `kind` decides which other fields they have.
//!
//! Serde's internally tagged enums buffer such an object, after which an error no longer knows where it
//! happened. Here every field that any kind may have is read in place, into a [`Slot`]. The kind then takes
//! the slots that it needs, and whatever is left over is an error.

use serde::de::{Deserialize, Error, MapAccess};

use crate::name::Invalid;

pub(crate) struct Slot<T> {
    pub key: &'static str,
    pub value: Option<T>,
}

impl<T> Slot<T> {
    pub fn read<'de, A: MapAccess<'de>>(&mut self, map: &mut A) -> Result<(), A::Error>
    where
        T: Deserialize<'de>,
    {
        if self.value.is_some() {
            return Err(A::Error::duplicate_field(self.key));
        }
        self.value = Some(map.next_value()?);
        Ok(())
    }

    pub fn take(&mut self) -> Result<T, Invalid> {
        self.value.take().ok_or_else(|| Invalid(format!("missing field `{}`", self.key)))
    }
}

impl<T> Slot<Option<T>> {
    /// Takes a field that may be absent or `null`.
    pub fn optional(&mut self) -> Option<T> {
        self.value.take().flatten()
    }
}

/// Declares a struct of slots and, for each `TYPE = METHOD`, a `Deserialize` that builds the type from them.
macro_rules! tagged {
    (
        struct $slots:ident { $($key:literal => $field:ident: $ty:ty,)+ }
        $(impl $target:ty = $build:ident;)+
    ) => {
        struct $slots {
            $($field: $crate::tagged::Slot<$ty>,)+
        }

        impl $slots {
            // Boxed, because these objects nest deeply and each level would hold several copies on the stack.
            fn empty() -> Box<Self> {
                Box::new(Self { $($field: $crate::tagged::Slot { key: $key, value: None },)+ })
            }

            fn read<'de, A: serde::de::MapAccess<'de>>(map: &mut A) -> Result<Box<Self>, A::Error> {
                #[derive(serde::Deserialize)]
                #[serde(field_identifier)]
                #[allow(non_camel_case_types)]
                enum Key {
                    $(#[serde(rename = $key)] $field,)+
                }

                let mut slots = Self::empty();
                while let Some(key) = map.next_key()? {
                    match key {
                        $(Key::$field => slots.$field.read(map),)+
                    }?;
                }
                Ok(slots)
            }

            fn expect_all_taken(&self) -> Result<(), $crate::name::Invalid> {
                $($crate::name::require!(self.$field.value.is_none(), "field `{}` does not belong here", $key);)+
                Ok(())
            }
        }

        $(impl<'de> serde::Deserialize<'de> for $target {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                struct Visitor;

                impl<'de> serde::de::Visitor<'de> for Visitor {
                    type Value = $target;

                    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                        f.write_str("an object")
                    }

                    fn visit_map<A: serde::de::MapAccess<'de>>(self, mut map: A) -> Result<$target, A::Error> {
                        let mut slots = $slots::read(&mut map)?;
                        let built = slots.$build().and_then(|built| slots.expect_all_taken().map(|()| built));
                        built.map_err(serde::de::Error::custom)
                    }
                }

                deserializer.deserialize_map(Visitor)
            }
        })+
    };
}
pub(crate) use tagged;
