//! What must hold of any bulk answer.

use bytes::Bytes;
use serde_json::Value;

use super::items::{Item, Items};
use crate::config::Pointer;

/// An id gets only an item that has that id, and is absent only if none has, as `serde_json` reads it.
pub fn bulk_answer(input: &[u8]) {
    let asked = ["1", "2", "a"].map(str::to_owned);
    let id_at = "/id".parse().unwrap_or_default();
    for list_at in ["", "/data"] {
        let items_at: Pointer = list_at.parse().unwrap_or_default();
        let items = Items::read(&Bytes::copy_from_slice(input), &items_at, &id_at, &asked);
        let Some((items, whole)) = items.zip(serde_json::from_slice::<Value>(input).ok()) else {
            continue;
        };
        for id in &asked {
            let is_named = |item: &&Value| match &item["id"] {
                Value::Number(own) => own.to_string() == *id,
                own => own == id,
            };
            let expected = match whole.pointer(list_at) {
                Some(Value::Array(list)) => list.iter().find(is_named),
                list => list.and_then(|list| list.get(id)),
            };
            match (items.get(id), expected.filter(|item| !item.is_null())) {
                (Item::Absent, expected) => assert_eq!(expected, None),
                (Item::Found(item), Some(expected)) => {
                    assert_eq!(serde_json::from_slice::<Value>(item).ok().as_ref(), Some(expected));
                }
                // A later `null` under the same name hides the item from `serde_json`.
                (Item::Found(_), None) => {
                    assert!(whole.pointer(list_at).and_then(|list| list.get(id)).is_some());
                }
                (Item::Doubtful, _) => {}
            }
        }
    }
}
