//! `nearside advise`.

mod bodies;
mod keys;
mod peers;
mod traces;

use std::net::SocketAddr;
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use crate::demo::Demo;
use crate::support::{Call, Origin, Sidecar, all, eventually, nearside, reply};

/// What it prints, which `check` must accept.
pub fn advise(admins: &[SocketAddr], flags: &[&str]) -> String {
    let admins = admins.iter().map(|admin| format!("--admin={admin}"));
    let output = nearside().arg("advise").args(admins).args(flags).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, &output.stdout).unwrap();
    let (advice, checked) = (
        String::from_utf8(output.stdout).unwrap(),
        nearside().arg("check").arg(file.path()).env("KEY", "k".repeat(32)).output().unwrap(),
    );
    assert!(checked.status.success(), "{}\n{advice}", String::from_utf8_lossy(&checked.stderr));
    advice
}

pub fn parsed(yaml: &str) -> Value {
    serde_saphyr::from_str(yaml).unwrap()
}

pub fn predicted(advice: &str) -> f64 {
    let (_, rest) = advice.split_once("Predicted saving: ").unwrap();
    rest.split('%').next().unwrap().parse().unwrap()
}

fn advice_of(sidecar: &Sidecar, flags: &[&str]) -> String {
    advise(&[sidecar.address("admin")], flags)
}

/// Merges the advice into the sidecar's config, and enforces it.
async fn follow(sidecar: &Sidecar, advice: &str) {
    let mut config = parsed(&std::fs::read_to_string(sidecar.path("nearside.yaml")).unwrap());
    config["mode"] = "enforce".into();
    for (name, service) in parsed(advice)["services"].as_object().into_iter().flatten() {
        config["services"][name] = service.clone();
        // A slow machine must not see answers expire that a fast one does not.
        for route in config["services"][name]["routes"].as_array_mut().into_iter().flatten() {
            if let Some(ttl) = route.pointer_mut("/cache/ttl") {
                *ttl = "5m".into();
            }
        }
    }
    let line = |(key, value)| format!("{key}: {value}");
    let lines: Vec<_> = config.as_object().unwrap().iter().map(line).collect();
    sidecar.reload(&lines.join("\n")).await;
    assert!(sidecar.logged("config rejected").is_empty());
}

/// Follows the advice and plays the traffic again. Gives the saving in percent, which is as predicted.
async fn saving(sidecars: &[&Sidecar], advice: &str, traffic: impl AsyncFn()) -> f64 {
    let total = async |name| {
        let mut sum = 0;
        for sidecar in sidecars {
            sum += sidecar.metric(name, &[]).await;
        }
        f64::from(u32::try_from(sum).unwrap())
    };
    let counts = async || {
        (total("nearside_calls_asked_total").await, total("nearside_calls_sent_total").await)
    };
    for sidecar in sidecars {
        follow(sidecar, advice).await;
    }
    let before = counts().await;
    traffic().await;
    let after = counts().await;
    let saved = 100.0 * (1.0 - (after.1 - before.1) / (after.0 - before.0));
    assert!((predicted(advice) - saved).abs() <= 0.1 * saved, "{saved}% against\n{advice}");
    saved
}

async fn observing(users: &Origin, routes: &str) -> Sidecar {
    let calling = Sidecar::calling_config(users, "").replace("[{ match: '/**',  }]", routes);
    Sidecar::in_front_of(users, &format!("mode: observe\nname: api\n{calling}")).await
}

