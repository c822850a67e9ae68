//! `nearside explain`.

use serde_json::Value;

use super::{command, json_of};
use crate::support::{Call, Origin, Sidecar, reply};

async fn sidecar_of(app: &Origin) -> Sidecar {
    Sidecar::start(&format!(
        "caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  deny: [{{ name: hidden, match: /hidden }}]
  limits: [{{ name: each, per: [customer], rate: 2/h }}]
outbound: {{ listen: '127.0.0.1:0', unlisted: deny }}
services:
  users:
    endpoints: ['{app}']
    routes:
      - {{ match: 'GET /users/{{id}}', cache: {{ ttl: 1h }} }}
      - {{ match: GET /watched, cache: {{ ttl: 1h }}, mode: observe }}"
    ))
    .await
}

fn explained(sidecar: &Sidecar, method: &str, url: &str, header: &str) -> Value {
    let words =
        if url.starts_with('/') { "explain --json --from 127.0.0.1" } else { "explain --json" };
    let output = command(words, &[sidecar]).args([method, url, "-H", header]).output().unwrap();
    json_of(&output)["explanation"]["call"].take()
}

#[tokio::test]
async fn it_foretells_what_each_call_then_gets_and_sends_nothing_itself() {
    let app = Origin::new(async |_| reply(200, &[], "same")).await;
    let sidecar = sidecar_of(&app).await;
    for (method, path, header, answer, reason) in [
        ("GET", "/users/1", "x-customer-id: a", "upstream", "cold"),
        ("GET", "/users/1", "x-customer-id: a", "cache", ""),
        ("GET", "/users/1", "x-customer-id: b", "upstream", "key_split"),
        ("GET", "/users/1", "cache-control: no-store", "upstream", "request"),
        ("PUT", "/users/1", "x-customer-id: a", "upstream", "write"),
        ("GET", "/users/1", "x-customer-id: a", "upstream", "invalidated"),
        ("GET", "/other", "x-customer-id: a", "upstream", "no_route"),
        ("GET", "/watched", "x-customer-id: a", "upstream", "cold"),
        ("GET", "/watched", "x-customer-id: a", "upstream", "observed"),
    ] {
        let label = format!("reason=\"{reason}\"");
        let unsaved = async || sidecar.metric("nearside_calls_not_saved_total", &[&label]).await;
        let before = (app.calls(), unsaved().await);
        let foretold = explained(&sidecar, method, &format!("http://users{path}"), header);
        let why = foretold["not_saved"].as_str().and_then(|own| own.split(' ').next());
        assert_eq!(
            (foretold["answer"].as_str(), why.unwrap_or("")),
            (Some(answer), reason),
            "{foretold}"
        );

        let (name, value) = header.split_once(": ").unwrap();
        sidecar.call(path).method(method).header(name, value).await;
        let is_sent = answer == "upstream";
        assert_eq!(
            (app.calls(), unsaved().await),
            (before.0 + usize::from(is_sent), before.1 + u64::from(is_sent)),
            "{foretold}"
        );
    }
    assert_eq!(sidecar.metric("nearside_calls_asked_total", &[]).await, 9);
    assert_eq!(explained(&sidecar, "GET", "http://elsewhere/", "a: b")["answer"], "refused");
    assert_eq!(Call::to(sidecar.outbound(), "/").header("host", "elsewhere").await.status, 403);
}

#[tokio::test]
async fn it_foretells_refusals_and_spends_nobodys_limit() {
    let app = Origin::counting(&[]).await;
    let sidecar = sidecar_of(&app).await;
    for (path, stage, status) in
        [("/hidden", "deny", 403), ("/", "", 200), ("/", "", 200), ("/", "limit", 429)]
    {
        let foretold = explained(&sidecar, "GET", path, "x-customer-id: a");
        let last = foretold["stages"].as_array().unwrap().last().unwrap();
        assert_eq!(foretold["answer"], if status == 200 { "app" } else { "refused" });
        assert!(status == 200 || last[0] == stage, "{foretold}");
        assert_eq!(sidecar.get(path).customer("a").await.status, status);
    }
}

#[tokio::test]
async fn its_text_names_the_route_and_the_parts_of_the_key_but_no_value() {
    let app = Origin::counting(&[]).await;
    let sidecar = sidecar_of(&app).await;
    let text =
        |words| String::from_utf8(command(words, &[&sidecar]).output().unwrap().stdout).unwrap();
    let call = text("explain GET users/users/7 -H authorization:hunter2");
    assert!(
        ["GET /users/{id}", "authorization", "Not saved: cold"]
            .iter()
            .all(|part| call.contains(part)),
        "{call}"
    );
    assert!(!call.contains("hunter2"));
    assert!(
        ["the config file", "hidden", "/watched"].iter().all(|part| text("explain").contains(part))
    );
}

#[test]
fn every_stage_of_the_pipelines_is_asked_or_is_said_to_decide_nothing() {
    let explainer = include_str!("../../../src/sidecar/explain.rs");
    let pipelines = [
        include_str!("../../../src/sidecar/inbound.rs"),
        include_str!("../../../src/sidecar/outbound.rs"),
    ];
    let stages = pipelines.iter().flat_map(|text| text.split(".layer_fn(").skip(1));
    let paths =
        stages.map(|rest| rest.trim_start_matches("|next| ").split("layer").next().unwrap());
    let stages: Vec<_> = paths.map(|path| path.rsplit_once("::").unwrap().0).collect();
    assert!(stages.len() > 30);
    for stage in stages {
        let ways = [format!("{stage}::layer("), format!("{stage}::explain"), format!("`{stage}`")];
        assert!(ways.iter().any(|way| explainer.contains(way)), "{stage}");
    }
}

#[tokio::test]
async fn it_finds_a_cached_post_shows_the_defaults_and_hides_a_key_that_names_a_customer() {
    let app = Origin::new(async |_| reply(200, &[], "same")).await;
    let config = format!(
        "caller: {{ customer: {{ header: x-api-key }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits: [{{ name: each, per: [customer], rate: 2/h, overrides: {{ hunter2: unlimited }} }}]
outbound: {{ listen: '127.0.0.1:0' }}
service_defaults: {{ routes: [{{ match: POST /search, read_only: true, cache: {{ ttl: 1h }} }}] }}
services: {{ users: {{ endpoints: ['{app}'] }} }}"
    );
    let sidecar = Sidecar::start(&config).await;
    let text =
        |words| String::from_utf8(command(words, &[&sidecar]).output().unwrap().stdout).unwrap();
    sidecar.call("/search").method("POST").body("shoes").await;
    assert!(text("explain POST users/search -d shoes").contains("Answer: cache"));
    assert!(text("explain").contains("POST /search") && !text("explain").contains("hunter2"));
    for page in ["/config", "/observations"] {
        let shown = sidecar.admin(page).await.text();
        assert!(shown.contains("overrides") && !shown.contains("hunter2"), "{page}");
    }

    sidecar.reload(&format!("{config}\nmode: bypass")).await;
    assert!(text("explain POST users/search -d shoes").contains("turns its policies off"));
    assert!(text("doctor").contains("it is in mode `bypass`"));
}
