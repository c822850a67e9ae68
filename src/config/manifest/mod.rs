//! Reads and writes Kubernetes manifests so that they mean what they mean to kubectl.
//!
//! kubectl's parser is go-yaml v2, which follows neither YAML 1.1 nor YAML 1.2 exactly. So the YAML
//! library only supplies the syntax, and scalars, keys and merges are resolved here.

mod json;
mod scalar;
mod write;
mod yaml;

use serde_json::Value as Json;

pub use self::write::to_yaml;
use super::Fault;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RepeatedKeys {
    /// As in kubectl.
    LastWins,
    /// Only in YAML. A key may still replace one that a merge brought.
    Refused,
}

/// The objects in one document of a stream, which starts at `first_line`. There are several only
/// if the stream starts with JSON objects in a row.
pub fn read(document: &str, first_line: usize, keys: RepeatedKeys) -> Result<Vec<Json>, Fault> {
    if first_line == 1
        && let Some(objects) = json::read(document)
    {
        return Ok(objects);
    }
    yaml::read(document, first_line, keys).map(|object| vec![object])
}
