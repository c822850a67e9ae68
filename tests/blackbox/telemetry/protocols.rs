//! What the export promises over both gRPC and HTTP, beyond what OpenTelemetry's exporter does.

use std::fmt::Display;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response};
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use tokio::io::{AsyncReadExt, copy_bidirectional};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::Instant;

use crate::support::{DeadPort, Origin, Seen, Sidecar, reply};

const PROTOCOLS: [&str; 2] = ["grpc", "http"];
/// A partial success: one span is rejected, as "too old".
const ONE_REJECTED: &[u8] = b"\x0a\x0b\x08\x01\x12\x07too old";
/// RESOURCE_EXHAUSTED with a `RetryInfo` of 1.5 s, as Python's protobuf library writes it.
const RETRY_INFO: &str =
    "CAgaNgoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIKCggIARCAyrXuAQ";

type Reply = Response<BoxBody<Bytes, std::io::Error>>;

/// The app is not there, which makes a span as well as any answer would.
fn config(app: &DeadPort, collector: impl Display, protocol: &str, more: &str) -> String {
    format!(
        "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{}' }}] }}\n\
         telemetry: {{ otlp: {{ endpoint: 'http://{collector}/?key=hunter2', protocol: {protocol}, \
         delay: 5ms, {more} }} }}",
        app.address
    )
}

fn is_grpc(export: &Seen) -> bool {
    export.header("content-type") == "application/grpc"
}

fn success(export: &Seen, message: &'static [u8]) -> Reply {
    if !is_grpc(export) {
        return reply(200, &[], message);
    }
    let frame = [&[0, 0, 0, 0, u8::try_from(message.len()).unwrap()], message].concat();
    let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]);
    reply(200, &[("content-type", "application/grpc")], frame)
        .map(|body| body.with_trailers(async { Some(Ok(trailers)) }).boxed())
}

async fn expect_one(sidecar: &Sidecar, result: &str) {
    sidecar.get("/").await;
    sidecar.await_metric("nearside_spans_total", &[result], 1).await;
}

#[tokio::test]
async fn rejected_spans_are_counted_and_logged_with_the_collectors_reason() {
    for protocol in PROTOCOLS {
        let collector = Origin::new(|seen| async move {
            success(&seen, if seen.number == 1 { ONE_REJECTED } else { b"" })
        });
        let (app, collector) = (DeadPort::new(), collector.await);
        let sidecar = Sidecar::start(&config(&app, &collector, protocol, "")).await;

        expect_one(&sidecar, "rejected").await;
        expect_one(&sidecar, "exported").await;

        assert_eq!(sidecar.await_log("cannot export spans").await["error"], "too old");
        assert_eq!(sidecar.metric("nearside_spans_total", &[]).await, 2);
    }
}

#[tokio::test]
async fn a_collector_that_asks_for_a_pause_gets_it() {
    for protocol in PROTOCOLS {
        let collector = Origin::new(|seen| async move {
            match seen.number {
                1 if is_grpc(&seen) => {
                    reply(200, &[("grpc-status", "8"), ("grpc-status-details-bin", RETRY_INFO)], "")
                }
                1 => reply(429, &[("retry-after", "1")], ""),
                _ => success(&seen, b""),
            }
        });
        let (app, collector) = (DeadPort::new(), collector.await);
        let sidecar = Sidecar::start(&config(&app, &collector, protocol, "")).await;
        let began = Instant::now();

        expect_one(&sidecar, "exported").await;

        assert!(began.elapsed() >= Duration::from_secs(1), "{protocol}");
    }
}

