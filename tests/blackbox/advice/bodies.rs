//! Advice on gRPC, GraphQL and other POSTs.

use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use super::{advice_of, observing, parsed, predicted, saving};
use crate::reads::grpc::{framed, send, server};
use crate::support::{Call, Origin, Raw, Sidecar, nearside, reply};

const JSON: (&str, &str) = ("content-type", "application/json");

fn routes(advice: &str) -> Value {
    parsed(advice)["services"]["users"]["routes"].take()
}

fn matches(advice: &str) -> Vec<String> {
    routes(advice)
        .as_array()
        .into_iter()
        .flatten()
        .map(|route| route["match"].to_string())
        .collect()
}

#[tokio::test]
async fn a_grpc_method_is_cached_only_once_confirmed_and_only_if_it_never_changed() {
    static ITEMS: AtomicUsize = AtomicUsize::new(0);
    let shop = server(|seen| {
        let text = match seen.target.rsplit('/').next().unwrap() {
            "AddItem" => {
                ITEMS.fetch_add(1, Ordering::Relaxed);
                0
            }
            "GetCart" => ITEMS.load(Ordering::Relaxed),
            // Two fields in either order.
            _ if seen.number % 2 == 0 => return (framed(b"\x08\x01\x10\x02"), 0),
            _ => return (framed(b"\x10\x02\x08\x01"), 0),
        };
        (framed(text.to_string().as_bytes()), 0)
    })
    .await;
    let sidecar = observing(&shop, "[]").await;
    let call = async |method: &str, id: u8| {
        let call = sidecar.call(&format!("/shop.v1.ShopAPI/{method}")).body(framed(&[8, id]));
        send(sidecar.outbound(), call).await;
    };
    let traffic = async || {
        for page in 0..60 {
            call("GetCart", 1).await;
            call("GetProductBySKU", page % 3).await;
            if page % 25 == 24 {
                call("AddItem", 1).await;
            }
        }
    };
    traffic().await;

    let unconfirmed = advice_of(&sidecar, &[]);
    assert_eq!(parsed(&unconfirmed), json!({ "version": 1 }));
    assert!(
        unconfirmed.contains("--read-only '/shop.v1.ShopAPI/GetProductBySKU'"),
        "{unconfirmed}"
    );
    assert!(
        unconfirmed.contains(
            "95.0% of its 60 calls repeated an earlier one, and the answer never changed"
        )
    );
    assert!(!unconfirmed.contains("Merge this") && predicted(&unconfirmed) == 0.0);

    let flags = ["--read-only", "*/Get*", "--read-only", "*/List*"];
    let advice = advice_of(&sidecar, &flags);
    assert_eq!(matches(&advice), [r#""POST /shop.v1.ShopAPI/GetProductBySKU""#]);
    assert!(advice.contains("ShopAPI/GetCart of users until it changes"), "{advice}");
    assert!(advice.contains("`--read-only '*/List*'` matches no POST"));
    assert!(
        advice_of(&sidecar, &[&flags[..], &["--kubernetes"]].concat()).contains("read_only: true")
    );
    assert!(saving(&[&sidecar], &advice, traffic).await > 45.0);
}

#[tokio::test]
async fn graphql_needs_no_confirmation_and_a_query_that_changed_is_left_out() {
    let graph = Origin::new(|seen| async move {
        let asked: Value = serde_json::from_slice(&seen.body).unwrap();
        let answer = match asked["query"].as_str().unwrap() {
            query if query.contains("Advert") => json!({ "data": seen.number }),
            query if query.contains("Broken") => json!({ "data": null, "errors": [{}] }),
            _ => json!({ "data": asked["variables"] }),
        };
        reply(200, &[JSON], answer.to_string())
    })
    .await;
    let sidecar = observing(&graph, "[]").await;
    let ask = async |query: &str, id: usize| {
        let body = json!({ "query": query, "variables": { "id": id } }).to_string();
        sidecar.call("/graphql").method("POST").header(JSON.0, JSON.1).body(body).await;
    };
    let traffic = async || {
        for page in 0..60 {
            for query in ["query Product { a }", "query Advert { a }", "query Broken { a }"] {
                ask(query, page % 4).await;
            }
            if page % 20 == 10 {
                ask("mutation Like { a }", 0).await;
            }
        }
    };
    traffic().await;

    let advice = advice_of(&sidecar, &["--read-only", "*"]);
    let route = &routes(&advice)[0];
    assert_eq!(
        (&route["graphql"], &route["read_only"]),
        (&json!({ "operations": ["Product"] }), &Value::Null)
    );
    assert!(advice.contains("Do not cache the query Advert at POST /graphql of users"), "{advice}");
    assert!(saving(&[&sidecar], &advice, traffic).await > 20.0);
}

#[tokio::test]
async fn an_enforcing_sidecar_advises_on_what_has_no_policy_and_widens_nothing() {
    let users = Origin::new(|seen| async move { reply(200, &[], seen.body) }).await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1m }").await;
    let post = |path, number: usize| {
        sidecar.call(path).method("POST").body(format!("hunter{}", number % 2))
    };
    for number in 0..40 {
        post("/products/_search", number).await;
        post("/orders", number).await;
        sidecar.call("/products/1").await;
    }

    let advice = advice_of(&sidecar, &["--read-only", "*/_search"]);
    assert_eq!(matches(&advice), [r#""POST /products/_search""#, r#"["/**"]"#]);
    assert!(
        advice.contains("Advice from 80 calls")
            && advice.contains("Does POST /orders of users only read?"),
        "{advice}"
    );
    assert!(!sidecar.admin("/observations").text().await.contains("hunter"));
    super::follow(&sidecar, &advice).await;
    let before = users.calls();
    for path in ["/products/_search", "/orders"].repeat(2) {
        post(path, 0).await;
    }
    assert_eq!(users.calls() - before, 3);

    let wide = Sidecar::calling(&users, "share: everyone, cache: { ttl: 1m }").await;
    for _ in 0..40 {
        wide.call("/search").method("POST").await;
    }
    let advice = advice_of(&wide, &["--read-only", "/search"]);
    assert!(
        advice.contains("`share` was not chosen for POSTs") && routes(&advice).is_null(),
        "{advice}"
    );
}

#[tokio::test]
async fn with_nothing_to_suggest_it_says_what_it_saw_and_what_would_unlock_it() {
    let users = Origin::counting(&[("cache-control", "no-store")]).await;
    let sidecar = observing(&users, "[]").await;
    assert!(advice_of(&sidecar, &[]).contains("No call has passed"));
    for _ in 0..30 {
        sidecar.call("/live").await;
        send(sidecar.outbound(), sidecar.call("/chat.Room/Talk").body(framed(b"a").repeat(2)))
            .await;
    }
    Raw::open(sidecar.outbound(), "CONNECT users:80 HTTP/1.1\r\n\r\n").await.head().await;

    let advice = advice_of(&sidecar, &[]);
    for said in [
        "30 x GET /live of users: its answers say `no-store`",
        "30 x POST /chat.Room/Talk of users: its calls fail, are streams",
        "Tunnels opened: 1 to users",
        "connect: inspect",
        "nothing to merge",
    ] {
        assert!(advice.contains(said), "{said}: {advice}");
    }
}

#[test]
fn a_file_that_is_no_descriptor_set_is_refused_with_the_way_to_make_one() {
    let empty = tempfile::NamedTempFile::new().unwrap();
    for (file, cause) in [
        (
            concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop/shop.proto"),
            "is not a descriptor set\n  help: make one with `protoc",
        ),
        (empty.path().to_str().unwrap(), "describes no gRPC service"),
        ("/no/such/file", "cannot read /no/such/file"),
    ] {
        let output = nearside().args(["advise", "--descriptors", file]).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(String::from_utf8(output.stderr).unwrap().contains(cause), "{cause}");
    }
}

#[tokio::test]
async fn a_write_below_a_cached_path_is_made_to_outdate_it() {
    let users = Origin::echoing("x-version").await;
    let sidecar = observing(&users, "[{ match: /cart/**, timeout: 9s }]").await;
    let traffic = async || {
        for cart in 0..4 {
            sidecar.call(&format!("/cart/{cart}/items")).method("PUT").await;
            for _ in 0..30 {
                sidecar.call(&format!("/cart/{cart}")).await;
            }
        }
    };
    traffic().await;
    saving(&[&sidecar], &advice_of(&sidecar, &[]), traffic).await;

    let before = users.calls();
    sidecar.call("/cart/1/items").method("PUT").await;
    sidecar.call("/cart/1").await;
    sidecar.call("/cart/2").await;
    assert_eq!(users.calls() - before, 2);
}

#[tokio::test]
async fn the_prediction_counts_a_write_against_every_port_of_its_host() {
    let (one, other) = (Origin::echoing("x-none").await, Origin::echoing("x-none").await);
    let sidecar = Sidecar::start("mode: observe\noutbound: { listen: '127.0.0.1:0' }").await;
    let call = |origin: &Origin| {
        Call::to(sidecar.outbound(), "/stock").header("host", &origin.to_string())
    };
    let traffic = async || {
        for page in 0..90 {
            call(&other).await;
            if page % 3 == 0 {
                call(&one).method("PUT").await;
            }
        }
    };
    traffic().await;

    assert!(saving(&[&sidecar], &advice_of(&sidecar, &[]), traffic).await > 40.0);
}
