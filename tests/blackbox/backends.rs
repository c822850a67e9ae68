//! A service's calls are split between its backends.

mod composed;
mod judging;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::support::{Call, Connection, Origin, Program, Raw, Sidecar, all, nearside, reply};

const CACHED: &str = "routes: [{ match: 'GET /**', share: everyone, cache: { ttl: 1h } }]";

/// Each answers with its name, and as a list for a bulk call.
struct Versions {
    stable: Origin,
    canary: Origin,
}

impl Versions {
    async fn start() -> Self {
        let origin = |name: &'static str| {
            Origin::new(move |seen| async move {
                let item = |id| format!(r#"{{"id":"{id}","by":"{name}"}}"#);
                let bulk = seen.target.split_once("?ids=").map(|(_, ids)| {
                    format!("[{}]", ids.split(',').map(item).collect::<Vec<_>>().join(","))
                });
                reply(200, &[], bulk.unwrap_or(name.to_owned()))
            })
        };
        Self { stable: origin("stable").await, canary: origin("canary").await }
    }

    /// The service `users`, with `percent` for the canary and `more` keys.
    fn service(&self, percent: u32, more: &str) -> String {
        format!(
            "users: {{ backends: [{{ name: stable, endpoints: '{}', weight: {} }},
               {{ name: canary, endpoints: '{}', weight: {percent}, when: {{ headers: {{ x-canary: '1' }} }} }}], {more} }}",
            self.stable,
            100 - percent,
            self.canary
        )
    }

    fn config(&self, percent: u32, more: &str) -> String {
        format!(
            "caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-user-id }} }}
outbound: {{ listen: '127.0.0.1:0' }}
services: {{ {} }}",
            self.service(percent, more)
        )
    }
}

fn to_canary(call: Call) -> Call {
    call.header("x-canary", "1")
}

/// The places of the calls that the canary answered.
async fn on_canary(
    sidecar: &Sidecar,
    count: usize,
    call: impl Fn(usize) -> Call,
) -> BTreeSet<usize> {
    let (mut connection, mut found) = (Connection::h1(sidecar.outbound()).await, BTreeSet::new());
    for at in 0..count {
        let answer = connection.send(call(at)).await.unwrap();
        assert_eq!(answer.status, 200);
        found.extend((answer.text() == "canary").then_some(at));
    }
    found
}

#[tokio::test]
async fn shares_follow_the_weights_with_the_cache_on_and_no_change_loses_a_call() {
    let versions = Versions::start().await;
    let sidecar = Sidecar::start(&versions.config(1, CACHED)).await;
    let (is_over, port) = (Arc::new(AtomicBool::new(false)), sidecar.outbound());
    let writers = [false, true].map(|is_http2| {
        let is_over = Arc::clone(&is_over);
        tokio::spawn(async move {
            let mut connection =
                if is_http2 { Connection::h2(port).await } else { Connection::h1(port).await };
            while !is_over.load(Ordering::Relaxed) {
                let write =
                    Call::to(port, "/other").header("host", "users").method("POST").body("x");
                assert_eq!(connection.send(write).await.unwrap().status, 200);
                tokio::time::sleep(std::time::Duration::from_millis(2)).await;
            }
        })
    });
    for (percent, expected) in
        [(0, 0..=0), (10, 120..=280), (50, 870..=1130), (100, 2000..=2000), (0, 0..=0)]
    {
        sidecar.reload(&versions.config(percent, CACHED)).await;
        let got = on_canary(&sidecar, 2000, |_| sidecar.call("/a")).await.len();
        assert!(expected.contains(&got), "{got} of 2000 at {percent}%");
    }
    is_over.store(true, Ordering::Relaxed);
    for writer in writers {
        writer.await.unwrap();
    }
    // A backend keeps its entries through new weights, and loses them when it has had none.
    let reads = |origin: &Origin| origin.seen().iter().filter(|own| own.target == "/a").count();
    assert_eq!([reads(&versions.stable), reads(&versions.canary)], [2, 1]);
}

#[tokio::test]
async fn a_sticky_caller_has_one_backend_in_every_sidecar_and_is_never_moved_back() {
    let versions = Versions::start().await;
    for (sticky, header) in [("sticky: customer", "x-customer-id"), ("sticky: user", "x-user-id")] {
        let config = |percent| versions.config(percent, &format!("{sticky}, {CACHED}"));
        let (one, other) = (Sidecar::start(&config(10)).await, Sidecar::start(&config(10)).await);
        let callers_of = async |sidecar: &Sidecar| {
            on_canary(sidecar, 400, |at| sidecar.call("/a").header(header, &at.to_string())).await
        };
        let mut before = callers_of(&one).await;
        assert!((25..55).contains(&before.len()), "{}", before.len());
        assert_eq!(callers_of(&other).await, before);
        for percent in [11, 50, 99] {
            one.reload(&config(percent)).await;
            let now = callers_of(&one).await;
            assert!(now.is_superset(&before) && now.len().abs_diff(4 * percent as usize) < 25);
            before = now;
        }
        // A call that names nobody is drawn, and so does not put all such calls on one backend.
        assert!((1..200).contains(&on_canary(&other, 400, |_| other.call("/a")).await.len()));
    }
}

