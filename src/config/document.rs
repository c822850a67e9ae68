//! One YAML file as a tree of text, in which every node knows its place.
//!
//! Scalars stay text until a key's type reads them, so `007`, `no` and `"40"` mean what the
//! key needs them to mean.

use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, SeqAccess, Visitor};
use serde_saphyr::{Location, MessageFormatter, Spanned, UserMessageFormatter};

use super::error::{ConfigError, Fault};

pub struct Document {
    pub path: PathBuf,
    text: String,
    pub root: Node,
}

pub struct Node {
    pub span: Range<usize>,
    pub value: Value,
}

pub enum Value {
    Null,
    Text(String),
    /// Text that YAML reads as a number or a boolean, which matters only inside a JSON template.
    Literal(String),
    List(Vec<Node>),
    Map(Vec<(Node, Node)>),
}

impl Document {
    pub fn read(path: &Path) -> Result<Self, ConfigError> {
        let text = super::text::read(path).map_err(|fault| ConfigError::in_file(path, fault))?;
        Self::parse(path, text)
    }

    pub fn parse(path: &Path, text: String) -> Result<Self, ConfigError> {
        let options = serde_saphyr::options! {
            budget: serde_saphyr::budget! { max_depth: 24, enforce_alias_anchor_ratio: false },
            with_snippet: false,
            reject_unsupported_tags: true,
        };
        match serde_saphyr::from_str_with_options::<Spanned<Parsed>>(&text, options) {
            Ok(parsed) => {
                let mut root = Node::new(parsed);
                root.spell_literals(&text);
                Ok(Self { path: path.to_owned(), text, root })
            }
            Err(error) => {
                let span = error.location().map_or(0..0, |location| error_range(location, &text));
                let fault = syntax_fault(&error, &text, span.start);
                Err(ConfigError::at(path, &text, span, fault))
            }
        }
    }

    pub fn error(&self, span: Range<usize>, fault: Fault) -> ConfigError {
        ConfigError::at(&self.path, &self.text, span, fault)
    }

    /// Points at the value that `keys` lead to, or at the nearest key on the way.
    pub fn error_under(&self, keys: &[String], fault: Fault) -> ConfigError {
        let (mut node, mut span) = (&self.root, self.root.span.clone());
        for key in keys {
            let Some((label, child)) = node.child(key) else { break };
            span = if child.text().is_some() { child.span.clone() } else { label.span.clone() };
            node = child;
        }
        self.error(span, fault)
    }
}

impl Node {
    fn new(parsed: Spanned<Parsed>) -> Self {
        Self { span: byte_range(parsed.defined), value: parsed.value.0 }
    }

    /// The parser hands over a number or a boolean as a value, and its spelling matters too.
    fn spell_literals(&mut self, source: &str) {
        match &mut self.value {
            Value::Null | Value::Text(_) => {}
            Value::Literal(text) => {
                let written = source.get(self.span.clone()).unwrap_or_default();
                written.trim_matches(['"', '\'']).clone_into(text);
            }
            Value::List(items) => items.iter_mut().for_each(|item| item.spell_literals(source)),
            Value::Map(pairs) => {
                for (key, value) in pairs {
                    key.spell_literals(source);
                    value.spell_literals(source);
                }
            }
        }
    }

    pub fn text(&self) -> Option<&str> {
        match &self.value {
            Value::Text(text) | Value::Literal(text) => Some(text),
            _ => None,
        }
    }

    /// The node that names a child, and the child.
    pub fn child(&self, key: &str) -> Option<(&Node, &Node)> {
        match &self.value {
            Value::Map(pairs) => {
                pairs.iter().find(|(name, _)| name.text() == Some(key)).map(|(k, v)| (k, v))
            }
            Value::List(items) => items.get(key.parse::<usize>().ok()?).map(|item| (item, item)),
            Value::Null | Value::Text(_) | Value::Literal(_) => None,
        }
    }
}

fn byte_range(location: Location) -> Range<usize> {
    let narrow = |bytes: Option<u64>| bytes.and_then(|n| usize::try_from(n).ok()).unwrap_or(0);
    let start = narrow(location.span().byte_offset());
    start..start + narrow(location.span().byte_len())
}

