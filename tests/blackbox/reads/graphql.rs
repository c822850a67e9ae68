//! The document says whether a call reads.

use std::fmt::Write as _;
use std::io::Write as _;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use super::{JSON, MINUTE, calling, post, sent_for_two};
use crate::support::{Origin, RawServer, Sidecar, reply};

const DATA: &str = r#"{"data":{"me":1}}"#;
const BOTH: &str = "query Me { me } mutation Pay { pay }";

async fn answering(status: u16) -> Origin {
    Origin::new(move |_| async move { reply(status, &[("content-type", JSON)], DATA) }).await
}

async fn graph(origin: &Origin, graphql: &str) -> Sidecar {
    calling(origin, &format!("{{ match: /graphql, graphql: {{ {graphql} }}, {MINUTE} }}")).await
}

fn hash_of(text: &str) -> serde_json::Value {
    let mut hash = String::new();
    for byte in aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, text.as_bytes()).as_ref() {
        write!(hash, "{byte:02x}").unwrap();
    }
    json!({ "persistedQuery": { "version": 1, "sha256Hash": hash } })
}

/// Targets and bodies that some server would run as a mutation, or that cannot be read.
fn writes() -> Vec<(&'static str, String)> {
    let deep = format!("{}a{}", "{a".repeat(5000), "}".repeat(5000));
    let bodies = [
        json!({ "query": "mutation { pay }" }),
        json!({ "query": "# query\nmutation query { pay }" }),
        json!({ "query": BOTH, "operationName": "Pay" }),
        json!({ "query": BOTH }),
        json!({ "query": BOTH, "operationName": "Other" }),
        json!({ "query": "query A { me } mutation A { pay }", "operationName": "A" }),
        json!([{ "query": "{ me }" }, { "query": "mutation { pay }" }]),
        json!({ "query": "{ me" }),
        json!({ "query": deep }),
        json!({ "query": "{ me }", "extensions": { "documentId": "pay" } }),
        json!({ "extensions": hash_of("{ never }") }),
    ];
    let duplicates = [
        r#"{"query":"{ me }","query":"mutation { pay }"}"#,
        r#"{"query":"mutation { pay }","query":"{ me }"}"#,
        r#"{"query":"{ me }","\u0071uery":"mutation { pay }"}"#,
        r#"{"query":"query A{a} mutation B{b}","operationName":"B","operationName":"A"}"#,
        r#"{"query":"{ me }"} {"query":"mutation { pay }"}"#,
        // Go's encoding/json matches keys in any case.
        r#"{"query":"{ me }","Query":"mutation { pay }"}"#,
    ];
    let selected = json!({ "query": BOTH, "operationName": "Me" }).to_string();
    let in_body = bodies.iter().map(ToString::to_string).chain(duplicates.map(String::from));
    let in_url = [
        ("/graphql?query=mutation%7Bpay%7D", selected.clone()),
        ("/graphql?queryId=pay", selected.clone()),
        ("/graphql?operationName=Pay", selected),
    ];
    in_body.map(|body| ("/graphql", body)).chain(in_url).collect()
}

#[tokio::test]
async fn a_query_is_shared_with_the_same_variables_only() {
    let origin = answering(200).await;
    let sidecar = graph(&origin, "").await;

    for body in [
        json!({ "query": "{ me }" }),
        json!({ "query": "{ mutation(text: \"mutation { pay }\") }", "operationName": null }),
        json!({ "query": BOTH, "operationName": "Me" }),
        json!({ "query": "query($id: ID) { user(id: $id) }", "variables": { "id": 1 } }),
        json!({ "query": "query($id: ID) { user(id: $id) }", "variables": { "id": 2 } }),
        json!({ "query": "fragment F on Query { me } query { ...F }" }),
    ] {
        let call = post(&sidecar, "/graphql", body.to_string());
        assert_eq!(sent_for_two(&origin, call.clone()).await, [body.to_string()]);
        assert_eq!(call.text().await, DATA);
    }
}

#[tokio::test]
async fn a_write_arrives_unchanged_each_time_and_is_never_retried() {
    for status in [200, 503] {
        let origin = answering(status).await;
        let sidecar = graph(&origin, "").await;

        for (target, body) in writes() {
            let sent = sent_for_two(&origin, post(&sidecar, target, body.clone())).await;
            assert!(sent == [body.clone(), body.clone()], "{status} {target} {body:.99}");
        }
        let in_url = sidecar.call("/graphql?query=mutation%7Bpay%7D");
        assert_eq!(sent_for_two(&origin, in_url).await.len(), 2, "{status} to a GET");
    }
}

