//! The hot stages, each on one typical request, for `benches/stages.rs`.

use std::error::Error;
use std::hint::black_box;
use std::net::{IpAddr, Ipv4Addr};
use std::rc::Rc;

use serde_json::json;
use tokio::time::Instant;

use crate::config::{self, Config, Readings, Share, Variables};
use crate::context::Context;
use crate::http::spelling::Notes;
use crate::http::{Body, Caller, Origin, Request, Response, Sharing};
use crate::limit::{Limits, Subject};
use crate::telemetry::{Direction, RouteMeter};

type Step = Box<dyn FnMut(&Request, &Caller)>;
pub type Stage = (&'static str, Box<dyn FnMut()>);

const HEAD: &str =
    "HTTP/1.1 200 OK\r\nServer: app\r\nContent-Type: application/json\r\nETag: \"1\"\r\n\r\n";

pub fn all() -> Result<Vec<Stage>, Box<dyn Error>> {
    let limit = |name, per| json!({ "name": name, "per": per, "rate": "1000000000/s" });
    let limits = [
        limit("user", json!("user")),
        limit("customer", json!("customer")),
        limit("total", json!([])),
    ];
    let settings =
        json!({ "version": 1, "inbound": { "limits": limits }, "context": { "keys": [{}] } });
    let config: Config = config::settings(&settings, Variables::Literal)?;
    let request = http::Request::get("/customers/42")
        .header("host", "customers")
        .header("x-customer-id", "acme");
    let request = Rc::new(Request::new(request.body(Body::Empty)?));
    let caller =
        Caller { customer: Some("acme".parse()?), user: Some("ann".parse()?), ..Caller::default() };
    let stage = |name, mut run: Step| -> Stage {
        let (request, caller) = (Rc::clone(&request), caller.clone());
        (name, Box::new(move || run(black_box(&request), black_box(&caller))))
    };

    let pattern: config::Pattern = "GET /customers/{id}".parse()?;
    let sharing = Sharing::new(Share::Exact, &[]);
    let limits = Limits::new(&config, &Limits::default(), &Rc::default());
    let context = Context::new(config.context.as_ref().ok_or("no context")?, &config.caller, None);
    let meter = RouteMeter::of(Direction::Inbound, "", "");
    let (mut notes, written) = (Notes::default(), HEAD.to_ascii_lowercase().into_bytes());
    Ok(vec![
        stage(
            "route",
            Box::new(move |request, _| {
                _ = black_box(pattern.matches(request.method(), request.uri().path()));
            }),
        ),
        stage(
            "key",
            Box::new(move |request, caller| {
                black_box(sharing.key(
                    Origin { service: "customers", address: None },
                    request,
                    caller,
                ));
            }),
        ),
        stage(
            "three limits",
            Box::new(move |request, caller| {
                let (path, client) = (
                    Readings::of(request.method(), request.uri().path()),
                    IpAddr::from(Ipv4Addr::LOCALHOST).into(),
                );
                black_box(
                    limits
                        .admit(&Subject { caller, client, path: &path, route: "" }, Instant::now())
                        .is_ok(),
                );
            }),
        ),
        stage(
            "scope",
            Box::new(move |request, caller| {
                let scope = context.open(&mut request.copy_head(), caller.clone(), Instant::now());
                black_box(scope.close(Ok(Response::default())).is_ok());
            }),
        ),
        stage(
            "spelling",
            Box::new(move |_, _| {
                notes.note_head(black_box(HEAD.as_bytes()));
                notes.take().apply_to_head(black_box(&mut written.clone()));
            }),
        ),
        stage(
            "metrics",
            Box::new(move |_, _| meter.record(&mut Ok(Response::default()), Instant::now(), None)),
        ),
    ])
}
