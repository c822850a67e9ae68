//! What must hold of any context header, and of any trace headers.

use super::message::ContextOrigin;
use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName};
use tokio::time::Instant;

use super::fact::{Fact, wall_time};
use super::header::Codec;
use super::seal::Keyring;
use super::state::ScopeState;
use super::{deadline, trace};
use crate::config::{self, KeySource, List, Secret, Size};
use crate::http::ReturnedReads;
use crate::http::fields::{self, NEARSIDE_CONTEXT, NEARSIDE_DEADLINE};
use crate::http::properties::as_headers;
use crate::http::trace::{TRACEPARENT, TRACESTATE, extract, inject};

const KEY: &[u8] = &[7; 32];
const STRANGERS_KEY: &[u8] = &[8; 32];
const MAX_HEADER: usize = 1024;

/// From a stranger nothing opens. From a sidecar, a fact is an answer that frames itself rightly.
pub fn context_header(input: &[u8]) {
    let codec = Codec::new(&config::Context {
        keys: List(vec![KeySource { file: None, env: None, secret: Secret::new(KEY) }]),
        headers: List::default(),
        deadline: None,
        max_header: Size(MAX_HEADER as u64),
    });
    let mut state = ScopeState::default();
    let stranger = Keyring::new([STRANGERS_KEY].into_iter()).seal(input).unwrap_or_default();
    for forged in [input, &stranger] {
        assert!(!codec.read_into(&mut state, &as_headers(forged, &[NEARSIDE_CONTEXT])).has_marks);
        assert_eq!(state.current(wall_time()).count(), 0);
    }

    let sealed = Keyring::new([KEY].into_iter()).seal(input).unwrap_or_default();
    codec.read_into(&mut state, &as_headers(&sealed, &[NEARSIDE_CONTEXT]));
    assert!(codec.write(&state).is_some_and(|header| header.len() <= MAX_HEADER));

    // A read set that is passed on reads as the same services, or as wider ones.
    let now = Instant::now();
    if let Some(returned) = ReturnedReads::decode(input.get(1..).unwrap_or_default(), now) {
        let (mut bytes, services) = (Vec::new(), returned.below.reads.len());
        assert!(returned.encode(now, &mut bytes).is_some());
        assert!(
            ReturnedReads::decode(&bytes, now).is_some_and(|own| own.below.reads.len() == services)
        );
    }

    let Some(fact) = Fact::decode(Bytes::copy_from_slice(input.get(1..).unwrap_or_default()))
    else {
        return;
    };
    let (headers, length) = (fact.answer.headers(), fact.answer.body.len().to_string());
    assert!(
        headers.contains_key(CONTENT_LENGTH)
            && headers.get_all(CONTENT_LENGTH).iter().all(|own| *own == length)
    );
    let encoded = |fact: &Fact| {
        let mut bytes = Vec::new();
        fact.encode(&mut bytes).map(|()| Bytes::from(bytes))
    };
    let once = encoded(&fact);
    assert!(
        once.is_some()
            && once == once.clone().and_then(Fact::decode).and_then(|again| encoded(&again))
    );
}

/// The app gets a valid trace with its own token and no other, and the token never leaves the pod.
pub fn trace_headers(input: &[u8]) {
    let names =
        [TRACEPARENT, TRACESTATE, NEARSIDE_DEADLINE, HeaderName::from_static("grpc-timeout")];
    let mut headers = as_headers(input, &names);
    let now = Instant::now();
    assert!(deadline::stated(&headers, now).is_none_or(|deadline| deadline >= now));
    let parent = extract(&headers);
    if let Some(parent) = &parent {
        let mut written = HeaderMap::new();
        inject(parent, &mut written);
        assert_eq!(
            written[TRACEPARENT].as_bytes()[2..],
            headers[TRACEPARENT].as_bytes().trim_ascii()[2..55]
        );
    }

    trace::enter(&mut headers, Some(7));
    assert!(extract(&headers).is_some_and(|own| parent.is_none_or(|parent| parent == own)));
    assert!(
        headers[TRACESTATE].len() <= 512 && fields::members(&headers, &TRACESTATE).count() <= 32
    );
    assert_eq!([(); 2].map(|()| trace::leave(&mut headers)), [Some(7), None]);
}

/// What is read from a message's origin is written back the same.
pub fn context_origin(input: &[u8]) {
    let Some(origin) = ContextOrigin::decode(input.to_vec().into(), b"") else { return };
    let mut written = Vec::new();
    if ContextOrigin::encode(origin.shown, &origin.carried, &mut written).is_some() {
        // A header's name is read in lower case.
        assert!(written.eq_ignore_ascii_case(input));
    }
}
