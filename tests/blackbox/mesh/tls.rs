//! Mutual TLS between two sidecars.

use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{API, USERS, api_for, calling, meshed, serving, tls};
use crate::support::{
    Authority, Call, Collector, Connection, Origin, Raw, RawServer, Sidecar, all, eventually,
    nearside, reply,
};

#[tokio::test]
async fn the_app_learns_the_peers_identity_from_a_header_that_nobody_can_forge() {
    let (authority, app) = (Authority::new("mesh"), Origin::echoing("nearside-peer").await);
    let users = meshed(&authority, USERS, &serving(&app, "permissive", "", "")).await;
    let api = api_for(&authority, &[&users.inbound()]).await;
    let forged = |call: Call| call.header("nearside-peer", USERS).header("nearside_peer", USERS);

    assert_eq!(forged(api.call("/")).text().await, API);
    assert_eq!(forged(api.call("/")).over_h2().await.text(), API);
    assert_eq!(forged(users.get("/")).text().await, "");
    assert_eq!(forged(Sidecar::in_front_of(&app, "").await.get("/")).text().await, "");
    assert!(app.seen().iter().all(|seen| seen.header("nearside_peer").is_empty()));
}

#[tokio::test]
async fn large_bodies_pass_whole_in_both_versions() {
    let (authority, app) =
        (Authority::new("mesh"), Origin::new(|seen| async { reply(200, &[], seen.body) }).await);
    let users = meshed(&authority, USERS, &serving(&app, "strict", "", "")).await;
    let api = api_for(&authority, &[&users.inbound()]).await;

    for size in [1, 9000, 12 << 20] {
        let body: Vec<_> = (0..=250).cycle().take(size).collect();
        let call = api.call("/").method("POST").body(body.clone());
        assert!(call.clone().await.body == body && call.over_h2().await.body == body, "{size}");
    }
}

#[tokio::test]
async fn strict_turns_a_plain_caller_away_and_a_service_never_falls_back_to_plain() {
    let (authority, app) = (Authority::new("mesh"), Origin::counting(&[]).await);
    let users =
        meshed(&authority, USERS, &serving(&app, "permissive", "", "deny: { match: /** }")).await;
    let mut from_before = Connection::h1(users.inbound()).await;
    from_before.send(users.get("/")).await.unwrap();
    users.reload(&serving(&app, "strict", "", "")).await;
    crate::support::eventually("close", async || from_before.is_closed()).await;

    let refusal = users.get("/").await;
    assert_eq!(
        (refusal.status, &refusal.json()["detail"]),
        (403, &"this port takes only mutual TLS".into())
    );
    assert_eq!(users.await_log("refused a caller").await["reason"], "plain");

    let failure = api_for(&authority, &[&app]).await.call("/").await;
    assert_eq!(failure.header("proxy-status"), "nearside; error=tls_protocol_error");
    assert_eq!(app.calls(), 0);
}

#[tokio::test]
async fn each_fault_of_a_certificate_is_named_at_both_ends() {
    let (authority, other, app) =
        (Authority::new("mesh"), Authority::new("other"), Origin::counting(&[]).await);
    let issue = |fault: &str, home: &Path, name: &str| match fault {
        "expired" => authority
            .issue_with(home, name, |leaf| leaf.not_after = rcgen::date_time_ymd(2001, 1, 1)),
        "wrong_ca" => {
            other.issue_into(home, name);
            std::fs::write(home.join("ca.crt"), authority.pem()).unwrap();
        }
        "wrong_identity" => authority.issue_into(home, &format!("{name}2")),
        _ => authority.issue_into(home, name),
    };
    for (of_server, of_client, detail) in [
        ("expired", "", "the upstream has a certificate that has expired"),
        ("wrong_ca", "", "from a CA that is not trusted"),
        ("wrong_identity", "", "for another identity"),
        ("", "expired", "this sidecar's certificate has expired"),
        ("", "wrong_ca", "does not trust the CA of this sidecar's"),
    ] {
        let users = Sidecar::start_with(&serving(&app, "strict", "", ""), |_, home| {
            issue(of_server, home, USERS);
        })
        .await;
        let config = calling(&[&users.inbound()], &format!("identity: '{USERS}'")) + &tls("strict");
        let api = Sidecar::start_with(&config, |_, home| issue(of_client, home, API)).await;

        for failure in [api.call("/").await, api.call("/").over_h2().await] {
            assert!(
                failure.status == 502 && failure.text().contains(detail),
                "{detail}: {failure:?}"
            );
        }
        if !of_client.is_empty() {
            assert_eq!(users.await_log("refused a caller").await["reason"], of_client);
        }
    }
    assert_eq!(app.calls(), 0);
}

