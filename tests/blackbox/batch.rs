//! Lookups made at the same time become one bulk call.
//!
//! A long window and a `max_size` equal to the burst make a batch leave exactly when it is whole.

use std::fmt::Display;

use crate::support::{Answer, Call, Connection, Origin, Seen, Sidecar, all, reply};

const GET: &str = "request: 'GET /users?ids={ids}', response: { items: /data }";

fn user(id: &str) -> String {
    format!(r#"{{"id": "{id}", "balance": 0.10}}"#)
}

/// Knows every user but `ghost`, and lists them backwards.
fn directory(seen: &Seen) -> String {
    match seen.target.split_once("?ids=") {
        Some((_, ids)) => {
            let items: Vec<_> =
                ids.split(',').rev().filter(|id| *id != "ghost").map(user).collect();
            format!(r#"{{"data": [{}]}}"#, items.join(", "))
        }
        None => user(seen.target.rsplit('/').next().unwrap()),
    }
}

/// Answers bulk calls with this status and these headers.
async fn users_with(status: u16, headers: &'static [(&'static str, &'static str)]) -> Origin {
    Origin::new(move |seen| async move {
        let is_bulk = seen.target.contains("?ids=");
        reply(
            if is_bulk { status } else { 200 },
            if is_bulk { headers } else { &[] },
            directory(&seen),
        )
    })
    .await
}

async fn users() -> Origin {
    users_with(200, &[("content-type", "application/json"), ("etag", "\"all\"")]).await
}

fn config(users: &impl Display, pattern: &str, route: &str) -> String {
    Sidecar::calling_config(users, route).replace("/**", pattern) + "workers: 2"
}

async fn batching(users: &impl Display, size: usize, batch: &str, route: &str) -> Sidecar {
    let route =
        format!("batch: {{ window: 10s, max_wait: 10s, max_size: {size}, {batch} }}, {route}");
    Sidecar::start(&config(users, "GET /users/{id}", &route)).await
}

async fn look_up(sidecar: &Sidecar, ids: &[&str]) -> Vec<Answer> {
    all(ids.iter().map(|id| sidecar.call(&format!("/users/{id}")))).await
}

async fn assert_each_gets_its_own(sidecar: &Sidecar, ids: &[&str]) {
    for (id, answer) in ids.iter().zip(look_up(sidecar, ids).await) {
        assert_eq!((answer.status, answer.text()), (200, user(id)));
    }
}

#[tokio::test]
async fn fifty_lookups_make_one_call_and_each_gets_its_own_item_byte_for_byte() {
    let users = users().await;
    let sidecar = batching(&users, 50, GET, "").await;
    let ids: Vec<_> = (0..50).map(|id| id.to_string()).collect();
    let ids: Vec<_> = ids.iter().map(String::as_str).collect();

    let answers = look_up(&sidecar, &ids).await;

    for (id, answer) in ids.iter().zip(answers) {
        assert_eq!(answer.text(), user(id));
        assert_eq!(
            (answer.header("content-type"), answer.header("etag")),
            ("application/json".into(), String::new())
        );
    }
    assert_eq!(users.calls(), 1);
    assert_eq!(sidecar.metric("nearside_batch_lookups_total", &["batched"]).await, 50);
    assert_eq!(sidecar.metric("nearside_batch_calls_total", &[]).await, 1);
}

#[tokio::test]
async fn a_post_carries_integers_exactly_and_items_can_be_wrapped() {
    const BIG: &str = "18446744073709551615";
    let users = Origin::new(|_| async {
        reply(200, &[], format!(r#"{{"{BIG}": {{"n":1e2}}, "7": [7]}}"#))
    })
    .await;
    let batch = "request: POST /users/bulk, body: { ids: '{ids}', limit: 9, full: true, tag: '9' }, \
                 id: { type: integer }, response: { wrap: { ok: true, user: '{item}' } }";
    let sidecar = batching(&users, 2, batch, "").await;

    let answers = all([BIG, "7"].map(|id| sidecar.call(&format!("/users/{id}")).over_h2())).await;

    assert_eq!(answers[0].text(), r#"{"ok":true,"user":{"n":1e2}}"#);
    assert_eq!(answers[1].text(), r#"{"ok":true,"user":[7]}"#);
    let [bulk] = &users.seen()[..] else { panic!("not one call") };
    let body = |ids| format!(r#"{{"ids":[{ids}],"limit":9,"full":true,"tag":"9"}}"#);
    assert!(
        bulk.body == body(format!("{BIG},7")) || bulk.body == body(format!("7,{BIG}")),
        "{bulk:?}"
    );
    assert_eq!((bulk.method.as_str(), bulk.header("content-type")), ("POST", "application/json"));
}

#[tokio::test]
async fn only_lookups_of_one_audience_and_one_parent_go_together() {
    let users = users().await;
    let route = "batch: { request: 'GET /{org}/users?ids={ids}', id: { from: id }, \
                 response: { items: /data }, window: 10s, max_wait: 10s, max_size: 2 }";
    let sidecar = Sidecar::start(&config(&users, "GET /{org}/users/{id}", route)).await;
    let groups = [("x", "ann"), ("x", "bob"), ("y", "ann")];

    let calls = groups.iter().flat_map(|(org, caller)| {
        [1, 2].map(|n| sidecar.call(&format!("/{org}/users/{org}{caller}{n}")).bearer(caller))
    });
    all(calls).await;

    assert_eq!(users.calls(), 3);
    for seen in users.seen() {
        let owner = format!(
            "{}{}",
            &seen.target[1..2],
            seen.header("authorization").trim_start_matches("Bearer ")
        );
        assert_eq!(seen.target.matches(&owner).count(), 2, "{seen:?}");
    }
}

#[tokio::test]
async fn a_repeated_id_is_asked_for_once() {
    let users = users().await;
    let route = format!("batch: {{ {GET}, window: 1s }}");
    let sidecar = Sidecar::start(&config(&users, "GET /users/{id}", &route)).await;

    assert_each_gets_its_own(&sidecar, &["a", "a", "a"]).await;

    assert_eq!(
        users.seen().iter().map(|seen| seen.target.as_str()).collect::<Vec<_>>(),
        ["/users?ids=a"]
    );
}

#[tokio::test]
async fn what_a_bulk_call_could_not_say_goes_singly_and_unchanged() {
    let users = users().await;
    let long = "x".repeat(200);
    for (kind, ids) in [
        ("string", &["a?fields=id", "a,b", "a%2Cb", "a&b", "a+b", &long][..]),
        ("integer", &["007", "-0", "1.0", "a"]),
    ] {
        let sidecar = batching(&users, 2, &format!("{GET}, id: {{ type: {kind} }}"), "").await;
        assert_each_gets_its_own(&sidecar, ids).await;
        sidecar.call("/users/1").header("if-none-match", "\"1\"").await;
        sidecar.call("/users/1").method("HEAD").await;
        assert_eq!(sidecar.metric("nearside_batch_calls_total", &[]).await, 0);
    }
    assert!(users.seen().iter().all(|seen| seen.target.starts_with("/users/")));
}

#[tokio::test]
async fn a_bulk_url_stays_within_its_cap() {
    let users = users().await;
    let route = format!("batch: {{ {GET}, window: 500ms }}");
    let sidecar = Sidecar::start(&config(&users, "GET /users/{id}", &route)).await;
    let ids: Vec<_> = (0..80).map(|id| format!("{id:0120}")).collect();

    assert_each_gets_its_own(&sidecar, &ids.iter().map(String::as_str).collect::<Vec<_>>()).await;

    assert!(users.seen().iter().all(|seen| seen.target.len() <= 4000));
    assert!(users.calls() < 40);
}

#[tokio::test]
async fn an_id_that_the_answer_lacks_is_asked_for_singly_or_gets_404() {
    let users = users().await;
    assert_each_gets_its_own(&batching(&users, 2, GET, "").await, &["a", "ghost"]).await;
    assert_eq!((users.calls(), users.seen()[1].target.as_str()), (2, "/users/ghost"));

    let sidecar = batching(&users, 2, &format!("{GET}, missing: not_found"), "").await;
    let answers = look_up(&sidecar, &["a", "ghost"]).await;
    assert_eq!((answers[0].status, answers[1].status, users.calls()), (200, 404, 3));
}

#[tokio::test]
async fn a_refused_unreadable_or_personal_bulk_answer_falls_back_to_single_calls_once() {
    for (status, headers, batch) in [
        (403, &[][..], GET),
        (302, &[], GET),
        (200, &[], "request: 'GET /users?ids={ids}', response: { items: /elsewhere }"),
        (200, &[("content-encoding", "gzip")], GET),
        (200, &[("set-cookie", "a=1")], GET),
        (200, &[("cache-control", "private")], GET),
    ] {
        let users = users_with(status, headers).await;
        let sidecar = batching(&users, 3, batch, "share: everyone").await;

        assert_each_gets_its_own(&sidecar, &["a", "b", "c"]).await;

        assert_eq!(users.calls(), 4, "{status} {headers:?}");
    }
}

#[tokio::test]
async fn a_bulk_answer_over_the_cap_falls_back_to_single_calls() {
    let users = Origin::new(|seen| async move {
        let padding = if seen.target.contains("?ids=") { 9 << 20 } else { 0 };
        reply(200, &[], directory(&seen) + &" ".repeat(padding))
    });
    let users = users.await;

    assert_each_gets_its_own(&batching(&users, 2, GET, "").await, &["a", "b"]).await;

    assert_eq!(users.calls(), 3);
}

#[tokio::test]
async fn trouble_is_passed_to_all_and_does_not_multiply_the_load() {
    for status in [429, 503] {
        let users = users_with(status, &[("retry-after", "7")]).await;
        let sidecar = batching(&users, 3, GET, "").await;

        for answer in look_up(&sidecar, &["a", "b", "c"]).await {
            assert_eq!((answer.status, answer.header("retry-after")), (status, "7".into()));
        }
        assert_eq!(users.calls(), 1);
    }
}

#[tokio::test]
async fn the_first_caller_hanging_up_harms_no_other() {
    let (users, gate) = Origin::gated(|seen| reply(200, &[], directory(&seen))).await;
    let sidecar = batching(&users, 2, GET, "").await;
    let socket = tokio::net::TcpStream::connect(sidecar.outbound()).await.unwrap();
    socket.set_zero_linger().unwrap();
    let call = sidecar.call("/users/a");
    let first = tokio::spawn(async { Connection::h1_on(socket).await.send(call).await });
    sidecar.await_metric("nearside_connections_open", &["outbound"], 1).await;
    let second = tokio::spawn(sidecar.call("/users/b").text());
    users.await_calls(1).await;

    first.abort();
    sidecar.await_metric("nearside_connections_open", &["outbound"], 1).await;
    gate.open();

    assert_eq!((second.await.unwrap(), users.calls()), (user("b"), 1));
}

#[tokio::test]
async fn hits_never_enter_a_batch_and_items_are_cached_one_by_one() {
    let users = users().await;
    let sidecar = batching(&users, 2, GET, "cache: { ttl: 1m }").await;

    assert_each_gets_its_own(&sidecar, &["a", "b"]).await;
    assert_each_gets_its_own(&sidecar, &["a", "b", "c", "d"]).await;

    assert_eq!(sidecar.call("/users/d").await.header("cache-status"), "nearside; hit");
    assert!(["/users?ids=c,d", "/users?ids=d,c"].contains(&users.seen()[1].target.as_str()));
    assert_eq!(users.calls(), 2);
}

#[tokio::test]
async fn items_become_facts_and_facts_never_enter_a_batch() {
    let users = users().await;
    let route = format!(
        "batch: {{ {GET}, window: 10s, max_wait: 10s, max_size: 2 }}, propagate: {{ ttl: 1m }}"
    );
    let config = config(&users, "GET /users/{id}", &route) + "\ncontext: { keys: [{ env: KEY }] }";
    let sidecar =
        Sidecar::start_with(&config, |command, _| _ = command.env("KEY", "k".repeat(32))).await;
    let context = look_up(&sidecar, &["a", "b"]).await[0].header("nearside-context");

    let again = sidecar.call("/users/a").header("nearside-context", &context).await;

    assert_eq!((again.text(), users.calls()), (user("a"), 1));
}

#[tokio::test]
async fn a_caller_who_goes_one_at_a_time_stops_waiting_and_a_burst_still_makes_two_calls() {
    let gate = crate::support::Gate::default();
    let held = gate.clone();
    let users = Origin::new(move |seen| {
        let held = held.clone();
        async move {
            if seen.target == "/users/held" {
                held.pass().await;
            }
            reply(200, &[], directory(&seen))
        }
    });
    let users = users.await;
    let route = format!("batch: {{ {GET}, window: 700ms, max_size: 49 }}");
    let sidecar = Sidecar::start(&config(&users, "GET /users/{id}", &route)).await;
    for id in ["a", "b", "c"] {
        assert_eq!(sidecar.call(&format!("/users/{id}")).text().await, user(id));
    }

    // If this one waited, the others would join it, and there would be no single call for it.
    let first = tokio::spawn(sidecar.call("/users/held").text());
    sidecar.await_metric("nearside_connections_open", &["outbound"], 1).await;
    let others: Vec<Call> = (0..49).map(|id| sidecar.call(&format!("/users/{id}"))).collect();
    all(others).await;
    gate.open();

    assert_eq!(first.await.unwrap(), user("held"));
    assert_eq!((users.seen()[3].target.as_str(), users.calls()), ("/users/held", 5));
}

#[tokio::test]
async fn an_expired_entrys_etag_does_not_keep_its_lookup_out_of_a_batch() {
    let users =
        Origin::new(|seen| async move { reply(200, &[("etag", "\"1\"")], directory(&seen)) }).await;
    let route = format!("batch: {{ {GET}, window: 1s, max_size: 2 }}, cache: {{ ttl: 1ms }}");
    let sidecar = Sidecar::start(&config(&users, "GET /users/{id}", &route)).await;
    assert_each_gets_its_own(&sidecar, &["a"]).await;
    assert_each_gets_its_own(&sidecar, &["b"]).await;

    assert_each_gets_its_own(&sidecar, &["a", "c"]).await;

    assert_eq!(users.calls(), 3);
}

#[tokio::test]
async fn an_id_that_breaks_its_batch_soon_fails_alone_and_an_outage_costs_two_calls_a_batch() {
    let ids: Vec<_> = (10..20).map(|id| id.to_string()).collect();
    let ids: Vec<_> = ids.iter().map(String::as_str).collect();
    for (bad, good) in [("13", 9), ("10", 9), ("1", 0)] {
        let users = Origin::new(move |seen| async move {
            reply(if seen.target.contains(bad) { 500 } else { 200 }, &[], directory(&seen))
        })
        .await;
        let sidecar = batching(&users, 10, GET, "").await;
        look_up(&sidecar, &ids).await;
        look_up(&sidecar, &ids).await;

        let third = look_up(&sidecar, &ids).await;

        assert_eq!(third.iter().filter(|answer| answer.status == 200).count(), good, "{bad}");
        assert!(good > 0 || users.calls() == 5, "{}", users.calls());
    }
}
