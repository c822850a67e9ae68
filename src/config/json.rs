//! Reads settings that came as JSON and not from a file, so a mistake is placed by its keys.

use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use super::de;
use super::document::{Node, Value};
use super::validate::Violation;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variables {
    Expanded,
    /// For text from someone who may not read this process's environment.
    Literal,
}

pub fn settings<T: DeserializeOwned>(json: &Json, variables: Variables) -> Result<T, Violation> {
    let mut tree = Tree { places: Vec::new(), variables };
    let root = tree.node(json, &[]);
    de::from_node(&root).map_err(|(span, fault)| Violation {
        keys: tree.places.get(span.start).cloned().unwrap_or_default(),
        fault,
    })
}

struct Tree {
    /// A node's span starts at its place in this list.
    places: Vec<Vec<String>>,
    variables: Variables,
}

impl Tree {
    fn node(&mut self, json: &Json, keys: &[String]) -> Node {
        let span = self.places.len()..self.places.len();
        self.places.push(keys.to_vec());
        let below = |key: String| [keys, &[key]].concat();
        let value = match json {
            Json::Null => Value::Null,
            Json::Bool(_) | Json::Number(_) => Value::Literal(json.to_string()),
            Json::String(text) if self.variables == Variables::Literal => {
                Value::Text(text.replace("${", "$${"))
            }
            Json::String(text) => Value::Text(text.clone()),
            Json::Array(items) => {
                let item = |(at, item): (usize, _)| self.node(item, &below(at.to_string()));
                Value::List(items.iter().enumerate().map(item).collect())
            }
            Json::Object(pairs) => {
                let pair = |(key, value): (&String, _)| {
                    let keys = below(key.clone());
                    (self.node(&key.as_str().into(), &keys), self.node(value, &keys))
                };
                Value::Map(pairs.iter().map(pair).collect())
            }
        };
        Node { span, value }
    }
}

impl From<&Node> for Json {
    fn from(node: &Node) -> Self {
        match &node.value {
            Value::Null => Self::Null,
            Value::Text(text) => text.as_str().into(),
            Value::Literal(text) => text.parse().unwrap_or_else(|_| text.as_str().into()),
            Value::List(items) => items.iter().map(Self::from).collect(),
            Value::Map(pairs) => pairs
                .iter()
                .map(|(key, value)| (key.text().unwrap_or_default(), Self::from(value)))
                .collect(),
        }
    }
}