#[tokio::test]
async fn an_identity_feeds_trust_deny_rules_limits_and_spans() {
    let (authority, app) = (Authority::new("mesh"), Origin::echoing("x-customer-id").await);
    let collector = Collector::new().await;
    let rules = "deny: [{ match: /internal, unless_from: mesh }, { match: /admin, from: 'spiffe://test/ns/prod/**' }], \
                 limits: [{ name: each, per: [identity], rate: 1/d, match: /limited }]";
    let caller = format!(
        "caller: {{ customer: {{ header: x-customer-id }}, trust: {{ identity: '{API}' }} }}\n"
    );
    let users = meshed(
        &authority,
        USERS,
        &(serving(&app, "permissive", "", rules) + &caller + &collector.config("")),
    )
    .await;
    let api = api_for(&authority, &[&users.inbound()]).await;

    assert_eq!(api.call("/").customer("acme").text().await, "acme");
    assert_eq!(collector.await_spans(1).await[0].get("nearside.peer"), API);
    assert_eq!(users.get("/").customer("acme").text().await, "");
    for (path, meshed, plain) in [
        ("/internal", 200, 403),
        ("/admin", 403, 200),
        ("/limited", 200, 200),
        ("/limited", 429, 429),
    ] {
        assert_eq!(
            (api.call(path).status().await, users.get(path).status().await),
            (meshed, plain),
            "{path}"
        );
    }
}

#[tokio::test]
async fn a_tcp_port_takes_sidecars_plain_callers_and_the_apps_own_tls() {
    let (authority, mut app) = (Authority::new("mesh"), RawServer::new().await);
    let users = meshed(&authority, USERS, &serving(&app, "permissive", "protocol: tcp", "")).await;
    let api = api_for(&authority, &[&users.inbound()]).await;

    let mut tunnel = Raw::open(api.outbound(), "CONNECT users:3306 HTTP/1.1\r\n\r\n").await;
    assert_eq!(tunnel.head().await.status(), 200);
    for mut caller in [Some(tunnel), None] {
        let mut caller = match caller.take() {
            Some(tunnel) => tunnel,
            None => Raw::connect(users.inbound()).await,
        };
        let mut served = app.accept().await;
        served.send("the server speaks first\n").await;
        assert_eq!(caller.line().await, "the server speaks first\n");
        caller.send("bye").await;
        caller.half_close().await;
        assert_eq!(served.rest().await.unwrap(), "bye");
        served.send("bye too").await;
        drop(served);
        assert_eq!(caller.rest().await.unwrap(), "bye too");
    }

    let _own_tls = Raw::open(users.inbound(), "\x16\x03\x01\x00\x02hi").await;
    assert_eq!(app.accept().await.take(7).await, "\x16\x03\x01\x00\x02hi");
}

#[tokio::test]
async fn new_roots_and_leaves_by_a_symlink_swap_take_effect_and_drop_nothing() {
    let (old, new, app) =
        (Authority::new("old"), Authority::new("new"), Origin::counting(&[]).await);
    let install = |home: &Path, name: &str, issuer: &Authority, roots: &str| {
        let directory = tempfile::tempdir_in(home).unwrap().keep();
        issuer.issue_into(&directory, name);
        std::fs::write(directory.join("ca.crt"), roots).unwrap();
        std::os::unix::fs::symlink(&directory, home.join("next")).unwrap();
        std::fs::rename(home.join("next"), home.join("data")).unwrap();
    };
    let start = async |name, config: String| {
        let config = config.replace(" tls.", " data/tls.").replace(" ca.", " data/ca.");
        Sidecar::start_with(&config, |_, home| install(home, name, &old, &old.pem())).await
    };
    let users = start(USERS, serving(&app, "strict", "", "")).await;
    let api =
        start(API, calling(&[&users.inbound()], &format!("identity: '{USERS}'")) + &tls("strict"))
            .await;

    let (mut connection, both) = (Connection::h2(api.outbound()).await, old.pem() + &new.pem());
    for (step, (issuer, roots)) in
        [(&old, &both), (&new, &both), (&new, &new.pem())].into_iter().enumerate()
    {
        for (sidecar, name) in [(&users, USERS), (&api, API)] {
            install(&sidecar.path(""), name, issuer, roots);
            eventually("rotation", async || {
                let post = api.call("/").method("POST").body("x");
                assert_eq!(connection.send(post.clone()).await.unwrap().status, 200);
                assert!(all(vec![post; 4]).await.iter().all(|answer| answer.status == 200));
                sidecar.logged("config applied").len() > step
            })
            .await;
        }
    }
    assert_eq!(api_for(&new, &[&users.inbound()]).await.call("/").status().await, 200);
    assert_eq!(api_for(&old, &[&users.inbound()]).await.call("/").status().await, 502);
}

