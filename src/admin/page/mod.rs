//! The status page's files, which are part of the binary.

use http::HeaderValue;
use http::header::CONTENT_SECURITY_POLICY;

use crate::http::Response;
use crate::http::page::ok;

pub struct Asset(&'static str, &'static str);

const SCRIPT: &str = "text/javascript; charset=utf-8";
pub const INDEX: Asset = Asset("text/html; charset=utf-8", include_str!("index.html"));
pub const STYLE: Asset = Asset("text/css; charset=utf-8", include_str!("page.css"));
pub const PAGE: Asset = Asset(SCRIPT, include_str!("page.js"));
pub const DRAW: Asset = Asset(SCRIPT, include_str!("draw.js"));

impl Asset {
    pub fn respond(&self) -> Response {
        let only_itself =
            "default-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'";
        let mut response = ok(self.0, self.1);
        response
            .headers_mut()
            .insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(only_itself));
        response
    }
}
