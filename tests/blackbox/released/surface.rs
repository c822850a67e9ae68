//! Whatever the last release offered is still there, and means the same.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Build;
use crate::support::{
    Authority, Collector, DeadPort, Origin, Redis, Sidecar, all, eventually, reply,
};

fn assert_kept(what: &str, [old, new]: [BTreeSet<String>; 2], at_least: usize) {
    assert!(old.len() >= at_least, "only {} {what} were found: {old:?}", old.len());
    assert_eq!(old.difference(&new).collect::<Vec<_>>(), [""; 0], "these {what} have gone");
}

#[test]
#[ignore = "needs the last release"]
fn every_command_and_flag() {
    let flags = |build: Build| {
        let help = Build::Released.output(&["--help"]);
        let listed = help.split("Commands:\n").nth(1).unwrap().lines();
        let commands = listed.map_while(|line| line.split_whitespace().next());
        let mut found = BTreeSet::new();
        // Injected pods run `hook`, though the help does not list it.
        for command in commands.filter(|own| *own != "help").chain(["hook"]) {
            for line in build
                .output(&[command, "-h"])
                .lines()
                .map(str::trim)
                .filter(|own| own.starts_with('-'))
            {
                let names = line
                    .split([' ', ','])
                    .filter(|own| !own.is_empty())
                    .take_while(|own| own.starts_with('-'));
                found.extend(names.map(|name| format!("{command} {name}")));
            }
        }
        found
    };
    assert_kept("flags", Build::BOTH.map(flags), 40);
}

/// Each key's path, and each value that it lists or has by default.
fn offered(root: &Value, schema: &Value, path: &str, found: &mut BTreeSet<String>) {
    found.insert(path.to_owned());
    if let Some(target) = schema["$ref"].as_str() {
        offered(root, root.pointer(&target[1..]).unwrap(), path, found);
    }
    for (key, own) in schema["properties"].as_object().into_iter().flatten() {
        offered(root, own, &format!("{path}.{key}"), found);
    }
    let choices = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|key| schema[key].as_array());
    for own in choices.flatten().chain([&schema["items"], &schema["additionalProperties"]]) {
        if own.is_object() {
            offered(root, own, path, found);
        }
    }
    let values = schema["enum"].as_array().into_iter().flatten().chain([&schema["const"]]);
    found.extend(values.filter(|own| !own.is_null()).map(|own| format!("{path} = {own}")));
    if schema["default"].is_string()
        || schema["default"].is_number()
        || schema["default"].is_boolean()
    {
        found.insert(format!("{path} is {} by default", schema["default"]));
    }
}

#[test]
#[ignore = "needs the last release"]
fn every_key_and_value_of_a_config_and_of_a_policy() {
    for (arguments, inside, at_least) in [
        (&["schema"][..], "", 200),
        (&["schema", "--crd"], "/spec/versions/0/schema/openAPIV3Schema", 100),
    ] {
        let keys = |build: Build| {
            let whole: Value = serde_saphyr::from_str(&build.output(arguments)).unwrap();
            let (root, mut found) = (whole.pointer(inside).unwrap(), BTreeSet::new());
            offered(root, root, "", &mut found);
            found
        };
        assert_kept("keys", Build::BOTH.map(keys), at_least);
    }
}

