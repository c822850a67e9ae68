//! What the sidecar reads of gRPC: its status codes, and how it frames a message.

use std::borrow::Cow;

use h2::Reason;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderName, StatusCode};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::time::Instant;

use super::{BodyEnd, BodyError, Request, Response, coding, h2_cause, timeouts};

pub const ENCODING: HeaderName = HeaderName::from_static("grpc-encoding");
pub const ACCEPT_ENCODING: HeaderName = HeaderName::from_static("grpc-accept-encoding");
const STATUS: HeaderName = HeaderName::from_static("grpc-status");
const MESSAGE: HeaderName = HeaderName::from_static("grpc-message");
/// What is percent-encoded in a status's message, besides all that is not ASCII.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%');

macro_rules! codes {
    ($($variant:ident = $name:literal;)*) => {
        /// A gRPC status code. Its number is its place in the list.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Code { $($variant),* }

        impl Code {
            pub const ALL: [Self; 17] = [$(Self::$variant),*];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name),* }
            }
        }
    };
}

codes! {
    Ok = "OK";
    Cancelled = "CANCELLED";
    Unknown = "UNKNOWN";
    InvalidArgument = "INVALID_ARGUMENT";
    DeadlineExceeded = "DEADLINE_EXCEEDED";
    NotFound = "NOT_FOUND";
    AlreadyExists = "ALREADY_EXISTS";
    PermissionDenied = "PERMISSION_DENIED";
    ResourceExhausted = "RESOURCE_EXHAUSTED";
    FailedPrecondition = "FAILED_PRECONDITION";
    Aborted = "ABORTED";
    OutOfRange = "OUT_OF_RANGE";
    Unimplemented = "UNIMPLEMENTED";
    Internal = "INTERNAL";
    Unavailable = "UNAVAILABLE";
    DataLoss = "DATA_LOSS";
    Unauthenticated = "UNAUTHENTICATED";
}

impl Code {
    /// The status that headers or trailers state. Clients read a bad one as `UNKNOWN`.
    pub fn stated_in(fields: &HeaderMap) -> Option<Self> {
        let text = super::fields::find(fields, &STATUS)?.to_str().ok();
        let number = text.and_then(|text| text.parse::<usize>().ok());
        Some(number.and_then(|number| Self::ALL.get(number)).copied().unwrap_or(Self::Unknown))
    }

    /// What a client makes of a response's head. `None` if the status is still to come.
    pub fn of_head(response: &Response) -> Option<Self> {
        Self::stated_in(response.headers()).or_else(|| match response.status() {
            StatusCode::OK => response.body().is_empty().then_some(Self::Unknown),
            other => Some(Self::of_http_status(other)),
        })
    }

    /// What a client makes of the end of a response's body.
    pub fn of_end(end: &BodyEnd<'_>) -> Self {
        match end {
            BodyEnd::Complete(trailers) => Self::stated_in(trailers).unwrap_or(Self::Unknown),
            BodyEnd::Failed(error) => reset_code(error).map_or(Self::Unavailable, Self::of_reset),
            BodyEnd::Dropped => Self::Cancelled,
        }
    }

    /// As `of_end`. A client enforces its deadline by hanging up, which is then no mere cancellation.
    pub fn of_end_by(end: &BodyEnd<'_>, due: Option<Instant>) -> Self {
        match Self::of_end(end) {
            Self::Cancelled if due.is_some_and(|due| due <= Instant::now()) => {
                Self::DeadlineExceeded
            }
            code => code,
        }
    }

    /// As gRPC's protocol over HTTP/2 maps the code of an `RST_STREAM`.
    pub fn of_reset(reason: Reason) -> Self {
        match reason {
            Reason::REFUSED_STREAM => Self::Unavailable,
            Reason::CANCEL => Self::Cancelled,
            Reason::ENHANCE_YOUR_CALM => Self::ResourceExhausted,
            Reason::INADEQUATE_SECURITY => Self::PermissionDenied,
            _ => Self::Internal,
        }
    }

    /// As gRPC's clients map an answer that has no gRPC status.
    pub fn of_http_status(status: StatusCode) -> Self {
        match status.as_u16() {
            400 => Self::Internal,
            401 => Self::Unauthenticated,
            403 => Self::PermissionDenied,
            404 => Self::Unimplemented,
            429 | 502..=504 => Self::Unavailable,
            _ => Self::Unknown,
        }
    }
}

/// The first message of a body.
pub struct GrpcMessage<'a> {
    pub is_compressed: bool,
    pub bytes: &'a [u8],
    /// What follows it.
    pub rest: &'a [u8],
}

impl<'a> GrpcMessage<'a> {
    /// `None` if it is not all there, or is broken.
    pub fn first(body: &'a [u8]) -> Option<Self> {
        let (&[flag @ (0 | 1), length @ ..], body) = body.split_first_chunk::<5>()? else {
            return None;
        };
        let (bytes, rest) = body.split_at_checked(u32::from_be_bytes(length).try_into().ok()?)?;
        Some(Self { is_compressed: flag == 1, bytes, rest })
    }

    /// `None` unless the body is exactly one message.
    pub fn only(body: &'a [u8]) -> Option<Self> {
        Self::first(body).filter(|message| message.rest.is_empty())
    }

    /// A body's only message, decompressed as `headers` say.
    pub fn decoded(body: &'a [u8], headers: &HeaderMap) -> Option<Cow<'a, [u8]>> {
        let message = Self::only(body)?;
        if !message.is_compressed {
            return Some(message.bytes.into());
        }
        coding::decode(headers.get(ENCODING)?.as_bytes(), message.bytes).map(Cow::Owned)
    }
}

/// gRPC-Web and Connect's streams put their errors in the body of a 200, like an answer.
pub fn is_enveloped(request: &HeaderMap) -> bool {
    let kind = request.get(CONTENT_TYPE).map(|kind| kind.as_bytes().to_ascii_lowercase());
    kind.is_some_and(|kind| {
        kind.starts_with(b"application/grpc") || kind.starts_with(b"application/connect+")
    })
}

/// A body of one uncompressed message.
pub fn frame(message: &[u8]) -> Option<Vec<u8>> {
    Some([&[0], &u32::try_from(message.len()).ok()?.to_be_bytes()[..], message].concat())
}

/// From when a hang-up means that the deadline has passed. It is a tenth early, since the client
/// started its clock first, and rounds its timeout up. A `stream` route's calls may last that long.
pub fn due(request: &Request) -> Option<Instant> {
    let has_deadline = request.is_grpc() && !request.route().is_stream;
    let left = has_deadline.then(|| timeouts::time_left(request.headers()))??;
    Some(request.now() + left.mul_f64(0.9))
}

pub fn set_status(fields: &mut HeaderMap, code: Code, message: &str) {
    fields.insert(STATUS, (code as u16).into());
    let message = utf8_percent_encode(message, ESCAPED).to_string().try_into().ok();
    fields.extend(message.map(|text| (MESSAGE, text)));
}

/// `None` if the stream was not reset, but lost with its connection.
pub fn reset_code(error: &BodyError) -> Option<Reason> {
    h2_cause(&**error)?.reason()
}
