//! Who gets a sidecar, and how a pod starts and ends with one.

use serde_json::{Value, json};

use crate::support::{
    Namespace, eventually, image, object, pod, run, service, strict, template, try_run, with,
    workload,
};

fn annotated(key: &str, value: &str) -> Value {
    json!({ "metadata": { "annotations": { key: value } } })
}

#[test]
#[ignore = "needs a cluster"]
fn a_label_opts_in_or_out_and_what_cannot_work_is_refused_by_name() {
    let here = Namespace::new("labels");
    let admit =
        |more: Value| here.try_apply("--dry-run=server -o json", &pod("a", &more).to_string());
    let has_sidecar = |more| admit(more).unwrap().contains("nearside-capture");
    let labelled = |wish| json!({ "metadata": { "labels": { "nearside.io/inject": wish } } });

    assert!(has_sidecar(json!({})));
    assert!(!has_sidecar(labelled("disabled")));
    let on_host = admit(json!({ "spec": { "hostNetwork": true } })).unwrap();
    assert!(
        !on_host.contains("nearside-capture")
            && on_host.contains("Warning: this pod gets no nearside sidecar")
    );
    assert!(admit(annotated("nearside.io/memory-limit", "1Gi")).unwrap().contains("1Gi"));

    let refusal = |more| admit(more).unwrap_err();
    assert!(
        refusal(annotated("nearside.io/exclude-outbound-ports", "http"))
            .contains("`nearside.io/exclude-outbound-ports`: `http`")
    );
    let as_sidecar =
        json!({ "spec": { "securityContext": { "runAsUser": 6470, "runAsGroup": 16470 } } });
    assert!(refusal(as_sidecar).contains("`app` runs as the sidecar's user 6470 and group 16470"));

    run(&format!("kubectl label namespace {} nearside.io/inject-", here.name));
    eventually("pod with no sidecar", || !has_sidecar(json!({})));
    assert!(has_sidecar(labelled("enabled")));
}

#[test]
#[ignore = "needs a cluster"]
fn every_kind_of_workload_is_meshed_and_a_pods_own_name_reaches_that_pod() {
    let here = Namespace::new("kinds").with_callers();
    let set = with(
        workload("StatefulSet", "db", &json!({})),
        &json!({ "spec": { "serviceName": "db", "replicas": 2, "podManagementPolicy": "Parallel" } }),
    );
    here.apply(&[
        set,
        with(service("db"), &json!({ "spec": { "clusterIP": "None" } })),
        strict("db"),
    ]);
    for (kind, name) in [("ReplicaSet", "replicas"), ("DaemonSet", "daemons")] {
        here.apply(&[workload(kind, name, &json!({})), service(name), strict(name)]);
    }
    here.await_pods();

    for name in ["replicas", "daemons"] {
        here.await_status("meshed", &format!("http://{name}/"), 200);
        assert_eq!(here.get("meshed", &format!("http://{name}/"))["body"]["peer"], here.identity());
    }
    for name in ["db-0", "db-1", "db-0", "db-1"] {
        let url = format!("http://{name}.db:8080/");
        here.await_status("meshed", &url, 200);
        let seen = &here.get("meshed", &url)["body"];
        assert_eq!((&seen["pod"], &seen["peer"]), (&json!(name), &json!(here.identity())));
    }
}

#[test]
#[ignore = "needs a cluster"]
fn a_job_connects_at_once_and_ends_with_its_main_container() {
    let here = Namespace::new("jobs").with_callers();
    here.apply(&[workload("Deployment", "web", &json!({})), service("web"), strict("web")]);
    here.await_pods();
    here.await_status("meshed", "http://web/", 200);
    let call = json!({ "name": "first", "image": image("NEARSIDE_PEER_IMAGE"), "args": ["get", "http://web/"] });
    let job = |name, app: Value| {
        let more =
            json!({ "app": app, "spec": { "restartPolicy": "Never", "initContainers": [call] } });
        json!({ "spec": { "backoffLimit": 0, "template": template(name, &more) } })
    };
    let nightly = json!({ "spec": { "schedule": "0 0 1 1 *", "jobTemplate": job("good", json!({ "args": call["args"] })) } });
    here.apply(&[
        object("batch/v1", "CronJob", "nightly", &nightly),
        object("batch/v1", "Job", "bad", &job("bad", json!({ "command": ["/busybox", "false"] }))),
    ]);
    here.kubectl("create job good --from cronjob/nightly");

    for (name, result) in [("good", "Complete"), ("bad", "Failed")] {
        here.kubectl(&format!("wait job/{name} --for condition={result} --timeout 180s"));
        let status = &here.read(&format!("pods -l app={name}"))["items"][0]["status"];
        let ended = |container: &Value| {
            container["state"]["terminated"]["finishedAt"]
                .as_str()
                .unwrap()
                .parse::<jiff::Timestamp>()
                .unwrap()
                .as_second()
        };
        let sidecar = status["initContainerStatuses"]
            .as_array()
            .unwrap()
            .iter()
            .find(|own| own["name"] == "nearside");
        assert!(ended(sidecar.unwrap()) - ended(&status["containerStatuses"][0]) <= 5, "{status}");
    }
    for container in ["first", "app"] {
        let answer: Value =
            serde_json::from_str(&here.kubectl(&format!("logs -l app=good -c {container}")))
                .unwrap();
        assert_eq!(answer["body"]["peer"], here.identity());
    }
}

#[test]
#[ignore = "needs a cluster"]
fn manifests_injected_offline_in_proxy_mode_pass_the_restricted_level() {
    let here = Namespace::new("restricted");
    run(&format!(
        "kubectl label namespace {} nearside.io/inject- pod-security.kubernetes.io/enforce=restricted",
        here.name
    ));
    let more = with(
        annotated("nearside.io/capture", "proxy"),
        &json!({ "app": {
            "ports": [{ "containerPort": 8080 }],
            "env": (["on", "y", "0644", "1e3", "12:30", "~"].iter().zip(1..).map(|(value, at)| json!({ "name": format!("V{at}"), "value": value })).collect::<Value>()),
            "securityContext": {
                "runAsNonRoot": true,
                "allowPrivilegeEscalation": false,
                "capabilities": { "drop": ["ALL"] },
                "seccompProfile": { "type": "RuntimeDefault" },
            },
        }}),
    );
    let manifests = [workload("Deployment", "web", &more), service("web"), pod("caller", &more)];
    let manifests = manifests.map(|own| own.to_string()).join("\n---\n");
    let inject = format!("{} inject --image {}", crate::support::binary(), image("NEARSIDE_IMAGE"));
    here.try_apply("", &try_run(&inject, &manifests).unwrap()).unwrap();
    here.await_pods();

    here.await_status("caller", "http://web/", 200);
    for host in ["web".to_owned(), format!("web.{}.svc.cluster.local", here.name)] {
        assert_eq!(here.get("caller", &format!("http://{host}/"))["body"]["peer"], here.identity());
    }
    let variables = &here.read("pod caller")["spec"]["containers"][0]["env"];
    assert_eq!(variables.as_array().unwrap()[..6], more["app"]["env"].as_array().unwrap()[..]);
}
