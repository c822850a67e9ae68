//! From the last release and back, wrong values, and a new install under running sidecars.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};

use crate::chart::stored_keys;
use crate::pages::Page;
use crate::support::{
    CHART, Load, Namespace, eventually, helm, image, image_values, pod, policy, run, service,
    strict, try_helm, try_run, with, workload, workload_policy,
};

const REPLICAS: &str = "-n nearside -l app.kubernetes.io/name=nearside";

fn install_the_release(config: &Value) {
    run("helm uninstall nearside -n nearside --wait");
    run("kubectl delete crd servicepolicies.nearside.io workloadpolicies.nearside.io");
    run("kubectl delete secret nearside-keys -n nearside");
    let command = format!(
        "helm install nearside {} -n nearside --wait -f -",
        image("NEARSIDE_RELEASED_CHART")
    );
    try_run(&command, &with(image_values("NEARSIDE_RELEASED_IMAGE"), config).to_string()).unwrap();
}

/// The pods `old` and `new` have the sidecars that their names say, and count one limit together.
fn start_both_versions(here: &Namespace) {
    let limits = json!([{ "name": "all", "rate": "1000/s", "scope": "mesh" }]);
    let spec = json!({ "tls": { "mode": "strict" }, "send_context": true, "inbound": { "limits": limits } });
    here.apply(&[pod("old", &json!({})), service("old"), policy("old", &spec)]);
    here.apply(&[service("new"), policy("new", &spec)]);
}

fn assert_both_versions_work_together(here: &Namespace) {
    for (first, second) in [("old", "new"), ("new", "old")] {
        let chain =
            format!("http://{first}/calls?http://web/fact|http://{second}/calls?http://web/fact");
        eventually("a fact that travels", || {
            let calls = here.get("meshed", &chain)["body"]["calls"].take();
            let looked_up = &calls[0]["body"]["random"];
            looked_up.is_number() && *looked_up == calls[1]["body"]["calls"][0]["body"]["random"]
        });
        let is_hit = || here.get(second, "http://web/cached")["cache"] == "nearside; hit";
        eventually("a hit", is_hit);
        here.kubectl(&format!("exec {first} -- /peer post http://web/cached a"));
        eventually("a miss", || !is_hit());
        eventually("a shared limit", || {
            let page = here.get(first, "http://127.0.0.1:6472/metrics")["body"].take();
            page.as_str().unwrap().contains("limit_replicas{limit=\"all\"} 2")
        });
    }
}

#[test]
#[ignore = "needs a cluster"]
fn the_upgrade_page_from_the_last_release_and_back_loses_no_request_key_or_policy() {
    let here = Namespace::alone_as("staging");
    let config = json!({ "config": { "cluster": { "redis": "redis://redis.staging" } } });
    install_the_release(&config);
    let redis = json!({ "image": image("NEARSIDE_REDIS_IMAGE"), "args": ["--protected-mode", "no", "--save", ""] });
    let outside = json!({ "labels": { "nearside.io/inject": "disabled" } });
    let mut to_redis = service("redis");
    to_redis["spec"]["ports"] = json!([{ "port": 6379 }]);
    here.apply(&[pod("redis", &json!({ "metadata": outside, "app": redis })), to_redis]);
    start_both_versions(&here);
    let inbound = json!({ "deny": [{ "match": "/secret" }] });
    let spec = json!({ "tls": { "mode": "strict" }, "inbound": inbound, "routes": [{ "match": "GET /cached", "cache": { "ttl": "1h" } }, { "match": "GET /fact", "share": "everyone", "propagate": { "ttl": "1m" } }] });
    here.apply(&[workload("Deployment", "web", &json!({})), service("web"), policy("web", &spec)]);
    let here = here.with_callers();
    let mut loads = vec![here.load("meshed", "http://web/slow")];
    let (keys, old, new) =
        (stored_keys(), image("NEARSIDE_RELEASED_IMAGE"), image("NEARSIDE_IMAGE"));
    let mut page = Page::new(include_str!("../../docs/upgrading.md"));
    let values = page.directory.path().join("values.yaml");
    std::fs::write(values, with(image_values("NEARSIDE_IMAGE"), &config).to_string()).unwrap();
    let mut step = |sidecar: &str| {
        page.run_next();
        let pods = here.read("pods -l app=web")["items"].take();
        let current = pods
            .as_array()
            .unwrap()
            .iter()
            .find(|own| own["metadata"]["deletionTimestamp"].is_null());
        assert_eq!(current.unwrap()["spec"]["initContainers"][1]["image"], sidecar);
        assert_eq!((stored_keys(), &here.read("servicepolicy web")["spec"]), (keys.clone(), &spec));
        assert_eq!(here.get("meshed", "http://web/secret")["status"], 403);
        assert!(here.try_kubectl("exec plain -- /peer get http://web/").is_err());
        here.get("meshed", "http://web/cached");
        assert_eq!(here.get("meshed", "http://web/cached")["cache"], "nearside; hit");
    };
    assert!(try_run("kubectl get crd workloadpolicies.nearside.io", "").is_err());

    step(&old);
    let guarded =
        json!({ "selector": { "matchLabels": { "app": "newer" } }, "inbound": { "allow": [] } });
    let newer = json!({ "metadata": { "annotations": { "sidecar.nearside.io/image": new } } });
    here.apply(&[
        workload_policy("newer", &guarded),
        pod("newer", &newer),
        service("newer"),
        pod("new", &newer),
    ]);
    here.await_pods();
    loads.push(here.load("newer", "http://web/slow"));
    let intruder = here.background("meshed", "intrude newer:80");
    step(&new);
    step(&old);
    step(&new);
    assert_both_versions_work_together(&here);
    // This one rolls the control plane back.
    step(&old);
    assert_both_versions_work_together(&here);

    assert!(page.is_done());
    assert_eq!(here.read("workloadpolicy newer")["spec"], guarded);
    loads.into_iter().for_each(Load::assert_nothing_failed);
    intruder.assert_nothing_passed();
}

