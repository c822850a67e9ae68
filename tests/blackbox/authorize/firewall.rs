//! examples/firewall, with the real ModSecurity and the real Core Rule Set.

use std::process::{Command, Stdio};

use crate::support::{DeadPort, Program, Raw, RawServer, Sidecar, eventually};

const FORM: &str = "application/x-www-form-urlencoded";
const JSON: &str = "application/json";
const ATTACKS: [&str; 6] = [
    "1' OR '1'='1' UNION SELECT password FROM users--",
    "<script>alert(document.cookie)</script>",
    "../../../../etc/passwd",
    "; /bin/bash -c 'cat /etc/shadow'",
    "<?php system('id'); ?>",
    "java.lang.Runtime.getRuntime().exec",
];

fn request(line: &str, kind: &str, body: &str) -> String {
    let content = format!("Content-Type: {kind}\r\nContent-Length: {}\r\n", body.len());
    let content = if kind.is_empty() { "" } else { &content };
    format!(
        "{line} HTTP/1.1\r\nHost: shop.example\r\nuser-AGENT: Mozilla/5.0\r\nAccept: */*\r\n{content}\r\n{body}"
    )
}

#[tokio::test]
#[ignore = "needs nginx, libnginx-mod-http-modsecurity and modsecurity-crs"]
async fn the_rule_sets_attacks_never_reach_the_app_and_other_requests_arrive_unchanged() {
    let (mut app, port, home) =
        (RawServer::new().await, DeadPort::lent(), tempfile::tempdir().unwrap());
    let moved = |text: &str| text.replace("127.0.0.1:8081", &port.address.to_string());
    let settings = moved(include_str!("../../../examples/firewall/nginx.conf"));
    let file = home.path().join("nginx.conf");
    std::fs::write(&file, settings.replace("/tmp/", &format!("{}/", home.path().display())))
        .unwrap();
    let mut nginx = Command::new("nginx");
    let firewall = Program::of(
        nginx
            .args(["-e", "stderr", "-g", "master_process off;", "-c"])
            .arg(file)
            .stderr(Stdio::null()),
    );
    eventually("firewall", async || std::net::TcpStream::connect(port.address).is_ok()).await;
    let config =
        moved(include_str!("../../../examples/firewall/nearside.yaml")).replace("5s", "20s");
    let sidecar =
        Sidecar::start(&config.replace(":6470", ":0").replace("127.0.0.1:8080", &app.to_string()))
            .await;

    let mut caller = Raw::connect(sidecar.inbound()).await;
    for attack in ATTACKS {
        let pair =
            form_urlencoded::Serializer::new(String::new()).append_pair("q", attack).finish();
        let json = serde_json::json!({ "order": { "notes": [attack] } }).to_string();
        let in_chunks = request("PUT /orders", JSON, "")
            .replace("Content-Length: 0", "Transfer-Encoding: chunked");
        for bad in [
            request(&format!("GET /search?{pair}"), "", ""),
            request(&format!("GET http://shop.example?{pair}"), "", ""),
            request("POST /search", FORM, &pair),
            request("POST /orders", JSON, &json),
            format!("{in_chunks}{:x}\r\n{json}\r\n0\r\n\r\n", json.len()),
        ] {
            caller.send(&bad).await;
            assert_eq!(caller.message().await.status(), 403, "{bad}");
        }
        let over_h2 = sidecar.get("/orders").method("POST").header("host", "shop.example");
        assert_eq!(over_h2.header("content-type", JSON).body(json).over_h2().await.status, 403);
    }
    // The first that the app sees is the first of these.
    let long = serde_json::json!({ "text": "Dear shop, the socks are too small. ".repeat(1500) })
        .to_string();
    for good in [
        request("GET /search?q=blue+socks&page=2", "", ""),
        request("POST /login", FORM, "name=Ann+O%27Neil&city=K%C3%B6ln"),
        request("POST /orders", JSON, "{ \"items\":[1,2],\n \"note\": \"größer, bitte\" }"),
        request("PATCH /orders/7", JSON, &long),
        request("PATCH /orders/7", "application/merge-patch+json", "{}"),
        request("PUT /orders/7", JSON, "{}").replace("Accept: */*", "If-Match: \"v1\""),
        request("PUT /orders/8", JSON, "{}").replace("Accept: */*", "If-None-Match: *"),
        request("DELETE /orders/7", "", ""),
        request("POST /orders/7/cancel", JSON, ""),
    ] {
        caller.send(&good).await;
        let seen = tokio::select! {
            seen = app.answer("HTTP/1.1 204 No Content\r\n\r\n") => seen,
            refused = caller.message() => panic!("{refused:?} for {good:.80}"),
        };
        assert_eq!(format!("{}\r\n{}", seen.head, seen.body), good);
        assert_eq!(caller.message().await.status(), 204);
    }
    drop(firewall);
    assert_eq!(sidecar.get("/").status().await, 503);
}
