//! Builds one YAML document's value from the parser's events, with aliases and merges expanded.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value as Json};
use serde_saphyr::granit_parser::{self, Event, Parser, Span, StrInput, StructureStyle, Tag};

use super::RepeatedKeys;
use super::scalar::Scalar;
use crate::config::Fault;

const MAX_DEPTH: usize = 128;
/// For all the copies that a document's anchors and aliases make.
const MAX_COPIED_BYTES: usize = 128 << 20;
const SYNTAX_HINT: &str = "put `---` between documents, and render a Helm template first";

pub fn read(document: &str, first_line: usize, keys: RepeatedKeys) -> Result<Json, Fault> {
    let at_line = |line: usize, fault: Fault| Fault {
        cause: format!("line {}: {}", first_line + line.saturating_sub(1), fault.cause),
        ..fault
    };
    if let Some(index) = document.split('\n').position(has_spaced_separator) {
        let cause = "U+2028 or U+2029 is beside a space or a line end, where YAML versions differ";
        return Err(at_line(index + 1, Fault::new(cause, r"write `\L` or `\P` in double quotes")));
    }
    // In YAML 1.1, U+0085 ends a line.
    let mut text = document.replace('\u{85}', "\n");
    // kubectl ends the last line too, which a block scalar may keep.
    if !text.ends_with('\n') {
        text.push('\n');
    }
    let options = granit_parser::options! { emit_comments: false };
    let mut reader = Reader {
        parser: Parser::new_from_str_with_options(&text, options),
        text: &text,
        keys,
        line: 1,
        flow_depth: 0,
        anchors: HashMap::new(),
        copied_bytes: 0,
    };
    reader.document().map_err(|fault| at_line(reader.line, fault))
}

/// YAML 1.1 takes these for line breaks and trims around them, and YAML 1.2 takes them for text.
fn has_spaced_separator(line: &str) -> bool {
    let is_text = |beside: Option<char>| beside.is_some_and(|c| c != ' ' && c != '\t');
    line.match_indices(['\u{2028}', '\u{2029}']).any(|(at, own)| {
        !is_text(line[..at].chars().next_back()) || !is_text(line[at + own.len()..].chars().next())
    })
}

struct Reader<'a> {
    parser: Parser<'a, StrInput<'a>>,
    text: &'a str,
    keys: RepeatedKeys,
    /// Of the latest event, from 1.
    line: usize,
    /// How many `[` and `{` are open.
    flow_depth: usize,
    anchors: HashMap<usize, YamlNode>,
    copied_bytes: usize,
}

/// A scalar keeps its YAML type until it is known to be a key or a value.
#[derive(Clone)]
enum YamlNode {
    Scalar(Scalar),
    Collection(Json),
}

