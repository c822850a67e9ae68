//! What waits for one connection: a lane that is never dropped, and one for ordinary events.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;
use tokio::time::Instant;

/// What a waiting event takes besides its own bytes.
const OVERHEAD: usize = 192;

#[derive(Default)]
pub struct Lanes {
    urgent: VecDeque<Box<[u8]>>,
    ordinary: BTreeMap<u64, QueuedEvent>,
    latest: HashMap<u64, u64>,
    arrivals: u64,
    bytes: usize,
}

pub struct QueuedEvent {
    pub bytes: Box<[u8]>,
    pub expires: Instant,
    pub subject: Option<u64>,
    /// `None` for what only moves an SSE client's position, which is free and no loss.
    pub channel: Option<u8>,
}

impl Lanes {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn urgent_count(&self) -> usize {
        self.urgent.len()
    }

    pub fn push_urgent(&mut self, bytes: Box<[u8]>) {
        self.bytes += bytes.len() + OVERHEAD;
        self.urgent.push_back(bytes);
    }

    pub fn pop_urgent(&mut self) -> Option<Box<[u8]>> {
        let bytes = self.urgent.pop_front()?;
        self.bytes -= bytes.len() + OVERHEAD;
        self.free_if_empty();
        Some(bytes)
    }

    /// Returns whether the event replaced an older one.
    pub fn push(&mut self, event: QueuedEvent) -> bool {
        self.arrivals += 1;
        let older = event.subject.and_then(|subject| self.latest.insert(subject, self.arrivals));
        let older = older.and_then(|arrival| self.ordinary.remove(&arrival));
        self.bytes -= older.as_ref().map_or(0, |older| older.bytes.len() + OVERHEAD);
        self.bytes += event.bytes.len() + OVERHEAD;
        self.ordinary.insert(self.arrivals, event);
        older.is_some()
    }

    pub fn oldest(&self) -> Option<&QueuedEvent> {
        self.ordinary.values().next()
    }

    pub fn pop(&mut self) -> Option<QueuedEvent> {
        let (_, event) = self.ordinary.pop_first()?;
        self.bytes -= event.bytes.len() + OVERHEAD;
        if let Some(subject) = event.subject {
            self.latest.remove(&subject);
        }
        self.free_if_empty();
        Some(event)
    }

    /// An idle connection must not keep the room that a flood once needed.
    fn free_if_empty(&mut self) {
        if self.bytes == 0 {
            *self = Self::default();
        }
    }
}
