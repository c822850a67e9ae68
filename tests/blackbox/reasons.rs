//! Every call that is not saved has a reason.

use crate::support::{Call, Collector, Origin, Raw, Sidecar, all, eventually, nearside, reply};

const NOT_SAVED: &str = "nearside_calls_not_saved_total";
const ROUTES: &str = "
      - { match: POST /search, read_only: true, max_body: 10B, cache: { ttl: 1h } }
      - { match: GET /brief, cache: { ttl: 1ms } }
      - { match: GET /public/**, share: everyone, cache: { ttl: 1h } }
      - { match: GET /fact, propagate: { ttl: 1m } }
      - { match: GET /watched, cache: { ttl: 1h }, mode: observe }
      - { match: 'GET /items/{id}', batch: { request: 'GET /items?ids={ids}' } }
      - { match: '/users/**', cache: { ttl: 1h } }";

async fn start(more: &str) -> (Origin, Sidecar) {
    let users = Origin::new(|seen| async move {
        match seen.target.split(['/', '?']).next_back().unwrap() {
            "login" => reply(200, &[("set-cookie", "a=1")], ""),
            "absent" => reply(404, &[], ""),
            "huge" => reply(200, &[], vec![b'a'; 2 << 20]),
            "varied" => reply(200, &[("vary", "x-unit")], ""),
            ids if ids.starts_with("ids=") => {
                reply(200, &[], r#"[{"id":"1"},{"id":"2"},{"id":"3"}]"#)
            }
            _ => reply(200, &[], "{}"),
        }
    })
    .await;
    let config = format!(
        "outbound: {{ listen: '127.0.0.1:0' }}\ncontext: {{ keys: [{{ env: KEY }}] }}\n{more}\n\
         services:\n  users:\n    endpoints: ['{users}']\n    routes:{ROUTES}"
    );
    let sidecar = Sidecar::start_with(&config, |command, _| _ = command.env("KEY", "k".repeat(32)));
    (users, sidecar.await)
}

/// Makes the call, and checks that it alone was counted, and what its `Cache-Status` says.
async fn expect(sidecar: &Sidecar, call: Call, reason: &str, status: &str) {
    let label = format!("reason=\"{reason}\"");
    let counts =
        async || (sidecar.metric(NOT_SAVED, &[&label]).await, sidecar.metric(NOT_SAVED, &[]).await);
    let (before, answer) = (counts().await, call.await);
    assert_eq!(answer.header("cache-status").trim_start_matches("nearside; "), status, "{reason}");
    assert_eq!(counts().await, (before.0 + 1, before.1 + 1), "{reason}");
}

#[tokio::test]
async fn what_the_cache_never_looks_at_says_why() {
    let (_users, sidecar) = start("").await;
    let search = |body| sidecar.call("/search").method("POST").body(body);
    for (call, reason, status) in [
        (sidecar.call("/users/1").method("PUT"), "write", "fwd=method; detail=write"),
        (sidecar.call("/shop.Cart/GetCart").method("POST"), "write", "fwd=method; detail=write"),
        (sidecar.call("/user/1"), "no_route", "fwd=bypass; detail=no_route"),
        (search("a long question"), "too_large", "fwd=request; detail=too_large"),
        (search("a").header("if-match", "*"), "request", "fwd=request"),
        (sidecar.call("/users/1").header("cache-control", "no-store"), "request", "fwd=request"),
        (
            sidecar.call("/users/1").header("connection", "upgrade").header("upgrade", "websocket"),
            "stream",
            "fwd=request; detail=stream",
        ),
        (sidecar.call("/fact"), "no_context", "fwd=bypass; detail=no_context"),
        (sidecar.call("/items/1"), "unmerged", ""),
        (sidecar.call("/watched"), "cold", ""),
        (sidecar.call("/watched"), "observed", ""),
    ] {
        expect(&sidecar, call, reason, status).await;
    }
    Raw::open(sidecar.outbound(), "CONNECT users:80 HTTP/1.1\r\n\r\n").await.head().await;
    assert_eq!(sidecar.metric(NOT_SAVED, &["tunnel"]).await, 1);
}

#[tokio::test]
async fn a_miss_says_what_became_of_the_last_answer() {
    let (_users, sidecar) = start("").await;
    let get = |path| sidecar.call(path);
    for (path, reason) in
        [("/users/login", "response"), ("/users/absent", "response"), ("/users/huge", "too_large")]
    {
        expect(&sidecar, get(path), "cold", "fwd=miss").await;
        expect(&sidecar, get(path), reason, &format!("fwd=miss; detail={reason}")).await;
    }

    expect(&sidecar, get("/users/1"), "cold", "fwd=miss; stored").await;
    get("/users/1").method("PUT").await;
    expect(&sidecar, get("/users/1"), "invalidated", "fwd=miss; stored; detail=invalidated").await;
    sidecar.admin("/purge?all").method("POST").header("nearside-admin", "1").await;
    expect(&sidecar, get("/users/1"), "invalidated", "fwd=miss; stored; detail=invalidated").await;

    get("/brief").await;
    eventually("expiry", async || {
        get("/brief").await.header("cache-status").ends_with("detail=expired")
    })
    .await;
    assert_ne!(sidecar.metric(NOT_SAVED, &["expired"]).await, 0);
}

#[tokio::test]
async fn an_answer_that_the_cache_had_no_room_for_is_evicted() {
    let (_users, sidecar) = start("cache: { max_size: 8KiB }").await;
    eventually("an eviction", async || {
        all((0..40).map(|id| sidecar.call(&format!("/users/{id}")))).await;
        sidecar.metric(NOT_SAVED, &["evicted"]).await > 0
    })
    .await;
    assert_eq!(sidecar.metric(NOT_SAVED, &["cold"]).await, 40);
}

#[tokio::test]
async fn a_split_key_names_its_header_or_cookie_and_never_a_value() {
    let collector = Collector::new().await;
    let (_users, sidecar) = start(&collector.config("")).await;
    for (path, name, values, named, detail) in [
        ("/users/1", "x-nonce", ["a", "hunter2"], "x-nonce", "; detail=key_split:x-nonce"),
        (
            "/users/2",
            "cookie",
            ["a=1; _ga=1", "a=1; _ga=hunter2"],
            "cookie:_ga",
            "; detail=key_split:cookie:_ga",
        ),
        ("/public/varied", "x-unit", ["a", "hunter2"], "x-unit", "; detail=key_split:x-unit"),
        // The header would tell one caller what another has asked for.
        ("/users/3", "authorization", ["a", "hunter2"], "authorization", ""),
    ] {
        let [first, second] = values.map(|value| sidecar.call(path).header(name, value));
        expect(&sidecar, first, "cold", "fwd=miss; stored").await;
        expect(&sidecar, second, "key_split", &format!("fwd=miss; stored{detail}")).await;
        assert_eq!(sidecar.metric(NOT_SAVED, &[&format!("header=\"{named}\"")]).await, 1);
    }

    let spans = collector.await_spans(8).await;
    let said = |at: usize| {
        ["nearside.not_saved", "nearside.not_saved.header"].map(|key| spans[at].get(key))
    };
    assert_eq!([said(0), said(1)], [["cold", ""], ["key_split", "x-nonce"]]);
    let top = nearside()
        .args(["top", "--admin", &sidecar.address("admin").to_string()])
        .output()
        .unwrap();
    let top = String::from_utf8(top.stdout).unwrap();
    assert!(
        top.lines()
            .any(|line| line.starts_with("key_split x-nonce") && line.contains("users /users/**")),
        "{top}"
    );
    assert!(!(top + &sidecar.admin("/metrics").text().await).contains("hunter2"));
}

#[tokio::test]
async fn a_caller_is_not_told_that_another_has_asked_for_the_same() {
    let (_users, sidecar) = start("").await;
    for (path, name) in [("/users/1", "authorization"), ("/users/2", "cookie")] {
        let of = |user| sidecar.call(path).header(name, user).header("x-nonce", user);
        of("sid=ann").await;
        expect(&sidecar, of("sid=bob"), "key_split", "fwd=miss; stored").await;
    }
}

#[tokio::test]
async fn only_a_few_headers_of_a_route_get_a_series() {
    let (_users, sidecar) = start("").await;
    for number in 0..=20 {
        sidecar.call("/users/1").header(&format!("x-{number}"), "1").await;
    }
    assert_eq!(sidecar.metric(NOT_SAVED, &["key_split"]).await, 20);
    assert_eq!(sidecar.metric(NOT_SAVED, &["header=\"(other)\""]).await, 12);
}

#[tokio::test]
async fn each_call_is_either_saved_or_has_one_reason() {
    let (_users, sidecar) = start("").await;
    let paths = [
        "/items/1",
        "/items/2",
        "/items/3",
        "/items/4",
        "/users/1",
        "/users/login",
        "/brief",
        "/",
        "/watched",
    ];
    for _ in 0..10 {
        all(paths.iter().cycle().take(27).map(|path| sidecar.call(path))).await;
    }
    let saved = sidecar.metric("nearside_calls_saved_total", &[]).await;
    assert_eq!(saved + sidecar.metric(NOT_SAVED, &[]).await, 270);
    assert!(saved >= 29);
}
