//! What failures do to the choice of an endpoint.

use std::fmt::Display;
use std::time::Duration;

use tokio::time::timeout;

use super::{rpc, server};
use crate::support::{
    Call, Connection, DeadPort, Origin, Raw, RawServer, Sidecar, all, eventually, reply,
};

async fn calling(endpoints: &[&dyn Display], keys: &str) -> Sidecar {
    let endpoints: Vec<_> = endpoints.iter().map(ToString::to_string).collect();
    Sidecar::start(&format!(
        "workers: 1\noutbound: {{ listen: '127.0.0.1:0' }}\n\
         services: {{ users: {{ endpoints: {endpoints:?}, {keys} }} }}"
    ))
    .await
}

/// Eight callers make 30 calls each.
async fn load(sidecar: &Sidecar, call: &Call) {
    let address = sidecar.outbound();
    all(vec![call.clone(); 8].into_iter().map(|call| async move {
        let mut connection = Connection::h2(address).await;
        for _ in 0..30 {
            connection.send(call.clone()).await.unwrap();
        }
    }))
    .await;
}

#[tokio::test]
async fn an_endpoint_that_fails_at_once_draws_no_calls_to_itself() {
    let slow = || {
        Origin::new(|_| async {
            tokio::time::sleep(Duration::from_millis(30)).await;
            reply(200, &[super::GRPC, ("grpc-status", "0")], "")
        })
    };
    let with_500 = Origin::new(|_| async { reply(500, &[], "") }).await;
    for (failing, is_grpc) in [(with_500, false), (server(13).await, true)] {
        let (a, b) = (slow().await, slow().await);
        let api = calling(&[&a, &b, &failing], "").await;
        let call = if is_grpc { rpc(api.call("/")) } else { api.call("/") };

        load(&api, &call).await;
        let at_first = failing.calls();
        load(&api, &call).await;

        assert!((1..40).contains(&at_first), "{at_first} of 240");
        assert!(failing.calls() - at_first < 20, "{} of 480", failing.calls());
    }
}

#[tokio::test]
async fn an_endpoint_that_cuts_its_answers_short_is_ejected() {
    let (mut bad, good) = (RawServer::new().await, Origin::counting(&[]).await);
    let api = calling(&[&bad, &good], "").await;
    tokio::spawn(async move {
        loop {
            let mut caller = bad.accept().await;
            caller.head().await;
            caller.send("HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nHel").await;
        }
    });

    eventually("ejection", async || {
        let mut caller = Raw::open(api.outbound(), "GET / HTTP/1.1\r\nHost: users\r\n\r\n").await;
        caller.head().await;
        api.metric("nearside_upstream_ejections_total", &[]).await > 0
    })
    .await;
}

#[tokio::test]
async fn a_grpc_endpoint_that_hangs_after_its_head_fails_and_is_ejected() {
    let held = std::sync::Mutex::new(Vec::new());
    let hung = Origin::new(move |_| {
        let (sender, response) = crate::support::streamed(&[super::GRPC]);
        held.lock().unwrap().push(sender);
        async { response }
    })
    .await;
    let good = server(0).await;
    let api = calling(&[&hung, &good], "").await;
    let client = crate::support::H2Client::connect(api.outbound()).await;

    // Its deadline has passed when the head comes, so the caller hangs up at once.
    eventually("ejection", async || {
        let request = http::Request::post("http://users/Shop/Get").header("grpc-timeout", "1n");
        let request = request.header(super::GRPC.0, super::GRPC.1).body(()).unwrap();
        drop(client.start(request, true).await.0.await.unwrap());
        api.metric("nearside_upstream_ejections_total", &[]).await > 0
    })
    .await;
    assert!(api.metric("nearside_grpc_responses_total", &["DEADLINE_EXCEEDED"]).await >= 5);
    assert!(api.metric("nearside_failures_total", &["grpc_status"]).await >= 5);
}

/// A call that is sent anew on another connection must still leave time for another endpoint.
#[tokio::test]
async fn a_resent_call_does_not_wait_out_its_timeout_at_one_endpoint() {
    let (mut bad, good) = (RawServer::new().await, Origin::counting(&[]).await);
    let api = calling(&[&bad, &good], "timeout: 6s").await;
    let turned_away = tokio::spawn(async move {
        let no_streams = [0, 0, 6, 4, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0];
        let goaway = [0, 0, 8, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
        let mut first = bad.accept().await;
        first.send([&no_streams[..], &goaway].concat()).await;
        // The next connection is never answered.
        (bad.accept().await, first, bad)
    });

    while !turned_away.is_finished() {
        assert_eq!(api.call("/").over_h2().await.status, 200);
    }
}

#[tokio::test]
async fn a_tcp_endpoint_that_has_recovered_starts_again_with_the_shortest_ejection() {
    let (flaky, steady) = (DeadPort::lent(), Origin::counting(&[]).await);
    let api = calling(&[&flaky.address, &steady], "warm_up: 1ms").await;
    let tunnel = async || {
        let mut caller = Raw::open(api.outbound(), "CONNECT users:80 HTTP/1.1\r\n\r\n").await;
        assert_eq!(caller.head().await.status(), 200);
    };
    let is_ejected_for_the = async |time| {
        eventually("ejection", async || {
            tunnel().await;
            api.metric("nearside_upstream_ejections_total", &[]).await >= time
        })
        .await;
    };
    is_ejected_for_the(3).await;

    let mut recovered = RawServer::at(&flaky.address.to_string()).await;
    let accepted = tokio::spawn(async move { drop(recovered.accept().await) });
    eventually("recovery", async || {
        tunnel().await;
        accepted.is_finished()
    })
    .await;
    is_ejected_for_the(4).await;

    // Without a fresh start, the fourth ejection lasts 8 s.
    timeout(Duration::from_secs(7), is_ejected_for_the(5)).await.unwrap();
}
