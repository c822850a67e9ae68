//! Gateway API's routes, with a Service as parent.

use std::sync::Once;

use serde_json::{Value, json};

use crate::pages::Page;
use crate::support::{
    Namespace, eventually, image, nearside, object, policy, run, service, with, workload,
};

/// After the control plane has started, which must then notice them.
fn install_definitions() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        run(&format!("kubectl apply --server-side -f {}", image("NEARSIDE_GATEWAY_API")));
        run("kubectl wait --for condition=Established crd/httproutes.gateway.networking.k8s.io crd/grpcroutes.gateway.networking.k8s.io");
    });
}

/// `v1` and `v2`, and `shop`, which selects the pods of `v1`.
fn with_versions(name: &str) -> Namespace {
    let here = Namespace::new(name);
    let shop = with(service("v1"), &json!({ "metadata": { "name": "shop" } }));
    let [v1, v2] = ["v1", "v2"].map(|name| workload("Deployment", name, &json!({})));
    here.apply(&[v1, v2, shop, service("v1"), service("v2")]);
    install_definitions();
    here.with_callers()
}

fn route(kind: &str, name: &str, rules: &Value) -> Value {
    let parents = [json!({ "group": "", "kind": "Service", "name": "shop", "port": 80 })];
    object(
        "gateway.networking.k8s.io/v1",
        kind,
        name,
        &json!({ "spec": { "parentRefs": parents, "rules": rules } }),
    )
}

fn to(name: &str, weight: u32) -> Value {
    json!({ "name": name, "port": 80, "weight": weight })
}

/// Waits until the status is of the present spec and has this, such as `Accepted=True Accepted`.
fn await_condition(here: &Namespace, object: &str, wanted: &str) {
    eventually(wanted, || {
        let route = here.read(object);
        let mut all = route["status"]["parents"][0]["conditions"].as_array().into_iter().flatten();
        all.any(|own| {
            let [kind, status, reason, message] =
                ["type", "status", "reason", "message"].map(|key| own[key].as_str().unwrap());
            own["observedGeneration"] == route["metadata"]["generation"]
                && format!("{kind}={status} {reason} {message}").starts_with(wanted)
        })
    });
}

fn version(answer: &Value) -> String {
    answer["body"]["pod"].as_str().map_or(answer["status"].to_string(), |pod| pod[..2].to_owned())
}

#[test]
#[ignore = "needs a cluster"]
fn a_route_goes_from_0_to_100_and_back_under_load_with_the_cache_on() {
    const CALLS: u64 = 6000;
    let here = with_versions("canary");
    let cached = json!({ "match": "GET /cached", "share": "everyone", "cache": { "ttl": "1s" } });
    let limits = json!({ "limits": { "name": "all", "rate": "100000/s" } });
    here.apply(&[policy("shop", &json!({ "routes": cached, "inbound": limits }))]);
    let load = here.load("meshed", "http://shop/");
    for (percent, step) in [0, 10, 50, 100, 50, 10, 0].into_iter().zip(0..) {
        let name = format!("step-{step}");
        let rules =
            json!([{ "name": name, "backendRefs": [to("v1", 100 - percent), to("v2", percent)] }]);
        here.apply(&[route("HTTPRoute", "shop", &rules)]);
        let explain = format!("explain meshed -n {} GET shop/cached", here.name);
        eventually("the new weights", || nearside(&explain).1.contains(&name));

        let tally = here.peer("meshed", &format!("tally http://shop/cached {CALLS}"));
        let count = |key: &str| tally[key].as_u64().unwrap_or(0);
        eprintln!("at {percent}%: {tally}");
        assert!(count("v1") + count("v2") == CALLS && count("hits") > CALLS * 9 / 10, "{tally}");
        let allowed = if percent % 100 == 0 { 0 } else { 3 * CALLS };
        assert!((100 * count("v2")).abs_diff(u64::from(percent) * CALLS) <= allowed, "{tally}");
    }
    // The canary's pod stands in for `shop`, and the policy says that it does not protect it.
    let explained = nearside(&format!("explain deploy/v2 -n {}", here.name)).1;
    assert!(explained.contains(&format!("`shop.{}`", here.name)), "{explained}");
    assert_eq!(
        here.read("servicepolicy shop")["status"]["notEnforced"][0]["reason"],
        "NotSelected"
    );
    here.kubectl("delete httproute shop");
    eventually("end of the route", || {
        here.read("servicepolicy shop")["status"]["notEnforced"].is_null()
    });
    load.assert_nothing_failed();
}

