//! Brings an upstream's 1xx responses back to the caller's connection.

use std::cell::RefCell;
use std::rc::{Rc, Weak};

use http::{HeaderMap, StatusCode};

use super::io::{ContinueState, Http1Io};
use crate::http::fields;

/// Where one request's 1xx responses go.
pub struct InterimSink {
    io: Weak<RefCell<Http1Io>>,
    request: u64,
}

impl InterimSink {
    pub(super) fn new(io: &Rc<RefCell<Http1Io>>, request: u64) -> Self {
        Self { io: Rc::downgrade(io), request }
    }

    pub fn send(&self, status: StatusCode, headers: &HeaderMap) {
        // A shared fetch can outlive the request that started it.
        let Some(io) = self.io.upgrade().filter(|io| io.borrow().requests == self.request) else {
            return;
        };
        // hyper writes this one, when the body is asked for.
        if status == StatusCode::CONTINUE {
            return io.borrow_mut().decide_upload(ContinueState::Granted);
        }
        let reason = status.canonical_reason().unwrap_or_default();
        let mut head = format!("HTTP/1.1 {} {reason}\r\n", status.as_str()).into_bytes();
        // A 1xx response has no body, and some clients would wait for the one that it states.
        let mut headers = headers.clone();
        fields::remove_where(&mut headers, fields::frames_or_routes);
        fields::write(&mut head, &headers);
        io.borrow_mut().send_interim(&head);
    }
}
