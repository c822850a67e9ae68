//! The figures that the pages and `top` show say what has happened, and nothing else.

use serde_json::{Value, json};

use crate::support::{Call, DeadPort, Gate, Origin, Sidecar, all, eventually, reply};

async fn report(sidecar: &Sidecar) -> Value {
    sidecar.admin("/report").await.json()
}

async fn calls(sidecar: &Sidecar) -> Value {
    report(sidecar).await["report"]["outbound"]["in_all"].take()
}

#[tokio::test]
async fn a_refused_call_is_not_a_saved_one() {
    let sidecar = Sidecar::start("outbound: { listen: '127.0.0.1:0', unlisted: deny }").await;
    for _ in 0..30 {
        assert_eq!(sidecar.call("/").await.status, 403);
    }
    let calls = calls(&sidecar).await;
    assert_eq!((&calls["refused"], &calls["saved_share"]), (&json!(30.0), &Value::Null));
}

#[tokio::test]
async fn the_present_policies_and_the_advice_each_have_a_share_and_they_add_up() {
    let users = Origin::new(async |_| reply(200, &[], "same")).await;
    let config = Sidecar::calling_config(&users, "cache: { ttl: 1h }").replace("/**", "/a");
    let sidecar = Sidecar::start(&format!("{config}mode: observe")).await;
    for path in ["/a", "/a", "/a", "/b"].repeat(100) {
        sidecar.call(path).await;
    }
    let savings = sidecar.admin("/advice?json").await.json()["savings"].take();
    let [saved, would_save, adds, total] = ["saved", "would_save", "advice_adds", "total"]
        .map(|key| (400.0 * savings[key].as_f64().unwrap()).round());
    // On a slow machine, the shortest TTL that the advice can choose misses once or twice more.
    assert!((97.0..=99.0).contains(&adds), "{savings}");
    assert_eq!(json!([saved, would_save, total]), json!([0.0, 299.0, 299.0 + adds]));
    assert_eq!(savings["would_save"], calls(&sidecar).await["would_save_share"]);
}

#[tokio::test]
async fn what_would_have_happened_and_what_did_stay_apart_across_a_change_of_mode() {
    let users = Origin::new(async |_| reply(200, &[], "same")).await;
    let config = |mode: &str| {
        let limits = "limits: [{ name: each, per: [customer], rate: 5/h }]";
        let inbound = format!(
            "inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{users}' }}], {limits} }}"
        );
        format!("{}{inbound}\nmode: {mode}", Sidecar::calling_config(&users, "cache: { ttl: 1h }"))
    };
    let sidecar = Sidecar::start(&config("enforce")).await;
    for (mode, customer, saved, would_save) in
        [("observe", "a", 0.0, 24.0), ("enforce", "b", 24.0, 0.0), ("observe", "c", 0.0, 24.0)]
    {
        sidecar.reload(&config(mode)).await;
        for _ in 0..25 {
            sidecar.call("/a").await;
            sidecar.get("/").customer(customer).await;
        }
        let (calls, mut shown) = (calls(&sidecar).await, report(&sidecar).await);
        assert_eq!(
            json!([calls["asked"], calls["saved"], calls["would_save"]]),
            json!([25.0, saved, would_save])
        );
        let limited = shown["sidecar"]["most_limited"].take();
        let own = limited.as_array().unwrap().iter().find(|own| own["name"] == customer).unwrap();
        assert_eq!(
            (&own["refusals"], &own["is_observed"]),
            (&json!(20), &json!(mode == "observe"))
        );
        let refused = limited.as_array().unwrap().iter().filter(|own| own["is_observed"] == false);
        assert!(refused.into_iter().all(|own| own["name"] == "b"), "{limited}");
        assert!(
            mode == "observe" || !sidecar.admin("/advice").await.text().contains("`mode: observe`")
        );
    }
}

