//! `nearside top`, and what all commands do with several sidecars.

use std::process::Command;

use super::{MARKUP, busy, command, json_of};
use crate::support::{DeadPort, Origin, Sidecar, eventually, nearside};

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
        ["nearside api", "% saved in all", "REQ/S", "limit customer", "unknown key", "acme / #"]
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
        &crate::support::binary(),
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
async fn replicas_add_up_and_one_that_is_missing_is_named_in_the_output_and_the_exit_status() {
    let (users, dead) = (Origin::counting(&[]).await, DeadPort::new());
    let config = Sidecar::calling_config(&users, "cache: { ttl: 1h }") + "name: api";
    let replicas = [&Sidecar::start(&config).await, &Sidecar::start(&config).await];
    for replica in [0, 0, 0, 1, 1] {
        replicas[replica].call("/a").await;
    }
    let whole = command("top --json", &replicas).output().unwrap();
    let calls = json_of(&whole)["report"]["routes"][0]["in_all"].take();
    assert_eq!(
        (whole.status.code(), &calls["asked"], &calls["sent"]),
        (Some(0), &5.0.into(), &2.0.into())
    );

    let missing = dead.address.to_string();
    for words in ["top", "advise", "purge --all"] {
        let run = |more: &[&str]| {
            command(words, &replicas).args(["--admin", &missing]).args(more).output().unwrap()
        };
        let (text, json) = (run(&[]), run(&["-o", "json"]));
        assert!(String::from_utf8_lossy(&text.stderr).contains(&missing), "{text:?}");
        assert!(text.status.code() == Some(3) && !text.stdout.is_empty(), "{text:?}");
        assert_eq!(json_of(&json)["gaps"][0]["sidecar"], missing);
    }
    replicas[1].call("/a").await;
    assert_eq!(users.calls(), 3);

    let none = command("top", &[]).args(["--admin", &missing]).output().unwrap();
    assert!(none.status.code() == Some(1) && none.stdout.is_empty());
}

#[tokio::test]
async fn doctor_finds_a_rejected_config_and_a_redis_that_is_away() {
    let (users, dead) = (Origin::counting(&[]).await, DeadPort::new());
    let config = Sidecar::calling_config(&users, "cache: { ttl: 1h }");
    let sidecar = Sidecar::start(&config).await;
    assert_eq!(command("doctor", &[&sidecar]).output().unwrap().status.code(), Some(0));

    let other =
        Sidecar::start(&format!("{config}cluster: {{ redis: 'redis://{}' }}", dead.address)).await;
    sidecar.reload("nonsense: 1").await;
    let output = command("doctor --json", &[&sidecar, &other]).output().unwrap();
    let findings = json_of(&output)["findings"].take();
    for (at, (check, subject)) in
        [("sidecars", &sidecar), ("redis", &other)].into_iter().enumerate()
    {
        assert!(findings[at]["check"] == check && findings[at]["remedy"].is_string(), "{findings}");
        assert_eq!(findings[at]["subjects"][0], subject.address("admin").to_string());
    }
    assert_eq!(output.status.code(), Some(1));
}

#[tokio::test]
async fn the_most_limited_customer_is_that_of_all_replicas_together() {
    let app = Origin::counting(&[]).await;
    let config = format!(
        "caller: {{ customer: {{ header: x-customer-id }} }}
inbound:
  ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}]
  limits: [{{ name: each, per: [customer], rate: 1/h }}]"
    );
    let replicas = [&Sidecar::start(&config).await, &Sidecar::start(&config).await];
    for (replica, customer, times) in [(0, "a", 5), (0, "both", 4), (1, "b", 5), (1, "both", 4)] {
        for _ in 0..times {
            replicas[replica].get("/").customer(customer).await;
        }
    }
    let rule =
        json_of(&command("top --json", &replicas).output().unwrap())["report"]["rules"][0].take();
    assert_eq!((&rule["in_all"], &rule["most_limited"]), (&14.into(), &"both".into()));
}
