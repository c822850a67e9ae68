//! `cache: {}` is an RFC 9111 cache.

use serde_json::{Value, json};

use crate::support::{Origin, Program, Sidecar, reply};

const STANDARD: &str = "cache: {}";
const HOUR: (&str, &str) = ("cache-control", "max-age=3600");

#[tokio::test]
async fn the_origins_headers_decide_and_no_freshness_is_guessed() {
    for (headers, calls) in [
        (&[HOUR][..], 1),
        (&[("expires", "Fri, 01 Jan 2100 00:00:00 GMT")], 1),
        (&[HOUR, ("age", "3600")], 2),
        (&[("cache-control", "max-age=3600, s-maxage=0")], 2),
        (&[("expires", "0")], 2),
        (&[("last-modified", "Sun, 06 Nov 1994 08:49:37 GMT")], 2),
    ] {
        let users = Origin::counting(headers).await;
        let sidecar = Sidecar::calling(&users, STANDARD).await;

        sidecar.call("/a").await;
        sidecar.call("/a").await;

        assert_eq!(users.calls(), calls, "{headers:?}");
    }
}

#[tokio::test]
async fn an_authorised_answer_is_shared_widely_only_if_the_origin_allows_it() {
    for (share, headers, calls) in [
        ("everyone", &[HOUR], 2),
        ("everyone", &[("cache-control", "public, max-age=3600")], 1),
        ("exact", &[HOUR], 1),
    ] {
        let users = Origin::counting(headers).await;
        let sidecar = Sidecar::calling(&users, &format!("share: {share}, {STANDARD}")).await;

        sidecar.call("/a").bearer("ann").await;
        sidecar.call("/a").bearer("ann").await;

        assert_eq!(users.calls(), calls, "{share} {headers:?}");
    }
}

#[tokio::test]
async fn head_ranges_and_304s_are_answered_from_what_is_stored() {
    let users =
        Origin::new(|_| async { reply(200, &[HOUR, ("etag", "\"v1\"")], "0123456789") }).await;
    let sidecar = Sidecar::calling(&users, STANDARD).await;
    sidecar.call("/a").await;
    let range = |bytes| sidecar.call("/a").header("range", bytes);

    let head = sidecar.call("/a").method("HEAD").await;
    let part = range("bytes=2-4").await;

    assert_eq!(
        (head.status, head.header("content-length"), head.text()),
        (200, "10".into(), String::new())
    );
    assert_eq!(
        (part.status, part.header("content-range"), part.text()),
        (206, "bytes 2-4/10".into(), "234".into())
    );
    assert_eq!(range("bytes=10-").status().await, 416);
    assert_eq!(range("bytes=2-4").header("if-range", "\"v0\"").text().await, "0123456789");
    assert_eq!(sidecar.call("/a").header("if-none-match", "W/\"v1\"").status().await, 304);
    assert_eq!(users.calls(), 1);
}

#[tokio::test]
async fn a_head_from_the_cache_has_no_body_on_http2_either() {
    let users = Origin::counting(&[HOUR]).await;
    let sidecar = Sidecar::calling(&users, STANDARD).await;
    sidecar.call("/a").over_h2().await;

    let head = sidecar.call("/a").method("HEAD").over_h2().await;

    assert_eq!((head.header("cache-status"), head.text()), ("nearside; hit".into(), String::new()));
}

#[tokio::test]
async fn a_part_is_given_only_for_the_range_that_asked_for_it() {
    let users = Origin::new(|seen| async move {
        let range = seen.header("range").to_owned();
        reply(if range.is_empty() { 200 } else { 206 }, &[HOUR], range)
    });
    let users = users.await;
    let sidecar = Sidecar::calling(&users, STANDARD).await;

    for range in ["bytes=0-1", "bytes=2-3", "bytes=0-1"] {
        assert_eq!(sidecar.call("/a").header("range", range).text().await, range);
    }
    assert_eq!((sidecar.call("/a").status().await, users.calls()), (200, 3));
}

#[tokio::test]
async fn the_order_of_equally_weighted_languages_still_counts() {
    let users = Origin::new(|seen| async move {
        let first = &seen.header("accept-language")[..2];
        reply(
            200,
            &[HOUR, ("vary", "accept-language"), ("content-language", first)],
            first.to_owned(),
        )
    });
    let users = users.await;
    let sidecar = Sidecar::calling(&users, &format!("share: everyone, {STANDARD}")).await;

    for (languages, answer) in [("en, de", "en"), ("de, en", "de"), ("de, fi;q=0.5", "de")] {
        assert_eq!(sidecar.call("/a").header("accept-language", languages).text().await, answer);
    }
    assert_eq!(users.calls(), 2);
}

/// docs/cache.md gives the reason for each failure.
#[tokio::test]
#[ignore = "needs node, and `npm install` in tests/peers"]
async fn the_http_cache_tests_suite_fails_only_where_it_is_meant_to() {
    let (_server, origin) = Program::serve("node cache_suite.mjs serve");
    let route = format!("share: everyone, {STANDARD}");
    // Each of these hundreds of writes could by chance outdate another test's path.
    let setup = "routes: [{ match: 'PUT /config/**', read_only: true }, ";
    let config = Sidecar::calling_config(&origin, &route).replace("routes: [", setup)
        + "    listen: 127.0.0.1:0";
    let sidecar = Sidecar::start(&config).await;

    let run = format!("node cache_suite.mjs run http://{}", sidecar.address("services.users"));
    let score: Value = serde_json::from_str(&Program::output(&run).await).unwrap();

    println!("{score:#}");
    let failed: Vec<_> = score["required"]["failed"].as_object().unwrap().keys().collect();
    let meant_to_fail = [
        "age-parse-nonnumeric",
        "age-parse-negative",
        "age-parse-float",
        "age-parse-prefix-twoline",
        "age-parse-dup-0",
        "age-parse-dup-0-twoline",
        "age-parse-dup-old",
        "age-parse-parameter",
        "age-parse-numeric-parameter",
        "stale-close-must-revalidate",
        "stale-close-proxy-revalidate",
        "stale-close-no-cache",
        "stale-close-s-maxage=2",
        "headers-store-Set-Cookie",
        "headers-store-Transfer-Encoding",
        "304-etag-update-response-ETag",
        "304-etag-update-response-Set-Cookie",
    ];
    assert_eq!(failed, meant_to_fail);
    assert_eq!(
        (&score["required"]["total"], &score["optimal"]["total"]),
        (&json!(157), &json!(86))
    );
    assert!(score["optimal"]["passed"].as_u64() >= Some(70));
}

#[tokio::test]
async fn max_stale_gets_an_expired_answer_that_has_no_validator() {
    let users = Origin::counting(&[("cache-control", "max-age=100"), ("age", "130")]).await;
    let sidecar = Sidecar::calling(&users, "cache: {}").await;
    let with = |directive| sidecar.call("/").header("cache-control", directive).text();

    assert_eq!([sidecar.call("/").text().await, with("max-stale=20").await], ["1", "2"]);
    assert_eq!(with("max-stale=100").await, "2");
}
