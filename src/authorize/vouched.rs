//! The headers that only an authorization server may give the app.

use std::sync::Arc;

use http::header::{CACHE_CONTROL, VARY};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::config::{self, Source};
use crate::http::backend_vary::{BY_CHANCE, BackendVary, NEARSIDE_VARY};
use crate::http::{Caller, Request, fields, forgery};

pub(super) struct VouchedHeaders {
    names: Vec<HeaderName>,
    /// Those that name the customer, the user and the plan.
    naming: [Vec<HeaderName>; 3],
}

impl VouchedHeaders {
    pub fn new(names: Vec<HeaderName>, caller: &config::Caller) -> Self {
        let naming = [&caller.customer, &caller.user, &caller.plan].map(|sources| {
            Source::headers(sources).into_iter().filter(|own| names.contains(own)).collect()
        });
        Self { names, naming }
    }

    /// A server that is asked still sees the caller's own value, since it may be the credential that
    /// it is to replace. That one goes when the server has answered.
    pub fn remove_forgeries(
        self: &Arc<Self>,
        request: &mut Request,
        is_shown: impl Fn(&HeaderName) -> bool,
    ) {
        if self.names.is_empty() {
            return;
        }
        let this = Arc::clone(self);
        let is_guarded =
            move |name: &HeaderName| this.names.iter().any(|own| forgery::look_alike(own, name));
        fields::remove_where(request.headers_mut(), |name| is_guarded(name) && !is_shown(name));
        forgery::remove_trailers(request, is_guarded);
    }

    /// The app's calls inherit the caller, so it must not rest on a header that is about to go.
    pub fn forget_claimed_caller(&self, request: &mut Request) {
        let claimed = self.stated(request.headers());
        for (part, claimed) in parts(request.caller_mut()).into_iter().zip(claimed) {
            part.take_if(|own| claimed.contains(own));
        }
    }

    pub fn name_caller(&self, request: &mut Request) {
        let vouched = self.stated(request.headers());
        for (part, vouched) in parts(request.caller_mut()).into_iter().zip(vouched) {
            if let Some(name) = vouched.into_iter().next() {
                *part = Some(name);
            }
        }
    }

    fn stated(&self, headers: &HeaderMap) -> [Vec<HeaderValue>; 3] {
        self.naming.each_ref().map(|names| {
            let values = names.iter().flat_map(|name| headers.get_all(name));
            values.filter(|own| !own.is_empty()).cloned().collect()
        })
    }

    /// No cache before this sidecar sees these headers, so it cannot keep answers apart by them.
    pub fn keep_from_shared_caches(&self, response: &mut HeaderMap) {
        let is_named_in = |response: &HeaderMap, list: &HeaderName| {
            self.names.iter().any(|own| fields::lists(response, list, own.as_str()))
        };
        if is_named_in(response, &VARY) {
            response.append(CACHE_CONTROL, HeaderValue::from_static("private"));
        }
        if is_named_in(response, &NEARSIDE_VARY) {
            BackendVary::from_iter([BY_CHANCE]).add_to(response);
        }
    }
}

fn parts(caller: &mut Caller) -> [&mut Option<HeaderValue>; 3] {
    [&mut caller.customer, &mut caller.user, &mut caller.plan]
}
