//! The stage that lets pages of other origins read the sidecar's own answers, such as a 429.
//!
//! The app's answers pass unchanged: their CORS headers are the app's to write.

use http::header::{
    ACCESS_CONTROL_ALLOW_CREDENTIALS, ACCESS_CONTROL_ALLOW_HEADERS, ACCESS_CONTROL_ALLOW_METHODS,
    ACCESS_CONTROL_ALLOW_ORIGIN, ACCESS_CONTROL_EXPOSE_HEADERS, ACCESS_CONTROL_MAX_AGE,
    ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD, ORIGIN, VARY,
};
use http::{HeaderMap, HeaderValue, Method, StatusCode};
use tower::service_fn;

use crate::config::WebOrigin;
use crate::http::{Outcome, Request, Response, Stage, detour};

const EXPOSED: HeaderValue = HeaderValue::from_static(
    "Retry-After, RateLimit, RateLimit-Policy, WWW-Authenticate, Proxy-Status",
);

pub struct CorsPolicy(pub Vec<WebOrigin>);

/// The headers that a refusal of one request gets.
struct CorsGrant {
    headers: HeaderMap,
    is_preflight: bool,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.route().policy::<CorsPolicy>().and_then(|policy| policy.grant(&request)) {
        Some(grant) => detour(grant.apply(request, next)),
        None => next.pass_on(request),
    }
}

impl CorsPolicy {
    fn grant(&self, request: &Request) -> Option<CorsGrant> {
        let asked = request.headers();
        let origin = asked.get(ORIGIN).filter(|origin| origin.to_str().is_ok())?;
        let mut headers = HeaderMap::new();
        headers.insert(ACCESS_CONTROL_EXPOSE_HEADERS, EXPOSED);
        headers.insert(VARY, HeaderValue::from_static("Origin"));
        if !self.0.iter().any(|own| !own.is_any() && own.covers(origin.as_bytes())) {
            // Never a preflight, or any site could send what the app's own answer would have stopped.
            headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
            let grant = CorsGrant { headers, is_preflight: false };
            return self.0.iter().any(WebOrigin::is_any).then_some(grant);
        }
        headers.insert(ACCESS_CONTROL_ALLOW_ORIGIN, origin.clone());
        headers.insert(ACCESS_CONTROL_ALLOW_CREDENTIALS, HeaderValue::from_static("true"));
        let method = asked
            .get(ACCESS_CONTROL_REQUEST_METHOD)
            .filter(|_| request.method() == Method::OPTIONS);
        if let Some(method) = method {
            headers.insert(ACCESS_CONTROL_ALLOW_METHODS, method.clone());
            headers.insert(ACCESS_CONTROL_MAX_AGE, 0.into());
            for names in asked.get_all(ACCESS_CONTROL_REQUEST_HEADERS) {
                headers.append(ACCESS_CONTROL_ALLOW_HEADERS, names.clone());
            }
        }
        Some(CorsGrant { headers, is_preflight: method.is_some() })
    }
}

impl CorsGrant {
    async fn apply(self, request: Request, next: impl Stage) -> Outcome {
        match next.send(request).await {
            // A browser shows a page nothing of a failed preflight. So it passes, and the request
            // that follows gets the refusal.
            Err(_) if self.is_preflight => {
                let mut response = Response::default();
                (*response.status_mut(), *response.headers_mut()) =
                    (StatusCode::NO_CONTENT, self.headers);
                Ok(response)
            }
            // An authorization server's refusal may have its own.
            Err(problem)
                if !problem.as_json().headers().contains_key(ACCESS_CONTROL_ALLOW_ORIGIN) =>
            {
                let lines = self.headers.iter();
                let lines =
                    lines.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
                Err(problem.with(&lines.collect::<Vec<_>>()))
            }
            answer => answer,
        }
    }
}
