use serde_json::from_value;

use super::*;

fn services() -> Vec<Arc<Service>> {
    let service = |namespace, name, more: Json| {
        let mut spec =
            json!({ "ports": [{ "name": "web", "port": 80 }, { "name": "rpc", "port": 90 }] });
        json_patch::merge(&mut spec, &more);
        let metadata = json!({ "namespace": namespace, "name": name });
        Arc::new(from_value(json!({ "metadata": metadata, "spec": spec })).unwrap())
    };
    let plain = ["a", "v1", "v2"].map(|name| service("shop", name, json!({})));
    let odd = [
        service("far", "v3", json!({})),
        service("shop", "headless", json!({ "clusterIP": "None" })),
        service("shop", "alias", json!({ "type": "ExternalName" })),
    ];
    plain.into_iter().chain(odd).collect()
}

/// In `shop`, with `a` as its parent, unless `more` says otherwise.
fn route(
    kind: RouteKind,
    name: &str,
    rules: &Json,
    more: &Json,
) -> (RouteKind, Arc<DynamicObject>) {
    let mut object = json!({
        "metadata": { "namespace": "shop", "name": name, "creationTimestamp": "2026-01-02T00:00:00Z" },
        "spec": { "parentRefs": [{ "group": "", "kind": "Service", "name": "a" }], "rules": rules },
    });
    json_patch::merge(&mut object, more);
    (kind, Arc::new(from_value(object).unwrap()))
}

fn to(name: &str) -> Json {
    json!([{ "name": name, "port": 80 }])
}

fn order(routes: &MeshRoutes, port: &str, caller: &str) -> Vec<String> {
    let rules = routes.table_for(port, caller).map_or(json!([]), |own| own.rules.clone());
    let name = |rule: RoutingRule| rule.source.split(' ').nth(1).unwrap().to_owned();
    from_value::<Vec<_>>(rules).unwrap().into_iter().map(name).collect()
}

