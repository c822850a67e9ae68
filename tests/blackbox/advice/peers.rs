//! Following the advice on systems of real libraries.

use std::net::SocketAddr;

use serde_json::json;

use super::{advice_of, parsed, saving};
use crate::support::{Program, Sidecar};

const SHOP: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/shop");
const IN_SHOP: &str = "../../examples/shop";

/// The example, with its own config on free ports.
struct Shop {
    sidecar: Sidecar,
    backend: SocketAddr,
    _server: Program,
}

impl Shop {
    async fn start() -> Self {
        let (server, backend) = Program::serve(&format!("python3 {IN_SHOP}/backend.py 0"));
        let config = std::fs::read_to_string(format!("{SHOP}/nearside.yaml")).unwrap();
        let config = config.replace("127.0.0.1:50051", &backend.to_string());
        let sidecar =
            Sidecar::start(&config.replace("connect:", "listen: '127.0.0.1:0', connect:")).await;
        Self { sidecar, backend, _server: server }
    }

    /// Gives the calls for each page. It fails if a visitor sees an old cart.
    async fn visit(&self, flags: &str) -> f64 {
        let (proxy, backend) = (self.sidecar.outbound(), self.backend);
        let command = format!(
            "env grpc_proxy=http://{proxy} python3 {IN_SHOP}/visit.py --backend {backend} {flags}"
        );
        Program::output(&command).await.split(' ').next().unwrap().parse().unwrap()
    }
}

#[tokio::test]
#[ignore = "needs python3, with the packages of examples/shop"]
async fn the_shops_home_page_goes_from_13_calls_to_under_two_and_a_half() {
    let shop = Shop::start().await;
    assert!(shop.visit("").await >= 13.0);

    let advice = advice_of(
        &shop.sidecar,
        &["--read-only", "*/Get*", "--read-only", "*/List*", "--read-only", "*/Convert"],
    );
    for said in ["GetCart of cart until it changes", "Do not cache POST /shop.Ads/GetAd of ads"] {
        assert!(advice.contains(said), "{advice}");
    }
    assert!(parsed(&advice)["services"]["cart"].is_null(), "{advice}");
    let visit = async || assert!(shop.visit("").await <= 2.5);
    assert!(saving(&[&shop.sidecar], &advice, visit).await > 80.0);
}

#[tokio::test]
#[ignore = "needs python3, with the packages of examples/shop"]
async fn descriptors_confirm_the_reads_and_give_a_batch_that_grpcio_serves() {
    let (shop, file) = (Shop::start().await, tempfile::NamedTempFile::new().unwrap());
    let file = file.path().to_str().unwrap();
    Program::output(&format!("python3 -m grpc_tools.protoc -I{IN_SHOP} -o{file} shop.proto")).await;
    let pages = "--page recommendations --count 40";
    assert!((shop.visit(pages).await - 10.0).abs() < 0.01);

    let advice = advice_of(&shop.sidecar, &["--descriptors", file]);
    let batch = parsed(&advice)["services"]["catalog"]["routes"][0]["batch"].take();
    assert_eq!(batch["request"], "POST /shop.Catalog/BatchGetProducts", "{advice}");
    assert_eq!(batch["protobuf"], json!({ "id": 1, "ids": 2, "items": 4, "item_id": 3 }));
    // How many lookups fall in one window depends on the machine, so the saving is not compared.
    super::follow(&shop.sidecar, &advice).await;
    assert!(shop.visit(pages).await < 9.0);
}

#[tokio::test]
#[ignore = "needs node, and `npm install` in tests/peers"]
async fn apollo_servers_default_no_store_is_overruled_only_when_confirmed() {
    let (_server, graph) = Program::serve("node apollo.mjs serve steady");
    let config = format!(
        "mode: observe\nservices: {{ graph: {{ endpoints: ['{graph}'], listen: '127.0.0.1:0' }} }}"
    );
    let sidecar = Sidecar::start(&config).await;
    let browse = format!("node apollo.mjs browse {}", sidecar.address("services.graph"));
    let traffic = async || assert_eq!(Program::output(&browse).await, "100 right\n");
    traffic().await;

    let advice = advice_of(&sidecar, &[]);
    assert!(
        advice.contains("`--ignore-no-store`") && parsed(&advice)["services"].is_null(),
        "{advice}"
    );
    let advice = advice_of(&sidecar, &["--ignore-no-store"]);
    assert!(saving(&[&sidecar], &advice, traffic).await > 80.0);
}
