//! `nearside top`, and the status page.

use std::process::Command;

use serde_json::Value;

use crate::support::{DeadPort, Origin, Program, Sidecar, eventually, nearside};

const MARKUP: &str = "<img src=x onerror=document.title='hacked'>";

/// It has cached, limited, lost an endpoint, seen markup and rejected a config.
async fn busy(app: &Origin, dead: &DeadPort) -> Sidecar {
    let sidecar = Sidecar::start(&format!(
        "name: api
caller: {{ customer: {{ header: x-customer-id }}, user: {{ header: x-api-key }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits:
    - {{ name: customer, per: [customer], rate: 1/h }}
    - {{ name: key, per: [user], rate: 1/h, match: /keyed, missing: unlimited }}
outbound: {{ listen: '127.0.0.1:0' }}
services:
  users:
    endpoints: ['{app}', '{}']
    routes:
      - {{ match: /cached, name: \"\\e[31m{MARKUP}\", cache: {{ ttl: 1h }} }}
      - {{ match: '/**', mode: observe }}",
        dead.address
    ))
    .await;
    for number in 0..30 {
        sidecar.get("/").customer(MARKUP).await;
        sidecar.get("/keyed").customer(&number.to_string()).header("x-api-key", "hunter2").await;
        sidecar.get("/keyed").customer("acme").header("x-api-key", "hunter2").await;
        sidecar.call("/cached").await;
        sidecar.call("/%3Cscript%3E/%3Cb%3E").await;
    }
    sidecar.reload("'<b>bold</b>': 1").await;
    sidecar
}

#[tokio::test]
async fn top_prints_routes_and_refusals_with_no_control_codes_or_credentials() {
    let (app, dead) = (Origin::echoing("none").await, DeadPort::new());
    let sidecar = busy(&app, &dead).await;

    let output = nearside()
        .args(["top", "--admin", &sidecar.address("admin").to_string()])
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        ["nearside api", "REQ/S", "limit customer", "unknown key", "acme / #"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
    assert!(!text.contains('\x1b'));

    let figures = sidecar.admin("/status").await;
    let routes = figures.json()["routes"].take();
    let cached = routes.as_array().unwrap().iter().find(|own| own["saved"] == 29).unwrap();
    assert!(cached["route"].as_str().unwrap().ends_with(MARKUP));
    assert_eq!(
        (&cached["asked"], &cached["sent"], &routes[0]["refused"]),
        (&30.into(), &1.into(), &58.into())
    );
    assert!(!figures.text().contains("hunter2"));
}

#[tokio::test]
#[ignore = "needs tmux"]
async fn top_follows_the_traffic_in_a_terminal_until_q() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, "name: lookups, cache: { ttl: 1h }").await;
    let tmux = |arguments: &[&str]| {
        Command::new("tmux").arg("-S").arg(sidecar.path("tmux")).args(arguments).output().unwrap()
    };
    let admin = sidecar.address("admin").to_string();
    tmux(&[
        "new-session",
        "-d",
        "-x",
        "80",
        "-y",
        "20",
        env!("CARGO_BIN_EXE_nearside"),
        "top",
        "--admin",
        &admin,
    ]);

    eventually("live figures", async || {
        sidecar.call("/a").await;
        let screen = String::from_utf8(tmux(&["capture-pane", "-p"]).stdout).unwrap();
        screen.lines().any(|line| line.contains("lookups") && line.contains("100%"))
    })
    .await;
    tmux(&["send-keys", "q"]);
    eventually("exit", async || !tmux(&["has-session"]).status.success()).await;
}

#[tokio::test]
#[ignore = "needs chromium, and node with playwright-core"]
async fn the_page_shows_markup_as_text_and_needs_nothing_from_outside() {
    let (app, dead) = (Origin::echoing("none").await, DeadPort::new());
    let sidecar = busy(&app, &dead).await;
    let admin = sidecar.address("admin");

    let seen =
        Program::output(&format!("node status_page.mjs {admin} {}", sidecar.path("").display()))
            .await;
    let seen: Value = serde_json::from_str(&seen).unwrap();
    let text = |part: &str| seen["text"][part].as_str().unwrap();

    assert_eq!(
        (&seen["title"], &seen["injected"], &seen["errors"]),
        (&"api · nearside".into(), &0.into(), &serde_json::json!([]))
    );
    assert!(
        seen["requests"]
            .as_array()
            .unwrap()
            .iter()
            .all(|url| url.as_str().unwrap().starts_with(&format!("http://{admin}/")))
    );
    assert_ne!(seen["light"], seen["dark"]);
    assert!(text("limited").contains(MARKUP) && text("routes").contains(MARKUP));
    assert!(text("problem").contains("<b>bold</b>") && text("config").contains("x-customer-id"));
    assert!(
        text("fan-out").contains("60 asked, 31 sent")
            && text("endpoints").contains(&dead.address.to_string())
    );
    assert!(text("advice").contains("Cache GET /{id}/{id2} of users"), "{}", text("advice"));
}