impl<'a> Reader<'a> {
    fn document(&mut self) -> Result<Json, Fault> {
        let mut root = None;
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(root.unwrap_or_default()),
                Event::DocumentStart { .. } if root.is_some() => {
                    return Err(Fault::new("a second document starts here", SYNTAX_HINT));
                }
                event if event.is_node() => root = Some(self.node(event, 0)?.into_value()?),
                _ => {}
            }
        }
    }

    fn next(&mut self) -> Result<Event<'a>, Fault> {
        match self.parser.next() {
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                self.check_flow(&event, span).map(|()| event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line();
                Err(Fault::new(format!("not valid YAML: {}", error.info()), syntax_hint(self.text)))
            }
            None => Err(Fault::new("not valid YAML: it ends too early", SYNTAX_HINT)),
        }
    }

    /// Refuses what kubectl's parser and ours split differently: to kubectl, `[a:]` holds a string
    /// and `[?a]` a mapping.
    fn check_flow(&mut self, event: &Event<'a>, span: Span) -> Result<(), Fault> {
        match event {
            Event::SequenceStart { style, .. } | Event::MappingStart { style, .. } => {
                self.flow_depth += usize::from(*style == StructureStyle::Flow);
            }
            Event::SequenceEnd { .. } | Event::MappingEnd { .. } => {
                self.flow_depth = self.flow_depth.saturating_sub(1);
            }
            Event::Scalar { value, style, .. } if self.flow_depth > 0 && style.is_plain() => {
                let rest = span.end.byte_offset().and_then(|end| self.text.get(end..));
                let after_colon = rest.and_then(|rest| rest.trim_start().strip_prefix(':'));
                if value.starts_with('?')
                    || after_colon.is_some_and(|rest| rest.starts_with([',', ']', '}']))
                {
                    let cause =
                        "text in brackets that starts with `?` or ends with `:` is ambiguous";
                    return Err(Fault::new(cause, "put quotes around it"));
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// The node that `event` starts, inside `depth` collections.
    fn node(&mut self, event: Event<'a>, depth: usize) -> Result<YamlNode, Fault> {
        check_depth(depth)?;
        let anchor = event.anchor_id();
        let node = match event {
            Event::Scalar { value, style, tag, .. } => {
                YamlNode::Scalar(match tag.as_deref().and_then(standard_name) {
                    Some(name) => Scalar::tagged(&name, &value)?,
                    None if tag.is_none() && style.is_plain() => Scalar::plain(&value),
                    None => Scalar::Text(value.into_owned()),
                })
            }
            Event::SequenceStart { .. } => YamlNode::Collection(self.sequence(depth + 1)?),
            Event::MappingStart { .. } => YamlNode::Collection(self.mapping(depth + 1)?),
            Event::Alias { anchor_id, .. } => {
                let node = self.anchors.get(&anchor_id).cloned().ok_or_else(|| {
                    Fault::new("an alias is inside its own anchor's value", "move it out")
                })?;
                self.count_copy(&node, depth)?;
                node
            }
            _ => return Err(Fault::new("not valid YAML: a value is missing", SYNTAX_HINT)),
        };
        if let Some(anchor) = anchor {
            self.count_copy(&node, depth)?;
            self.anchors.insert(anchor, node.clone());
        }
        Ok(node)
    }

    fn sequence(&mut self, depth: usize) -> Result<Json, Fault> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.node(event, depth)?.into_value()?),
            }
        }
    }

    /// Entries apply in order. So, unlike in the YAML specification, a merge replaces the keys
    /// that are written before it.
    fn mapping(&mut self, depth: usize) -> Result<Json, Fault> {
        let (mut pairs, mut written) = (Map::new(), HashSet::new());
        loop {
            match self.next()? {
                Event::MappingEnd { .. } => return Ok(pairs.into()),
                event if is_merge_key(&event) => self.merge_into(&mut pairs, depth)?,
                event => {
                    let key = self.node(event, depth)?.into_key()?;
                    if self.keys == RepeatedKeys::Refused && !written.insert(key.clone()) {
                        let cause = format!("the key `{}` is repeated", key.escape_debug());
                        return Err(Fault::new(cause, "give each key once"));
                    }
                    let event = self.next()?;
                    pairs.insert(key, self.node(event, depth)?.into_value()?);
                }
            }
        }
    }

    fn merge_into(&mut self, pairs: &mut Map<String, Json>, depth: usize) -> Result<(), Fault> {
        let event = self.next()?;
        let is_alias = event.is_alias();
        let sources = match self.node(event, depth)?.into_value()? {
            Json::Array(sources) if !is_alias => sources,
            source => vec![source],
        };
        // Backwards, because the first in the list wins.
        for source in sources.into_iter().rev() {
            let Json::Object(source) = source else {
                let hint = "write `<<: *a` or `<<: [*a, *b]`, where each is a mapping";
                return Err(Fault::new("`<<` merges something that is not a mapping", hint));
            };
            pairs.extend(source);
        }
        Ok(())
    }

    fn count_copy(&mut self, node: &YamlNode, depth: usize) -> Result<(), Fault> {
        self.copied_bytes += match node {
            YamlNode::Scalar(Scalar::Text(text)) => size_of::<Json>() + text.len(),
            YamlNode::Scalar(_) => size_of::<Json>(),
            YamlNode::Collection(value) => copied_size(value, depth)?,
        };
        if self.copied_bytes > MAX_COPIED_BYTES {
            let cause = "anchors and aliases expand to more than 128 MiB";
            return Err(Fault::new(cause, "check for aliases of aliases"));
        }
        Ok(())
    }
}

impl YamlNode {
    fn into_value(self) -> Result<Json, Fault> {
        match self {
            Self::Scalar(scalar) => scalar.into_value(),
            Self::Collection(value) => Ok(value),
        }
    }

    fn into_key(self) -> Result<String, Fault> {
        match self {
            Self::Scalar(scalar) => scalar.into_key(),
            Self::Collection(_) => Err(Fault::new(
                "a key is a list or a mapping",
                "render a Helm template first, and put quotes around a value that starts with `{{`",
            )),
        }
    }
}

fn syntax_hint(text: &str) -> &'static str {
    let has_line = |start| text.lines().any(|line| line.trim_start_matches(' ').starts_with(start));
    if has_line("```") {
        "remove the Markdown fence lines"
    } else if has_line("\u{a0}") || text.contains(":\u{a0}") {
        "replace the no-break spaces with spaces"
    } else if has_line("\t") {
        "indent with spaces, not tabs"
    } else {
        SYNTAX_HINT
    }
}

/// `str` for `!!str`.
fn standard_name(tag: &Tag) -> Option<String> {
    tag.suffix_in_namespace("tag:yaml.org,2002:").map(Into::into)
}

fn is_merge_key(event: &Event<'_>) -> bool {
    let Some(("<<", style)) = event.scalar() else { return false };
    event.tag().map_or(style.is_plain(), |tag| {
        tag.original() == "!" || standard_name(tag).is_some_and(|name| name == "merge")
    })
}

/// Roughly the memory that a copy takes. It fails if the copy would reach too deep.
fn copied_size(value: &Json, depth: usize) -> Result<usize, Fault> {
    check_depth(depth)?;
    let below = |item| copied_size(item, depth + 1);
    let contents: Result<usize, Fault> = match value {
        Json::String(text) => Ok(text.len()),
        Json::Array(items) => items.iter().map(below).sum(),
        Json::Object(pairs) => {
            pairs.iter().map(|(key, item)| Ok(size_of::<String>() + key.len() + below(item)?)).sum()
        }
        _ => Ok(0),
    };
    Ok(size_of::<Json>() + contents?)
}

fn check_depth(depth: usize) -> Result<(), Fault> {
    if depth > MAX_DEPTH {
        let cause = format!("values are nested more than {MAX_DEPTH} levels deep");
        return Err(Fault::new(cause, "check the brackets, and aliases of aliases"));
    }
    Ok(())
}
