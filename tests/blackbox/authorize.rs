//! Another server decides whether a request reaches the app.

mod bodies;
mod firewall;

use std::fmt::Display;

use crate::support::{DeadPort, Origin, Raw, RawServer, Sidecar, nearside, reply};

const GRPC: &str = "application/grpc";

fn config(app: &impl Display, rules: &str, more: &str) -> String {
    format!(
        "inbound: {{ ports: {{ listen: '127.0.0.1:0', app: '{app}' }}, authorize: [{rules}], {more} }}\n"
    )
}

fn rule(server: &impl Display, keys: &str) -> String {
    format!("{{ name: guard, url: 'http://{server}', timeout: 20s, {keys} }}")
}

async fn guarded(app: &impl Display, server: &impl Display, keys: &str) -> Sidecar {
    Sidecar::start(&config(app, &rule(server, keys), "")).await
}

/// Refuses what has `evil` in its target or body. It names the user of a bearer token.
async fn server() -> Origin {
    Origin::new(async |seen| {
        if seen.target.contains("evil") || String::from_utf8_lossy(&seen.body).contains("evil") {
            return reply(401, &[("www-authenticate", "Bearer")], "no");
        }
        let user = seen.header("authorization").strip_prefix("Bearer ");
        let headers: Vec<_> =
            user.map(|own| ("x-user", own)).into_iter().chain([("x-other", "1")]).collect();
        reply(200, &headers, "fine")
    })
    .await
}

#[tokio::test]
async fn the_server_sees_the_request_and_its_refusal_is_the_callers() {
    let (app, server) = (Origin::counting(&[]).await, server().await);
    let sidecar =
        guarded(&app, &format!("{server}/check/"), "match: /api/**, except: /api/open").await;
    let call = sidecar.get("/api/a?b=%20").method("PUT").header("host", "shop").body("unseen evil");
    let call =
        call.header("cookie", "a=1").header("cookie", "b=2").header("x-forwarded-for", "192.0.2.1");
    assert_eq!(call.over_h2().await.status, 200);
    let asked = &server.seen()[0];
    assert_eq!(
        (asked.method.as_str(), &*asked.target, &asked.body[..]),
        ("PUT", "/check/api/a?b=%20", &b""[..])
    );
    let headers =
        ["host", "cookie", "x-forwarded-for", "content-length"].map(|name| asked.header(name));
    assert_eq!(headers, ["shop", "a=1; b=2", "192.0.2.1,127.0.0.1", "0"]);
    assert_eq!(
        (&app.seen()[0].body[..], app.seen()[0].header("x-other")),
        (&b"unseen evil"[..], "")
    );

    let refused = sidecar.get("/api/evil").await;
    assert_eq!(
        (refused.status, refused.text(), refused.header("www-authenticate")),
        (401, "no".into(), "Bearer".into())
    );
    let call = sidecar.get("/api/evil").method("POST").header("content-type", GRPC);
    assert_eq!(call.over_h2().await.header("grpc-status"), "16");
    for (path, status) in
        [("/API/evil", 401), ("//api/evil", 401), ("/api/open/../../x/../api/a", 400)]
    {
        assert_eq!(sidecar.get(path).status().await, status, "{path}");
    }
    assert_eq!(app.calls(), 1);
    for path in ["/api/open?evil", "/evil"] {
        assert_eq!(sidecar.get(path).status().await, 200);
    }
    assert_eq!(sidecar.metric("nearside_authorize_refusals_total", &["guard"]).await, 5);
    assert_eq!(sidecar.admin("/status").await.json()["rules"][0]["kind"], "authorize");
}

#[tokio::test]
async fn named_headers_come_from_the_server_and_never_from_a_caller() {
    let (mut app, server) = (RawServer::new().await, server().await);
    let sidecar = guarded(&app, &server, "except: /open, headers: [x-user, authorization]").await;
    let forged = "X-User: root\r\nx_user: root\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX-User: root\r\n\r\n";
    for (path, more, user) in [
        ("/", "Authorization: Bearer ann\r\n", "ann"),
        ("/", "Authorization: Bearer ann\r\nConnection: x-user\r\n", "ann"),
        ("/", "", ""),
        ("/open", "Authorization: Bearer ann\r\n", ""),
    ] {
        let _caller = Raw::open(
            sidecar.inbound(),
            format!("POST {path} HTTP/1.1\r\nHost: a\r\n{more}{forged}"),
        )
        .await;
        let seen = app.answer("HTTP/1.1 204 No Content\r\n\r\n").await;
        assert_eq!((seen.header("x-user"), seen.header("authorization")), (user, ""));
        assert!(!format!("{seen:?}").contains("root"), "{seen:?}");
    }
}

