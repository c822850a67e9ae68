//! Writes a manifest as block YAML, with quotes wherever a string could be read as anything else.

use std::fmt::Write;

use serde_json::Value as Json;

use super::scalar::{Scalar, starts_with_year};

/// YAML allows a key without `?` to be 1024 characters long.
const MAX_IMPLICIT_KEY_BYTES: usize = 1000;

pub fn to_yaml(object: &Json) -> String {
    let mut text = String::new();
    write_node(&mut text, object, 0);
    text
}

/// The caller has indented the first line.
fn write_node(text: &mut String, value: &Json, indent: usize) {
    match value {
        Json::Array(items) if !items.is_empty() => {
            for (at, item) in items.iter().enumerate() {
                write_spaces(text, if at == 0 { 0 } else { indent });
                *text += "- ";
                write_node(text, item, indent + 2);
            }
        }
        Json::Object(pairs) if !pairs.is_empty() => {
            for (at, (key, item)) in pairs.iter().enumerate() {
                write_spaces(text, if at == 0 { 0 } else { indent });
                write_entry(text, key, item, indent);
            }
        }
        Json::String(own) => _ = writeln!(text, "{}", string(own)),
        _ => _ = writeln!(text, "{value}"),
    }
}

fn write_entry(text: &mut String, key: &str, value: &Json, indent: usize) {
    let key = string(key);
    if key.len() > MAX_IMPLICIT_KEY_BYTES {
        _ = writeln!(text, "? {key}");
        write_spaces(text, indent);
    } else {
        *text += &key;
    }
    let inner = match value {
        Json::Array(items) if !items.is_empty() => indent,
        Json::Object(pairs) if !pairs.is_empty() => indent + 2,
        _ => {
            *text += ": ";
            return write_node(text, value, indent);
        }
    };
    *text += ":\n";
    write_spaces(text, inner);
    write_node(text, value, inner);
}

fn write_spaces(text: &mut String, count: usize) {
    text.extend(std::iter::repeat_n(' ', count));
}

fn string(text: &str) -> String {
    if is_safe_syntax(text) && is_text_to_any_parser(text) {
        return text.to_owned();
    }
    let mut quoted = String::from('"');
    for c in text.chars() {
        match c {
            '"' | '\\' => quoted.extend(['\\', c]),
            '\n' => quoted += r"\n",
            '\t' => quoted += r"\t",
            _ if needs_escape(c) => _ = write!(quoted, r"\u{:04X}", u32::from(c)),
            _ => quoted.push(c),
        }
    }
    quoted + "\""
}

fn needs_escape(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

fn is_safe_syntax(text: &str) -> bool {
    // One or two dashes may start a command's option, but not a list item or a document.
    let start = text.strip_prefix("--").or(text.strip_prefix('-')).unwrap_or(text);
    start.starts_with(|c: char| c.is_alphanumeric() || matches!(c, '/' | '$' | '('))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && !text.contains(" #")
        && !text.contains(needs_escape)
}

/// Other tools read the output too, and take for a number or a date some of kubectl's strings:
/// `12e4567`, `1:30`, `2024-01-31`, and hexadecimal numbers beyond 64 bits.
fn is_text_to_any_parser(text: &str) -> bool {
    let unsigned = text.trim_start_matches('-').replace('_', "").to_ascii_lowercase();
    let is_sexagesimal = unsigned.contains(':')
        && unsigned.chars().all(|c| c.is_ascii_digit() || matches!(c, ':' | '.'));
    matches!(Scalar::plain(text), Scalar::Text(_))
        && matches!(Scalar::plain(&unsigned), Scalar::Text(_))
        && unsigned.parse::<f64>().is_err()
        && !["0x", "0o", "0b"].iter().any(|prefix| unsigned.starts_with(prefix))
        && !is_sexagesimal
        && !starts_with_year(text)
}
