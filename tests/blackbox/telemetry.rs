//! Metrics and logs.

mod export;
mod grpc;
mod peers;
mod protocols;
mod spans;

use std::process::Stdio;

use crate::support::{Collector, Connection, DeadPort, Origin, Sidecar, nearside};

#[tokio::test]
async fn calls_are_counted_as_asked_and_then_as_sent_or_saved() {
    let users = Origin::counting(&[]).await;
    let sidecar =
        Sidecar::start(&(Sidecar::calling_config(&users, "cache: { ttl: 1m }") + "name: api"))
            .await;
    for path in ["/a", "/a", "/a", "/b"] {
        sidecar.call(path).await;
    }
    sidecar.call("/a").method("PUT").await;

    let own = ["caller=\"api\"", "service=\"users\""];
    assert_eq!(sidecar.metric("nearside_calls_asked_total", &own).await, 5);
    assert_eq!(sidecar.metric("nearside_calls_sent_total", &own).await, 3);
    assert_eq!(sidecar.metric("nearside_calls_saved_total", &["remedy=\"cache\""]).await, 2);
    assert_ne!(sidecar.metric("process_open_fds", &[]).await, 0);
}

#[tokio::test]
async fn an_exemplar_and_the_log_lead_to_the_trace_and_hold_no_secret() {
    let (app, collector) = (DeadPort::new(), Collector::new().await);
    let sidecar = Sidecar::in_front_of(app.address, &collector.config("access_log: true")).await;

    sidecar.get("/a%0A?key=hunter2").bearer("hunter2").await;

    let span = collector.await_spans(1).await.remove(0);
    let page = sidecar
        .admin("/metrics")
        .header("accept", "application/openmetrics-text;version=1.0.0")
        .await
        .text();
    assert!(
        page.contains(&format!("# {{trace_id=\"{}\"}}", span.trace)) && page.ends_with("# EOF\n")
    );
    assert!(!sidecar.admin("/metrics").await.text().contains("trace_id"));
    let line = sidecar.await_log("request").await;
    assert_eq!((&line["path"], &line["status"]), (&"/a%0A".into(), &502.into()));
    assert_eq!(
        (&line["trace_id"], &line["span_id"]),
        (&span.trace.as_str().into(), &span.id.as_str().into())
    );
    assert_eq!(sidecar.await_log("a request failed").await["trace_id"], span.trace);
    assert!(!format!("{line}{span:?}").contains("hunter2"));
}

#[tokio::test]
async fn the_series_do_not_grow_with_paths_customers_and_addresses() {
    let (app, collector) = (DeadPort::new(), Collector::new().await);
    let sidecar = Sidecar::start(&format!(
        "caller: {{ customer: {{ header: x-customer-id }}, trust: {{ forwarded_for: loopback }} }}\n\
         outbound: {{ listen: '127.0.0.1:0', unlisted: deny }}\n{}\
         inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{}' }}], \
         limits: [{{ name: a, per: [customer, ip, path], rate: 1/s }}, {{ name: b, rate: 1/d }}] }}",
        collector.config("sample: 1%"),
        app.address
    ))
    .await;
    let mut connections =
        [Connection::h1(sidecar.inbound()).await, Connection::h1(sidecar.outbound()).await];
    let mut counts = Vec::new();
    for numbers in [0..10_u32, 10..3000] {
        for number in numbers {
            let (name, address) =
                (format!("n{number}"), std::net::Ipv4Addr::from(number).to_string());
            let call = sidecar.get(&format!("/{name}")).customer(&name).header("host", &name);
            for connection in &mut connections {
                connection.send(call.clone().header("x-forwarded-for", &address)).await.unwrap();
            }
        }
        counts.push(sidecar.admin("/metrics").await.text().lines().count());
    }
    assert_eq!(counts[0], counts[1]);
}

#[tokio::test]
async fn a_log_that_nobody_reads_blocks_no_request_and_its_losses_are_counted() {
    let (app, ports) = (Origin::counting(&[]).await, [DeadPort::lent(), DeadPort::lent()]);
    let (home, [inbound, admin]) =
        (tempfile::tempdir().unwrap(), ports.each_ref().map(|port| port.address));
    let config = format!(
        "admin: {{ listen: '{admin}' }}\ntelemetry: {{ access_log: true }}\n\
         inbound: {{ ports: [{{ listen: '{inbound}', app: '{app}' }}] }}"
    );
    std::fs::write(home.path().join("nearside.yaml"), Sidecar::complete(&config)).unwrap();
    let mut command = nearside();
    command.arg("run").current_dir(home.path()).stderr(Stdio::piped());
    let _sidecar = crate::support::Program::of(&mut command);
    crate::support::eventually("start", async || std::net::TcpStream::connect(admin).is_ok()).await;

    let mut connection = Connection::h1(inbound).await;
    let call = crate::support::Call::to(inbound, &format!("/{}", "x".repeat(1000)));
    for _ in 0..1500 {
        assert_eq!(connection.send(call.clone()).await.unwrap().status, 200);
    }

    let page = crate::support::Call::to(admin, "/metrics").await.text();
    let dropped =
        page.lines().find_map(|line| line.strip_prefix("nearside_log_lines_dropped_total "));
    assert_ne!(dropped.unwrap(), "0");
}

#[tokio::test]
async fn a_saved_call_has_a_child_span_that_says_so_by_its_name() {
    let (users, collector) = (Origin::counting(&[]).await, Collector::new().await);
    let config = Sidecar::calling_config(&users, "cache: { ttl: 1h }") + &collector.config("");
    let sidecar = Sidecar::start(&config).await;
    for method in ["GET", "GET", "QUERY", "PROPFIND"] {
        sidecar.call("/a").method(method).await;
    }
    let calls = collector.await_spans(4).await;
    let hit = calls.iter().find(|own| own.get("nearside.answer") == "cache").unwrap();
    let mut children = collector.all_spans();
    children.retain(|own| !own.parent.is_empty());
    assert_eq!(
        children.iter().map(|own| (&*own.name, &own.parent)).collect::<Vec<_>>(),
        [("saved: cache", &hit.id)]
    );
    let methods = |own: &crate::support::Span| {
        format!("{} {}", own.get("http.request.method"), own.get("http.request.method_original"))
    };
    let methods: std::collections::BTreeSet<_> = calls.iter().map(methods).collect();
    assert_eq!(Vec::from_iter(methods), ["GET ", "QUERY ", "_OTHER PROPFIND"]);
}