#[tokio::test]
async fn a_server_that_is_down_slow_or_answers_nonsense_lets_nothing_in_unless_the_rule_says_so() {
    let (app, dead, mut server) =
        (Origin::echoing("x-user").await, DeadPort::new(), RawServer::new().await);
    let silent = RawServer::new().await;
    for (on_error, status) in [("", 503), ("on_error: pass", 200)] {
        let (keys, before) = (format!("headers: x-user, {on_error}"), app.calls());
        let check = |answer: crate::support::Answer, cause: &str| {
            assert_eq!(answer.status, status, "{cause}");
            assert!(
                if status == 200 { answer.body.is_empty() } else { answer.text().contains(cause) },
                "{answer:?}"
            );
        };
        let sidecar = guarded(&app, &dead.address, &keys).await;
        check(sidecar.get("/").header("x-user", "root").await, "refused the connection");
        sidecar.reload(&config(&app, &rule(&silent, &keys).replace("20s", "50ms"), "")).await;
        check(sidecar.get("/").await, "no answer came within 50ms");
        sidecar.reload(&config(&app, &rule(&server, &keys), "")).await;
        for (nonsense, cause) in [
            ("SSH-2.0-OpenSSH\r\n", "version of HTTP"),
            ("", "closed the connection"),
            ("HTTP/1.1 204 No Content\r\nX-User: root\r\n\r\n", "the answer was 204"),
            ("HTTP/1.1 304 Not Modified\r\n\r\n", "the answer was 304"),
            ("HTTP/1.1 500 Oops\r\nContent-Length: 0\r\n\r\n", "the answer was 500"),
            ("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ncut", "broke off"),
            ("HTTP/1.1 200 OK\r\nGrpc-Status: 14\r\nContent-Length: 0\r\n\r\n", "UNAVAILABLE"),
            ("HTTP/1.1 101 Switching Protocols\r\n\r\n", "no verdict"),
        ] {
            let answer = tokio::spawn(sidecar.get("/").into_future());
            let mut asked = server.accept().await;
            asked.message().await;
            asked.send(nonsense).await;
            drop(asked);
            check(answer.await.unwrap(), cause);
        }
        assert_eq!(app.calls() - before, if status == 200 { 10 } else { 0 });
        assert_eq!(sidecar.metric("nearside_authorize_checks_total", &["failed"]).await, 10);
        sidecar.await_log("an authorization server gave no verdict").await;
    }
}

#[tokio::test]
async fn an_observed_rule_only_counts_and_the_sidecars_own_mode_opens_nothing() {
    let (app, server) = (Origin::echoing("x-user").await, server().await);
    let sidecar = guarded(&app, &server, "mode: observe, headers: x-user, body: 8B").await;
    for (path, body) in [("/evil", ""), ("/", "evil"), ("/", "much too long"), ("/", "good")] {
        let call =
            sidecar.get(path).method("POST").bearer("ann").header("x-user", "mine").body(body);
        assert_eq!(call.text().await, "mine");
        assert_eq!(app.seen().pop().unwrap().body, body);
    }
    assert_eq!(
        sidecar.metric("nearside_observed_refusals_total", &["authorize", "guard"]).await,
        3
    );
    for mode in ["observe", "bypass"] {
        sidecar.reload(&format!("mode: {mode}\n{}", config(&app, &rule(&server, ""), ""))).await;
        assert_eq!(sidecar.get("/evil").status().await, 401);
    }
}

#[tokio::test]
async fn rules_are_asked_in_turn_after_the_limits_and_a_page_can_read_a_refusal() {
    let (app, first, second) =
        (Origin::counting(&[]).await, server().await, Origin::counting(&[]).await);
    let rules = format!(
        "{}, {}",
        rule(&first, "headers: x-user"),
        rule(&second, "").replace("guard", "next")
    );
    let more =
        "limits: { name: all, rate: 2/h }, refusals: { allow_origins: 'https://shop.example' }";
    let sidecar = Sidecar::start(&config(&app, &rules, more)).await;
    assert_eq!(sidecar.get("/").bearer("ann").status().await, 200);
    let refused = sidecar.get("/evil").header("origin", "https://shop.example").await;
    assert_eq!(refused.header("access-control-allow-origin"), "https://shop.example");
    assert_eq!(sidecar.get("/").status().await, 429);
    assert_eq!((first.calls(), second.calls(), second.seen()[0].header("x-user")), (2, 1, "ann"));
}

