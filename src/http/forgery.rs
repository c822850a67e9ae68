//! The other ways in which a caller could send a header that the app takes on trust.

use http::header::TRANSFER_ENCODING;
use http::{HeaderName, Version};
use http_body_util::BodyExt;

use super::{Body, Request, fields};

/// Some servers merge trailers into the headers.
pub fn remove_trailers(
    request: &mut Request,
    is_unwanted: impl Fn(&HeaderName) -> bool + Unpin + 'static,
) {
    if request.body().is_empty()
        || !(request.headers().contains_key(TRANSFER_ENCODING)
            || request.version() == Version::HTTP_2)
    {
        return;
    }
    let body = std::mem::take(request.body_mut()).map_frame(move |mut frame| {
        frame
            .trailers_mut()
            .into_iter()
            .for_each(|trailers| fields::remove_where(trailers, &is_unwanted));
        frame
    });
    *request.body_mut() = Body::wrap(body);
}

/// CGI, WSGI and PHP give `x_user_id` and `x.user.id` the same name as `x-user-id`.
pub fn look_alike(a: &HeaderName, b: &HeaderName) -> bool {
    let fold = |byte: u8| if matches!(byte, b'_' | b'.') { b'-' } else { byte };
    a.as_str().len() == b.as_str().len()
        && a.as_str().bytes().map(fold).eq(b.as_str().bytes().map(fold))
}
