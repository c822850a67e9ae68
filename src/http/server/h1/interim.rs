//! Brings an upstream's 1xx responses back to the caller's connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Waker;

use bytes::BytesMut;
use http::{HeaderMap, StatusCode};
use parking_lot::Mutex;

use super::io::{ContinueState, Http1Io};
use crate::http::fields;

const MAX_PER_REQUEST: usize = 16;

pub struct Interims {
    connection: Waker,
    has_waiting: AtomicBool,
    waiting: Mutex<Vec<Interim>>,
}

struct Interim {
    request: u64,
    /// Absent for `100 Continue`, which hyper writes when the body is asked for.
    head: Option<BytesMut>,
}

/// Where one request's 1xx responses go.
#[derive(Clone)]
pub struct InterimSink {
    interims: Arc<Interims>,
    request: u64,
}

impl InterimSink {
    pub fn send(&self, status: StatusCode, headers: &HeaderMap) {
        let head = (status != StatusCode::CONTINUE).then(|| {
            let reason = status.canonical_reason().unwrap_or_default();
            let mut head = BytesMut::from(&*format!("HTTP/1.1 {} {reason}\r\n", status.as_str()));
            // A 1xx response has no body, and some clients would wait for the one that it states.
            let mut headers = headers.clone();
            fields::remove_where(&mut headers, fields::frames_or_routes);
            fields::write(&mut head, &headers);
            head
        });
        let mut waiting = self.interims.waiting.lock();
        if waiting.len() < MAX_PER_REQUEST {
            waiting.push(Interim { request: self.request, head });
        }
        self.interims.has_waiting.store(true, Ordering::Release);
        self.interims.connection.wake_by_ref();
    }
}

impl Interims {
    pub fn new(connection: Waker) -> Arc<Self> {
        Arc::new(Self {
            connection,
            has_waiting: AtomicBool::new(false),
            waiting: Mutex::default(),
        })
    }

    pub fn sink(self: &Arc<Self>, request: u64) -> InterimSink {
        InterimSink { interims: Arc::clone(self), request }
    }

    pub fn deliver(&self, io: &mut Http1Io) {
        if !self.has_waiting.load(Ordering::Acquire) {
            return;
        }
        let mut waiting = self.waiting.lock();
        self.has_waiting.store(false, Ordering::Release);
        for interim in waiting.drain(..) {
            match interim.head {
                // A shared fetch can outlive the request that started it.
                _ if interim.request != io.requests => {}
                Some(head) => io.send_interim(&head),
                None => io.decide_upload(ContinueState::Granted),
            }
        }
    }
}