#[test]
#[ignore = "needs the last release"]
fn every_annotation_and_either_builds_injection_is_undone_by_the_other() {
    let annotations = json!({
        "nearside.io/mode": "observe", "nearside.io/drain-delay": "7s", "nearside.io/drain-timeout": "41s",
        "nearside.io/cpu-request": "31m", "nearside.io/cpu-limit": "932m",
        "nearside.io/memory-request": "33Mi", "nearside.io/memory-limit": "334Mi",
    });
    let transparent = json!({
        "nearside.io/exclude-inbound-ports": "7001", "nearside.io/exclude-outbound-ports": "7002",
        "nearside.io/exclude-outbound-cidrs": "192.0.2.0/24",
    });
    for more in [transparent, json!({ "nearside.io/capture": "proxy" })] {
        let probe = json!({ "httpGet": { "path": "/up", "port": 8080 } });
        let app = json!({ "name": "app", "image": "app", "readinessProbe": probe });
        let mut pod = json!({ "apiVersion": "v1", "kind": "Pod", "metadata": { "name": "a", "annotations": annotations }, "spec": { "containers": [app] } });
        pod["metadata"]["annotations"]
            .as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        let run = |build: Build, flags: &[&str], manifest: &Value| -> Value {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, manifest.to_string()).unwrap();
            serde_saphyr::from_str(
                &build.output(&[&["inject", file.path().to_str().unwrap()], flags].concat()),
            )
            .unwrap()
        };
        let [old, new] = Build::BOTH.map(|build| run(build, &[], &pod));
        let shown = |injected: &Value| -> BTreeSet<_> {
            let spec = injected["spec"].to_string();
            let values = pod["metadata"]["annotations"].as_object().unwrap().values();
            let marks = values.map(|own| own.as_str().unwrap()).chain(["HTTP_PROXY"]);
            marks.filter(|own| spec.contains(own)).map(str::to_owned).collect()
        };
        assert_kept("annotations' effects", [&old, &new].map(shown), 7);
        assert_eq!(run(Build::Current, &["--remove"], &old), pod);
        assert_eq!(
            run(Build::Released, &["--remove"], &new)["spec"]["containers"],
            pod["spec"]["containers"]
        );
    }
}