#[tokio::test]
async fn each_limited_customer_has_its_own_count_or_one_that_is_marked_as_a_bound() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::start(&format!(
        "caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits: [{{ name: each, per: [customer], rate: 1/h }}]"
    ))
    .await;
    for number in 0..30 * 24 {
        sidecar.get("/").customer(&(number % 30).to_string()).await;
    }
    let shown = report(&sidecar).await["sidecar"].take();
    let listed = shown["most_limited"].as_array().unwrap();
    assert!(
        listed.iter().all(|own| own["refusals"] == 23 && own["is_lower_bound"] == false),
        "{shown}"
    );
    assert_eq!(shown["more_limited"], 30 - listed.len());

    for number in 0..2 * 1100 {
        sidecar.get("/").customer(&format!("passing-{}", number / 2)).await;
    }
    for _ in 0..51 {
        sidecar.get("/").customer("late").await;
    }
    let worst = report(&sidecar).await["sidecar"]["most_limited"][0].take();
    assert_eq!(
        json!([worst["name"], worst["refusals"], worst["is_lower_bound"]]),
        json!(["late", 50, true])
    );
}

#[tokio::test]
async fn a_lone_endpoint_shows_its_open_calls_and_that_it_is_down() {
    let (gate, dead) = (Gate::default(), DeadPort::new());
    let held = gate.clone();
    let users = Origin::new(move |_| {
        let held = held.clone();
        async move {
            held.pass().await;
            reply(200, &[], "")
        }
    })
    .await;
    let config = Sidecar::calling_config(&users, "name: all");
    let sidecar =
        Sidecar::start(&format!("{config}  gone: {{ endpoints: ['{}'] }}", dead.address)).await;
    let endpoint =
        async |service: &str| report(&sidecar).await["sidecar"]["endpoints"][service][0].take();

    let open = tokio::spawn(all((0..10).map(|_| sidecar.call("/").status()).collect::<Vec<_>>()));
    users.await_calls(10).await;
    assert_eq!(endpoint("users").await["in_flight"], 10);
    gate.open();
    open.await.unwrap();
    eventually("the end of the calls", async || endpoint("users").await["in_flight"] == 0).await;

    Call::to(sidecar.outbound(), "/").header("host", "gone").await;
    assert_eq!(
        [&endpoint("gone").await["is_down"], &endpoint("users").await["is_down"]],
        [true, false]
    );
}

#[tokio::test]
async fn a_drain_that_has_ended_and_workers_that_wait_for_a_restart_are_shown_as_they_are() {
    let sidecar = Sidecar::start("workers: 2\noutbound: { listen: '127.0.0.1:0' }").await;
    sidecar.reload("workers: 7\noutbound: { listen: '127.0.0.1:0' }").await;
    assert_eq!(sidecar.admin("/config").await.json()["workers"], 2);
    assert!(report(&sidecar).await["sidecar"]["notice"].as_str().unwrap().contains("workers"));

    sidecar.admin("/drain").method("POST").header("nearside-admin", "1").await;
    assert_eq!(report(&sidecar).await["sidecar"]["is_drained"], true);
}

#[tokio::test]
async fn the_probes_port_has_the_counts_and_names_no_caller() {
    let app = Origin::counting(&[]).await;
    let sidecar = Sidecar::start(&format!(
        "admin: {{ listen: '127.0.0.1:0', probes: '127.0.0.1:0' }}
caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits: [{{ name: each, per: [customer], rate: 1/h }}]"
    ))
    .await;
    for _ in 0..3 {
        sidecar.get("/").customer("acme").await;
    }
    let probes = |path| Call::to(sidecar.address("admin.probes"), path);
    let figures = probes("/figures").await;
    assert!(figures.json()["rules"][0]["refusals"] == 2 && !figures.text().contains("acme"));
    for path in ["/tap", "/report", "/policies", "/status"] {
        assert_eq!(probes(path).await.status, 404, "{path}");
    }
}

#[tokio::test]
async fn calls_from_before_a_change_of_mode_add_nothing_to_the_share_of_those_since() {
    let users = Origin::new(async |_| reply(200, &[], "same")).await;
    let config = Sidecar::calling_config(&users, "cache: { ttl: 1h }").replace("/**", "/a");
    let sidecar = Sidecar::start("mode: observe").await;
    for (mode, path) in [("observe", "/b"), ("enforce", "/a")] {
        sidecar.reload(&format!("{config}mode: {mode}")).await;
        for _ in 0..50 {
            sidecar.call(path).await;
        }
    }
    let savings = sidecar.admin("/advice?json").await.json()["savings"].take();
    assert_eq!(json!([savings["advice_adds"], savings["total"]]), json!([0.0, 0.98]));
}