#[tokio::test]
async fn a_query_is_retried() {
    let origin = answering(503).await;
    let sidecar = graph(&origin, "").await;

    post(&sidecar, "/graphql", r#"{"query":"{ me }"}"#).await;

    assert_eq!(origin.calls(), 3);
}

#[tokio::test]
async fn a_mutation_outdates_queries_and_a_query_that_is_not_listed_does_not() {
    let origin = answering(200).await;
    let sidecar = graph(&origin, "operations: [Me]").await;

    for (text, sent) in [
        ("query Me { me }", 1),
        ("query Other { me }", 2),
        ("{ me }", 2),
        ("query Me { me }", 0),
        ("mutation Me { pay }", 2),
        ("query Me { me }", 1),
    ] {
        let call = post(&sidecar, "/graphql", json!({ "query": text }).to_string());
        assert_eq!(sent_for_two(&origin, call).await.len(), sent, "{text}");
    }
}

#[tokio::test]
async fn a_persisted_hash_is_a_read_once_it_was_seen_with_its_own_query() {
    let origin = answering(200).await;
    let sidecar = graph(&origin, "").await;
    let (query, mutation) = ("{ me }", "mutation { pay }");

    for (text, hashed, sent) in
        [(query, mutation, 2), (mutation, mutation, 2), (query, mutation, 2), (query, query, 1)]
    {
        let whole = json!({ "query": text, "extensions": hash_of(hashed) });
        post(&sidecar, "/graphql", whole.to_string()).await;

        let call = post(&sidecar, "/graphql", json!({ "extensions": hash_of(hashed) }).to_string());
        assert_eq!(sent_for_two(&origin, call).await.len(), sent, "{text} as {hashed}");
    }
}

#[tokio::test]
async fn an_answer_with_errors_is_not_stored_even_when_compressed() {
    for (answer, sent) in [
        (DATA, 1),
        (r#"{"data":{"errors":[1]}}"#, 1),
        (r#"{"errors":[{"message":"no"}]}"#, 2),
        (r#"{"data":{"me":null},"errors":[{"message":"no"}]}"#, 2),
        ("<html>", 2),
    ] {
        let origin = Origin::new(move |seen| async move {
            if seen.header("accept-encoding").is_empty() {
                return reply(200, &[("content-type", JSON)], answer);
            }
            let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
            packed.write_all(answer.as_bytes()).unwrap();
            let headers = [("content-type", JSON), ("content-encoding", "gzip")];
            reply(200, &headers, packed.finish().unwrap())
        });
        let origin = origin.await;
        let sidecar = graph(&origin, "").await;
        let call = post(&sidecar, "/graphql", r#"{"query":"{ me }"}"#);

        assert_eq!(sent_for_two(&origin, call.clone()).await.len(), sent, "{answer}");
        let gzipped = call.header("accept-encoding", "gzip");
        assert_eq!(sent_for_two(&origin, gzipped).await.len(), sent, "{answer} in gzip");
    }
}

#[tokio::test]
async fn a_mutation_sent_as_a_query_method_is_not_retried() {
    let origin = answering(503).await;
    let sidecar = graph(&origin, "").await;

    post(&sidecar, "/graphql", r#"{"query":"mutation { pay }"}"#).method("QUERY").await;

    assert_eq!(origin.calls(), 1);
}

#[tokio::test]
async fn a_mutation_in_a_get_is_not_sent_again_when_a_reused_connection_closes() {
    let mut origin = RawServer::new().await;
    let sidecar = calling(&origin, "{ match: /graphql, graphql: {} }").await;
    let empty = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
    tokio::join!(sidecar.call("/").into_future(), origin.answer(empty));

    let paying = sidecar.call("/graphql?query=mutation%7Bpay%7D").into_future();
    let close = async {
        origin.accept().await.message().await;
        origin.answer(empty).await;
    };

    tokio::select! {
        answer = paying => assert_eq!(answer.status, 502),
        () = close => panic!("it was sent twice"),
    }
}

#[tokio::test]
async fn a_document_is_read_only_in_utf8() {
    let origin = answering(200).await;
    let sidecar = graph(&origin, "").await;
    for (charset, sent) in [("UTF-8", 1), ("\"utf-8\"", 1), ("utf-7", 2)] {
        let call =
            sidecar.call("/graphql").method("POST").body(r##"{"query":"#+AAo-mutation\n{pay}"}"##);
        let call = call.header("content-type", &format!("{JSON}; Charset={charset}"));
        assert_eq!(sent_for_two(&origin, call).await.len(), sent, "{charset}");
    }
}
