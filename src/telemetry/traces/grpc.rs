//! What OpenTelemetry's semantic conventions for RPC say about a gRPC call.

use http::StatusCode;
use tonic::Code;

use crate::http::Dialect;
use crate::telemetry::Direction;
use crate::telemetry::record::Record;

const MAX_METHOD_BYTES: usize = 256;

/// By number.
const CODE_NAMES: [&str; 17] = [
    "OK",
    "CANCELLED",
    "UNKNOWN",
    "INVALID_ARGUMENT",
    "DEADLINE_EXCEEDED",
    "NOT_FOUND",
    "ALREADY_EXISTS",
    "PERMISSION_DENIED",
    "RESOURCE_EXHAUSTED",
    "FAILED_PRECONDITION",
    "ABORTED",
    "OUT_OF_RANGE",
    "UNIMPLEMENTED",
    "INTERNAL",
    "UNAVAILABLE",
    "DATA_LOSS",
    "UNAUTHENTICATED",
];

/// The method as the caller wrote it, such as `shop.Catalog/GetProduct`.
pub fn original_method(record: &Record) -> &str {
    record.path.strip_prefix('/').unwrap_or(&record.path)
}

/// The method, if there is reason to believe that it exists. Otherwise a caller could make up any
/// number of span names, and of the metrics that backends derive from them.
pub fn recognized_method(record: &Record) -> Option<&str> {
    let answered = record.grpc_status.filter(|_| record.problem.is_none());
    let answered = answered.map(|code| Code::from_i32(code.into()));
    let is_in_config = record.template.as_ref() == Some(&record.path);
    let exists = match record.direction {
        // The pod's own app calls only what its stubs have.
        Direction::Outbound => answered != Some(Code::Unimplemented),
        // A server may check credentials before it looks the method up.
        Direction::Inbound => !matches!(
            answered,
            None | Some(Code::Unimplemented | Code::Unauthenticated | Code::PermissionDenied)
        ),
    };
    Some(original_method(record)).filter(|name| (is_in_config || exists) && is_method_name(name))
}

fn is_method_name(text: &str) -> bool {
    let is_name = |part: &str| {
        !part.is_empty()
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._".contains(&byte))
    };
    text.len() <= MAX_METHOD_BYTES
        && text.split_once('/').is_some_and(|(service, method)| is_name(service) && is_name(method))
}

/// The name of the status that the caller sees. `None` if the response began well and ended with
/// no status, since the record does not say which side ended it.
pub fn status_name(record: &Record) -> Option<&'static str> {
    let code = match (record.grpc_status, &record.problem, record.status) {
        (Some(code), ..) => Code::from_i32(code.into()),
        (None, Some(problem), _) => Code::from_bytes(
            problem.respond(Dialect::Grpc).headers().get("grpc-status")?.as_bytes(),
        ),
        (None, None, None) => Code::Cancelled,
        (None, None, Some(StatusCode::OK)) => record.is_broken_off.then_some(Code::Internal)?,
        (None, None, Some(status)) => code_for_http(status),
    };
    CODE_NAMES.get(code as usize).copied()
}

/// What gRPC's clients make of a response that has no status of gRPC's.
pub fn code_for_http(status: StatusCode) -> Code {
    match status.as_u16() {
        400 => Code::Internal,
        401 => Code::Unauthenticated,
        403 => Code::PermissionDenied,
        404 => Code::Unimplemented,
        429 | 502..=504 => Code::Unavailable,
        _ => Code::Unknown,
    }
}
