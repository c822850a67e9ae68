//! The worked examples in docs/, as they are written.

use serde_json::json;

use crate::pages::Page;
use crate::support::{
    Namespace, eventually, image, pod, service, strict, workload, workload_policy,
};

#[test]
#[ignore = "needs a cluster"]
fn a_namespace_is_locked_down() {
    let here = Namespace::made_by_page("shop");
    Page::new(include_str!("../../docs/access.md")).run_all();

    let status = here.read("workloadpolicy default")["status"].take();
    assert_eq!((&status["podCount"], &status["notEnforced"]), (&json!(3), &json!(null)));
    // Its probe passes for a pod that nobody but the kubelet could have called.
    here.kubectl("delete workloadpolicy orders-callers orders-readers");
    here.kubectl("rollout restart deployment/orders");
    here.kubectl("rollout status deployment/orders --timeout 180s");
}

#[test]
#[ignore = "needs a cluster"]
fn an_ingress_that_calls_pod_addresses_gets_the_policy_and_keeps_the_client() {
    let here = Namespace::made_by_page("store");
    Page::new(include_str!("../../docs/ingress.md")).run_all();

    let outside = json!({ "metadata": { "labels": { "nearside.io/inject": "disabled" } } });
    here.apply(&[pod("ann", &outside), pod("bob", &outside)]);
    here.await_pods();
    let address = here.read("pod ann")["status"]["podIP"].take();
    let seen = here.get("ann", "http://ingress/")["body"].take();
    assert!(seen.as_str().unwrap().contains(&format!("client={}", address.as_str().unwrap())));
    let log_in = |(who, claim)| {
        here.get(who, &format!("http://ingress/login x-forwarded-for:{claim}"))["status"].take()
    };
    assert_eq!(
        [("ann", "1.1.1.1"), ("ann", "2.2.2.2"), ("bob", "1.1.1.1")].map(log_in),
        [200, 429, 200]
    );
}

#[test]
#[ignore = "needs a cluster"]
fn customers_are_limited_by_a_token_whose_issuer_is_meshed_and_strict() {
    let here = Namespace::made_by_page("saas");
    Page::new(include_str!("../../docs/customers.md")).run_all();

    let metrics = here.kubectl("exec deploy/issuer -c app -- curl -s 127.0.0.1:6472/metrics");
    let mut callers =
        metrics.lines().filter(|line| line.starts_with("nearside_peer_requests_total"));
    assert!(
        callers.next().unwrap().contains("mutual_tls") && callers.next().is_none(),
        "{metrics}"
    );
}

#[test]
#[ignore = "needs a cluster"]
fn a_database_takes_only_its_client_and_a_pool_does_not_hold_up_its_end() {
    let here = Namespace::made_by_page("data");
    Page::new(include_str!("../../docs/database.md")).run_all();

    let patient = json!({ "annotations": { "nearside.io/drain-timeout": "30m" } });
    here.kubectl(&format!(
        "patch statefulset db -p {}",
        json!({ "spec": { "template": { "metadata": patient } } })
    ));
    let app = json!({ "image": image("NEARSIDE_PEER_IMAGE") });
    here.apply(&[pod("pool", &json!({ "app": app, "spec": { "serviceAccountName": "worker" } }))]);
    here.await_pods();
    let answers = || here.try_kubectl("exec deploy/worker -c app -- redis-cli -h db ping");
    eventually("answer", || answers().is_ok_and(|said| said == "PONG"));
    let mut idle = here.background("pool", "pool db:6379");

    here.kubectl("delete pod db-0 --timeout 120s");
    eventually("answer", || answers().is_ok_and(|said| said == "PONG"));
    assert!(idle.is_running());
}

#[test]
#[ignore = "needs a cluster"]
fn a_firewall_in_the_pod_decides_and_so_does_a_server_that_is_meshed_and_strict() {
    let here = Namespace::made_by_page("public");
    Page::new(include_str!("../../docs/firewall.md")).run_all();

    let rule =
        json!({ "name": "auth", "url": "http://auth", "timeout": "10s", "match": "/private/**" });
    let spec = json!({ "selector": { "matchLabels": { "app": "site" } }, "inbound": { "authorize": rule } });
    here.apply(&[
        strict("auth"),
        service("auth"),
        workload_policy("private", &spec),
        pod("caller", &json!({})),
    ]);
    here.await_pods();
    here.await_status("caller", "http://site/private/say/x", 503);
    here.apply(&[workload("Deployment", "auth", &json!({}))]);
    here.await_status("caller", "http://site/private/say/x", 200);
}
