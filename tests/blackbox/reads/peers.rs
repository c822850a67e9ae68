//! Reads between real clients and servers. Each server counts its calls in its answers.

use std::net::SocketAddr;

use crate::support::{Program, Sidecar};

/// A server, and a sidecar that calls it as a service.
struct Served {
    address: SocketAddr,
    _sidecar: Sidecar,
    _server: Program,
}

impl Served {
    async fn by(script: &str, routes: &[&str]) -> Self {
        let (server, app) = Program::serve(script);
        let routes = routes.join(", ");
        let sidecar = Sidecar::start(&format!(
            "services:\n  app: {{ endpoints: ['{app}'], listen: '127.0.0.1:0', \
             routes: [{routes}] }}"
        ))
        .await;
        Self { address: sidecar.address("services.app"), _sidecar: sidecar, _server: server }
    }

    /// Runs `client`, with `ADDRESS` replaced by the sidecar's.
    async fn output(&self, client: &str) -> String {
        Program::output(&client.replace("ADDRESS", &self.address.to_string())).await
    }
}

const GRPCIO: &str = "python3 shop.py";
const GRPC_JS: &str = "node shop.mjs";

/// The pattern covers the streaming methods `List` and `Chat` as well.
async fn shop(server: &str, share: &str) -> Served {
    let write = "{ match: POST /Shop/Rename, invalidates: [/Shop/Get] }";
    let reads = format!(
        "{{ match: 'POST /Shop/**', read_only: true, share: {share}, \
         cache: {{ ttl: 10m, not_found_ttl: 10m }} }}"
    );
    Served::by(&format!("{server} serve"), &[write, &reads]).await
}

