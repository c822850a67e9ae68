//! Gateway API's filters: edits of headers, and redirects.

use http::header::{CONTENT_LENGTH, LOCATION};
use http::{HeaderMap, HeaderValue, StatusCode};

use crate::config::{CallMatch, HeaderEdit, Redirect, TextMatch};
use crate::http::{
    Outcome, Problem, ProxyError, Request, Response, StoredResponse, fields, target,
};

pub(super) fn edit(edits: &[HeaderEdit], headers: &mut HeaderMap) {
    // The control plane has checked the values.
    let value = |text: &String| HeaderValue::from_bytes(text.as_bytes()).ok();
    for one in edits {
        match one {
            HeaderEdit::Set(name, text) => fields::set(headers, name.0.clone(), value(text)),
            HeaderEdit::Add(name, text) => _ = value(text).map(|own| headers.append(&name.0, own)),
            HeaderEdit::Remove(name) => fields::set(headers, name.0.clone(), None),
        }
    }
}

pub(super) fn edit_response(edits: &[HeaderEdit], outcome: &mut Outcome) {
    if let Some(response) = outcome.as_mut().ok().filter(|_| !edits.is_empty()) {
        StoredResponse::unpack(response);
        edit(edits, response.headers_mut());
    }
}

pub(super) fn redirect(to: &Redirect, matched: &CallMatch, request: &Request) -> Outcome {
    let no_host = || Problem::new(ProxyError::BadRequest, "the call names no host to redirect to");
    let host = to.host.as_deref().or_else(|| Some(target::host_and_port(request)?.0));
    let (scheme, usual_port) = if to.is_https { ("https", 443) } else { ("http", 80) };
    let port = to.port.filter(|own| *own != usual_port).map(|own| format!(":{own}"));
    let query = request.uri().query().map(|own| format!("?{own}"));
    let location = format!(
        "{scheme}://{}{}{}{}",
        host.ok_or_else(no_host)?,
        port.unwrap_or_default(),
        new_path(to, matched, request.uri().path()),
        query.unwrap_or_default()
    );
    let mut response = Response::default();
    *response.status_mut() = StatusCode::from_u16(to.status).unwrap_or(StatusCode::FOUND);
    response.headers_mut().insert(LOCATION, location.try_into().map_err(|_| no_host())?);
    response.headers_mut().insert(CONTENT_LENGTH, 0.into());
    Ok(response)
}

fn new_path(to: &Redirect, matched: &CallMatch, path: &str) -> String {
    let path = match (&to.prefix, &matched.path) {
        (Some(new), Some(TextMatch::Prefix(old))) => {
            [new.trim_end_matches('/'), path.strip_prefix(old).unwrap_or(path)].concat()
        }
        _ => to.path.as_deref().unwrap_or(path).to_owned(),
    };
    if path.starts_with('/') { path } else { format!("/{path}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_is_replaced_by_whole_segments() {
        for (path, new, expected) in [
            ("/old/a", "/new", "/new/a"),
            ("/old/a", "/new/", "/new/a"),
            ("/old", "/new", "/new"),
            ("/old/", "/new", "/new/"),
            ("/old/a", "", "/a"),
            ("/old/", "/", "/"),
            ("/old", "", "/"),
        ] {
            let to = Redirect { prefix: Some(new.into()), ..Redirect::default() };
            let matched =
                CallMatch { path: Some(TextMatch::Prefix("/old".into())), ..CallMatch::default() };
            assert_eq!(new_path(&to, &matched, path), expected);
        }
    }
}
