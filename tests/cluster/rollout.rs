//! Pods come and go, and no request is lost.

use std::collections::VecDeque;
use std::time::{Duration, SystemTime};

use serde_json::{Value, json};

use crate::policy::slice;
use crate::support::{Namespace, eventually, is_ready, pod, service, try_run, with, workload};

fn pods_of(here: &Namespace, app: &str) -> Vec<Value> {
    serde_json::from_value(here.read(&format!("pods -l app={app}"))["items"].take()).unwrap()
}

#[test]
#[ignore = "needs a cluster"]
fn five_updates_and_a_scale_up_and_down_fail_no_request() {
    let here = Namespace::new("rollout").with_callers();
    here.apply(&[workload("Deployment", "web", &json!({})), service("web")]);
    here.await_pods();
    let loads = ["meshed", "plain"].map(|caller| here.load(caller, "http://web/slow"));

    for update in 1..=5 {
        here.kubectl(&format!("set env deployment/web UPDATE={update}"));
        here.await_pods();
    }
    for replicas in [5, 2] {
        here.kubectl(&format!("scale deployment/web --replicas {replicas}"));
        here.await_pods();
    }
    eventually("end of the old pods", || pods_of(&here, "web").len() == 2);

    loads.into_iter().for_each(crate::support::Load::assert_nothing_failed);
}

#[test]
#[ignore = "needs a cluster"]
fn a_rollout_whose_endpoints_are_removed_three_seconds_late_fails_no_request() {
    let here = Namespace::new("late").with_callers();
    here.apply(&[
        workload("Deployment", "web", &json!({})),
        with(service("web"), &json!({ "spec": { "selector": null } })),
    ]);
    here.await_pods();
    let mut last_seen = VecDeque::<(SystemTime, Value)>::new();
    // Gives the number of pods.
    let mut reconcile = || {
        let (now, pods) = (SystemTime::now(), pods_of(&here, "web"));
        let serving = pods
            .iter()
            .filter(|pod| is_ready(pod) && pod["metadata"]["deletionTimestamp"].is_null());
        last_seen.extend(serving.map(|pod| (now, pod["status"]["podIP"].clone())));
        last_seen.retain(|(at, _)| at.elapsed().unwrap() < Duration::from_secs(3));
        let mut addresses: Vec<_> = last_seen.iter().map(|(_, address)| address.clone()).collect();
        addresses.sort_by_key(ToString::to_string);
        addresses.dedup();
        here.apply(&[slice("web", &addresses)]);
        pods
    };
    let first = reconcile()[0]["metadata"]["name"].take();
    let loads = ["meshed", "plain"].map(|caller| here.load(caller, "http://web/slow"));

    here.kubectl("rollout restart deployment/web");
    eventually("end of the old pod", || {
        reconcile().iter().all(|pod| pod["metadata"]["name"] != first)
    });

    loads.into_iter().for_each(crate::support::Load::assert_nothing_failed);
}

#[test]
#[ignore = "needs a cluster"]
fn a_service_joins_the_mesh_and_leaves_it_without_failing_a_meshed_caller() {
    let here = Namespace::new("joining").with_callers();
    let web = |wish| {
        let more = json!({
            "metadata": { "labels": { "nearside.io/inject": wish } },
            "app": { "lifecycle": { "preStop": { "sleep": { "seconds": 3 } } } },
        });
        here.apply(&[workload("Deployment", "web", &more), service("web")]);
        here.await_pods();
        eventually("end of the old pod", || pods_of(&here, "web").len() == 1);
    };
    web("disabled");
    let load = here.load("meshed", "http://web/");

    web("enabled");
    assert_eq!(here.get("meshed", "http://web/")["body"]["peer"], here.identity());
    web("disabled");
    assert_eq!(here.get("meshed", "http://web/")["body"]["peer"], Value::Null);

    load.assert_nothing_failed();
}

#[test]
#[ignore = "needs a cluster"]
fn an_apps_own_hooks_and_grace_period_are_respected_and_it_can_call_while_it_stops() {
    let here = Namespace::new("hooks");
    let get = |word: &str| json!({ "httpGet": { "port": 8080, "path": format!("/say/{word}") } });
    let exec =
        json!({ "exec": { "command": ["/peer", "get", "http://127.0.0.1:8080/say/hooked"] } });
    let hooked = |name, hook: Value| {
        let app = json!({ "args": ["serve", "http://web/"], "lifecycle": { "preStop": hook } });
        pod(name, &json!({ "app": app, "spec": { "terminationGracePeriodSeconds": 18 } }))
    };
    here.apply(&[
        pod("web", &json!({})),
        service("web"),
        crate::support::strict("web"),
        hooked("by-exec", exec),
        hooked("by-get", get("hooked")),
    ]);
    here.await_pods();

    std::thread::scope(|scope| {
        let follow = |pod| {
            let command = format!("kubectl -n {} logs -f {pod} -c app", here.name);
            scope.spawn(move || try_run(&command, "").unwrap())
        };
        let logs = ["by-exec", "by-get"].map(follow);
        here.kubectl("delete pod by-exec by-get");
        for log in logs {
            assert_eq!(log.join().unwrap(), "hooked\nterminated\nlast call: 200");
        }
    });
}
