//! What must hold of any GraphQL document, and of any gRPC message.

use bytes::Bytes;
use http::HeaderName;
use http::header::CONTENT_TYPE;

use crate::http::grpc::{Code, GrpcMessage};
use crate::http::properties::as_headers;
use crate::http::{Body, Fingerprint, Response, folded, graphql};

/// No text beside a mutation makes it a query.
pub fn graphql_document(input: &[u8]) {
    graphql::is_success(input);
    let text = String::from_utf8_lossy(input);
    let with_mutation = format!("mutation Write {{ write }}\n{text}");
    for selected in [None, Some("Write")] {
        assert!(graphql::selected_query(&with_mutation, selected).is_none());
    }
    if let Some(name) = graphql::selected_query(&text, Some("Read")) {
        assert_eq!(name.0.as_deref(), Some("Read"));
    }
}

/// Any bytes make one message, which has a fingerprint, and unfolding restores the head.
pub fn grpc_message(input: &[u8]) {
    let length = u32::try_from(input.len()).unwrap_or(u32::MAX).to_be_bytes();
    let body = Bytes::from([&[0], &length[..], input].concat());
    assert_eq!(GrpcMessage::only(&body).map(|message| message.bytes), Some(input));
    assert!(GrpcMessage::first(&body[..body.len() - 1]).is_none());

    let mut response = Response::new(Body::Empty);
    let head = as_headers(b"application/grpc", &[CONTENT_TYPE]);
    response.headers_mut().clone_from(&head);
    let trailers = as_headers(&[b"a\n", input].concat(), &[HeaderName::from_static("detail")]);
    folded::fold(&mut response, Code::NotFound, Some((&body, &trailers)));
    Fingerprint::take(&mut response, usize::MAX, |taken| assert!(taken.is_some()));
    folded::unfold(&mut response);
    assert_eq!((response.status().as_u16(), response.headers()), (200, &head));
}