#[tokio::test]
async fn an_export_is_sent_again_when_its_connection_breaks() {
    for protocol in PROTOCOLS {
        let collector = Origin::new(|seen| async move { success(&seen, b"") }).await;
        let (app, front) = (DeadPort::new(), TcpListener::bind("127.0.0.1:0").await.unwrap());
        let sidecar =
            Sidecar::start(&config(&app, front.local_addr().unwrap(), protocol, "")).await;
        let behind = collector.address;
        tokio::spawn(async move {
            let (mut first, mut read) = (front.accept().await.unwrap().0, Vec::new());
            while !String::from_utf8_lossy(&read).contains("service.name") {
                assert_ne!(first.read_buf(&mut read).await.unwrap(), 0);
            }
            drop(first);
            let mut second = front.accept().await.unwrap().0;
            copy_bidirectional(&mut second, &mut TcpStream::connect(behind).await?).await
        });

        expect_one(&sidecar, "exported").await;
    }
}

#[tokio::test]
async fn a_failed_export_is_logged_with_its_cause_and_no_secret() {
    let (app, away) = (DeadPort::new(), DeadPort::new());
    let refusing = Origin::new(|_| async {
        reply(401, &[("grpc-status", "16"), ("grpc-message", "no%20key")], "")
    });
    let not_grpc = Origin::new(|_| async { reply(404, &[], "no such page") });
    let (refusing, not_grpc) = (refusing.await, not_grpc.await);
    let (hung, _gate) = Origin::gated(|seen| success(&seen, b"")).await;

    for (protocol, collector, cause) in [
        ("grpc", away.address, "Connection refused"),
        ("http", away.address, "Connection refused"),
        ("grpc", refusing.address, "the collector answered gRPC status 16: no%20key"),
        ("http", refusing.address, "the collector answered 401 Unauthorized"),
        ("grpc", not_grpc.address, "try `protocol: http`"),
        ("grpc", hung.address, "the collector did not answer in time"),
    ] {
        let more = "timeout: 1s, headers: { authorization: hunter2 }";
        let sidecar = Sidecar::start(&config(&app, collector, protocol, more)).await;

        expect_one(&sidecar, "export_failed").await;

        let line = sidecar.await_log("cannot export spans").await.to_string();
        assert!(line.contains(cause) && !line.contains("hunter2"), "{protocol}: {line}");
    }
}

#[tokio::test]
async fn a_malformed_grpc_status_costs_only_its_own_batch() {
    let collector = Origin::new(|seen| async move {
        match seen.number {
            1 => reply(200, &[("grpc-status", "3"), ("grpc-status-details-bin", "?")], ""),
            _ => success(&seen, b""),
        }
    });
    let (app, collector) = (DeadPort::new(), collector.await);
    let sidecar = Sidecar::start(&config(&app, &collector, "grpc", "")).await;

    expect_one(&sidecar, "export_failed").await;
    expect_one(&sidecar, "exported").await;
}

#[tokio::test]
async fn no_variable_overrules_the_config_file() {
    for protocol in PROTOCOLS {
        let collector = Origin::new(|seen| async move { success(&seen, b"") }).await;
        let (app, elsewhere) = (DeadPort::new(), DeadPort::new());
        let config = config(&app, &collector, protocol, "timeout: 20s, headers: { x-a: '%41' }");
        let elsewhere = format!("http://{}", elsewhere.address);
        let sidecar = Sidecar::start_with(&config, |command, _| {
            command.envs([
                ("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", &*elsewhere),
                (
                    "OTEL_EXPORTER_OTLP_PROTOCOL",
                    if protocol == "grpc" { "http/json" } else { "grpc" },
                ),
                ("OTEL_EXPORTER_OTLP_HEADERS", "x-a=variable,x-b=variable"),
                ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
                ("OTEL_EXPORTER_OTLP_TIMEOUT", "1"),
                ("http_proxy", &elsewhere),
            ]);
        })
        .await;

        expect_one(&sidecar, "exported").await;

        let export = collector.seen().remove(0);
        assert_eq!(is_grpc(&export), protocol == "grpc");
        assert_eq!(export.headers.get_all("x-a").iter().collect::<Vec<_>>(), ["%41"]);
        assert_eq!(export.header("x-b"), "variable");
        assert!(export.header("user-agent").starts_with("nearside/"), "{:?}", export.headers);
        assert!(String::from_utf8_lossy(&export.body).contains("service.name"), "compressed");
    }
}