#[test]
#[ignore = "needs a cluster"]
fn matches_filters_and_faults_are_as_the_spec_says() {
    let here = with_versions("routes");
    let (prefix, line) = (
        |value| json!([{ "path": { "value": value } }]),
        |name, value| json!([{ "name": name, "value": value }]),
    );
    let edits =
        json!({ "set": line("x-set", "new"), "add": line("x-add", "two"), "remove": ["X-Remove"] });
    let filters = json!([
        { "type": "RequestHeaderModifier", "requestHeaderModifier": edits },
        { "type": "ResponseHeaderModifier", "responseHeaderModifier": { "set": line("x-route", "edited") } },
    ]);
    let redirect = |more| json!([{ "type": "RequestRedirect", "requestRedirect": more }]);
    let mirror = json!([{ "type": "RequestMirror", "requestMirror": { "backendRef": { "name": "v2", "port": 80 } } }]);
    let by_cookie =
        json!([{ "type": "RegularExpression", "name": "cookie", "value": ".*beta=1.*" }]);
    let rules = json!([
        { "matches": prefix("/a"), "backendRefs": [to("v1", 1)] },
        { "matches": prefix("/a/b/"), "backendRefs": [to("v2", 1)] },
        { "matches": [{ "path": { "type": "Exact", "value": "/a/b/c" } }], "backendRefs": [to("shop", 1)] },
        { "matches": [{ "path": { "value": "/a" }, "headers": line("Version", "two") },
                      { "path": { "value": "/a" }, "headers": by_cookie },
                      { "path": { "value": "/a" }, "queryParams": line("v", "2 b") },
                      { "path": { "value": "/a" }, "method": "POST" }], "backendRefs": [to("v2", 1)] },
        { "matches": prefix("/headers"), "filters": filters, "backendRefs": [to("v2", 1)] },
        { "matches": prefix("/moved"), "filters": redirect(json!({ "hostname": "example.org", "statusCode": 301 })) },
        { "matches": prefix("/old"), "filters": redirect(json!({ "scheme": "https", "path": { "type": "ReplacePrefixMatch", "replacePrefixMatch": "/new" } })) },
        { "matches": prefix("/half"), "backendRefs": [to("v1", 1), to("gone", 1)] },
        { "matches": prefix("/empty"), "backendRefs": [to("empty", 1)] },
        { "matches": prefix("/slow"), "timeouts": { "request": "10ms" }, "backendRefs": [to("v1", 1)] },
        { "matches": prefix("/mirrored"), "filters": mirror, "backendRefs": [to("v1", 1)] },
    ]);
    let cached =
        json!({ "routes": { "match": "GET /**", "share": "everyone", "cache": { "ttl": "1h" } } });
    here.apply(&[service("empty"), route("HTTPRoute", "shop", &rules), policy("shop", &cached)]);
    for condition in [
        "Accepted=True",
        "ResolvedRefs=False BackendNotFound there is no Service `gone`",
        "PartiallyInvalid=True UnsupportedValue Dropped Rule(s): spec.rules[10]: the filter `RequestMirror`",
    ] {
        await_condition(&here, "httproute shop", condition);
    }
    here.await_status("meshed", "http://shop/moved", 301);
    let get = |path: &str| here.get("meshed", &format!("http://shop{path}"));
    for (path, expected) in [
        ("/a/bc", "v1"),
        ("/a/b", "v2"),
        ("/a/b/c", "v1"),
        ("/a/b/c/", "v2"),
        ("/a version:two", "v2"),
        ("/a version:Two", "v1"),
        ("/a cookie:a=b;beta=1", "v2"),
        ("/a?v=2+b", "v2"),
        ("/ab", "404"),
        ("/mirrored", "404"),
        ("/empty", "503"),
        ("/slow", "504"),
    ] {
        assert_eq!(version(&get(path)), expected, "{path}");
    }
    assert_eq!(version(&here.peer("meshed", "post http://shop/a x")), "v2");
    for _ in ["miss", "hit"] {
        let edited = get("/headers x-set:old x-add:one x-remove:1");
        let seen = &edited["body"]["headers"];
        assert_eq!(
            json!([seen["x-set"], seen["x-add"], seen["x-remove"]]),
            json!(["new", "one,two", null])
        );
        assert_eq!(
            (&edited["headers"]["x-route"], &edited["body"]["peer"]),
            (&json!("edited"), &json!(here.identity()))
        );
    }
    assert_eq!(get("/moved/x?y")["headers"]["location"], "http://example.org/moved/x?y");
    assert_eq!(get("/old/x")["headers"]["location"], "https://shop/new/x");
    let tally = here.peer("meshed", "tally http://shop/half 1000");
    assert!((400..600).contains(&tally["500"].as_u64().unwrap()), "{tally}");

    // A route is for the Service's address and port, and not for its pods' or for a caller with no sidecar.
    let pod = here.read("pods -l app=v1")["items"][0]["status"]["podIP"].take();
    assert_eq!(
        version(&here.get("meshed", &format!("http://{}:8080/a/b", pod.as_str().unwrap()))),
        "v1"
    );
    assert_eq!(version(&here.get("plain", "http://shop/a/b")), "v1");
    assert_eq!(here.peer("meshed", "greeting shop:3306")["said"], "hello\n");

    // A route in a caller's namespace replaces the Service's own, for that namespace alone.
    let there = Namespace::beside(&here, "consumer");
    let of_here = |mut reference: Value| {
        reference["namespace"] = json!(here.name);
        reference
    };
    let mut own = route("HTTPRoute", "shop", &json!([{ "backendRefs": [of_here(to("v2", 1))] }]));
    own["spec"]["parentRefs"][0] = of_here(own["spec"]["parentRefs"][0].take());
    there.apply(&[crate::support::pod("meshed", &json!({}))]);
    there.await_pods();
    let url = format!("http://shop.{}/ab", here.name);
    there.await_status("meshed", &url, 404);
    there.apply(&[own]);
    there.await_status("meshed", &url, 200);
    assert_eq!([version(&there.get("meshed", &url)), version(&get("/ab"))], ["v2", "404"]);

    // A GRPCRoute takes the port from the HTTPRoute.
    let health =
        |more: Value| with(json!({ "method": { "service": "grpc.health.v1.Health" } }), &more);
    let rules = json!([
        { "matches": [health(json!({}))], "backendRefs": [to("v1", 3), to("v2", 1)] },
        { "matches": [health(json!({ "headers": line("version", "two") }))], "backendRefs": [to("v2", 1)] },
        { "matches": [health(json!({ "method": { "method": "Watch" } }))], "backendRefs": [to("gone", 1)] },
    ]);
    here.apply(&[route("GRPCRoute", "shop", &rules)]);
    await_condition(&here, "grpcroute shop", "Accepted=True");
    await_condition(&here, "httproute shop", "Accepted=False Conflicted");
    here.await_status("meshed", "http://shop/moved", 404);
    let call = |rest: &str| here.peer("meshed", &format!("rpc http://shop/{rest}"));
    let split = call("grpc.health.v1.Health/Check 400");
    assert!((50..150).contains(&split["v2"].as_u64().unwrap()), "{split}");
    assert_eq!(call("grpc.health.v1.Health/Check 20 version:two"), json!({ "v2": 20 }));
    assert_eq!(call("grpc.health.v1.Health/Watch 1"), json!({ "14": 1 }));
    assert_eq!(call("other.Service/Check 1"), json!({ "12": 1 }));
}

#[test]
#[ignore = "needs a cluster"]
fn the_guide_to_canaries_works_as_written() {
    let _here = Namespace::made_by_page("market");
    install_definitions();
    Page::new(include_str!("../../docs/canaries.md")).run_all();
}
