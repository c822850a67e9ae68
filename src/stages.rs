//! The hot stages, each alone on one typical request, for `benches/stages.rs`.

use std::error::Error;
use std::hint::black_box;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use serde_json::json;
use tower::service_fn;

use crate::config::{self, Config, Variables};
use crate::context::{self, Context};
use crate::http::header_case::HeaderCase;
use crate::http::{Body, Caller, Destination, Direction, Request, Response, Route, Stage};
use crate::limit::{self, Limits};
use crate::telemetry::{self, RouteMeter};

/// A name, and one run of what it names.
pub type Benchmark = (&'static str, Box<dyn FnMut()>);

const LINES: &str = "Host: customers\r\nX-Customer-ID: acme\r\n";

pub fn all() -> Result<Vec<Benchmark>, Box<dyn Error>> {
    let request = Rc::new(typical_request()?);
    let pattern: crate::route::Pattern = "GET /customers/{id}".parse()?;
    let spelling = HeaderCase::of_lines(LINES.into());
    let app = service_fn(|_| async { Ok(Response::default()) });
    Ok(vec![
        of_step("route", &request, move |request| {
            black_box(pattern.matches(request.method(), request.uri().path()));
        }),
        of_step("key", &request, |request| _ = black_box(request.key())),
        of_step("spelling", &request, move |request| {
            spelling.write(&mut Vec::with_capacity(128), black_box(request.headers()));
        }),
        // Each stage's time includes this one's, which is that of copying the request.
        of_stage("no stage", &request, app),
        of_stage("three limits", &request, limit::layer(app)),
        of_stage("scope", &request, context::open::layer(app)),
        of_stage("metrics", &request, telemetry::request::layer(app)),
    ])
}

fn of_step(
    name: &'static str,
    request: &Rc<Request>,
    mut step: impl FnMut(&Request) + 'static,
) -> Benchmark {
    let request = Rc::clone(request);
    (name, Box::new(move || step(black_box(&request))))
}

fn of_stage(name: &'static str, request: &Rc<Request>, stage: impl Stage) -> Benchmark {
    of_step(name, request, move |request| {
        _ = black_box(stage.send(request.copy_head()).now_or_never());
    })
}

fn typical_request() -> Result<Request, Box<dyn Error>> {
    let limit = |name, per| json!({ "name": name, "per": per, "rate": "1000000000/s" });
    let limits = [
        limit("user", json!("user")),
        limit("customer", json!("customer")),
        limit("total", json!([])),
    ];
    let settings =
        json!({ "version": 1, "inbound": { "limits": limits }, "context": { "keys": [{}] } });
    let config: Config = config::settings(&settings, Variables::Literal)?;
    let meter = RouteMeter::of(Direction::Inbound, "", "");
    let mut route = Route { service: "customers".into(), ..Route::default() };
    route.attach(Some(Arc::new(telemetry::request::TelemetryPolicy {
        meter,
        calls: None,
        tracer: None,
    })));
    route.attach(Some(Arc::new(Limits::new(&config, &Limits::default(), &Rc::default()))));
    route.attach(
        config.context.as_ref().map(|own| Arc::new(Context::new(own, &config.caller, None))),
    );

    let message = http::Request::get("/customers/42")
        .header("host", "customers")
        .header("x-customer-id", "acme");
    let mut request = Request::new(message.body(Body::Empty)?);
    request.set_route(&Arc::new(route), Destination::Endpoints);
    *request.caller_mut() =
        Caller { customer: Some("acme".parse()?), user: Some("ann".parse()?), ..Caller::default() };
    Ok(request)
}
