//! Rules for a route's `events`.

use super::{Checked, KeyPath, broken};
use crate::config::{EventStore, Events, Format, OnDrop};

const SOCKETIO_OWN_EVENTS: [&str; 6] =
    ["connect", "connect_error", "disconnect", "disconnecting", "newListener", "removeListener"];

pub fn check(here: &KeyPath, events: &Events, store: &EventStore) -> Checked {
    let zeros = [
        ("bytes", events.bytes.is_some_and(|bytes| bytes.0 == 0)),
        ("max_age", events.max_age.0.is_zero()),
        ("max_message", events.max_message.0 == 0),
    ];
    if let Some((key, _)) = zeros.into_iter().find(|(_, is_zero)| *is_zero) {
        return broken(keys![here; key], "no event could be sent", "give more than zero");
    }
    for (key, size) in [("max_queue", events.max_queue), ("max_message", events.max_message)] {
        if size > store.max_size {
            let cause = format!("`{key}` is more than the {} of all queues", store.max_size);
            return broken(keys![here; key], cause, "raise the top-level `events.max_size`");
        }
    }
    if events.burst.is_some() && events.rate.is_none() {
        return broken(keys![here; "burst"], "`burst` would do nothing here", "add `rate`");
    }
    let Some(OnDrop { emit, every }) = &events.on_drop else { return Ok(()) };
    let is_reserved =
        events.format == Format::Socketio && SOCKETIO_OWN_EVENTS.contains(&emit.as_str());
    if emit.is_empty() || emit.contains(char::is_control) || is_reserved {
        return broken(
            keys![here; "on_drop", "emit"],
            "an event cannot have this name",
            "write it like `resync`",
        );
    }
    if every.0.is_zero() {
        return broken(
            keys![here; "on_drop", "every"],
            "the notices would be a flood too",
            "try `1s`",
        );
    }
    Ok(())
}
