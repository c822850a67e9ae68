//! Ids and JSON that are far larger or deeper than anyone means them to be.

use super::{MEGABYTE, memory};
use crate::support::{Origin, Sidecar, all, reply};

fn deep() -> String {
    "[".repeat(200_000) + &"]".repeat(200_000)
}

#[tokio::test]
async fn huge_customer_ids_are_told_apart_and_not_kept() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::start(&format!(
        "caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits: [{{ name: customer, per: [customer], rate: 1/h }}]"
    ))
    .await;
    let before = memory(&sidecar).await;
    for number in 0..500 {
        let id = "a".repeat(90_000) + &number.to_string();
        for expected in [200, 429] {
            assert_eq!(sidecar.get("/").customer(&id).await.status, expected);
        }
    }
    assert!(memory(&sidecar).await < before + 24 * MEGABYTE);
    assert!(sidecar.admin("/status").await.body.len() < 10_000);
    assert_eq!(sidecar.get("/").customer(&"a".repeat(100_000)).await.status, 431);
}

#[tokio::test]
async fn a_huge_id_goes_singly_and_a_deep_item_arrives_whole() {
    let item = |id: &str| format!(r#"{{"id":"{id}","deep":{}}}"#, deep());
    let users = Origin::new(move |seen| async move {
        let body = match seen.target.split_once("?ids=") {
            Some((_, ids)) => {
                format!("[{}]", ids.split(',').map(item).collect::<Vec<_>>().join(","))
            }
            None => item(seen.target.trim_start_matches("/users/")),
        };
        reply(200, &[("content-type", "application/json")], body)
    })
    .await;
    let batch = "batch: { request: 'GET /users?ids={ids}', window: 100ms }";
    let config = Sidecar::calling_config(&users, batch).replace("/**", "/users/{id}");
    let sidecar = Sidecar::start(&config).await;

    let ids = ["1", "2", "3", "4", &"7".repeat(50_000)].map(str::to_owned);
    while sidecar.metric("nearside_batch_lookups_total", &["batched"]).await == 0 {
        let answers = all(ids.iter().map(|id| sidecar.call(&format!("/users/{id}")))).await;
        assert!(answers.iter().zip(&ids).all(|(answer, id)| answer.text() == item(id)));
        assert!(users.calls() < 200, "nothing is batched");
    }
    assert!(
        users.seen().iter().all(|seen| seen.target.len() < 100 || !seen.target.contains("ids="))
    );
}

#[tokio::test]
async fn a_deep_event_is_passed_on_and_one_over_the_cap_ends_its_stream() {
    let events = format!("data: {}\n\ndata: {}\n\ndata: late\n\n", deep(), deep().repeat(3));
    let app = Origin::new(move |_| {
        std::future::ready(reply(200, &[("content-type", "text/event-stream")], events.clone()))
    })
    .await;
    let sidecar = Sidecar::start(&format!(
        "inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  routes: [{{ match: /, events: {{ rate: 9/s, latest_by: /0/0, max_message: 512KiB, max_queue: 1MiB }} }}]"
    ))
    .await;
    let received = sidecar.get("/").await.text();
    assert!(received.starts_with(&format!("data: {}\n\n", deep())) && received.len() < 410_000);
    assert_eq!(sidecar.metric("nearside_event_stream_closes_total", &["too_large"]).await, 1);
}
