//! The stage that shapes WebSocket messages and server-sent events, from the app to the client.

mod budget;
mod departure;
mod feed;
mod flow;
mod frames;
mod label;
mod lanes;
mod memory;
mod notice;
mod policy;
#[cfg(any(test, fuzzing))]
pub mod properties;
mod relay;
mod socketio;
mod sse;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::header::{
    ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, SEC_WEBSOCKET_EXTENSIONS, UPGRADE,
};
use http::{HeaderValue, StatusCode};
use tokio::time::Instant;
use tower::service_fn;

use self::budget::Budgets;
use self::departure::Departures;
use self::flow::Flow;
use self::memory::Memory;
use self::notice::NoticeFormat;
use self::policy::EventPolicy;
use crate::config::{self, Format};
use crate::http::server::LongLived;
use crate::http::{Body, Outcome, Request, Response, Stage, Tunnel, detour, fields};
use crate::telemetry::log::Throttle;

/// What all shaped streams share, whatever their route.
#[derive(Default)]
pub struct ShapedStreams {
    pub memory: Arc<Memory>,
    pub departures: Arc<Departures>,
}

/// One route's `events`.
pub struct Shaper {
    policy: Arc<EventPolicy>,
    live: Arc<Live>,
}

/// The settings that a route's open streams follow. They outlive a reload, so a new policy applies.
struct Live {
    policy: ArcSwap<EventPolicy>,
    budgets: Arc<Budgets>,
    streams: Arc<ShapedStreams>,
}

pub fn layer(next: impl Stage) -> impl Stage {
    service_fn(move |request| serve(request, next))
}

fn serve(request: Request, next: impl Stage) -> impl Future<Output = Outcome> {
    match request.policy::<Shaper>() {
        Some(shaper) => detour(shaper.shape(request, next)),
        None => next.pass_on(request),
    }
}

impl Shaper {
    pub fn new(
        route: &str,
        config: &config::Events,
        streams: &Arc<ShapedStreams>,
        previous: Option<&Self>,
    ) -> Self {
        let policy = Arc::new(EventPolicy::new(route, config));
        let fresh = || {
            let (policy, streams) = (Arc::clone(&policy).into(), Arc::clone(streams));
            Arc::new(Live { policy, budgets: Arc::default(), streams })
        };
        Self { live: previous.map_or_else(fresh, |old| Arc::clone(&old.live)), policy }
    }

    pub fn apply_to_open_streams(&self) {
        self.live.policy.store(Arc::clone(&self.policy));
    }

    async fn shape(self: Arc<Self>, mut request: Request, next: impl Stage) -> Outcome {
        // Compressed messages can be neither read nor left out.
        let headers = request.headers_mut();
        fields::set(headers, SEC_WEBSOCKET_EXTENSIONS, None);
        if headers.contains_key(ACCEPT_ENCODING) {
            headers.insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        let caller = &request.caller().clone();
        let mut response = next.send(request).await?;
        let flow = |notice_format| Flow::new(&self.live, caller, notice_format);
        if fields::lists(response.headers(), &UPGRADE, "websocket")
            && let Some(Tunnel::Bytes(app)) = response.body_mut().take_tunnel().map(|far| *far)
        {
            let flow = flow(match self.policy.config.format {
                Format::Json => NoticeFormat::Json,
                Format::Socketio => NoticeFormat::SocketIo(Vec::new()),
            });
            let serve = Box::new(|client| Box::pin(relay::run(flow, client, app)) as _);
            *response.body_mut() = Body::Tunnel(Box::new(Tunnel::Served(serve)));
        } else if is_readable_event_stream(&response) {
            fields::set(response.headers_mut(), CONTENT_LENGTH, None);
            response.extensions_mut().insert(LongLived);
            response =
                response.map(|app| Body::wrap(feed::SseBody::start(flow(NoticeFormat::Sse), app)));
        }
        Ok(response)
    }
}

fn is_readable_event_stream(response: &Response) -> bool {
    static THROTTLE: Throttle = Throttle::new();
    let headers = response.headers();
    let is_stream = response.status() == StatusCode::OK
        && fields::is_event_stream(headers)
        && !response.body().is_empty();
    let is_compressed = headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity");
    if is_stream
        && is_compressed
        && let Some(left_out) = THROTTLE.admit(Instant::now())
    {
        tracing::warn!(left_out, "the app compressed an event stream unasked; it passes unshaped");
    }
    is_stream && !is_compressed
}