async fn grpc_reads_are_shared(server: &str) {
    let expected = "\
        first: tea#1 top 00ff\n\
        repeat: tea#1 top 00ff\n\
        other deadline: tea#1 top 00ff\n\
        other message: jam#1 top 00ff\n\
        after a write: tea#2 top 00ff\n\
        absent: NOT_FOUND 100% absent#1 top 00ff\n\
        gzip: big+#1 top 00ff\n\
        list: list#1 end\n\
        chat: one#1 two#1\n\
        after a write: tea#2 top 00ff\n\
        absent: NOT_FOUND 100% absent#1 top 00ff\n\
        gzip: big+#1 top 00ff\n\
        list: list#2 end\n\
        chat: one#2 two#2\n\
        short: DEADLINE_EXCEEDED\n\
        long: slow#1\n";
    for client in [GRPCIO, GRPC_JS] {
        let output = shop(server, "exact").await.output(&format!("{client} call ADDRESS")).await;
        assert_eq!(output, expected, "{client}");
    }
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn a_grpcio_servers_unary_answers_are_shared_and_its_streams_pass() {
    grpc_reads_are_shared(GRPCIO).await;
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn a_grpc_js_servers_unary_answers_are_shared_and_its_streams_pass() {
    grpc_reads_are_shared(GRPC_JS).await;
}

#[tokio::test]
#[ignore = "needs python3 with grpcio"]
async fn a_grpc_client_that_refuses_gzip_does_not_get_anothers() {
    let shop = shop(GRPCIO, "everyone").await;
    assert_eq!(shop.output("python3 shop.py refuse-gzip ADDRESS").await, "big+\nbig+\n");
}

const GRAPHQL: &str = "{ match: /graphql, graphql: {}, cache: { ttl: 10m } }";

#[tokio::test]
#[ignore = "needs node, and `npm install` in tests/peers"]
async fn apollos_queries_are_shared_but_not_its_errors_or_mutations() {
    let expected = "\
        first: new#1 broken#1 rename#1\n\
        queries: tea#1 jam#1 tea#1\n\
        errors: broken#2 broken#3 tea#1\n\
        mutations: rename#2 rename#3\n\
        after them: tea#2 tea#2\n";
    for form in ["text", "hash", "hash-by-get"] {
        let graph = Served::by("node apollo.mjs serve", &[GRAPHQL]).await;
        let output = graph.output(&format!("node apollo.mjs call ADDRESS {form}")).await;
        assert_eq!(output, expected, "{form}");
    }
}

#[tokio::test]
#[ignore = "needs node, and `npm install` in tests/peers"]
async fn the_no_store_that_apollo_server_sends_by_default_is_obeyed() {
    let graph = Served::by("node apollo.mjs serve as-shipped", &[GRAPHQL]).await;
    let output = graph.output("node apollo.mjs call ADDRESS text").await;
    assert!(output.contains("queries: tea#1 jam#1 tea#2\n"), "{output}");
}

#[tokio::test]
#[ignore = "needs python3, with the packages of tests/peers"]
async fn sentrys_baggage_does_not_keep_calls_apart_but_the_apps_own_does() {
    let route = "{ match: GET /products, share: exact, cache: { ttl: 10m } }";
    let products = Served::by("python3 search.py serve", &[route]).await;
    assert_eq!(
        products.output("python3 search.py traced ADDRESS").await,
        "1 this trace\n1 another trace\n2 this trace\n3 this trace\n2 another trace\n"
    );
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn requests_and_axios_share_the_answers_to_their_searches() {
    let route =
        "{ match: POST /products/_search, read_only: true, share: everyone, cache: { ttl: 10m } }";
    let products = Served::by("python3 search.py serve", &[route]).await;
    let (requests, axios) = ("python3 search.py search ADDRESS", "node search.mjs ADDRESS");
    let (tea, jam) = (r#"{"q":"tea"}"#, r#"{"q":"jam"}"#);

    assert_eq!(products.output(&format!("{requests} {tea}")).await, format!("1 {tea}\n"));
    for client in [axios, requests] {
        let output = products.output(&format!("{client} {tea} {jam}")).await;
        assert_eq!(output, format!("1 {tea}\n2 {jam}\n"), "{client}");
    }
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn a_grpc_clients_own_retries_get_through_and_their_answer_is_shared() {
    for (server, client) in [(GRPCIO, GRPC_JS), (GRPC_JS, GRPCIO)] {
        let output = shop(server, "exact").await.output(&format!("{client} retry ADDRESS")).await;
        assert_eq!(output, "shaky#3 top 00ff shaky#3 top 00ff\n", "{client}");
    }
}

/// A sidecar that inspects CONNECT, and has the server as `app`.
async fn proxy_for(app: SocketAddr, route: &str) -> Sidecar {
    Sidecar::start(&format!(
        "outbound: {{ listen: '127.0.0.1:0', connect: inspect, unlisted: deny }}\n\
         services: {{ app: {{ endpoints: ['{app}'], routes: [{{ {route}, read_only: true, cache: {{ ttl: 10m }} }}] }} }}"
    ))
    .await
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn clients_that_always_tunnel_are_served_inside_their_connect() {
    let (_server, app) = Program::serve("python3 search.py serve");
    let sidecar = proxy_for(app, "match: POST /products/_search").await;
    let output = Program::output(&format!("node fetch.mjs {} 1 2 1", sidecar.outbound())).await;
    assert_eq!(output, "1 1\n2 2\n1 1\n");

    let (_server, app) = Program::serve("python3 shop.py serve");
    let sidecar = proxy_for(app, "match: POST /Shop/Get").await;
    let command = format!("env grpc_proxy=http://{} {GRPC_JS} retry app:80", sidecar.outbound());
    assert_eq!(Program::output(&command).await, "shaky#3 top 00ff shaky#3 top 00ff\n");
}

#[tokio::test]
#[ignore = "needs node and python3, with the packages of tests/peers"]
async fn requests_and_axios_follow_http_proxy() {
    let (_server, app) = Program::serve("python3 search.py serve");
    let sidecar = proxy_for(app, "match: POST /products/_search, share: everyone").await;
    let proxy = format!("env http_proxy=http://{}", sidecar.outbound());
    for client in ["python3 search.py search", "node search.mjs"] {
        let output = Program::output(&format!("{proxy} {client} app [1]")).await;
        assert_eq!(output, "1 [1]\n", "{client}");
    }
}