#[tokio::test]
async fn following_it_takes_the_demo_from_eight_calls_to_three_as_predicted() {
    let demo = Demo::serve(&["--observe"]);
    let inside_calls =
        async || Call::to(demo.api(), "/calls").await.json()["inside_calls"].as_u64().unwrap();
    let load = async |requests: usize| {
        let before = inside_calls().await;
        for number in 0..requests {
            let caller = (number % 4).to_string();
            assert_eq!(
                Call::to(demo.api(), "/dashboard").customer(&caller).user(&caller).status().await,
                200
            );
        }
        inside_calls().await - before
    };
    assert_eq!(load(200).await, 8 * 200);

    let advice = advise(&demo.admins()[..6], &[]);
    let predicted = predicted(&advice);
    let services = parsed(&advice)["services"].take();
    assert!(services["customers"]["routes"][0]["propagate"].is_object(), "{advice}");
    assert_eq!(services["deals"]["send_context"], true);
    assert!(!services.to_string().replace(r#""share":"exact""#, "").contains("share"));
    assert_eq!(
        advise(&demo.admins()[..6], &["--kubernetes"]).matches("kind: ServicePolicy").count(),
        6
    );

    for (name, admin) in
        ["customers", "users", "deals", "contacts", "activities", "api"].iter().zip(demo.admins())
    {
        let file = Path::new(demo.0["configs"].as_str().unwrap()).join(format!("{name}.yaml"));
        let mut config = parsed(&std::fs::read_to_string(&file).unwrap());
        config["mode"] = "enforce".into();
        config["services"] = services.clone();
        std::fs::write(file, config.to_string()).unwrap();
        eventually("reload", async || Call::to(admin, "/config").await.json()["mode"] == "enforce")
            .await;
    }
    let calls = u32::try_from(load(200).await).unwrap();
    let measured = 100.0 * (1.0 - f64::from(calls) / 1600.0);
    assert_eq!(calls / 200, 3);
    assert!((predicted / measured - 1.0).abs() < 0.1, "{predicted} against {measured}");
}

#[tokio::test]
async fn it_caches_what_repeats_and_leaves_out_what_changes_or_is_personal() {
    let users = Origin::new(|seen| async move {
        match seen.target.rsplit('/').next().unwrap() {
            "export" => reply(200, &[], seen.number.to_string()),
            "login" => reply(200, &[("set-cookie", "a=1")], ""),
            _ => reply(200, &[], "hunter2"),
        }
    })
    .await;
    let sidecar = observing(&users, "[{ match: '/users/**', name: all, timeout: 3s }]").await;
    let outside =
        || Call::to(sidecar.outbound(), "/rates?key=hunter2").header("host", &users.to_string());
    for number in 0..60 {
        for path in [&format!("/users/{}", 31_337 + number % 3), "/users/export", "/login"] {
            sidecar.call(path).bearer("hunter2").await;
        }
        outside().await;
    }

    let advice = advise(&[sidecar.address("admin")], &[]);
    let services = parsed(&advice)["services"].take();
    let summary =
        |route: &Value| json!([route["match"], route["timeout"], route["cache"].is_object()]);
    let routes: Value =
        services["users"]["routes"].as_array().unwrap().iter().map(summary).collect();
    assert_eq!(
        routes,
        json!([
            ["GET /users/export", "3s", false],
            ["GET /users/{id}", "3s", true],
            [["/users/**"], "3s", false]
        ])
    );
    assert_eq!(services["127.0.0.1"]["routes"][0]["match"], "GET /rates");
    assert!(
        advice.contains("Do not cache GET /users/export of users")
            && advice.contains("95.0% of 60 calls would hit"),
        "{advice}"
    );
    assert!(advice.find("Cache GET /rates") < advice.find("Cache GET /users/{id}"));
    let kept = sidecar.admin("/observations").text().await;
    assert!(!kept.contains("hunter2") && !kept.contains("/31337"));
}

#[tokio::test]
async fn no_route_reaches_further_than_its_evidence() {
    let users = Origin::new(|seen| async move {
        reply(
            200,
            &[],
            if seen.target.ends_with("next") { seen.number.to_string() } else { String::new() },
        )
    })
    .await;
    let routes = "[{ match: GET /whoami/0, share: everyone }, { match: 'GET /users/{user}' }, { match: /next, cache: { ttl: 1m } }]";
    let sidecar = observing(&users, routes).await;
    for letter in ('a'..='z').chain('a'..='z') {
        for path in [
            "/whoami/0",
            "/whoami/7",
            "/users/7",
            "/users/next",
            "/next",
            &format!("/api/v1/page-{letter}"),
            "/api/v1/same",
        ] {
            sidecar.call(path).await;
        }
    }

    let advice = advise(&[sidecar.address("admin")], &[]);
    let summary = |route: &Value| {
        json!([
            route["match"].to_string().trim_matches(['[', '"', ']']),
            route["share"],
            route["cache"].is_object()
        ])
    };
    let routes: Value = parsed(&advice)["services"]["users"]["routes"]
        .as_array()
        .unwrap()
        .iter()
        .map(summary)
        .collect();
    let expected = json!([
        ["GET /whoami/0", "everyone", false],
        ["GET /users/next", "exact", false],
        ["GET /users/{user}", "exact", true],
        ["/next", "exact", true],
        ["GET /whoami/{id}", null, true],
    ]);
    assert_eq!(routes, expected, "{advice}");
    assert!(
        advice.contains("Do not cache GET /next of users for 1m")
            && advice.contains("may be different endpoints")
    );
}

#[tokio::test]
async fn it_names_the_header_that_splits_a_key_and_only_mentions_a_wider_share() {
    let users = Origin::echoing("x-tenant").await;
    let sidecar = observing(&users, "[]").await;
    for number in 0..40 {
        sidecar.call("/plans").header("x-nonce", &number.to_string()).await;
        sidecar.call("/me").header("x-tenant", &number.to_string()).await;
    }

    let advice = advise(&[sidecar.address("admin")], &[]);
    assert!(advice.contains("`x-nonce` splits the cache key of GET /plans of users"), "{advice}");
    assert!(advice.contains("a wider `share`") && !advice.contains("x-tenant"));
    assert_eq!(parsed(&advice)["services"], Value::Null);
}

#[tokio::test]
async fn it_finds_bursts_and_an_app_that_drops_tracestate() {
    let users = Origin::new(|_| async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        reply(200, &[], "")
    })
    .await;
    let sidecar = observing(&users, "[]").await;
    all((0..30).map(|_| sidecar.get("/"))).await;
    all((0..100).map(|id| sidecar.call(&format!("/users/{id}")))).await;

    let advice = advise(&[sidecar.address("admin")], &[]);
    assert!(
        advice.contains("Batch GET /users/{id} of users")
            && advice.contains("GET /users?ids={ids}"),
        "{advice}"
    );
    assert!(advice.contains("api does not forward `tracestate`"));
}

#[tokio::test]
async fn it_finds_a_looping_user_and_limits_that_refuse_nothing_yet() {
    let app = Origin::counting(&[]).await;
    let sidecar = observing(&app, "[]").await;
    for number in 0..300 {
        sidecar.get("/inbox/7").customer("acme").user("ann\" } # <b>").await;
        sidecar.get("/inbox/8").customer("globex").user(&(number % 100).to_string()).await;
    }

    let advice = advise(&[sidecar.address("admin")], &[]);
    assert!(advice.contains(r#""acme / ann\" } # <b>" asked for one /inbox/{id}"#), "{advice}");
    let limits = parsed(&advice)["inbound"]["limits"].take();
    let summary = |limit: &Value| json!([limit["name"], limit["mode"]]);
    let expected = ["loop", "user", "customer", "total"].map(|name| json!([name, "observe"]));
    assert_eq!(limits.as_array().unwrap().iter().map(summary).collect::<Vec<_>>(), expected);
    assert_eq!(limits[0]["per"], json!(["user", "path"]));
}

#[tokio::test]
async fn a_sidecar_that_has_seen_nothing_says_so() {
    let sidecar = Sidecar::start("").await;
    let output = nearside()
        .args(["advise", "--admin", &sidecar.address("admin").to_string()])
        .output()
        .unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("some traffic pass"));
}
