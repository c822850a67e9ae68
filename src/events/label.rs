//! Reads what shaping needs to know from an event's JSON.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, SystemTime};

use serde::Deserializer;
use serde::de::{IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use crate::config::{self, Pointer};

/// An event that cannot be read has the default, and so is an ordinary one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Label {
    pub is_critical: bool,
    /// Equal for events that replace one another, so that only the newest is sent.
    pub subject: Option<u64>,
    /// The event's age on arrival, by its own timestamp.
    pub age: Duration,
    /// Its Socket.IO namespace, by number.
    pub channel: u8,
}

pub struct Labeller {
    pub name: Vec<String>,
    critical: Vec<String>,
    latest_by: Option<Vec<String>>,
    timestamp: Option<Vec<String>>,
    hasher: RandomState,
}

impl Labeller {
    pub fn new(config: &config::Events) -> Self {
        let steps = |pointer: &Pointer| pointer.steps().collect();
        Self {
            name: steps(&config.name),
            critical: config.critical.to_vec(),
            latest_by: config.latest_by.as_ref().map(steps),
            timestamp: config.timestamp.as_ref().map(steps),
            hasher: RandomState::new(),
        }
    }

    pub fn of_json(&self, message: &[u8]) -> Label {
        let is_name_needed = !self.critical.is_empty() || self.latest_by.is_some();
        let json = str::from_utf8(message).unwrap_or_default();
        let name = is_name_needed.then(|| find(json, &self.name)).flatten();
        self.of(&text_of(name.unwrap_or_default()), json, 0)
    }

    pub fn of(&self, name: &str, json: &str, channel: u8) -> Label {
        if self.critical.iter().any(|own| own == name) {
            return Label { is_critical: true, ..Label::default() };
        }
        let at = |steps: &Option<Vec<String>>| find(json, steps.as_ref()?);
        // As written, so that large numbers stay apart.
        let id = at(&self.latest_by).filter(|id| *id != "null");
        Label {
            is_critical: false,
            subject: id.map(|id| self.hasher.hash_one((channel, name, id))),
            age: at(&self.timestamp)
                .and_then(|time| age(time, SystemTime::now()))
                .unwrap_or_default(),
            channel,
        }
    }
}

/// A JSON string's text, or any other value as it was written.
pub fn text_of(json: &str) -> std::borrow::Cow<'_, str> {
    let plain = serde_json::from_str::<&str>(json).map(Into::into);
    plain.or_else(|_| serde_json::from_str::<String>(json).map(Into::into)).unwrap_or(json.into())
}

/// RFC 3339, or a count since 1970 in whichever of seconds to nanoseconds makes it a likely date.
fn age(json: &str, now: SystemTime) -> Option<Duration> {
    const LATEST_LIKELY: f64 = 1e11;
    let text = text_of(json);
    let since_1970 = if let Ok(count) = text.parse::<f64>() {
        let mut readings = [1.0, 1e3, 1e6, 1e9].map(|unit| count / unit).into_iter();
        Duration::try_from_secs_f64(readings.find(|&seconds| seconds < LATEST_LIKELY)?).ok()?
    } else {
        text.parse::<jiff::Timestamp>().ok()?.as_duration().try_into().ok()?
    };
    now.duration_since(SystemTime::UNIX_EPOCH).ok()?.checked_sub(since_1970)
}

/// The value at a pointer, as it was written. Nothing else is built, since a flood is mostly dropped.
pub fn find<'a>(json: &'a str, steps: &[impl AsRef<str>]) -> Option<&'a str> {
    steps.iter().try_fold(json, |json, step| {
        let found = serde_json::Deserializer::from_str(json).deserialize_any(Child(step.as_ref()));
        found.ok()?.map(RawValue::get)
    })
}

struct Child<'a>(&'a str);

impl<'de> Visitor<'de> for Child<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        while let Some((key, value)) = object.next_entry::<&RawValue, &RawValue>()? {
            let plain = key.get().trim_matches('"');
            if plain == self.0 || (plain.contains('\\') && text_of(key.get()) == self.0) {
                found = Some(value);
            }
        }
        Ok(found)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<Self::Value, A::Error> {
        let mut found = None;
        for _ in 0..self.0.parse::<usize>().map_or(0, |index| index.saturating_add(1)) {
            found = array.next_element()?;
            if found.is_none() {
                return Ok(None);
            }
        }
        while array.next_element::<IgnoredAny>()?.is_some() {}
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pointer_leads_through_objects_and_arrays() {
        let json = r#"{"x": 1, "\u0061": [0, {"b": 123456789012345678901234}, 2]}"#;
        assert_eq!(find(json, &["a", "1", "b"]), Some("123456789012345678901234"));
        for steps in [&["a", "3"][..], &["a", "b"], &["x", "0"], &["y"]] {
            assert_eq!(find(json, steps), None, "{steps:?}");
        }
        assert_eq!(find(&"[".repeat(100_000), &["0"]), None);
    }

    #[test]
    fn a_time_is_read_in_any_usual_form() {
        let now = SystemTime::UNIX_EPOCH + Duration::from_secs(1_700_000_060);
        for time in [
            "1700000000",
            "1700000000000",
            "1.7e18",
            "\"1700000000\"",
            "\"2023-11-14T23:13:20+01:00\"",
        ] {
            assert_eq!(age(time, now), Some(Duration::from_mins(1)), "{time}");
        }
        for time in ["1800000000", "-1", "1e300", "\"today\"", "\"NaN\"", "{}"] {
            assert_eq!(age(time, now), None, "{time}");
        }
    }
}