/// Of the last route's first parent.
fn conditions(routes: Vec<(RouteKind, Arc<DynamicObject>)>) -> Vec<String> {
    let parents = MeshRoutes::new(routes, &services()).reports.pop().unwrap().changed_parents();
    let line = |own: &Json| {
        let [kind, status, reason, message] =
            ["type", "status", "reason", "message"].map(|key| own[key].as_str().unwrap());
        format!("{kind}={status} {reason} {message}").trim().to_owned()
    };
    parents.unwrap()[0]["conditions"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn http_matches_go_by_path_method_headers_and_query_and_then_by_age_name_and_place() {
    let rule =
        |name, matches| json!({ "name": name, "matches": [matches], "backendRefs": to("v1") });
    let (line, path) = (
        |name| json!({ "name": name, "value": "1" }),
        |kind, value| json!({ "path": { "type": kind, "value": value } }),
    );
    let rules = json!([
        rule("any", path("PathPrefix", "/")),
        rule("any-later", json!({})),
        rule("query", json!({ "queryParams": [line("a"), line("b")] })),
        rule("header", json!({ "headers": [line("a"), line("A")] })),
        rule("headers", json!({ "headers": [line("a"), line("b")] })),
        rule("method", json!({ "method": "GET" })),
        rule("short", path("PathPrefix", "/a")),
        rule("long", path("PathPrefix", "/a/b")),
        rule("regex", path("RegularExpression", "/.")),
        rule("exact", path("Exact", "/")),
    ]);
    let older = json!({ "metadata": { "creationTimestamp": "2026-01-01T00:00:00Z" } });
    let routes = vec![
        route(RouteKind::Http, "c", &json!([rule("last-name", json!({}))]), &json!({})),
        route(RouteKind::Http, "b", &rules, &json!({})),
        route(RouteKind::Http, "z", &json!([rule("older", json!({}))]), &older),
    ];
    assert_eq!(
        order(&MeshRoutes::new(routes, &services()), "a.shop", "shop").join(" "),
        "exact regex long short method headers header query older any any-later last-name"
    );
}

#[test]
fn grpc_matches_go_by_service_method_and_headers() {
    let rule = |name, matches| json!({ "name": name, "matches": [matches] });
    let rules = json!([
        { "name": "any" },
        rule("header", json!({ "headers": [{ "name": "a", "value": "1" }] })),
        rule("method", json!({ "method": { "method": "AVeryLongName" } })),
        rule("service", json!({ "method": { "service": "s.S" } })),
        rule("both", json!({ "method": { "service": "s.S", "method": "M" } })),
    ]);
    let routes =
        MeshRoutes::new(vec![route(RouteKind::Grpc, "r", &rules, &json!({}))], &services());
    assert_eq!(order(&routes, "a.shop.90", "shop"), ["both", "service", "method", "header", "any"]);
}

#[test]
fn a_consumers_route_replaces_the_producers_for_its_own_namespace_and_port_only() {
    let parent = json!([{ "group": "", "kind": "Service", "name": "a", "namespace": "shop", "sectionName": "web" }]);
    let consumer = json!({ "metadata": { "namespace": "far" }, "spec": { "parentRefs": parent } });
    let routes = vec![
        route(RouteKind::Http, "r", &json!([{ "name": "producer" }]), &json!({})),
        route(RouteKind::Http, "r", &json!([{ "name": "consumer" }]), &consumer),
    ];
    let routes = MeshRoutes::new(routes, &services());
    let asked = [("a.shop", "far"), ("a.shop.90", "far"), ("a.shop", "other"), ("v1.shop", "far")];
    assert_eq!(
        asked.map(|(port, caller)| order(&routes, port, caller).concat()),
        ["consumer", "producer", "producer", ""]
    );
}

#[test]
fn what_is_not_supported_is_named_in_the_status() {
    let with =
        |rule: Json| conditions(vec![route(RouteKind::Http, "r", &json!([{}, rule]), &json!({}))]);
    let edit = json!({ "type": "RequestHeaderModifier", "requestHeaderModifier": { "remove": ["Content-Length"] } });
    for (rule, why) in [
        (
            json!({ "filters": [{ "type": "RequestMirror" }] }),
            "the filter `RequestMirror` is not supported",
        ),
        (json!({ "retry": { "attempts": 2 } }), "`retry` is not supported"),
        (json!({ "timeouts": { "backendRequest": "1s" } }), "`backendRequest` is not supported"),
        (json!({ "filters": [edit] }), "the header `Content-Length` cannot be changed"),
        (
            json!({ "matches": [{ "path": { "type": "RegularExpression", "value": "a)|(b" } }] }),
            "`a)|(b` is not a regular",
        ),
    ] {
        let start = "PartiallyInvalid=True UnsupportedValue Dropped Rule(s): spec.rules[1]: ";
        let found = with(rule);
        assert!(found[2].starts_with(&format!("{start}{why}")), "{found:?}");
    }
    for (rule, fault) in [
        (
            json!({ "backendRefs": to("gone") }),
            "BackendNotFound there is no Service `gone` in `shop`",
        ),
        (json!({ "backendRefs": to("alias") }), "BackendNotFound `alias` is only a DNS name"),
        (
            json!({ "backendRefs": [{ "name": "v1", "port": 7 }] }),
            "BackendNotFound `v1` has no TCP port 7",
        ),
        (
            json!({ "backendRefs": [{ "name": "v1", "kind": "Bucket" }] }),
            "InvalidKind the backend `v1` is no Service",
        ),
        (
            json!({ "filters": [{ "type": "ExtensionRef" }] }),
            "InvalidKind no `ExtensionRef` is supported",
        ),
    ] {
        assert_eq!(
            with(rule),
            ["Accepted=True Accepted".to_owned(), format!("ResolvedRefs=False {fault}")]
        );
    }
}

#[test]
fn a_route_that_cannot_attach_says_why() {
    let of_spec = |spec| route(RouteKind::Http, "r", &json!([{}]), &json!({ "spec": spec }));
    let of_parent = |more: Json| {
        let mut parent = json!({ "group": "", "kind": "Service", "name": "a" });
        json_patch::merge(&mut parent, &more);
        conditions(vec![of_spec(json!({ "parentRefs": [parent] }))]).remove(0)
    };
    for (parent, why) in [
        (json!({ "name": "gone" }), "there is no Service `gone` in `shop`"),
        (json!({ "name": "headless" }), "`headless` is headless, which is not supported"),
        (json!({ "port": 80, "sectionName": "rpc" }), "`a` has no such port for HTTP"),
        (json!({ "group": GROUP }), "a Service as parent needs `group: \"\"`"),
    ] {
        assert_eq!(of_parent(parent), format!("Accepted=False NoMatchingParent {why}"));
    }
    let grpc = route(RouteKind::Grpc, "newer", &json!([{}]), &json!({}));
    assert_eq!(
        conditions(vec![of_spec(json!({})), grpc])[0],
        "Accepted=False Conflicted a GRPCRoute has port 80"
    );
    assert_eq!(
        conditions(vec![of_spec(json!({ "rules": [{ "retry": {} }] }))]),
        [
            "Accepted=False UnsupportedValue spec.rules[0]: `retry` is not supported",
            "ResolvedRefs=True ResolvedRefs"
        ]
    );
    assert!(
        conditions(vec![of_spec(json!({ "hostnames": ["a"] }))])[0]
            .contains("`hostnames` has no effect")
    );
}

#[test]
fn a_status_is_written_once_beside_other_controllers_and_goes_with_its_parent() {
    let changed = |more: Json| {
        let routes = vec![route(RouteKind::Http, "r", &json!([{}]), &more)];
        MeshRoutes::new(routes, &services()).reports[0].changed_parents()
    };
    let other = json!({ "controllerName": "example.net/gateway" });
    let written = changed(json!({ "status": { "parents": [other] } })).unwrap();
    assert_eq!((written.len(), &written[0]), (2, &other));
    let status = json!({ "parents": written });
    assert_eq!(changed(json!({ "status": status })), None);
    let moved = json!({ "parentRefs": [{ "group": GROUP, "kind": "Gateway", "name": "a" }] });
    assert_eq!(changed(json!({ "status": status, "spec": moved })), Some(vec![other]));
}

#[test]
fn only_backends_of_one_path_and_of_the_parents_namespace_are_its_versions() {
    let versions = |rules: Json| {
        let routes = vec![route(RouteKind::Http, "r", &rules, &json!({}))];
        json!(MeshRoutes::new(routes, &services()).versions)
    };
    let (far, rule) = (
        json!([{ "name": "v3", "namespace": "far", "port": 80 }]),
        |matches, backends| json!({ "matches": [matches], "backendRefs": backends }),
    );
    let by_header = json!({ "headers": [{ "name": "a", "value": "1" }] });
    let narrower =
        json!({ "path": { "value": "/api" }, "method": "GET", "headers": by_header["headers"] });
    for rules in [
        json!([rule(json!({}), to("a")), rule(by_header, to("v2")), rule(json!({}), far)]),
        json!([rule(json!({}), to("a")), rule(narrower, to("v2"))]),
        json!([rule(json!({}), to("v2"))]),
    ] {
        assert_eq!(versions(rules), json!({ "v2.shop": "a.shop" }));
    }
    let by_path = json!({ "path": { "value": "/b" } });
    assert_eq!(versions(json!([rule(json!({}), to("v1")), rule(by_path, to("v2"))])), json!({}));
}

fn table_of(rules: &Json) -> Json {
    let routes = MeshRoutes::new(vec![route(RouteKind::Http, "r", rules, &json!({}))], &services());
    routes.tables.values().next().unwrap().rules.clone()
}

#[test]
fn a_guarded_rule_fails_its_calls_whatever_else_in_it_is_unsupported() {
    let (guard, rewrite) = (json!({ "type": "ExtensionRef" }), json!({ "type": "URLRewrite" }));
    for more in [
        json!({ "filters": [rewrite, guard] }),
        json!({ "filters": [guard], "timeouts": { "backendRequest": "1s" } }),
        json!({ "filters": [{ "type": "ExternalAuth" }] }),
        json!({ "filters": [rewrite], "backendRefs": [{ "name": "v1", "port": 80, "filters": [guard] }] }),
    ] {
        let mut rule =
            json!({ "matches": [{ "path": { "value": "/admin" } }], "backendRefs": to("v1") });
        json_patch::merge(&mut rule, &more);
        let table: Vec<RoutingRule> =
            from_value(table_of(&json!([rule, { "backendRefs": to("a") }]))).unwrap();
        assert_eq!(
            table.iter().map(|own| own.backends.len()).collect::<Vec<_>>(),
            [0, 1],
            "{more}"
        );
    }
}

#[test]
fn of_header_edits_with_one_name_only_the_first_counts() {
    let set = json!([{ "name": "X-A", "value": "first" }, { "name": "x-a", "value": "second" }]);
    let filter =
        json!({ "type": "RequestHeaderModifier", "requestHeaderModifier": { "set": set } });
    let table = table_of(&json!([{ "filters": [filter], "backendRefs": to("a") }])).to_string();
    assert!(table.contains("first") && !table.contains("second"), "{table}");
}
