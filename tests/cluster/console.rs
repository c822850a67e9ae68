//! The commands that see the whole mesh, through the API server.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::browser::Browser;
use crate::support::{
    Namespace, eventually, helm, image, nearside, nearside_json, pod, policy, run, service,
    try_run, workload,
};

#[test]
#[ignore = "needs a cluster"]
fn the_advice_for_a_namespace_applies_and_the_calls_fall_as_it_predicts() {
    let here = Namespace::new("advice").with_callers();
    let apps = include_str!("../../deploy/demo/apps.yaml")
        .replace("nearside:0.2.0", &image("NEARSIDE_IMAGE"));
    here.try_apply("", &apps).unwrap();
    here.kubectl("scale deployment/deals --replicas 2");
    here.apply(&[policy("customers", &json!({ "tls": { "mode": "strict" } }))]);
    here.await_pods();
    here.await_status("plain", "http://api/dashboard", 200);
    let inside_calls = || -> f64 {
        let names = here
            .kubectl("get pods -l app,app!=plain,app!=meshed -o jsonpath={.items[*].status.podIP}");
        let of = |address| {
            here.get("meshed", &format!("http://{address}:8080/calls"))["body"]["inside_calls"]
                .as_f64()
                .unwrap()
        };
        names.split(' ').map(of).sum()
    };
    // Each round has customers of its own, so the second gains nothing from the first.
    let round = |first_customer: u32| {
        let before = inside_calls();
        here.peer("plain", &format!("visit http://api/dashboard {first_customer}"));
        inside_calls() - before
    };
    let before = round(1000);

    let advice = nearside_json(&format!("advise -n {}", here.name));
    let predicted = advice["savings"]["advice_adds"].as_f64().unwrap();
    let (status, policies) = nearside(&format!("advise -n {}", here.name));
    assert_eq!(status, 0, "{policies}");
    // On a busy machine a round can outlast that minute, and the second can be the slower one.
    try_run("kubectl apply -f -", &policies.replace("ttl: 1m", "ttl: 5m")).unwrap();
    assert_eq!(here.read("servicepolicy customers")["spec"]["tls"]["mode"], "strict");
    for caller in ["api", "deals", "contacts", "activities"] {
        let call =
            format!("explain deploy/{caller} -n {} GET http://customers/customers/1", here.name);
        eventually("the policy", || nearside_json(&call)["explanation"]["call"]["route"] != "");
    }

    let fall = 1.0 - round(2000) / before;
    eprintln!("{before} calls fell by {fall:.3}, and {predicted:.3} was predicted");
    assert!(predicted > 0.3 && (fall / predicted - 1.0).abs() < 0.1, "{policies}");
}