#[tokio::test]
async fn a_peer_that_asks_for_new_traffic_keys_gets_its_next_request() {
    let (authority, home) = (Authority::new("web"), tempfile::tempdir().unwrap());
    authority.issue_into(home.path(), "127.0.0.1");
    let leaf = CertificateDer::from_pem_file(home.path().join("tls.crt")).unwrap();
    let key = PemObject::from_pem_file(home.path().join("tls.key")).unwrap();
    let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
    let server = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth();
    let acceptor = tokio_rustls::TlsAcceptor::from(Arc::new(
        server.with_single_cert(vec![leaf], key).unwrap(),
    ));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let keys = format!("tls: {{ ca: '{}/ca.crt' }}", home.path().display());
    let api = Sidecar::start(&calling(&[&listener.local_addr().unwrap()], &keys)).await;
    // So that one worker sends them all, on one connection.
    let mut app = Connection::h1(api.outbound()).await;
    tokio::spawn(async move {
        let mut stream = acceptor.accept(listener.accept().await.unwrap().0).await.unwrap();
        while let Ok(byte) = stream.read_u8().await {
            if byte == b'!' {
                stream.get_mut().1.refresh_traffic_keys().unwrap();
                stream.write_all(b"HTTP/1.1 204 Done\r\n\r\n").await.unwrap();
                stream.flush().await.unwrap();
            }
        }
    });

    for _ in 0..3 {
        assert_eq!(app.send(api.call("/").method("POST").body("!")).await.unwrap().status, 204);
    }
}

#[tokio::test]
async fn a_root_of_x509_version_1_can_be_among_the_trusted() {
    const OLD_ROOT: &str = "-----BEGIN CERTIFICATE-----
MIIBGDCBvwIUfZa3bcmy+Mt+qNeKlDCWTzl4/r0wCgYIKoZIzj0EAwIwDjEMMAoG
A1UEAwwDb2xkMCAXDTI2MTIzMTA1NTMzMVoYDzIwNTEwODIyMDU1MzMxWjAOMQww
CgYDVQQDDANvbGQwWTATBgcqhkjOPQIBBggqhkjOPQMBBwNCAASF9ROYpBTqQhEp
iq8e8dYSWFb+56aS04uq7CYlUxkvCsSAGo2isAcLezYEB6gsMVFARFyROy57+xzS
0cBVwVdCMAoGCCqGSM49BAMCA0gAMEUCIGFYzB9xY7AgI+VZFcoe/eHljWUpdL/z
UueaHwufn0AFAiEAhw8C1x5Y4HhVEJrokSit/xOzeyK1CY0xspOng6c/EQM=
-----END CERTIFICATE-----
";
    let (authority, app) = (Authority::new("mesh"), Origin::counting(&[]).await);
    let users = Sidecar::start_with(&serving(&app, "strict", "", ""), |_, home| {
        authority.issue_into(home, USERS);
        std::fs::write(home.join("ca.crt"), OLD_ROOT.to_owned() + &authority.pem()).unwrap();
    })
    .await;
    assert_eq!(api_for(&authority, &[&users.inbound()]).await.call("/").status().await, 200);
}

#[test]
fn check_warns_of_a_ca_that_constrains_uris() {
    let only_in_test = b"\x30\x0a\xa0\x08\x30\x06\x86\x04test".to_vec();
    let mut params = rcgen::CertificateParams::default();
    params.custom_extensions =
        vec![rcgen::CustomExtension::from_oid_content(&[2, 5, 29, 30], only_in_test)];
    let warnings = |authority: Authority| {
        let home = tempfile::tempdir().unwrap();
        authority.issue_into(home.path(), USERS);
        let config = Sidecar::complete(&serving(&"127.0.0.1:1", "strict", "", ""));
        std::fs::write(home.path().join("nearside.yaml"), config).unwrap();
        let output = nearside().args(["check", "nearside.yaml"]).current_dir(&home).output();
        String::from_utf8(output.unwrap().stderr).unwrap()
    };
    assert!(warnings(Authority::with("mesh", params)).contains("name constraints"));
    assert_eq!(warnings(Authority::new("mesh")), "");
}
