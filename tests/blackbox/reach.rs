//! Where a request goes, how long it may take, and where it may never go.

use std::net::SocketAddr;

use crate::support::{Call, DeadPort, Origin, Raw, RawServer, Sidecar, all, reply};

const PASS: &str = "outbound: { listen: '127.0.0.1:0' }\n";
const DENY: &str = "outbound: { listen: '127.0.0.1:0', unlisted: deny }\n";

async fn named(name: &'static str) -> Origin {
    Origin::new(move |_| async move { reply(200, &[], name) }).await
}

fn to_host(sidecar: &Sidecar, host: &str, path: &str) -> Call {
    Call::to(sidecar.outbound(), path).header("host", host)
}

#[tokio::test]
async fn a_call_in_proxy_form_reaches_its_service_as_a_plain_request() {
    let mut users = RawServer::new().await;
    let config = format!("{DENY}services: {{ users: {{ endpoints: ['{users}'] }} }}");
    let sidecar = Sidecar::start(&config).await;
    for (url, path) in [("/a%2Fb//c?x=%20", "/a%2Fb//c?x=%20"), ("", "/"), ("?x=1", "/?x=1")] {
        let request = format!(
            "GET http://users:8080{url} HTTP/1.1\r\nHost: other\r\n\
             Proxy-Connection: Keep-Alive\r\nProxy-Authorization: Basic eDp5\r\nAccept: */*\r\n\r\n"
        );
        let mut caller = Raw::open(sidecar.outbound(), request).await;
        let seen = users.answer("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!(
            seen.head,
            format!("GET {path} HTTP/1.1\r\nHost: users:8080\r\nAccept: */*\r\n")
        );
        assert_eq!(caller.message().await.status(), 204);
    }
}

#[tokio::test]
async fn a_service_is_found_by_its_name_or_hosts_in_any_case_and_on_any_port() {
    let (users, deals) = (named("users").await, named("deals").await);
    let sidecar = Sidecar::start(&format!(
        "{DENY}services:\n  users: {{ endpoints: ['{users}'], hosts: [users.prod.test] }}\n  \
         deals: {{ endpoints: ['{deals}'] }}"
    ))
    .await;
    for host in ["users", "USERS:8080", "users.prod.test", "Users.Prod.Test.:1"] {
        assert_eq!(to_host(&sidecar, host, "/").text().await, "users");
        assert_eq!(users.seen().pop().unwrap().header("host"), host);
        assert_eq!(to_host(&sidecar, host, "/").over_h2().await.text(), "users");
    }
    assert_eq!(to_host(&sidecar, "deals", "/").text().await, "deals");
}

#[tokio::test]
async fn a_service_without_endpoints_is_called_where_the_app_was_going() {
    let users = named("users").await;
    let sidecar =
        Sidecar::start(&format!("{DENY}services: {{ users: {{ hosts: [localhost] }} }}")).await;
    let host = format!("localhost:{}", users.address.port());
    assert_eq!(to_host(&sidecar, &host, "/").text().await, "users");
}

#[tokio::test]
async fn a_services_own_port_leads_to_it_whatever_the_request_says() {
    let (users, other) = (named("users").await, named("other").await);
    let sidecar = Sidecar::start(&format!(
        "services: {{ users: {{ endpoints: ['{users}'], listen: '127.0.0.1:0' }} }}"
    ))
    .await;
    assert_leads_only_to("users", sidecar.address("services.users"), &other).await;
}

#[tokio::test]
async fn an_inbound_port_leads_to_its_app_whatever_the_request_says() {
    let (app, other) = (named("app").await, named("other").await);
    let sidecar = Sidecar::in_front_of(&app, PASS).await;
    assert_leads_only_to("app", sidecar.inbound(), &other).await;
}

async fn assert_leads_only_to(name: &str, port: SocketAddr, other: &Origin) {
    let by_host = Call::to(port, "/").header("host", &other.to_string());
    for call in [by_host, Call::to(port, &format!("http://{other}/"))] {
        assert_eq!(call.clone().text().await, name);
        assert_eq!(call.over_h2().await.text(), name);
    }
    let mut tunnel = Raw::open(port, format!("CONNECT {other} HTTP/1.1\r\n\r\n")).await;
    assert_eq!(tunnel.message().await.status(), 405);
    assert_eq!(other.calls(), 0);
}

#[tokio::test]
async fn an_unlisted_host_is_called_unless_that_is_denied() {
    let other = named("other").await;
    let (passing, denying) = (Sidecar::start(PASS).await, Sidecar::start(DENY).await);
    let refusal = to_host(&denying, &other.to_string(), "/").await;
    assert_eq!(refusal.status, 403);
    assert_eq!(refusal.header("proxy-status"), "nearside; error=http_request_denied");
    let mut tunnel =
        Raw::open(denying.outbound(), format!("CONNECT {other} HTTP/1.1\r\n\r\n")).await;
    assert_eq!(tunnel.message().await.status(), 403);
    assert_eq!(other.calls(), 0);

    assert_eq!(to_host(&passing, &other.to_string(), "/").text().await, "other");
}

#[tokio::test]
async fn an_https_url_is_never_sent_on_in_plain_text() {
    let other = named("other").await;
    let sidecar = Sidecar::start(PASS).await;
    assert_eq!(Call::to(sidecar.outbound(), &format!("https://{other}/")).status().await, 400);
    assert_eq!(other.calls(), 0);
}

