//! The keys that shape event streams.

use std::num::NonZeroU32;
use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::{HumanDuration, List, Pointer, Rate, Size};

section! {
    /// Decides which of the app's WebSocket messages and server-sent events are worth sending.
    #[serde(default)]
    pub struct Events {
        /// What a WebSocket carries.
        pub format: Format,
        /// Where a JSON message has its name.
        pub name: Pointer,
        /// For each user, divided among that user's connections to this pod.
        pub rate: Option<Rate>,
        /// How many events may go at once. Default: a fifth of a second's worth.
        pub burst: Option<NonZeroU32>,
        /// Bytes a second, for each user.
        pub bytes: Option<Size>,
        /// An event that is older is dropped.
        pub max_age: HumanDuration,
        /// Where an event has its own time, from which its age then counts.
        pub timestamp: Option<Pointer>,
        /// What may wait for one connection. The oldest events are dropped first.
        pub max_queue: Size,
        /// A larger message closes the connection.
        pub max_message: Size,
        /// Names of events that overtake, ignore the rate and are never dropped.
        pub critical: List<String>,
        /// Where an event has its id. Of waiting events with one name and id, the newest is enough.
        pub latest_by: Option<Pointer>,
        pub on_drop: Option<OnDrop>,
    }

    /// Tells the client that it has missed events.
    pub struct OnDrop {
        /// The notice's name.
        pub emit: String,
        /// The least time between two notices.
        #[serde(default = "default_notice_interval")]
        pub every: HumanDuration,
    }

    /// The memory behind every shaped stream.
    #[serde(default)]
    pub struct EventStore {
        /// The most that all waiting events together may take.
        pub max_size: Size,
    }

    /// How shaped streams end in a drain.
    #[serde(default)]
    pub struct StreamDrain {
        /// They are closed one by one over this long, and at most four fifths of the timeout.
        pub spread: HumanDuration,
    }
}

choice! {
    pub enum Format {
        Json,
        /// Socket.IO, with its default parser.
        Socketio,
    }
}

fn default_notice_interval() -> HumanDuration {
    HumanDuration(Duration::from_secs(10))
}

impl Default for Events {
    fn default() -> Self {
        Self {
            format: Format::Json,
            name: Pointer("/type".to_owned()),
            rate: None,
            burst: None,
            bytes: None,
            max_age: HumanDuration(Duration::from_mins(2)),
            timestamp: None,
            max_queue: Size(1 << 20),
            max_message: Size(1 << 20),
            critical: List::default(),
            latest_by: None,
            on_drop: None,
        }
    }
}

impl Default for EventStore {
    fn default() -> Self {
        Self { max_size: Size(64 << 20) }
    }
}

impl Default for StreamDrain {
    fn default() -> Self {
        Self { spread: HumanDuration(Duration::from_secs(10)) }
    }
}
