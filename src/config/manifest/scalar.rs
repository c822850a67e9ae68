//! What kubectl takes a YAML scalar for, as a value and as a key.

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{GeneralPurpose, GeneralPurposeConfig};
use serde_json::{Number, Value as Json};

use crate::config::Fault;

#[derive(Clone)]
pub enum Scalar {
    Null,
    Bool(bool),
    Int(i64),
    /// Too large for `Int`.
    Uint(u64),
    Float(f64),
    Text(String),
}

impl Scalar {
    /// A scalar with no quotes and no tag. Timestamps and sexagesimals stay text, and so does a
    /// number too large for a float.
    pub fn plain(text: &str) -> Self {
        match text {
            "" | "~" | "null" | "Null" | "NULL" => Self::Null,
            "y" | "Y" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" | "true" | "True" | "TRUE" => {
                Self::Bool(true)
            }
            "n" | "N" | "no" | "No" | "NO" | "off" | "Off" | "OFF" | "false" | "False"
            | "FALSE" => Self::Bool(false),
            ".nan" | ".NaN" | ".NAN" => Self::Float(f64::NAN),
            ".inf" | ".Inf" | ".INF" | "+.inf" | "+.Inf" | "+.INF" => Self::Float(f64::INFINITY),
            "-.inf" | "-.Inf" | "-.INF" => Self::Float(f64::NEG_INFINITY),
            _ => number(text).unwrap_or_else(|| Self::Text(text.to_owned())),
        }
    }

    /// A scalar with the tag `!!name`, whatever its quotes.
    pub fn tagged(name: &str, text: &str) -> Result<Self, Fault> {
        let scalar = match (name, Self::plain(text)) {
            ("binary", _) => binary(text).map(Self::Text),
            ("null", own @ Self::Null)
            | ("bool", own @ Self::Bool(_))
            | ("int", own @ (Self::Int(_) | Self::Uint(_)))
            | ("float", own @ Self::Float(_)) => Some(own),
            #[expect(clippy::cast_precision_loss, reason = "kubectl rounds it too")]
            ("float", Self::Int(int)) => Some(Self::Float(int as f64)),
            ("timestamp", _) if starts_with_year(text) => Some(Self::Text(text.to_owned())),
            ("null" | "bool" | "int" | "float" | "timestamp", _) => None,
            _ => Some(Self::Text(text.to_owned())),
        };
        scalar.ok_or_else(|| {
            Fault::new(
                format!("the value is not a valid `!!{name}`"),
                "correct it, or drop the tag",
            )
        })
    }

    pub fn into_value(self) -> Result<Json, Fault> {
        Ok(match self {
            Self::Null => Json::Null,
            Self::Bool(own) => own.into(),
            Self::Int(own) => own.into(),
            Self::Uint(own) => own.into(),
            Self::Text(own) => own.into(),
            Self::Float(own) => float_value(own).ok_or_else(|| {
                Fault::new("a manifest cannot hold `.inf` or `.nan`", "put quotes around it")
            })?,
        })
    }

    pub fn into_key(self) -> Result<String, Fault> {
        let refused = |what| Err(Fault::new(format!("a key is {what}"), "put quotes around it"));
        match self {
            Self::Null => refused("null"),
            Self::Uint(_) => refused("too large a number"),
            Self::Bool(own) => Ok(own.to_string()),
            Self::Int(own) => Ok(own.to_string()),
            Self::Float(own) => Ok(float_key(own)),
            Self::Text(own) => Ok(own),
        }
    }
}

pub fn starts_with_year(text: &str) -> bool {
    text.split_once('-')
        .is_some_and(|(year, _)| year.len() == 4 && year.bytes().all(|own| own.is_ascii_digit()))
}

/// A whole float is an integer by the time it reaches the API server, so `80.0` is a valid port.
pub fn float_value(float: f64) -> Option<Json> {
    let whole = float.to_string().parse::<i64>().ok();
    whole.map(Number::from).or_else(|| Number::from_f64(float)).map(Json::Number)
}

fn number(text: &str) -> Option<Scalar> {
    let is_between_digits = |(at, _)| {
        let is_digit = |c: char| c.is_ascii_digit();
        text[..at].ends_with(is_digit) && text[at + 1..].starts_with(is_digit)
    };
    // Underscores may be anywhere, unless the number starts with its point.
    let may_be_number = match text.chars().next()? {
        '.' => text.match_indices('_').all(is_between_digits),
        first => matches!(first, '0'..='9' | '+' | '-'),
    };
    let bare = may_be_number.then(|| text.replace('_', ""))?;
    integer(&bare)
        .or_else(|| bare.parse().ok().filter(|own: &f64| own.is_finite()).map(Scalar::Float))
}

fn integer(text: &str) -> Option<Scalar> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let (radix, digits) = match unsigned.as_bytes() {
        [b'0', b'x' | b'X', ..] => (16, &unsigned[2..]),
        [b'0', b'o' | b'O', ..] => (8, &unsigned[2..]),
        [b'0', b'b' | b'B', ..] => (2, &unsigned[2..]),
        [b'0', ..] => (8, unsigned),
        _ => (10, unsigned),
    };
    if digits.starts_with(['+', '-']) {
        // Only `0b` may come before the sign.
        return i64::from_str_radix(text.strip_prefix("0b")?, 2).ok().map(Scalar::Int);
    }
    let size = u64::from_str_radix(digits, radix).ok()?;
    if text.starts_with('-') {
        return 0_i64.checked_sub_unsigned(size).map(Scalar::Int);
    }
    let large = (!text.starts_with('+')).then_some(Scalar::Uint(size));
    i64::try_from(size).ok().map(Scalar::Int).or(large)
}

/// As Go prints a 32-bit float with `%g`.
fn float_key(float: f64) -> String {
    #[expect(clippy::cast_possible_truncation, reason = "kubectl rounds it too")]
    let float = float as f32;
    let scientific = format!("{float:e}");
    match scientific.split_once('e').map(|(digits, power)| (digits, power.parse::<i32>())) {
        Some((digits, Ok(power))) if !(-4..6).contains(&power) => format!("{digits}e{power:+03}"),
        Some(_) => float.to_string(),
        None if float.is_nan() => ".nan".into(),
        None => scientific.replace("inf", ".inf"),
    }
}

/// Each byte that is not UTF-8 becomes U+FFFD, as in Go's JSON.
fn binary(text: &str) -> Option<String> {
    let lenient = GeneralPurposeConfig::new().with_decode_allow_trailing_bits(true);
    let bytes = GeneralPurpose::new(&STANDARD, lenient).decode(text.replace(['\r', '\n'], ""));
    let mut decoded = String::new();
    for chunk in bytes.ok()?.utf8_chunks() {
        decoded += chunk.valid();
        decoded.extend(chunk.invalid().iter().map(|_| char::REPLACEMENT_CHARACTER));
    }
    Some(decoded)
}