#[tokio::test]
async fn when_overrules_the_weights_and_a_write_through_either_outdates_both() {
    let versions = Versions::start().await;
    let sidecar = Sidecar::start(&versions.config(0, CACHED)).await;
    let read_both = async || {
        let other_value = sidecar.call("/a").header("x-canary", "10");
        assert_eq!(to_canary(sidecar.call("/a")).over_h2().await.text(), "canary");
        assert_eq!([sidecar.call("/a").text().await, other_value.text().await], ["stable"; 2]);
    };
    for write in [sidecar.call("/a"), to_canary(sidecar.call("/a"))] {
        read_both().await;
        read_both().await;
        write.method("PUT").await;
    }
    read_both().await;
    assert_eq!([versions.stable.calls(), versions.canary.calls()], [4, 4]);
}

#[tokio::test]
async fn a_backend_that_becomes_another_server_loses_its_entries() {
    let (old, new) = (Versions::start().await, Versions::start().await);
    let sidecar = Sidecar::start(&old.config(0, CACHED)).await;
    let read_both = || all([sidecar.call("/a"), to_canary(sidecar.call("/a"))]);
    read_both().await;
    sidecar
        .reload(&old.config(0, CACHED).replace(&old.canary.to_string(), &new.canary.to_string()))
        .await;
    read_both().await;
    assert_eq!([&old.stable, &old.canary, &new.canary].map(Origin::calls), [1, 1, 1]);
}

#[tokio::test]
async fn lookups_for_two_backends_never_share_a_batch() {
    let versions = Versions::start().await;
    let batch = "{ request: 'GET /users?ids={ids}', window: 10s, max_wait: 10s, max_size: 2 }";
    let routes =
        format!("routes: [{{ match: 'GET /users/{{id}}', share: everyone, batch: {batch} }}]");
    let sidecar = Sidecar::start(&versions.config(0, &routes)).await;
    let call = |id: u8| sidecar.call(&format!("/users/{id}"));
    let answers = all([call(1), to_canary(call(2)), call(3), to_canary(call(4))]).await;
    let by: Vec<_> = answers.iter().map(|own| own.json()["by"].take()).collect();
    assert_eq!(by, ["stable", "canary", "stable", "canary"]);
    assert_eq!([versions.stable.calls(), versions.canary.calls()], [1, 1]);
}

#[tokio::test]
async fn a_login_that_is_bound_to_its_connection_stays_on_one_backend() {
    let versions = Versions::start().await;
    let sidecar = Sidecar::start(&versions.config(50, "")).await;
    let call = |at| match at {
        0 => sidecar.call("/a").header("authorization", "NTLM abc"),
        _ => sidecar.call("/a"),
    };
    assert!([0, 40].contains(&on_canary(&sidecar, 40, call).await.len()));
}

#[tokio::test]
async fn a_tunnel_goes_by_the_weights() {
    let versions = Versions::start().await;
    let sidecar = Sidecar::start(&versions.config(100, "")).await;
    let mut tunnel =
        Raw::open(sidecar.outbound(), "CONNECT users:80 HTTP/1.1\r\nHost: users\r\n\r\n").await;
    assert_eq!(tunnel.head().await.status(), 200);
    tunnel.send("GET / HTTP/1.1\r\nHost: users\r\n\r\n").await;
    assert_eq!(tunnel.message().await.body, "canary");
}

#[tokio::test]
#[ignore = "needs python3 with grpcio"]
async fn grpc_calls_on_one_connection_are_split() {
    let [(_stable, stable), (_canary, canary)] =
        [(); 2].map(|()| Program::serve("python3 rpc.py serve"));
    let sidecar = Sidecar::start(&format!(
        "services: {{ app: {{ listen: '127.0.0.1:0', backends: [
           {{ name: stable, endpoints: '{stable}' }},
           {{ name: canary, endpoints: '{canary}', when: {{ headers: {{ note: hello }} }} }}] }} }}"
    ))
    .await;
    let call = |address| format!("python3 rpc.py call {address}");
    assert_eq!(
        Program::output(&call(sidecar.address("services.app"))).await,
        Program::output(&call(stable)).await
    );
    for (backend, status) in [("canary", "OK"), ("stable", "OK"), ("stable", "NOT_FOUND")] {
        let labels = [&format!("backend=\"{backend}\"")[..], &format!("\"{status}\"")];
        sidecar.await_metric("nearside_backend_grpc_responses_total", &labels, 1).await;
    }
}

#[test]
fn mistakes_are_named() {
    let one = "{ name: a, endpoints: 'a:1' }";
    for (keys, said) in [
        (format!("endpoints: 'a:1', backends: [{one}]"), "`endpoints` or `backends`, not both"),
        (format!("backends: [{one}, {one}]"), "two backends are named `a`"),
        ("backends: []".to_owned(), "no backend would get the calls"),
        (
            "backends: { name: a, endpoints: 'a:1', when: { headers: { a: b } } }".to_owned(),
            "no backend would get",
        ),
        (
            format!(
                "backends: [{one}, {{ name: b, endpoints: 'b:1', when: {{ headers: {{}} }} }}]"
            ),
            "every call would meet",
        ),
        (
            "backends: { name: a, endpoints: 'a:1', identity: 'spiffe://a/b' }".to_owned(),
            "no identity of its own",
        ),
        (format!("backends: [{one}], sticky: user"), "names its user"),
        ("sticky: customer".to_owned(), "`sticky` of `s` has no effect without `backends`"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let caller = "caller: { customer: { header: c } }\noutbound: {}";
        std::fs::write(&file, format!("version: 1\n{caller}\nservices: {{ s: {{ {keys} }} }}"))
            .unwrap();
        let output = nearside().arg("check").arg(file.path()).output().unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(text.contains(said), "{keys}: {text}");
    }
}
