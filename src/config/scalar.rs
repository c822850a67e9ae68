//! Building blocks for settings that are written as one piece of text.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;

use http::HeaderName;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

use super::error::Fault;

/// Makes a type with `FromStr` and `Display` a setting, with the given JSON Schema.
macro_rules! written_as_text {
    ($type:ident, $schema:tt) => {
        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
                reader.deserialize_str($crate::config::scalar::Parser(std::marker::PhantomData))
            }
        }

        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
                writer.collect_str(self)
            }
        }

        impl schemars::JsonSchema for $type {
            fn schema_name() -> std::borrow::Cow<'static, str> {
                stringify!($type).into()
            }

            fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
                schemars::json_schema!($schema)
            }
        }
    };
}
pub(super) use written_as_text;

/// Parses inside the visitor, where the reader still knows the value's place.
pub(super) struct Parser<T>(pub std::marker::PhantomData<T>);

impl<T: FromStr<Err = Fault>> serde::de::Visitor<'_> for Parser<T> {
    type Value = T;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a single value")
    }

    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<T, E> {
        text.parse().map_err(E::custom)
    }
}

/// "`text` is not `what`", with control characters made visible.
pub(super) fn not_a(what: &str, text: &str, hint: impl Into<String>) -> Fault {
    Fault::new(format!("`{}` is not {what}", text.escape_debug()), hint)
}

/// The name of an HTTP header.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct FieldName(pub HeaderName);

written_as_text!(FieldName, { "type": "string", "examples": ["x-customer-id"] });

impl FromStr for FieldName {
    type Err = Fault;

    fn from_str(text: &str) -> Result<Self, Fault> {
        let hint = "write it like `x-customer-id`, with no colon or space";
        text.parse().map(Self).map_err(|_| not_a("a header name", text, hint))
    }
}

impl FieldName {
    /// Whether it frames, routes or traces one message, so that no setting may carry or change it.
    pub fn is_reserved(&self) -> bool {
        const RESERVED: [&str; 10] = [
            "connection",
            "content-length",
            "expect",
            "grpc-timeout",
            "host",
            "te",
            "traceparent",
            "tracestate",
            "transfer-encoding",
            "upgrade",
        ];
        RESERVED.contains(&self.0.as_str()) || self.0.as_str().starts_with("nearside-")
    }
}

impl Ord for FieldName {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.as_str().cmp(other.0.as_str())
    }
}

impl PartialOrd for FieldName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl fmt::Display for FieldName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A list, which may be written as its only item.
#[derive(Debug, Clone, PartialEq, Eq, Deserialize, Serialize)]
#[serde(transparent)]
pub struct List<T>(pub Vec<T>);

impl<T> Default for List<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T: JsonSchema> JsonSchema for List<T> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("List of {}", T::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        let item = generator.subschema_for::<T>();
        json_schema!({ "anyOf": [{ "type": "array", "items": item }, item] })
    }
}
