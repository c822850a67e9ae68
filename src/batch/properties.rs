//! What must hold of any bulk answer.

use super::grpc;
use crate::config::BatchProtobuf;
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
            let own: Vec<_> = match whole.pointer(list_at) {
                Some(Value::Array(list)) => list.iter().filter(is_named).collect(),
                list => list.and_then(|list| list.get(id)).into_iter().collect(),
            };
            match items.get(id) {
                Item::Absent => assert!(own.iter().all(|item| item.is_null())),
                // A later `null` under the same name hides the item from `serde_json`.
                Item::Found(item) => assert!(own.iter().any(|own| {
                    own.is_null()
                        || serde_json::from_slice(item).is_ok_and(|item: Value| item == **own)
                })),
                Item::Doubtful => {}
            }
        }
    }
}

/// A lookup's id comes back from a bulk request as it was, and gets only an item that has it.
pub fn grpc_batch(input: &[u8]) {
    let numbers = BatchProtobuf { id: 1, ids: 1, items: 1, item_id: 1, wrap: None };
    if let Some(id) = grpc::id_of(numbers, input) {
        let bulk = grpc::bulk_body(numbers, std::slice::from_ref(&id)).unwrap_or_default();
        assert_eq!(grpc::id_of(numbers, &bulk[5..]), Some(id));
    }
    let lookup = b"\x0a\x01a";
    let asked = [grpc::id_of(numbers, lookup).unwrap_or_default()];
    if let Some(items) = grpc::items(numbers, &Bytes::copy_from_slice(input), &asked)
        && let Item::Found(item) = items.get(&asked[0])
    {
        assert!(prost::Message::decode(&item[..]).ok().is_none_or(|id: String| id == "a"));
    }
}
