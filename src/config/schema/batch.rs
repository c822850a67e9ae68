//! The keys of a route's `batch`.

use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Route;
use crate::config::{BulkRequest, HumanDuration, Pointer};

section! {
    /// Turns lookups made at the same time into one bulk call.
    pub struct Batch {
        /// The bulk call. `{ids}` stands for the ids, and `{name}` for another part of `match`.
        pub request: BulkRequest,
        /// The JSON body of a POST, in which "{ids}" stands for the list of ids.
        pub body: Option<serde_json::Value>,
        /// For gRPC, in place of `body`, `id` and `response`.
        pub protobuf: Option<BatchProtobuf>,
        #[serde(default)]
        pub id: BatchId,
        #[serde(default)]
        pub response: BulkResponse,
        /// What a lookup gets when the bulk answer lacks its id.
        #[serde(default)]
        pub missing: Missing,
        /// The most ids in one bulk call.
        #[serde(default = "default_max_size")]
        pub max_size: NonZeroU32,
        /// How long a batch waits for one more lookup.
        #[serde(default = "default_window")]
        pub window: HumanDuration,
        /// How long it waits in all, while lookups keep coming. Default: ten windows.
        pub max_wait: Option<HumanDuration>,
    }

    /// The field numbers of a gRPC lookup, and of the BatchGet that stands for several.
    #[derive(Copy)]
    pub struct BatchProtobuf {
        /// The id, in the lookup's request.
        pub id: u32,
        /// The repeated ids, in the bulk request.
        pub ids: u32,
        /// The repeated items, in the bulk response.
        pub items: u32,
        /// The id, in an item.
        pub item_id: u32,
        /// The item, in the lookup's response. Default: the response is the item.
        pub wrap: Option<u32>,
    }

    /// How the id is found and written.
    #[serde(default)]
    pub struct BatchId {
        /// The part of `match` that is the id. Default: its only one.
        pub from: Option<String>,
        #[serde(rename = "type")]
        pub kind: IdType,
        /// What goes between ids in a URL.
        pub separator: String,
    }

    /// How the bulk answer is taken apart.
    #[serde(default)]
    pub struct BulkResponse {
        /// Where the items are: a list, or an object by id. Default: the whole answer.
        pub items: Pointer,
        /// Where an item in a list has its id.
        pub id: Pointer,
        /// The JSON around a single answer, in which "{item}" stands for the item.
        pub wrap: Option<serde_json::Value>,
    }
}

choice! {
    pub enum IdType {
        String,
        Integer,
    }

    #[derive(Default)]
    pub enum Missing {
        /// It makes its own call.
        #[default]
        Single,
        /// It gets 404, or gRPC's NOT_FOUND.
        NotFound,
    }
}

fn default_max_size() -> NonZeroU32 {
    NonZeroU32::MIN.saturating_add(99)
}

fn default_window() -> HumanDuration {
    HumanDuration(Duration::from_millis(2))
}

impl Default for BatchId {
    fn default() -> Self {
        Self { from: None, kind: IdType::String, separator: ",".to_owned() }
    }
}

impl Default for BulkResponse {
    fn default() -> Self {
        Self { items: Pointer::default(), id: Pointer("/id".to_owned()), wrap: None }
    }
}

impl Batch {
    pub fn max_wait(&self) -> Duration {
        self.max_wait.map_or(10 * self.window.0, |max_wait| max_wait.0)
    }

    pub fn id_parameter<'a>(&'a self, route: &'a Route) -> Option<&'a str> {
        let mut all = route.patterns.first()?.parameters();
        self.id.from.as_deref().or_else(|| all.next().filter(|_| all.next().is_none()))
    }
}
