//! What passes through a captured pod.

use serde_json::{Value, json};

use crate::support::{Namespace, eventually, image, pod, policy, service, strict, with, workload};

#[test]
#[ignore = "needs a cluster"]
fn what_is_not_http_passes_as_tcp_and_a_server_may_speak_first() {
    let here = Namespace::new("tcp").with_callers();
    here.apply(&[workload("Deployment", "web", &json!({})), service("web"), service("plain")]);
    here.await_pods();

    for (caller, callee) in [("meshed", "web"), ("plain", "web"), ("meshed", "plain")] {
        here.await_status(caller, &format!("http://{callee}/"), 200);
        // A busy machine only ever adds time, so one quick greeting shows how long the sidecars wait.
        eventually("greeting within 100 ms", || {
            let greeting = here.peer(caller, &format!("greeting {callee}:3306"));
            assert_eq!(greeting["said"], "hello\n");
            greeting["ms"].as_u64().unwrap() < 100
        });
        let refusal = here.peer(caller, &format!("tls {callee}:443"));
        assert_eq!(refusal, "invalid peer certificate: UnknownIssuer");
    }
    let hesitant = here.peer("meshed", "hesitate web:80 /");
    assert!(hesitant.as_str().unwrap().contains(&here.identity()), "{hesitant}");
    let outside = here.get("meshed", "http://plain/ tracestate:nearside=abc,other=1");
    assert_eq!(outside["body"]["tracestate"], "other=1");

    here.apply(&[policy("web", &json!({ "inbound": { "deny": [{ "match": "/secret" }] }, "tls": { "mode": "permissive" } }))]);
    here.await_status("plain", "http://web/secret", 403);
    assert!(
        here.peer("plain", "hesitate web:80 /secret").as_str().unwrap().starts_with("HTTP/1.1 403")
    );

    assert!(
        here.peer("plain", "hesitate web:80 http://a/secret")
            .as_str()
            .unwrap()
            .starts_with("HTTP/1.1 403")
    );
    assert_eq!(here.peer("meshed", "greeting web:3306")["said"], "hello\n");

    here.apply(&[strict("web")]);
    eventually("refusal", || here.peer("plain", "greeting web:3306")["said"] == "");
    assert_eq!(here.peer("meshed", "greeting web:3306")["said"], "hello\n");
    assert_eq!(here.get("deployment/web", "http://web/")["body"]["peer"], here.identity());
}

#[test]
#[ignore = "needs a cluster"]
fn an_app_with_the_sidecars_user_id_is_captured_and_exclusions_are_not() {
    let here = Namespace::new("exclusions");
    let excluding = |what: &str, value| json!({ "metadata": { "annotations": { format!("nearside.io/exclude-{what}"): value } } });
    here.apply(&[
        pod("web", &excluding("inbound-ports", "3306")),
        service("web"),
        pod(
            "twin",
            &json!({ "spec": { "securityContext": { "runAsUser": 6470, "runAsGroup": 6470 } } }),
        ),
        pod("by-port", &excluding("outbound-ports", "80")),
        pod("by-network", &excluding("outbound-cidrs", "0.0.0.0/0, ::/0")),
    ]);
    here.await_pods();

    for (caller, peer) in
        [("twin", json!(here.identity())), ("by-port", Value::Null), ("by-network", Value::Null)]
    {
        here.await_status(caller, "http://web/", 200);
        assert_eq!(here.get(caller, "http://web/")["body"]["peer"], peer);
    }
    here.apply(&[strict("web")]);
    eventually("refusal", || {
        here.try_kubectl("exec by-port -c app -- /peer get http://web/").is_err()
    });
    for caller in ["twin", "by-network"] {
        assert_eq!(here.peer(caller, "greeting web:3306")["said"], "hello\n");
    }
}

