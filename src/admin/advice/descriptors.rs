//! What protobuf descriptors say of gRPC methods: which only read, and which can stand for many.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use prost::Message;
use prost_types::field_descriptor_proto::{Label, Type};
use prost_types::method_options::IdempotencyLevel;
use prost_types::{
    DescriptorProto, FieldDescriptorProto, FileDescriptorSet, MethodDescriptorProto,
};

use crate::config::BatchProtobuf;

const MAX_FILE_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Descriptors {
    /// The unary ones, by path.
    methods: BTreeMap<String, MethodDescriptorProto>,
    /// By full name, with a dot before it.
    messages: BTreeMap<String, Vec<FieldDescriptorProto>>,
}

#[derive(Debug, thiserror::Error)]
pub enum DescriptorError {
    #[error("cannot read {}: {}", .0.display(), .1)]
    Unreadable(PathBuf, std::io::Error),
    #[error(
        "{} {}\n  help: make one with `protoc --include_imports --descriptor_set_out=FILE`, or `buf build -o FILE`",
        .0.display(), .1
    )]
    Unusable(PathBuf, &'static str),
}

impl Descriptors {
    pub fn read(files: &[PathBuf]) -> Result<Self, DescriptorError> {
        let mut all = Self::default();
        for file in files {
            for unit in read_set(file)?.file {
                let package = unit.package.map(|name| name + ".").unwrap_or_default();
                for service in &unit.service {
                    let unary = service
                        .method
                        .iter()
                        .filter(|own| !own.client_streaming() && !own.server_streaming());
                    let path = |method: &str| format!("/{package}{}/{method}", service.name());
                    all.methods.extend(unary.map(|own| (path(own.name()), own.clone())));
                }
                all.add_messages(&format!(".{package}"), unit.message_type);
            }
        }
        Ok(all)
    }

    fn add_messages(&mut self, prefix: &str, messages: Vec<DescriptorProto>) {
        for message in messages {
            let name = format!("{prefix}{}", message.name());
            self.add_messages(&format!("{name}."), message.nested_type);
            self.messages.insert(name, message.field);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.methods.is_empty()
    }

    /// `IDEMPOTENT` is not enough, since a delete is that too.
    pub(super) fn only_reads(&self, path: &str) -> bool {
        let options = self.methods.get(path).and_then(|own| own.options.as_ref());
        options.is_some_and(|own| own.idempotency_level() == IdempotencyLevel::NoSideEffects)
    }

    /// The methods of the same service whose messages fit a bulk form of this lookup.
    pub(super) fn bulk_forms(&self, path: &str) -> Vec<(&str, BatchProtobuf)> {
        let service = |path: &str| path.rsplit_once('/').map(|(service, _)| service.to_owned());
        let siblings = self
            .methods
            .iter()
            .filter(|(other, _)| *other != path && service(other) == service(path));
        let lookup = self.methods.get(path);
        siblings
            .filter_map(|(other, bulk)| Some((other.as_str(), self.numbers(lookup?, bulk)?)))
            .collect()
    }

    fn numbers(
        &self,
        lookup: &MethodDescriptorProto,
        bulk: &MethodDescriptorProto,
    ) -> Option<BatchProtobuf> {
        let fields = |message: &str, is_repeated: bool| {
            let all = self.messages.get(message).into_iter().flatten();
            all.filter(move |field| (field.label() == Label::Repeated) == is_repeated)
        };
        // The names must agree too, or `ListByCategory(categories)` would pass for a bulk form.
        let is_plural = |ids: &FieldDescriptorProto, id: &FieldDescriptorProto| {
            let singular = ids.name().strip_suffix('s').unwrap_or(ids.name());
            ids.r#type() == id.r#type() && is_same_name(singular, id.name())
        };
        let scalars = fields(lookup.input_type(), false).filter(|id| id.r#type() != Type::Message);
        let pairs =
            scalars.flat_map(|id| fields(bulk.input_type(), true).map(move |ids| (id, ids)));
        let (id, ids) = only(pairs.filter(|(id, ids)| is_plural(ids, id)))?;

        let envelope = only(self.messages.get(lookup.output_type())?.iter())
            .filter(|own| own.label() != Label::Repeated);
        let (items, wrap) = only(fields(bulk.output_type(), true).filter_map(|items| {
            let wrap = envelope
                .filter(|own| own.r#type() == Type::Message && own.type_name == items.type_name);
            (wrap.is_some() || items.type_name() == lookup.output_type()).then_some((items, wrap))
        }))?;
        let in_item = |is_it: &dyn Fn(&str) -> bool| {
            only(
                fields(items.type_name(), false)
                    .filter(|own| own.r#type() == id.r#type() && is_it(own.name())),
            )
        };
        let item_id = in_item(&|name| name == id.name())
            .or_else(|| in_item(&|name| is_same_name(name, id.name())))?;

        let number = |field: &FieldDescriptorProto| field.number().unsigned_abs();
        Some(BatchProtobuf {
            id: number(id),
            ids: number(ids),
            items: number(items),
            item_id: number(item_id),
            wrap: wrap.map(number),
        })
    }
}

fn read_set(file: &Path) -> Result<FileDescriptorSet, DescriptorError> {
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|opened| opened.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
        .map_err(|error| DescriptorError::Unreadable(file.into(), error))?;
    let why = match FileDescriptorSet::decode(&bytes[..]) {
        _ if bytes.len() as u64 > MAX_FILE_BYTES => "is larger than 64 MiB",
        Err(_) => "is not a descriptor set",
        Ok(set) if set.file.iter().all(|unit| unit.service.is_empty()) => {
            "describes no gRPC service"
        }
        Ok(set) => return Ok(set),
    };
    Err(DescriptorError::Unusable(file.into(), why))
}

/// `id` and `product_id` may be one thing, but `product_id` and `seller_id` are not.
fn is_same_name(one: &str, other: &str) -> bool {
    let extends = |long: &str, short: &str| {
        long.strip_suffix(short).is_some_and(|start| start.ends_with('_'))
    };
    one == other || extends(one, other) || extends(other, one)
}

fn only<T>(mut items: impl Iterator<Item = T>) -> Option<T> {
    items.next().filter(|_| items.next().is_none())
}