#[tokio::test]
async fn an_upgrade_is_asked_about_as_a_plain_request_and_h2c_opens_no_way_round() {
    let (mut app, server) = (RawServer::new().await, server().await);
    let sidecar = guarded(&app, &server, "body: 1KiB").await;
    let upgrade = |path, to| {
        format!("GET {path} HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: {to}\r\n\r\n")
    };
    assert_eq!(
        Raw::open(sidecar.inbound(), upgrade("/evil", "websocket")).await.head().await.status(),
        401
    );

    let mut caller = Raw::open(sidecar.inbound(), upgrade("/", "websocket")).await;
    let mut accepted = app.accept().await;
    assert_eq!(accepted.head().await.header("upgrade"), "websocket");
    accepted.send("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nhi").await;
    assert_eq!((caller.head().await.status(), &*caller.take(2).await), (101, "hi"));
    assert_eq!(server.seen()[1].header("upgrade"), "");

    let _caller = Raw::open(sidecar.inbound(), upgrade("/", "h2c")).await;
    assert_eq!(app.accept().await.head().await.header("upgrade"), "");
}

#[tokio::test]
async fn a_server_that_is_behind_its_own_rule_ends_in_an_error() {
    let (app, port) = (Origin::counting(&[]).await, DeadPort::lent());
    let one = guarded(&app, &port.address, "").await;
    let looped = config(&app, &rule(&one.inbound(), ""), "")
        .replace("127.0.0.1:0", &port.address.to_string());
    let _other = Sidecar::start(&looped).await;
    assert_eq!((one.get("/").status().await, app.calls()), (503, 0));
    assert_eq!(one.metric("nearside_authorize_checks_total", &[]).await, 2);
}

#[test]
fn mistakes_are_named() {
    for (rules, said) in [
        (rule(&"a?b", ""), "the URL has a query"),
        (rule(&"127.0.0.1:6472", ""), "the sidecar's own `admin.listen`"),
        (rule(&"a", "on_large_body: partial"), "`on_large_body` would do nothing"),
        (rule(&"a", "body: 1GiB"), "`body` is out of range"),
        (rule(&"a", "headers: content-length"), "belongs to each request"),
        (format!("{0}, {0}", rule(&"a", "")), "two rules are named `guard`"),
        (rule(&"a", "headers: x-customer-id"), "limits do not see the `x-customer-id`"),
    ] {
        let (file, limit) =
            (tempfile::NamedTempFile::new().unwrap(), "limits: { name: a, rate: 1/s }");
        let common = "version: 1\nadmin: { listen: '127.0.0.1:6472' }\ncaller: { customer: { header: x-customer-id } }";
        std::fs::write(&file, format!("{common}\n{}", config(&"a:1", &rules, limit))).unwrap();
        let output = nearside().arg("check").arg(file.path()).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(text.contains(said), "{rules}: {text}");
    }
}

#[tokio::test]
async fn a_refusal_whose_body_is_cut_short_is_still_a_refusal() {
    let (app, mut server) = (Origin::counting(&[]).await, RawServer::new().await);
    let sidecar = guarded(&app, &server, "on_error: pass").await;
    let refuse = async {
        let mut asked = server.accept().await;
        asked.head().await;
        asked.send("HTTP/1.1 403 No\r\nContent-Length: 9\r\n\r\nno").await;
    };
    assert_eq!((tokio::join!(sidecar.get("/").status(), refuse).0, app.calls()), (403, 0));
}

#[tokio::test]
async fn an_answer_that_varies_by_a_header_of_the_servers_is_private() {
    let (app, server) = (Origin::counting(&[("vary", "X-User")]).await, server().await);
    let sidecar = guarded(&app, &server, "headers: [x-user]").await;
    assert_eq!(sidecar.get("/").bearer("ann").await.header("cache-control"), "private");
}

#[tokio::test]
async fn the_apps_calls_inherit_the_user_that_the_server_names_and_never_the_claimed_one() {
    let (users, server, mut app) =
        (Origin::echoing("x-user").await, server().await, RawServer::new().await);
    let config = config(&app, &rule(&server, "headers: [x-user], except: /open"), "")
        + &format!(
            "caller: {{ user: {{ header: x-user }} }}\ncontext: {{ keys: [{{ env: KEY }}] }}\n\
             outbound: {{ listen: '127.0.0.1:0' }}\nservices: {{ users: {{ endpoints: '{users}', send_context: true }} }}"
        );
    let sidecar = Sidecar::start_with(&config, |command, _| {
        command.env("KEY", "k".repeat(32));
    })
    .await;
    for (path, user) in [("/", "bob"), ("/open", "")] {
        let head = format!(
            "GET {path} HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer bob\r\nX-User: ann\r\n\r\n"
        );
        let _caller = Raw::open(sidecar.inbound(), head).await;
        let mut accepted = app.accept().await;
        let state = accepted.head().await.header("tracestate").to_owned();
        assert_eq!(sidecar.call("/").header("tracestate", &state).text().await, user);
    }
}
