//! Which stored answer a request may get, where RFC 9111 is easy to misread.

use crate::support::{Origin, Sidecar, reply};

const SHARED: &str = "share: everyone, cache: {}";
const HOUR: (&str, &str) = ("cache-control", "max-age=3600");

/// Its body and its tag count its requests.
async fn tagging() -> Origin {
    Origin::new(async |seen| {
        let tag = format!("\"{}\"", seen.number);
        let status = if seen.header("if-none-match").is_empty() { 200 } else { 304 };
        reply(status, &[HOUR, ("etag", &tag)], seen.number.to_string())
    })
    .await
}

#[tokio::test]
async fn on_http2_the_authority_is_the_host_that_keeps_answers_apart() {
    for (vary, keys) in [(&[HOUR, ("vary", "host")][..], ""), (&[HOUR], ", key_headers: [host]")] {
        let users = Origin::counting(vary).await;
        let config = Sidecar::calling_config(&users, &format!("{SHARED}{keys}"));
        let sidecar = Sidecar::start(&(config + "    hosts: [a.test, b.test]")).await;
        for (host, answer) in [("a.test", "1"), ("b.test", "2")] {
            let call = crate::support::Call::to(sidecar.outbound(), "/").header("host", host);
            assert_eq!(call.over_h2().await.text(), answer);
        }
    }
}

#[tokio::test]
async fn a_304_or_a_head_with_another_tag_ends_the_stored_answer() {
    for method in ["GET", "HEAD"] {
        let users = tagging().await;
        let sidecar = Sidecar::calling(&users, SHARED).await;
        assert_eq!(sidecar.call("/a").text().await, "1");
        sidecar.call("/a").method(method).header("cache-control", "no-cache").await;
        assert_eq!(sidecar.call("/a").text().await, "3", "{method}");
    }
}

#[tokio::test]
async fn an_answers_date_does_not_prove_that_it_is_the_one_that_the_caller_has() {
    const DATE: &str = "Fri, 01 Jan 2100 00:00:00 GMT";
    let users = Origin::counting(&[HOUR, ("date", DATE)]).await;
    let sidecar = Sidecar::calling(&users, SHARED).await;
    sidecar.call("/a").await;
    sidecar.call("/a").method("PUT").await;
    assert_eq!(sidecar.call("/a").header("if-modified-since", DATE).text().await, "3");
}

#[tokio::test]
async fn an_answer_in_a_stand_in_language_is_not_that_languages_own() {
    let users =
        Origin::counting(&[HOUR, ("vary", "accept-language"), ("content-language", "en")]).await;
    let sidecar = Sidecar::calling(&users, SHARED).await;
    for (languages, answer) in
        [("de-CH, en;q=0.1", "1"), ("en, de;q=0.5", "2"), ("en, fi;q=0.5", "2")]
    {
        assert_eq!(sidecar.call("/a").header("accept-language", languages).text().await, answer);
    }
}

#[tokio::test]
async fn a_write_outdates_its_path_however_either_is_escaped() {
    let users = tagging().await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1h }").await;
    for (read, written) in
        [("/a~b", "/a%7Eb"), ("/ann%40x?q=%20", "/ann@x"), ("/%c3%b6", "/%C3%B6")]
    {
        sidecar.call(read).await;
        sidecar.call(written).method("PUT").await;
        assert!(sidecar.call(read).await.header("cache-status").contains("invalidated"), "{read}");
    }
}

#[tokio::test]
async fn only_if_cached_never_reaches_the_service() {
    let users = tagging().await;
    let sidecar = Sidecar::calling(&users, SHARED).await;
    let call = sidecar.call("/a").header("cache-control", "only-if-cached, no-store");
    assert_eq!((call.status().await, users.calls()), (504, 0));
}

#[tokio::test]
async fn a_graphql_answer_keeps_to_its_accept_and_no_mutation_is_retried() {
    let users = Origin::new(async |seen| {
        let status = if seen.method == "PUT" { 503 } else { 200 };
        reply(status, &[("content-type", seen.header("accept"))], r#"{"data":{}}"#)
    })
    .await;
    let config =
        Sidecar::calling_config(&users, "share: everyone, graphql: {}, cache: { ttl: 1h }");
    let sidecar = Sidecar::start(&(config + "    retry: {}")).await;
    let call = |method, query: &str| {
        let call = sidecar.call("/").method(method).header("content-type", "application/json");
        call.body(format!(r#"{{"query":"{query}"}}"#))
    };
    for kind in ["application/graphql-response+json", "application/json"] {
        assert_eq!(call("POST", "{ a }").header("accept", kind).await.header("content-type"), kind);
    }
    assert_eq!((call("PUT", "mutation { a }").status().await, users.calls()), (503, 3));
}

#[tokio::test]
async fn a_grpc_servers_pushback_is_left_to_its_client() {
    const GRPC: (&str, &str) = ("content-type", "application/grpc");
    let busy = [GRPC, ("grpc-status", "14"), ("grpc-retry-pushback-ms", "-1")];
    let users = Origin::new(move |_| std::future::ready(reply(200, &busy, ""))).await;
    let sidecar =
        Sidecar::start(&(Sidecar::calling_config(&users, "read_only: true") + "    retry: {}"))
            .await;
    let call = sidecar.call("/a.B/C").method("POST").header(GRPC.0, GRPC.1).body(vec![0; 5]);
    assert_eq!((&*call.over_h2().await.header("grpc-status"), users.calls()), ("14", 1));
}
