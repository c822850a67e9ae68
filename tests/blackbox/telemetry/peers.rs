//! Real collectors, and a real Prometheus.

use crate::support::{Authority, Collector, DeadPort, Origin, Program, Sidecar, eventually};

#[tokio::test]
#[ignore = "needs python3 with rotel"]
async fn a_real_collector_takes_both_protocols() {
    let (app, behind) = (Origin::counting(&[]).await, Collector::new().await);
    let ports = [DeadPort::lent(), DeadPort::lent()];
    let [grpc, http] = ports.each_ref().map(|port| port.address);
    let _rotel = Program::serve(&format!("python3 collector.py rotel {grpc} {http} {}", behind.0));

    for (protocol, address) in [("grpc", grpc), ("http", http)] {
        eventually("rotel", async || std::net::TcpStream::connect(address).is_ok()).await;
        let otlp = format!("endpoint: 'http://{address}', protocol: {protocol}, delay: 5ms");
        let sidecar =
            Sidecar::in_front_of(&app, &format!("telemetry: {{ otlp: {{ {otlp} }} }}")).await;
        sidecar.get(&format!("/{protocol}")).await;
        sidecar.await_metric("nearside_spans_total", &["exported"], 1).await;
    }

    let spans = behind.await_spans(2).await;
    assert_eq!(
        spans.iter().map(|span| span.get("url.path")).collect::<Vec<_>>(),
        ["/grpc", "/http"]
    );
}

#[tokio::test]
#[ignore = "needs python3 with grpcio and opentelemetry-proto"]
async fn the_official_classes_decode_what_comes_over_mutual_tls_with_its_headers() {
    let (app, authority) = (Origin::counting(&[]).await, Authority::new("traces"));
    for protocol in ["grpc", "http"] {
        let home = tempfile::tempdir().unwrap();
        authority.issue_into(home.path(), "localhost");
        let (_collector, address) =
            Program::serve(&format!("python3 collector.py {protocol} {}", home.path().display()));
        let config = format!(
            "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n\
             telemetry: {{ otlp: {{ endpoint: 'https://localhost:{}', protocol: {protocol}, delay: 5ms, \
             headers: {{ x-scope-orgid: acme }}, ca: ca.crt, cert: tls.crt, key: tls.key }} }}",
            address.port()
        );
        let sidecar =
            Sidecar::start_with(&config, |_, own| authority.issue_into(own, "sidecar")).await;

        sidecar.get("/a").await;

        sidecar.await_metric("nearside_spans_total", &["exported"], 1).await;
        let seen = std::fs::read_to_string(home.path().join("seen")).unwrap();
        assert_eq!(seen, "acme SPAN_KIND_SERVER GET /a 200", "{protocol}");
    }
}

#[tokio::test]
#[ignore = "needs python3 with flask and OpenTelemetry"]
async fn an_apps_own_spans_nest_between_the_sidecars() {
    let (users, collector) = (Origin::counting(&[]).await, Collector::new().await);
    let app = DeadPort::lent();
    let sidecar = Sidecar::in_front_of(
        app.address,
        &(Sidecar::calling_config(&users, "") + &collector.config("")),
    )
    .await;
    let _app = Program::serve(&format!(
        "python3 collector.py app {} {} {}",
        app.address.port(),
        sidecar.outbound(),
        collector.0
    ));

    assert_eq!(sidecar.get("/").status().await, 200);

    let (spans, mut chain, mut parent) =
        (collector.await_spans(4).await, Vec::new(), String::new());
    while let Some(span) = spans.iter().find(|span| span.parent == parent) {
        chain.push((span.get("service.name") == "nearside", span.is_server));
        parent.clone_from(&span.id);
    }
    assert_eq!(chain, [(true, true), (false, true), (false, false), (true, false)]);
}

#[tokio::test]
#[ignore = "needs promtool"]
async fn the_alerts_fire_and_stay_quiet_as_they_should() {
    assert!(
        Program::output("promtool test rules ../../deploy/prometheus/rules.test.yaml")
            .await
            .contains("SUCCESS")
    );
}

#[tokio::test]
#[ignore = "needs prometheus and python3"]
async fn every_panel_of_the_dashboard_gets_data_from_the_demo() {
    Program::output(&format!("python3 dashboard.py {}", crate::support::binary())).await;
}