#[tokio::test]
async fn a_routes_timeout_overrules_its_services_which_overrules_the_default() {
    let (slow, _gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let sidecar = Sidecar::start(&format!(
        "{DENY}inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{slow}', timeout: 10ms }}] }}\n\
         service_defaults: {{ timeout: 20ms, endpoints: ['{slow}'] }}\n\
         services:\n  plain: {{}}\n  \
         own: {{ timeout: 30ms, routes: [{{ match: /report, timeout: 40ms }}] }}"
    ))
    .await;
    for (call, limit) in [
        (sidecar.get("/"), "10ms"),
        (to_host(&sidecar, "plain", "/"), "20ms"),
        (to_host(&sidecar, "own", "/"), "30ms"),
        (to_host(&sidecar, "own", "/report"), "40ms"),
    ] {
        let answer = call.await;
        assert_eq!(answer.status, 504);
        assert_eq!(answer.header("proxy-status"), "nearside; error=http_response_timeout");
        assert_eq!(answer.json()["detail"], format!("the upstream did not answer within {limit}"));
    }
}

#[tokio::test]
async fn a_timeout_does_not_cut_an_answer_that_has_begun() {
    let mut app = RawServer::new().await;
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}', timeout: 2s }}");
    let sidecar = Sidecar::start(&format!("inbound: {{ ports: [{port}] }}")).await;
    let mut caller = Raw::open(sidecar.inbound(), "GET / HTTP/1.1\r\nHost: app\r\n\r\n").await;
    let mut served = app.accept().await;
    served.head().await;
    served.send("HTTP/1.1 200 OK\r\nContent-Length: 4\r\n\r\n").await;
    assert_eq!(caller.head().await.status(), 200);

    // A later request's timeout shows that the first one's has passed.
    assert_eq!(sidecar.get("/").status().await, 504);
    served.send("late").await;
    assert_eq!(caller.take(4).await, "late");
}

#[tokio::test]
async fn calls_spread_over_the_endpoints_and_skip_a_dead_one() {
    let (first, dead, second) = (named("").await, DeadPort::new(), named("").await);
    let endpoints = format!("['{first}', '{}', '{second}']", dead.address);
    let sidecar =
        Sidecar::start(&format!("{DENY}services: {{ users: {{ endpoints: {endpoints} }} }}")).await;
    let call = sidecar.call("/").method("POST").body("pay");
    // The choice is random, so a few calls may all go to one endpoint.
    for _ in 0..50 {
        assert_eq!(call.clone().status().await, 200);
        assert_eq!(call.clone().over_h2().await.status, 200);
    }
    assert!(first.calls() > 0 && second.calls() > 0);
    let bodies = [first.seen(), second.seen()].concat().into_iter().map(|seen| seen.body);
    assert_eq!(bodies.collect::<Vec<_>>(), ["pay"; 100]);
}

#[tokio::test]
async fn outbound_refuses_the_sidecars_own_listeners_however_they_are_spelled() {
    let app = named("app").await;
    let users = format!("services: {{ users: {{ endpoints: ['{app}'], listen: '127.0.0.1:0' }} }}");
    let sidecar = Sidecar::in_front_of(&app, &format!("{PASS}{users}")).await;
    for listener in ["admin", "outbound", "inbound.ports.0", "services.users"] {
        for host in ["127.0.0.1", "localhost", "0.0.0.0", "[::ffff:127.0.0.1]"] {
            let target = format!("{host}:{}", sidecar.address(listener).port());
            let call = to_host(&sidecar, &target, "/config");
            for answer in [call.clone().await, call.over_h2().await] {
                let status = answer.header("proxy-status");
                assert_eq!(status, "nearside; error=destination_ip_prohibited", "{target}");
            }
            let request = format!("CONNECT {target} HTTP/1.1\r\n\r\n");
            let mut tunnel = Raw::open(sidecar.outbound(), request).await;
            assert_eq!(tunnel.head().await.status(), 403, "{target}");
        }
    }
    assert_eq!(app.calls(), 0);
}

fn calling(endpoint: SocketAddr) -> String {
    format!("{DENY}services: {{ users: {{ endpoints: ['{endpoint}'] }} }}")
}

#[tokio::test]
async fn an_endpoint_may_be_the_sidecars_own_inbound_port_but_no_other_of_its_own() {
    let app = named("app").await;
    let sidecar = Sidecar::in_front_of(&app, DENY).await;
    let inbound = format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}\n");
    for (listener, status) in [("inbound.ports.0", 200), ("outbound", 403), ("admin", 403)] {
        sidecar.reload(&format!("{inbound}{}", calling(sidecar.address(listener)))).await;
        assert_eq!(sidecar.call("/").status().await, status, "{listener}");
    }
}

#[tokio::test]
async fn a_loop_between_two_sidecars_ends_with_508() {
    let first = Sidecar::start(DENY).await;
    let second = Sidecar::start(&calling(first.outbound())).await;
    first.reload(&calling(second.outbound())).await;
    for answer in [first.call("/").await, first.call("/").over_h2().await] {
        assert_eq!(answer.status, 508);
        assert_eq!(answer.header("proxy-status"), "nearside; error=proxy_loop_detected");
    }
}

#[tokio::test]
async fn a_busy_service_is_not_taken_for_a_loop_and_its_app_sees_no_mark() {
    let (app, gate) = Origin::gated(|_| reply(200, &[], "")).await;
    let users = Sidecar::in_front_of(&app, "").await;
    let caller = Sidecar::start(&format!("workers: 1\n{}", calling(users.inbound()))).await;
    let open_when_all_wait = async {
        app.await_calls(80).await;
        gate.open();
    };
    let calls = all((0..80).map(|_| caller.call("/").status()));
    assert_eq!(tokio::join!(calls, open_when_all_wait).0, [200; 80]);
    assert!(app.seen().iter().all(|seen| seen.headers.len() == 1));
}
