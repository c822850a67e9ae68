//! gRPC lookups merge into a `BatchGet`.

use super::calling;
use super::grpc::{Ended, framed, rpc, send, server};
use crate::support::{Seen, Sidecar, all, nearside};

const ROUTE: &str = "match: POST /shop.Catalog/Get, read_only: true, share: everyone";
const BATCH: &str = "request: POST /shop.Catalog/BatchGet, window: 10s, max_wait: 10s, max_size: 3";
const NUMBERS: &str = "id: 2, ids: 3, items: 4, item_id: 5";

/// A name in field 1, and the id in field 5.
fn item(id: u8) -> Vec<u8> {
    vec![0x0a, 1, b'a' + id, 0x28, id]
}

/// Lists its items backwards. It lacks id 9, and the ids from 13 up fail with that status.
fn catalog(seen: &Seen) -> (Vec<u8>, u16) {
    let is_bulk = seen.target.ends_with("BatchGet");
    let fields = || seen.body[5..].chunks(2);
    assert!(!is_bulk || fields().all(|field| field[0] == 0x18));
    let mut ids = fields().map(|field| field[1]);
    match (ids.clone().find(|id| *id >= 13), is_bulk) {
        (Some(status), _) => (Vec::new(), status.into()),
        (None, true) => {
            let items =
                ids.rev().filter(|id| *id != 9).map(|id| [vec![0x22, 5], item(id)].concat());
            (framed(&items.flatten().collect::<Vec<_>>()), 0)
        }
        (None, false) => (framed(&item(ids.next().unwrap())), 0),
    }
}

fn route(numbers: &str, batch: &str, more: &str) -> String {
    format!("{{ {ROUTE}, batch: {{ {BATCH}, protobuf: {{ {numbers} }}, {batch} }}, {more} }}")
}

async fn look_up(sidecar: &Sidecar, ids: [u8; 3]) -> Vec<Ended> {
    let call = |id| sidecar.call("/shop.Catalog/Get").body(framed(&[0x10, id]));
    all(ids.map(|id| send(sidecar.outbound(), call(id)))).await
}

fn statuses(answers: &[Ended]) -> Vec<&str> {
    answers.iter().map(|one| one.fields["grpc-status"].to_str().unwrap()).collect()
}

#[tokio::test]
async fn three_lookups_make_one_call_and_each_item_is_cached_by_itself() {
    for (wrap, envelope) in [("", &[][..]), ("wrap: 7", &[0x3a, 5])] {
        let catalog = server(catalog).await;
        let route = route(&format!("{NUMBERS}, {wrap}"), "", "cache: { ttl: 1m }");
        let sidecar = calling(&catalog, &route).await;

        for ids in [[1, 2, 3], [3, 1, 2]] {
            for (id, answer) in ids.into_iter().zip(look_up(&sidecar, ids).await) {
                assert_eq!(answer.messages, framed(&[envelope, &item(id)].concat()));
                assert_eq!(answer.trailers["grpc-status"], "0");
            }
        }
        assert_eq!(catalog.calls(), 1);
    }
}

#[tokio::test]
async fn a_failed_batch_get_falls_back_to_single_calls_unless_the_service_is_down() {
    let catalog = server(catalog).await;
    let config = super::config(&catalog, &route(NUMBERS, "", "")).replace("retry: {}", "");
    let sidecar = Sidecar::start(&config).await;

    assert_eq!(statuses(&look_up(&sidecar, [1, 13, 2]).await), ["0", "13", "0"]);
    assert_eq!(catalog.calls(), 4);
    assert_eq!(statuses(&look_up(&sidecar, [1, 14, 2]).await), ["14"; 3]);
    assert_eq!(catalog.calls(), 5);
}

#[tokio::test]
async fn a_missing_item_is_asked_for_singly_or_is_not_found() {
    for (missing, status, calls) in [("", "0", 2), ("missing: not_found", "5", 1)] {
        let catalog = server(catalog).await;
        let sidecar = calling(&catalog, &route(NUMBERS, missing, "")).await;

        assert_eq!(statuses(&look_up(&sidecar, [1, 9, 2]).await), ["0", status, "0"]);
        assert_eq!(catalog.calls(), calls);
    }
}

#[tokio::test]
async fn a_lookup_that_says_more_than_its_id_goes_as_it_is() {
    let catalog = server(catalog).await;
    let sidecar = calling(&catalog, &route(NUMBERS, "", "")).await;

    for message in [&[0x10, 1, 0x30, 1][..], &[0x08, 1]] {
        assert_eq!(rpc(&sidecar, &framed(message), &[]).await.messages, framed(&item(1)));
        assert_eq!(catalog.seen().pop().unwrap().body, framed(message));
    }
}

#[test]
fn a_batch_that_could_not_work_is_refused_with_the_cause() {
    let good = route(NUMBERS, "", "");
    for (route, cause) in [
        (good.replace("read_only: true,", ""), "only answers to GET"),
        (good.replace("Catalog/Get", "Catalog/{method}"), "not one gRPC method"),
        (good.replace("request: POST", "request: GET"), "not a gRPC method"),
        (good.replace("ids: 3", "ids: 0"), "not a field number"),
        (route(NUMBERS, "response: { items: /data }", ""), "would do nothing"),
    ] {
        let route = route.replace("POST /shop.Catalog/{method}", "'POST /shop.Catalog/{method}'");
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = super::config(&"127.0.0.1:1", &route);
        std::fs::write(&file, format!("version: 1\n{config}")).unwrap();

        let output = nearside().arg("check").arg(file.path()).output().unwrap();

        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains(cause), "{said}");
    }
}