#[test]
#[ignore = "needs a cluster"]
fn a_wrong_value_never_reaches_a_running_replica() {
    let here = Namespace::alone("values");
    // What the admissions enforcer of AKS does to a webhook that it was not told to leave.
    let enforced = json!({ "matchExpressions": [{ "key": "control-plane", "operator": "NotIn", "values": ["true"] }] });
    let patch =
        json!({ "webhooks": [{ "name": "pods.nearside.io", "namespaceSelector": enforced }] });
    run(&format!(
        "kubectl patch mutatingwebhookconfiguration nearside --field-manager admissionsenforcer -p {patch}"
    ));
    let good = json!({ "config": { "caller": { "customer": { "header": "x-org" } } }, "webhook": { "port": 9443 } });
    try_helm(&good, "--wait --force-conflicts").unwrap();
    for kind in ["mutating", "validating"] {
        let annotations = run(&format!(
            "kubectl get {kind}webhookconfiguration nearside -o jsonpath={{.metadata.annotations}}"
        ));
        assert!(annotations.contains(r#""admissions.enforcer/disabled":"true""#));
    }
    let limits = json!([{ "name": "each", "per": ["customer"], "rate": "1/s" }]);
    here.apply(&[policy("web", &json!({ "inbound": { "limits": limits } }))]);
    let generation =
        || run("kubectl get -n nearside deployment nearside -o jsonpath={.metadata.generation}");
    let before = generation();

    let with = |more: Value| with(good.clone(), &more);
    let unparsed = with(json!({ "config": { "drain": { "delay": "5 parsecs" } } }));
    for (values, reason) in [
        (
            with(json!({ "config": { "tls": { "mode": "strickt" } } })),
            "/config/tls/mode".to_owned(),
        ),
        (with(json!({ "replica": 3 })), "'replica' not allowed".to_owned()),
        (unparsed.clone(), "config.drain.delay".to_owned()),
        (json!({}), format!("ServicePolicy {}/web: spec.inbound.limits[0].per[0]", here.name)),
    ] {
        let said = try_helm(&values, "--wait").unwrap_err();
        assert!(said.contains(&reason), "{said}");
    }
    assert_eq!(generation(), before);

    // Past the checks, a replacement of an old replica still gets the old settings.
    try_helm(&unparsed, "--no-hooks").unwrap();
    run(&format!("kubectl delete pods {REPLICAS} --grace-period 1"));
    eventually("old replicas", || {
        run("kubectl get -n nearside deployment nearside -o jsonpath={.status.availableReplicas}")
            == "2"
    });
    here.kubectl("delete servicepolicy web");
}

#[test]
#[ignore = "needs a cluster"]
fn a_new_install_under_running_sidecars_has_the_same_keys_and_reaches_a_strict_redis_and_collector()
{
    let here = Namespace::alone("reinstall");
    let redis = json!({ "image": image("NEARSIDE_REDIS_IMAGE"), "args": ["--protected-mode", "no", "--save", ""] });
    let mut to_redis = service("redis");
    to_redis["spec"]["ports"] = json!([{ "port": 6379 }]);
    here.apply(&[pod("redis", &json!({ "app": redis })), to_redis, strict("redis")]);
    let route = json!({ "match": "GET /cached", "cache": { "ttl": "1h" } });
    let spec = json!({ "tls": { "mode": "strict" }, "routes": [route] });
    here.apply(&[pod("web", &json!({})), service("web"), policy("web", &spec)]);
    let here = here.with_callers();
    let (load, keys) = (here.load("meshed", "http://web/slow"), stored_keys());

    run("helm uninstall nearside -n nearside --wait");
    let otlp = json!({ "endpoint": format!("http://web.{}", here.name), "protocol": "http" });
    let cluster = json!({ "redis": format!("redis://redis.{}", here.name) });
    helm(&json!({ "config": { "cluster": cluster, "telemetry": { "otlp": otlp } } }));
    assert_eq!(stored_keys(), keys);
    here.apply(&[pod("later", &json!({}))]);
    here.await_pods();
    assert_eq!(here.get("later", "http://web/cached")["status"], 200);

    for wanted in [
        "redis_up 1",
        "redis_subscribed{to=\"invalidations\"} 1",
        "spans_total{result=\"exported\"} 1",
    ] {
        eventually(wanted, || {
            let page = here.get("later", "http://127.0.0.1:6472/metrics")["body"].take();
            page.as_str().unwrap().replace("{}", "").contains(wanted)
        });
    }
    load.assert_nothing_failed();
}

#[test]
#[ignore = "needs a cluster"]
fn a_node_is_drained_with_the_flags_in_the_docs() {
    let here = Namespace::alone("drain");
    let hook = json!({ "app": { "lifecycle": { "preStop": { "sleep": { "seconds": 1 } } } } });
    here.apply(&[workload("Deployment", "evicted", &hook)]);
    here.await_pods();
    let meshed = here.read("pods")["items"][0].take();
    let listed = &meshed["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"];
    let on_disk = meshed["spec"]["volumes"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|own| own["emptyDir"] == json!({}));
    assert_eq!(on_disk.map(|own| &own["name"]).collect::<Vec<_>>(), [listed]);

    let node = meshed["spec"]["nodeName"].as_str().unwrap();
    let page = include_str!("../../docs/platforms.md");
    Page::new(page).run_next();
    let command =
        page.lines().find(|line| line.starts_with("kubectl drain")).unwrap().replace("NODE", node);
    // There may be no other node for the control plane to go to.
    let drained = try_run(&format!("{command} --pod-selector app=evicted --timeout 120s"), "");
    run(&format!("kubectl uncordon {node}"));
    assert!(drained.unwrap().contains("drained"));
    here.await_pods();
    here.keep_control_plane();
}

#[test]
#[ignore = "needs a cluster"]
fn every_value_of_the_last_release_still_has_its_effect() {
    let values = json!({
        "image": { "repository": "value-a", "tag": "value-b", "pullPolicy": "Never", "pullSecrets": [{ "name": "value-c" }] },
        "config": { "caller": { "customer": { "header": "value-d" } } },
        "sidecarAnnotations": { "nearside.io/cpu-request": "771m" },
        "trustDomain": "value-e", "clusterDomain": "value-f",
        "keys": {
            "certificateLifetime": "772h", "rotateCaEvery": "773d", "rotateContextKeyEvery": "774d",
            "overlap": "775s", "caSecret": "value-g", "webhookSecret": "value-h",
        },
        "replicas": 776, "resources": { "requests": { "cpu": "777m" } },
        "autoscaling": { "enabled": true, "maxReplicas": 778, "targetCPUUtilization": 779 },
        "podDisruptionBudget": { "enabled": true, "maxUnavailable": 780 },
        "nodeSelector": { "a": "value-i" }, "affinity": { "nodeAffinity": { "a": "value-j" } },
        "tolerations": [{ "key": "value-k" }], "priorityClassName": "value-l", "podAnnotations": { "a": "value-m" },
        "crd": { "keepOnUninstall": true },
        "monitoring": { "rules": true, "podMonitor": true, "labels": { "a": "value-n" } },
    });
    let [old, new] = [image("NEARSIDE_RELEASED_CHART"), CHART.to_owned()].map(|chart| {
        let command = format!("helm template nearside {chart} -n nearside -f -");
        let manifests = try_run(&command, &values.to_string()).unwrap();
        // The control plane's settings are in a Secret.
        let encoded = manifests.lines().filter_map(|line| line.split_once(".json: "));
        let settings: Vec<_> = encoded
            .flat_map(|(_, own)| BASE64_STANDARD.decode(own.trim_matches('"')).unwrap())
            .collect();
        manifests + str::from_utf8(&settings).unwrap()
    });
    let marks =
        ('a'..='n').map(|own| format!("value-{own}")).chain((771..=780).map(|own| own.to_string()));
    let kinds = old.lines().filter(|line| line.starts_with("kind: ")).map(str::to_owned);
    let marks = marks.chain(kinds).chain(["Never", "resource-policy"].map(str::to_owned));
    let lost: Vec<_> = marks.filter(|own| !(old.contains(own) && new.contains(own))).collect();
    assert_eq!(lost, [""; 0]);
}
