//! Reads JSON objects in a row, as `jq` prints them.

use std::collections::HashMap;

use serde_json::value::RawValue;
use serde_json::{Deserializer, Value as Json};

/// `None` if the text is anything else, such as YAML in flow style.
pub fn read(text: &str) -> Option<Vec<Json>> {
    if !text.trim_start().starts_with('{') {
        return None;
    }
    let object = |source: &RawValue| {
        let mut object = serde_json::from_str(source.get()).ok()?;
        reread_floats(&mut object, source).map(|()| object)
    };
    Deserializer::from_str(text).into_iter().map(|source| object(source.ok()?)).collect()
}

/// serde_json's own reading of a float may be wrong in the last digit.
fn reread_floats(value: &mut Json, source: &RawValue) -> Option<()> {
    match value {
        Json::Number(number) if number.is_f64() => {
            *value = super::scalar::float_value(source.get().parse().ok()?)?;
        }
        Json::Array(items) => {
            let sources: Vec<&RawValue> = serde_json::from_str(source.get()).ok()?;
            for (item, source) in items.iter_mut().zip(sources) {
                reread_floats(item, source)?;
            }
        }
        Json::Object(pairs) => {
            let sources: HashMap<String, &RawValue> = serde_json::from_str(source.get()).ok()?;
            for (key, item) in pairs {
                reread_floats(item, sources.get(key)?)?;
            }
        }
        _ => {}
    }
    Some(())
}
