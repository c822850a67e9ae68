//! Finds each id's item in a bulk answer. Items are never parsed into values, so they stay exact.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;

use bytes::Bytes;
use serde::de::{Deserialize, Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::config::Pointer;

#[derive(Debug, PartialEq, Eq)]
pub struct Items {
    /// `None` for an id that has two different items.
    by_id: HashMap<String, Option<Bytes>>,
    /// Whether it has an item that was not asked for, or has no id. That may be one that was
    /// asked for, spelled the server's way.
    has_unasked: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Item<'a> {
    Found(&'a Bytes),
    Absent,
    Doubtful,
}

impl Items {
    /// `None` when the answer does not have the shape that the config describes.
    pub fn read(
        body: &Bytes,
        items_at: &Pointer,
        id_at: &Pointer,
        asked: &[String],
    ) -> Option<Self> {
        let list = follow(serde_json::from_slice(body).ok()?, items_at)?;
        let named: Vec<(Option<String>, &RawValue)> = if list.get().starts_with('{') {
            members(list)?.into_iter().map(|(id, item)| (Some(id), item)).collect()
        } else {
            let items = elements(list)?.into_iter();
            items.map(|item| (follow(item, id_at).and_then(id_text), item)).collect()
        };
        let found = named.into_iter().filter(|(_, item)| item.get() != "null");
        Some(Self::of(found.map(|(id, item)| (id, body.slice_ref(item.get().as_bytes()))), asked))
    }

    pub fn of(named: impl Iterator<Item = (Option<String>, Bytes)>, asked: &[String]) -> Self {
        let mut by_id: HashMap<_, _> = HashMap::with_capacity(asked.len());
        let mut has_unasked = false;
        for (id, item) in named {
            match id.filter(|id| asked.contains(id)).map(|id| by_id.entry(id)) {
                None => has_unasked = true,
                Some(Entry::Vacant(free)) => _ = free.insert(Some(item)),
                Some(Entry::Occupied(mut taken)) => {
                    _ = taken.get_mut().take_if(|first| *first != item);
                }
            }
        }
        Self { by_id, has_unasked }
    }

    pub fn get(&self, id: &str) -> Item<'_> {
        match self.by_id.get(id) {
            Some(Some(item)) => Item::Found(item),
            None if !self.has_unasked => Item::Absent,
            Some(None) | None => Item::Doubtful,
        }
    }
}

fn follow<'a>(value: &'a RawValue, pointer: &Pointer) -> Option<&'a RawValue> {
    pointer.steps().try_fold(value, |value, step| {
        if value.get().starts_with('[') {
            return elements(value)?.get(step.parse::<usize>().ok()?).copied();
        }
        let mut named = members(value)?.into_iter().filter(|(name, _)| *name == step);
        named.next().filter(|_| named.next().is_none()).map(|(_, member)| member)
    })
}

/// A string's text, or a number as it is written.
fn id_text(id: &RawValue) -> Option<String> {
    match id.get().as_bytes().first()? {
        b'"' => serde_json::from_str(id.get()).ok(),
        b'-' | b'0'..=b'9' => Some(id.get().to_owned()),
        _ => None,
    }
}

fn elements(array: &RawValue) -> Option<Vec<&RawValue>> {
    serde_json::from_str(array.get()).ok()
}

/// An object's members, with any repeated names, which a map would hide.
fn members(object: &RawValue) -> Option<Vec<(String, &RawValue)>> {
    struct ObjectMembers<'a>(Vec<(String, &'a RawValue)>);

    impl<'de> Deserialize<'de> for ObjectMembers<'de> {
        fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
            reader.deserialize_map(Self(Vec::new()))
        }
    }

    impl<'de> Visitor<'de> for ObjectMembers<'de> {
        type Value = Self;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("an object")
        }

        fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
            while let Some(member) = map.next_entry()? {
                self.0.push(member);
            }
            Ok(self)
        }
    }

    serde_json::from_str::<ObjectMembers<'_>>(object.get()).ok().map(|members| members.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the ids 1 and 2 get.
    fn found(json: &str, items_at: &str) -> Option<[String; 2]> {
        let asked = ["1".to_owned(), "2".to_owned()];
        let body = Bytes::from(json.to_owned());
        let items =
            Items::read(&body, &items_at.parse().unwrap(), &"/id".parse().unwrap(), &asked)?;
        Some(asked.map(|id| match items.get(&id) {
            Item::Found(item) => String::from_utf8(item.to_vec()).unwrap(),
            other => format!("{other:?}"),
        }))
    }

    #[test]
    fn items_are_matched_by_id_and_copied_byte_for_byte() {
        let json = r#" {"a/b": [ {"id":"\u0032"}, null, { "id": 1, "sum": 0.10, "n": 18446744073709551617 } ]}"#;
        let exact = r#"{ "id": 1, "sum": 0.10, "n": 18446744073709551617 }"#;
        assert_eq!(found(json, "/a~1b").unwrap(), [exact, r#"{"id":"\u0032"}"#]);
    }

    #[test]
    fn items_may_be_an_object_by_id() {
        assert_eq!(found(r#"{"2": null, "1": [7]}"#, "").unwrap(), ["[7]", "Absent"]);
    }

    #[test]
    fn an_id_with_two_items_is_doubtful_and_so_is_an_absence_beside_a_stranger() {
        assert_eq!(
            found(r#"[{"id":1,"a":1},{"id":1,"a":2}]"#, "").unwrap(),
            ["Doubtful", "Absent"]
        );
        assert_eq!(found(r#"[{"id":1},{"id":"02"}]"#, "").unwrap(), [r#"{"id":1}"#, "Doubtful"]);
    }

    #[test]
    fn any_other_shape_is_unreadable() {
        for json in ["", "[]", r#"{"data": 1}"#, r#"{"data": [], "data": []}"#, r#"{"data": []} x"#]
        {
            assert_eq!(found(json, "/data"), None, "{json}");
        }
    }

    #[test]
    fn deep_nesting_does_not_overflow_the_stack() {
        let deep = format!(r#"{{"id":1,"a":{}{}}}"#, "[".repeat(200_000), "]".repeat(200_000));
        assert_eq!(found(&format!("[{deep}]"), "").unwrap()[0], deep);
    }
}
