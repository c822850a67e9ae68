//! POST on a `read_only` route, GET with a body, and QUERY.

use super::{JSON, MINUTE, calling, post, sent_for_two};
use crate::support::{Origin, Sidecar, all, reply};

const SEARCH: &str = "match: POST /search, read_only: true";

#[tokio::test]
async fn the_method_the_body_and_how_to_read_it_count_under_every_share() {
    for share in ["exact", "everyone"] {
        let users = Origin::counting(&[]).await;
        let rest = format!("share: {share}, {MINUTE}");
        let routes = format!("{{ {SEARCH}, {rest} }}, {{ match: /search, {rest} }}");
        let sidecar = calling(&users, &routes).await;
        let call = |method, kind, body: &'static str| {
            sidecar.call("/search").method(method).header("content-type", kind).body(body)
        };
        let calls = [
            call("POST", JSON, "{}"),
            call("POST", JSON, "{ }"),
            call("POST", JSON, ""),
            call("POST", "text/plain", "{}"),
            call("POST", JSON, "{}").header("content-encoding", "gzip"),
            post(&sidecar, "/search?page=2", "{}"),
            call("GET", JSON, "{}"),
            call("GET", JSON, "[]"),
            call("GET", JSON, ""),
            call("QUERY", JSON, "{}"),
            call("QUERY", JSON, "[]"),
            call("QUERY", JSON, ""),
        ];

        for round in 0..2 {
            for (number, call) in (1..).zip(&calls) {
                assert_eq!(call.clone().text().await, format!("{number}"), "{share}, {round}");
            }
        }
    }
}

#[tokio::test]
async fn callers_with_different_credentials_never_share_a_search() {
    let users = Origin::echoing("authorization").await;
    let sidecar = calling(&users, &format!("{{ {SEARCH}, {MINUTE} }}")).await;

    for name in ["ann", "bob", "ann", "bob"] {
        let answer = post(&sidecar, "/search", "{}").bearer(name).text().await;
        assert_eq!(answer, format!("Bearer {name}"));
    }
    assert_eq!(users.calls(), 2);
}

#[tokio::test]
async fn a_body_is_shared_only_where_the_route_says_so() {
    let users = Origin::counting(&[("cache-control", "max-age=60")]).await;
    let routes = format!(
        "{{ match: /any, read_only: true, {MINUTE} }}, \
         {{ match: [POST /mixed, GET /mixed], read_only: true, {MINUTE} }}, \
         {{ match: /plain, {MINUTE} }}, {{ match: /standard, cache: {{}} }}"
    );
    let sidecar = calling(&users, &routes).await;

    for (method, target) in [
        ("POST", "/any"),
        ("PUT", "/any"),
        ("POST", "/mixed"),
        ("POST", "/plain"),
        ("GET", "/standard"),
        ("QUERY", "/standard"),
    ] {
        let call = sidecar.call(target).method(method).body("{}");
        assert_eq!(sent_for_two(&users, call).await, ["{}"; 2], "{method} {target}");
    }
}

#[tokio::test]
async fn a_body_past_max_body_arrives_whole_every_time() {
    let users = Origin::counting(&[]).await;
    let routes = format!(
        "{{ {SEARCH}, max_body: 8, {MINUTE} }}, {{ match: POST /usual, read_only: true, {MINUTE} }}"
    );
    let sidecar = calling(&users, &routes).await;

    for (target, size, times) in
        [("/search", 8, 1), ("/search", 9, 2), ("/usual", 65_536, 1), ("/usual", 300_000, 2)]
    {
        for (letter, is_chunked) in [("a", false), ("b", true)] {
            let body = letter.repeat(size);
            let call = post(&sidecar, target, body.clone());
            let call = if is_chunked { call.header("transfer-encoding", "chunked") } else { call };
            let sent = sent_for_two(&users, call).await;
            assert!(sent == vec![body; times], "{size} bytes, chunked: {is_chunked}");
        }
    }
}

#[tokio::test]
async fn concurrent_searches_make_one_fetch_for_each_body() {
    let (users, gate) = Origin::gated(|seen| reply(200, &[], seen.body)).await;
    let sidecar = calling(&users, &format!("{{ {SEARCH}, {MINUTE} }}")).await;
    let bodies: Vec<_> = (0..40).map(|number| (number % 4).to_string()).collect();

    let calls: Vec<_> = bodies.iter().map(|body| post(&sidecar, "/search", body.clone())).collect();
    let answers = tokio::spawn(all(calls));
    sidecar.await_metric("nearside_connections_accepted_total", &["outbound"], 40).await;
    users.await_calls(4).await;
    gate.open();

    for (answer, body) in answers.await.unwrap().iter().zip(bodies) {
        assert_eq!(answer.text(), body);
    }
    assert_eq!(users.calls(), 4);
}

#[tokio::test]
async fn a_write_outdates_every_search_of_a_path_and_a_search_outdates_nothing() {
    let users = Origin::counting(&[]).await;
    let routes =
        format!("{{ {SEARCH}, {MINUTE} }}, {{ match: PUT /items, invalidates: [/search] }}");
    let sidecar = calling(&users, &routes).await;
    let search = async |sidecar: &Sidecar| {
        [post(sidecar, "/search", "1").text().await, post(sidecar, "/search", "2").text().await]
    };

    assert_eq!([search(&sidecar).await, search(&sidecar).await], [["1", "2"]; 2]);
    sidecar.call("/items").method("PUT").await;
    assert_eq!(search(&sidecar).await, ["4", "5"]);
}

#[tokio::test]
async fn a_search_is_retried_with_its_body() {
    let users = Origin::new(|seen| async move {
        reply(if seen.number == 1 { 503 } else { 200 }, &[], seen.body)
    });
    let users = users.await;
    let sidecar = calling(&users, &format!("{{ {SEARCH}, {MINUTE} }}")).await;

    assert_eq!(sent_for_two(&users, post(&sidecar, "/search", "[1]")).await, ["[1]"; 2]);
    assert_eq!(post(&sidecar, "/search", "[1]").await.header("cache-status"), "nearside; hit");
}

#[tokio::test]
async fn protocols_that_hide_their_errors_in_a_200_are_never_shared() {
    let origin = Origin::counting(&[]).await;
    let sidecar =
        calling(&origin, &format!("{{ match: POST /a, read_only: true, {MINUTE} }}")).await;

    for kind in ["application/grpc-web+proto", "application/connect+json"] {
        let call = sidecar.call("/a").method("POST").header("content-type", kind).body("ask");
        assert_eq!(sent_for_two(&origin, call).await.len(), 2, "{kind}");
    }
}