/// The scanner's own errors come with a place in characters only.
fn error_range(location: Location, text: &str) -> Range<usize> {
    if location.span().byte_offset().is_some() {
        return byte_range(location);
    }
    let characters = usize::try_from(location.span().offset()).unwrap_or(usize::MAX);
    text.char_indices()
        .nth(characters)
        .map_or(text.len()..text.len(), |(at, c)| at..at + c.len_utf8())
}

fn syntax_fault(error: &serde_saphyr::Error, text: &str, at: usize) -> Fault {
    use serde_saphyr::Error as Yaml;
    use serde_saphyr::budget::BudgetBreach;

    let too_large = || {
        Fault::new(
            "the file holds too many values once its aliases are expanded",
            "check for aliases of aliases, or split the file with `include`",
        )
    };
    let cause = UserMessageFormatter.format_message(error.original_error());
    let too_deep =
        || Fault::new("values are nested too deeply", "no setting is more than 24 levels down");
    match (error.budget_breach(), error.original_error()) {
        (Some(BudgetBreach::Depth { .. }), _) => too_deep(),
        _ if cause.contains("recursion limit") => too_deep(),
        (Some(_), _)
        | (_, Yaml::AliasReplayLimitExceeded { .. } | Yaml::AliasExpansionLimitExceeded { .. }) => {
            too_large()
        }
        (_, Yaml::MultipleDocuments { .. }) => {
            Fault::new("the file holds more than one YAML document", "remove the later `---`")
        }
        (_, other) => Fault::new(format!("not valid YAML: {cause}"), syntax_hint(other, text, at)),
    }
}

fn syntax_hint(error: &serde_saphyr::Error, text: &str, at: usize) -> &'static str {
    let start = text[..text.floor_char_boundary(at)].rfind('\n').map_or(0, |end| end + 1);
    let line = text[start..].lines().next().unwrap_or_default();
    if matches!(error, serde_saphyr::Error::DuplicateMappingKey { .. }) {
        "give each key once"
    } else if text.lines().any(|line| line.starts_with("```")) {
        "remove the Markdown fence lines"
    } else if text.contains(":\u{a0}") || text.contains("\n\u{a0}") {
        "the file has no-break spaces, as text from a web page does; replace them with spaces"
    } else if line.contains('\t') {
        "indent with spaces, not tabs"
    } else if line.contains(['{', '[', '*']) {
        "put quotes around a value that holds `{`, `[` or `*`, such as \"GET /users/{id}\""
    } else {
        "check the indentation and the quotes here and on the line before"
    }
}

/// What the YAML parser hands over.
struct Parsed(Value);

impl<'de> Deserialize<'de> for Parsed {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(AnyValue)
    }
}

struct AnyValue;

macro_rules! visit_as_typed {
    ($($method:ident: $type:ty),*) => {$(
        fn $method<E>(self, _: $type) -> Result<Parsed, E> {
            Ok(Parsed(Value::Literal(String::new())))
        }
    )*};
}

impl<'de> Visitor<'de> for AnyValue {
    type Value = Parsed;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    visit_as_typed!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64);
    visit_as_typed!(visit_i128: i128, visit_u128: u128);

    fn visit_unit<E>(self) -> Result<Parsed, E> {
        Ok(Parsed(Value::Null))
    }

    fn visit_none<E>(self) -> Result<Parsed, E> {
        Ok(Parsed(Value::Null))
    }

    fn visit_str<E>(self, text: &str) -> Result<Parsed, E> {
        Ok(Parsed(Value::Text(text.to_owned())))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Parsed, A::Error> {
        let next = || items.next_element().map(|item| item.map(Node::new)).transpose();
        let nodes: Box<[_]> = std::iter::from_fn(next).collect::<Result<_, _>>()?;
        Ok(Parsed(Value::List(nodes.into())))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut pairs: A) -> Result<Parsed, A::Error> {
        let nodes_of = |(key, value)| (Node::new(key), Node::new(value));
        let next = || pairs.next_entry().map(|pair| pair.map(nodes_of)).transpose();
        let nodes: Box<[_]> = std::iter::from_fn(next).collect::<Result<_, _>>()?;
        Ok(Parsed(Value::Map(nodes.into())))
    }
}
