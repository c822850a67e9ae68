//! What OpenTelemetry's semantic conventions for RPC say about a gRPC call.

use http::StatusCode;

use crate::http::grpc::Code;
use crate::telemetry::Direction;
use crate::telemetry::record::Record;

const MAX_METHOD_BYTES: usize = 256;

/// The method as the caller wrote it, such as `shop.Catalog/GetProduct`.
pub fn original_method(record: &Record) -> &str {
    record.path.strip_prefix('/').unwrap_or(&record.path)
}

/// The method, if there is reason to believe that it exists. Otherwise a caller could make up any
/// number of span names, and of the metrics that backends derive from them.
pub fn recognized_method(record: &Record) -> Option<&str> {
    let answered = record.grpc_status.filter(|_| record.problem.is_none());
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
        (Some(code), ..) => code,
        (None, Some(problem), _) => problem.grpc_code(),
        (None, None, None) => Code::Cancelled,
        (None, None, Some(StatusCode::OK)) => record.is_broken_off.then_some(Code::Internal)?,
        (None, None, Some(status)) => Code::of_http_status(status),
    };
    Some(code.name())
}
