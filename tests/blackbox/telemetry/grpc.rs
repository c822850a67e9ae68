//! What the spans of gRPC calls say.

use crate::support::{Call, Collector, DeadPort, Origin, Sidecar, Span, reply};

/// Answers with the status that the request's `x-status` asks for.
async fn grpc_app() -> Origin {
    Origin::new(|seen| async move { reply(200, &[("grpc-status", seen.header("x-status"))], "") })
        .await
}

async fn span_of(call: Call, status: &str, collector: &Collector) -> Span {
    let before = collector.spans().len();
    let call = call.method("POST").header("content-type", "application/grpc");
    call.header("x-status", status).over_h2().await;
    collector.await_spans(before + 1).await.remove(before)
}

#[tokio::test]
async fn a_grpc_span_follows_the_rpc_conventions_and_keeps_the_older_attributes() {
    let (app, collector) = (grpc_app().await, Collector::new().await);
    let config = Sidecar::calling_config(&app, "") + &collector.config("");
    let sidecar = Sidecar::in_front_of(&app, &config).await;
    let path = "/shop.Catalog/GetProduct";

    for (call, code, name, error) in [
        (sidecar.get(path), "0", "OK", ""),
        (sidecar.get(path), "5", "NOT_FOUND", ""),
        (sidecar.get(path), "13", "INTERNAL", "grpc_13"),
        (sidecar.call(path), "0", "OK", ""),
        (sidecar.call(path), "5", "NOT_FOUND", "grpc_5"),
    ] {
        let span = span_of(call, code, &collector).await;
        assert_eq!((&*span.name, span.is_error), (&path[1..], !error.is_empty()));
        for (key, value) in [
            ("rpc.system.name", "grpc"),
            ("rpc.method", &path[1..]),
            ("rpc.method_original", ""),
            ("rpc.response.status_code", name),
            ("error.type", error),
            ("rpc.system", "grpc"),
            ("rpc.grpc.status_code", code),
            ("http.request.method", "POST"),
        ] {
            assert_eq!(span.get(key), value, "{key} of {span:?}");
        }
    }
}

#[tokio::test]
async fn a_caller_cannot_make_up_span_names() {
    let (app, collector) = (grpc_app().await, Collector::new().await);
    let sidecar = Sidecar::in_front_of(&app, &collector.config("")).await;
    let long = format!("a.B/{}", "C".repeat(300));

    for (method, status) in
        [("a.B/MadeUp", "12"), ("a.B/MadeUp", "16"), ("a/b/c", "0"), ("a.B/%20", "0"), (&long, "0")]
    {
        let span = span_of(sidecar.get(&format!("/{method}")), status, &collector).await;
        assert_eq!(
            [&span.name, span.get("rpc.method"), span.get("rpc.method_original")],
            ["grpc", "_OTHER", method]
        );
    }
}

#[tokio::test]
async fn a_call_that_the_sidecar_fails_has_the_status_that_its_caller_got() {
    let (app, collector) = (DeadPort::new(), Collector::new().await);
    let sidecar = Sidecar::start(&format!(
        "{}inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{}' }}], \
         routes: [{{ match: /a.B/Listed }}, {{ match: /a.B/Named, name: own }}] }}",
        collector.config(""),
        app.address
    ))
    .await;

    for (path, name, route) in [
        ("/a.B/Listed", "a.B/Listed", "POST /a.B/Listed"),
        ("/a.B/Named", "own", "own"),
        ("/a.B/Other", "grpc", ""),
    ] {
        let span = span_of(sidecar.get(path), "0", &collector).await;
        assert_eq!((&*span.name, span.get("nearside.route")), (name, route));
        assert_eq!(span.get("rpc.response.status_code"), "UNAVAILABLE");
        assert!(span.is_error);
    }
}