#[test]
#[ignore = "needs a cluster"]
fn each_role_can_do_what_the_docs_say_and_a_pod_that_is_left_out_is_named() {
    let here = Namespace::new("roles").with_callers();
    let cached = json!({ "routes": [{ "match": "GET /cached", "cache": { "ttl": "1h" } }] });
    here.apply(&[
        workload("Deployment", "web", &json!({})),
        service("web"),
        policy("web", &cached),
    ]);
    here.await_pods();
    let directory = tempfile::tempdir().unwrap();
    let [viewer, operator, nobody] = ["viewer", "operator", "nobody"].map(|user| {
        here.kubectl(&format!(
            "create rolebinding {user} --clusterrole nearside-{user} --user {user}"
        ));
        let mut config: Value =
            serde_json::from_str(&run("kubectl config view --raw --flatten -o json")).unwrap();
        config["users"][0]["user"]["as"] = user.into();
        config["contexts"][0]["context"]["namespace"] = here.name.clone().into();
        let path = directory.path().join(user);
        std::fs::write(&path, config.to_string()).unwrap();
        format!("--kubeconfig {}", path.display())
    });
    let is_hit = || here.get("meshed", "http://web/cached")["cache"].to_string().contains("hit");
    here.await_status("meshed", "http://web/cached", 200);
    eventually("hit", is_hit);

    let top = nearside_json(&format!("top {viewer}"));
    let mut routes = top["report"]["routes"].as_array().unwrap().iter();
    let calls =
        routes.find(|own| own["route"] == "GET /cached" && own["is_inbound"] == false).unwrap();
    assert!(
        calls["security"] == "mutual_tls" && calls["in_all"]["saved"].as_f64() > Some(0.0),
        "{top}"
    );
    assert_eq!((top["sidecars"].as_object().unwrap().len(), &top["gaps"]), (2, &json!([])));
    for (user, words) in [
        (&viewer, "purge --all"),
        (&viewer, "advise"),
        (&viewer, "tap"),
        (&viewer, "explain"),
        (&nobody, "top"),
    ] {
        let (status, said) = nearside(&format!("{words} {user}"));
        assert!(status == 1 && said.contains("forbidden"), "{words}: {said}");
    }
    assert!(is_hit());
    let (status, said) = nearside(&format!("purge http://web/cached {operator}"));
    assert!(status == 0 && said.contains("/meshed: purged 1") && said.contains("2 of 2"), "{said}");
    assert!(!is_hit());

    let load = here.load("meshed", "http://web/");
    let line = nearside_json(&format!("tap deploy/web --count 40 --peer spiffe {operator}"));
    assert_eq!(line["peer"], here.identity());
    load.assert_nothing_failed();
    assert!(nearside(&format!("explain deploy/web {operator}")).1.contains("ServicePolicy/web"));
    assert!(nearside(&format!("explain plain {operator}")).1.contains("it has opted out"));

    let pinned = |image: &str| json!({ "metadata": { "annotations": { "sidecar.nearside.io/image": image } } });
    here.apply(&[pod("old", &pinned(&image("NEARSIDE_RELEASED_IMAGE")))]);
    here.await_pods();
    here.apply(&[pod("stuck", &pinned("localhost/missing:none"))]);
    for (words, left_out) in
        [("top", &["old", "stuck"][..]), ("purge --all", &["stuck"]), ("advise", &["old", "stuck"])]
    {
        let words = format!("{words} {operator}");
        let (status, said) = nearside(&words);
        let is_named = |pod: &&str| said.contains(&format!("incomplete: {}/{pod}", here.name));
        assert!(status == 3 && left_out.iter().all(is_named), "{words}: {said}");
    }
}

#[test]
#[ignore = "needs a cluster, chromium, and node with playwright-core"]
fn through_a_port_forward_the_status_page_counts_a_shared_limit_and_the_graph_has_mutual_tls() {
    let here = Namespace::alone("page");
    helm(&json!({ "redis": { "enabled": true, "image": image("NEARSIDE_REDIS_IMAGE") } }));
    let limit = json!({ "name": "each", "per": ["customer"], "rate": "5/h", "scope": "service", "missing": "unlimited" });
    let spec = json!({ "caller": { "customer": { "header": "x-customer-id" } }, "inbound": { "limits": [limit] } });
    here.apply(&[service("web"), policy("web", &spec)]);
    eventually("status", || crate::policy::condition(&here, "web", "Accepted")["status"] == "True");
    here.apply(&[pod("web", &json!({}))]);
    let here = here.with_callers();
    here.await_status("meshed", "http://web/", 200);
    let of_web = format!("top web -n {}", here.name);
    eventually("Redis", || {
        nearside_json(&of_web)["sidecars"][format!("{}/web", here.name)]["health"]["reaches_redis"]
            == true
    });
    let refused = (0..12)
        .filter(|_| here.get("meshed", "http://web/ x-customer-id:acme")["status"] == 429)
        .count();
    assert!((6..12).contains(&refused), "{refused}");

    let look = |command: &mut Command, check: &dyn Fn(&mut Browser)| {
        let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
        let mut output = BufReader::new(server.stdout.take().unwrap()).lines();
        let line = output.next().unwrap().unwrap();
        let port = line.split("127.0.0.1:").nth(1).unwrap().split([' ', '/']).next().unwrap();
        let url = format!("http://127.0.0.1:{port}/");
        let looked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            let mut page = Browser::open(&url);
            check(&mut page);
            page.assert_sound(&url);
        }));
        server.kill().and_then(|()| server.wait()).unwrap();
        looked.unwrap();
    };
    look(
        Command::new("kubectl").args(["port-forward", "-n", &here.name, "web", ":6472"]),
        &|page| {
            assert_eq!(page.row("#limited", "acme")["Refused"], refused.to_string());
            assert_eq!(page.row("#rules", "each")["Refused"], refused.to_string());
        },
    );
    look(
        Command::new(crate::support::binary()).args(["dashboard", "--port=0", "-n", &here.name]),
        &|page| {
            let edge = page.row("#edges", "web.");
            assert_eq!([&edge["TLS"], &edge["Refused"]], ["mutual TLS", &refused.to_string()]);
        },
    );
}