/// The pods give themselves addresses, so that the cluster need not be dual-stack.
#[test]
#[ignore = "needs a cluster whose pods share a bridge"]
fn calls_over_ipv6_are_captured_at_both_ends() {
    let here = Namespace::new("ipv6");
    let with_address = |name, address: &str| {
        let set_up = json!({
            "name": "address",
            "image": image("NEARSIDE_PEER_IMAGE"),
            "command": ["/busybox", "ip", "address", "add", address, "dev", "eth0"],
            "securityContext": { "runAsUser": 0, "capabilities": { "add": ["NET_ADMIN"] } },
        });
        pod(name, &json!({ "spec": { "initContainers": [set_up] } }))
    };
    here.apply(&[with_address("one", "fd00:6470::1/64"), with_address("two", "fd00:6470::2/64")]);
    here.await_pods();

    here.await_status("one", "http://[fd00:6470::2]:8080/", 200);
    assert_eq!(here.get("one", "http://[fd00:6470::2]:8080/")["body"]["pod"], "two");
    for (pod, direction) in [("one", "outbound"), ("two", "inbound")] {
        let metrics = here.get(pod, "http://127.0.0.1:6473/metrics");
        let counted = format!("nearside_requests_total{{direction=\"{direction}\"");
        assert!(metrics["body"].as_str().unwrap().contains(&counted));
    }
    assert_eq!(here.peer("one", "greeting [fd00:6470::2]:3306")["said"], "hello\n");
}

#[test]
#[ignore = "needs a cluster"]
fn probes_give_the_same_result_with_and_without_the_sidecar_under_strict_tls() {
    let here = Namespace::new("probes");
    let probes = [
        (json!({ "httpGet": { "port": 8080 } }), true),
        (json!({ "httpGet": { "port": 8443, "scheme": "HTTPS" } }), true),
        (json!({ "tcpSocket": { "port": 8080 } }), true),
        (json!({ "grpc": { "port": 8080 } }), true),
        (json!({ "httpGet": { "port": 8080, "path": "/to-sick" } }), false),
        (json!({ "grpc": { "port": 8080, "service": "sick" } }), false),
    ];
    let containers = probes.iter().zip(0..).map(|((probe, _), at)| json!({
        "name": format!("probe-{at}"),
        "image": image("NEARSIDE_PEER_IMAGE"),
        "command": ["/busybox", "sleep", "600"],
        "readinessProbe": with(probe.clone(), &json!({ "periodSeconds": 1, "timeoutSeconds": 5, "failureThreshold": 2 })),
    }));
    for (name, wish) in [("meshed", "enabled"), ("plain", "disabled")] {
        let mut own =
            pod(name, &json!({ "metadata": { "labels": { "nearside.io/inject": wish } } }));
        own["spec"]["containers"].as_array_mut().unwrap().extend(containers.clone());
        here.apply(&[service(name), strict(name), own]);
    }
    let readiness = |pod: &str| -> Vec<bool> {
        let all = here.read(&format!("pod {pod}"))["status"]["containerStatuses"].take();
        let started = all.as_array().into_iter().flatten().filter(|own| own["started"] == true);
        started.skip(1).map(|own| own["ready"] == true).collect()
    };
    let has_failed = |pod: &str, at: usize| {
        let failures = format!(
            "reason=Unhealthy,involvedObject.name={pod},involvedObject.fieldPath=spec.containers{{probe-{at}}}"
        );
        here.read(&format!("events --field-selector {failures}"))["items"] != json!([])
    };

    for pod in ["plain", "meshed"] {
        eventually("verdict on a healthy app", || {
            has_failed(pod, 4)
                && has_failed(pod, 5)
                && readiness(pod) == probes.clone().map(|own| own.1)
        });
        here.get(pod, "http://127.0.0.1:8080/die");
        eventually("verdict on a dead app", || readiness(pod) == [false; 6]);
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_service_with_no_ready_pod_says_so() {
    let here = Namespace::new("unready").with_callers();
    here.apply(&[service("nobody")]);

    here.await_status("meshed", "http://nobody/", 502);

    let answer = here.get("meshed", "http://nobody/");
    assert_eq!(answer["body"]["detail"], "the service has no endpoint that is ready");
}
