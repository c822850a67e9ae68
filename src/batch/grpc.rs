//! The messages of gRPC lookups and of their `BatchGet`, by field numbers alone.
//!
//! An id is kept as text, like any other: its field, numbered 1, in base64.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use prost::encoding::WireType;

use super::items::Items;
use super::plan::MAX_VALUE_BYTES;
use crate::config::BatchProtobuf;
use crate::http::grpc;
use crate::http::protobuf::ProtobufField;

/// `None` if the lookup says more than its id, which a bulk call could not repeat.
pub fn id_of(numbers: BatchProtobuf, lookup: &[u8]) -> Option<String> {
    let [id] = ProtobufField::all(lookup)?[..] else { return None };
    (id.number == numbers.id && id.value.len() <= MAX_VALUE_BYTES).then(|| as_text(id))
}

/// The ids are not packed, which every parser must accept.
pub fn bulk_body(numbers: BatchProtobuf, ids: &[String]) -> Option<Vec<u8>> {
    let mut message = Vec::new();
    for id in ids {
        let id = BASE64_STANDARD.decode(id).ok()?;
        ProtobufField { number: numbers.ids, ..*ProtobufField::all(&id)?.first()? }
            .write(&mut message);
    }
    grpc::frame(&message)
}

pub fn items(numbers: BatchProtobuf, answer: &Bytes, asked: &[String]) -> Option<Items> {
    let id_in = |item| {
        let mut fields = ProtobufField::all(item)?;
        fields.retain(|field| field.number == numbers.item_id);
        let [id] = fields[..] else { return None };
        Some(as_text(id))
    };
    let mut fields = ProtobufField::all(answer)?;
    fields.retain(|field| field.number == numbers.items);
    let are_messages = fields.iter().all(|field| field.kind == WireType::LengthDelimited);
    let named = fields.into_iter().map(|item| (id_in(item.value), answer.slice_ref(item.value)));
    are_messages.then(|| Items::of(named, asked))
}

pub fn single_body(numbers: BatchProtobuf, item: &[u8]) -> Option<Vec<u8>> {
    let Some(number) = numbers.wrap else { return grpc::frame(item) };
    let mut message = Vec::new();
    ProtobufField { number, kind: WireType::LengthDelimited, value: item }.write(&mut message);
    grpc::frame(&message)
}

fn as_text(id: ProtobufField<'_>) -> String {
    let mut field = Vec::new();
    ProtobufField { number: 1, ..id }.write(&mut field);
    BASE64_STANDARD.encode(field)
}