/// A sidecar that calls itself, after a request of each kind.
async fn exercised(build: Build, collector: &Collector, redis: &Redis, app: &Origin) -> Sidecar {
    let (own, dead) = (DeadPort::lent(), DeadPort::new());
    let config = format!(
        "admin: {{ listen: '127.0.0.1:0', probes: '127.0.0.1:0' }}
inbound:
  ports: [{{ listen: '{own}', app: '{app}' }}]
  deny: [{{ name: secret, match: /secret }}, {{ name: trial, match: /**, mode: observe }}]
  limits: [{{ name: once, match: /once, rate: 1/d, burst: 1, scope: service }}]
  shed: {{}}
  routes: [{{ match: GET /events, events: {{}} }}]
services:
  dead: {{ endpoints: '{dead}', retry: {{}} }}
  users:
    endpoints: '{own}'
    identity: spiffe://mesh/users
    routes:
      - {{ match: 'GET /cached/{{id}}', cache: {{ ttl: 1h }}, propagate: {{ ttl: 1m }} }}
      - {{ match: GET /observed, mode: observe, cache: {{ ttl: 1h }} }}
      - {{ match: 'GET /batched/{{id}}', batch: {{ request: 'GET /bulk?ids={{ids}}', window: 1s, max_size: 2 }} }}
{}{}",
        redis.config(),
        collector.config(""),
        own = own.address,
        dead = dead.address,
    );
    let sidecar = build.sidecar(&Authority::new("mesh"), "users", &config).await;
    sidecar.await_metric("nearside_invalidation_subscriptions", &[], 1).await;
    for path in ["/cached/1", "/observed", "/once", "/secret", "/events"].repeat(2) {
        sidecar.call(path).header("user-agent", "test").await;
    }
    sidecar.call("/cached/1").method("PUT").await;
    sidecar
        .call("/a.B/C")
        .method("POST")
        .header("content-type", "application/grpc")
        .over_h2()
        .await;
    crate::support::Call::to(sidecar.outbound(), "/").header("host", "dead").await;
    eventually("a batch", async || {
        all(["/batched/1", "/batched/2", "/batched/1"].map(|path| sidecar.call(path))).await;
        sidecar.metric("nearside_batch_lookups_total", &["\"batched\""]).await > 0
    })
    .await;
    sidecar
}

/// Each metric's type, and each of its labels.
async fn metrics(sidecar: &Sidecar) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for line in sidecar.admin("/metrics").await.text().lines() {
        found.extend(line.strip_prefix("# TYPE ").map(str::to_owned));
        if let Some((name, labels)) = line.split_once('{').filter(|_| !line.starts_with('#')) {
            let names = labels.split("\",").filter_map(|own| own.split_once("=\""));
            found.extend(names.map(|(label, _)| format!("{name} by {label}")));
        }
    }
    found
}

/// Each route's status and type, and the keys of a JSON answer that is not said to change.
async fn admin_routes(sidecar: &Sidecar) -> BTreeSet<String> {
    let read = [
        "/healthz",
        "/readyz",
        "/metrics",
        "/",
        "/advice",
        "/status",
        "/observations",
        "/config",
        "/probe?0",
    ];
    let purges = ["url=http://users/a", "prefix=http://users/", "service=users", "tag=a", "all"]
        .map(|own| format!("/purge?{own}"));
    let all =
        read.map(|own| ("GET", own)).into_iter().chain(purges.iter().map(|own| ("POST", &**own)));
    let mut found = BTreeSet::new();
    for (method, path) in all.chain([("POST", "/drain"), ("GET", "/drained"), ("GET", "/readyz")]) {
        for port in ["admin", "admin.probes"] {
            let call = crate::support::Call::to(sidecar.address(port), path).method(method);
            let answer = call.header("nearside-admin", "1").await;
            if answer.status != 404 {
                let kind = answer.header("content-type");
                found.insert(format!("{port} {method} {path} {} {kind}", answer.status));
            }
            let keys = serde_json::from_slice::<BTreeMap<String, Value>>(&answer.body).ok();
            let keys =
                keys.filter(|_| !["/status", "/observations"].contains(&path)).unwrap_or_default();
            found.extend(keys.keys().map(|key| format!("{port} {path} has {key}")));
        }
    }
    found
}

/// With the values that do not depend on the run.
fn span_attributes(collector: &Collector) -> BTreeSet<String> {
    let mut found = BTreeSet::new();
    for span in collector.spans() {
        let is_batched =
            span.name.contains("batch") || span.get("url.path").starts_with("/batched");
        // Only a lookup that happened to miss its batch has one.
        if is_batched && span.is_server {
            continue;
        }
        for (key, value) in &span.attributes {
            let varies = [".port", "version", ".id"].iter().any(|end| key.ends_with(end));
            let value = if varies || is_batched { "" } else { value };
            found.insert(format!(
                "{} {}: {key} = {value}",
                span.is_server,
                span.get("nearside.route")
            ));
        }
    }
    found
}

#[tokio::test]
#[ignore = "needs the last release, and redis-server"]
async fn every_metric_span_attribute_and_admin_route() {
    let app = Origin::new(async |seen| match &*seen.target {
        "/events" => reply(200, &[("content-type", "text/event-stream")], "data: 1\n\n"),
        "/a.B/C" => reply(200, &[("content-type", "application/grpc"), ("grpc-status", "5")], ""),
        _ => reply(200, &[], r#"[{"id":"1"},{"id":"2"}]"#),
    })
    .await;
    let [mut of_metrics, mut of_spans, mut of_admin]: [[BTreeSet<String>; 2]; 3] =
        Default::default();
    for (at, build) in Build::BOTH.into_iter().enumerate() {
        let (collector, redis) = (Collector::new().await, Redis::start().await);
        let mut sidecar = exercised(build, &collector, &redis, &app).await;
        eventually("spans", async || sidecar.metric("nearside_spans_total", &[]).await > 0).await;
        of_metrics[at] = metrics(&sidecar).await;
        of_admin[at] = admin_routes(&sidecar).await;
        sidecar.signal(rustix::process::Signal::TERM);
        assert!(sidecar.exit().await.success());
        of_spans[at] = span_attributes(&collector);
    }
    assert_kept("metrics", of_metrics, 90);
    assert_kept("admin routes", of_admin, 30);
    assert_kept("span attributes", of_spans, 90);
}
