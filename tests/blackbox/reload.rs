//! The running state follows the config, and what did not change is left alone.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::sync::Mutex;

use http_body::Frame;
use tokio::net::TcpStream;

use crate::support::{Answer, Call, Origin, Sidecar, eventually, reply, streamed};

fn forwarding_to(app: &Origin) -> String {
    format!("inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}] }}")
}

/// Updates a directory as the kubelet updates a ConfigMap's.
fn publish(directory: &Path, generation: &str, yaml: &str) {
    fs::create_dir(directory.join(generation)).unwrap();
    fs::write(directory.join(generation).join("nearside.yaml"), Sidecar::complete(yaml)).unwrap();
    symlink(generation, directory.join("..data_tmp")).unwrap();
    fs::rename(directory.join("..data_tmp"), directory.join("..data")).unwrap();
}

#[tokio::test]
async fn a_config_maps_symlink_swap_is_followed_with_no_signal() {
    let (old, new) = (Origin::counting(&[("x-is", "old")]), Origin::counting(&[("x-is", "new")]));
    let (old, new) = (old.await, new.await);
    let sidecar = Sidecar::start_with("", |_, directory| {
        publish(directory, "..1", &forwarding_to(&old));
        fs::remove_file(directory.join("nearside.yaml")).unwrap();
        symlink("..data/nearside.yaml", directory.join("nearside.yaml")).unwrap();
    });
    let sidecar = sidecar.await;
    assert_eq!(sidecar.get("/").await.header("x-is"), "old");

    publish(&sidecar.path(""), "..2", &forwarding_to(&new));

    eventually("new app", async || sidecar.get("/").await.header("x-is") == "new").await;
}

#[tokio::test]
async fn a_new_included_file_is_noticed() {
    let users = Origin::counting(&[]).await;
    let yaml = "include: [services.d/*.yaml]\noutbound: { listen: '127.0.0.1:0', unlisted: deny }";
    let sidecar = Sidecar::start(yaml).await;
    assert_eq!(sidecar.call("/").status().await, 403);

    fs::create_dir(sidecar.path("services.d")).unwrap();
    let service = format!("services: {{ users: {{ endpoints: ['{users}'] }} }}");
    fs::write(sidecar.path("services.d/users.yaml"), service).unwrap();

    eventually("new service", async || sidecar.call("/").status().await == 200).await;
}

#[tokio::test]
async fn one_invalid_route_leaves_the_last_good_config_in_force_and_says_so() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1m }").await;
    sidecar.call("/a").await;

    sidecar.reload(&Sidecar::calling_config(&users, "cache: { tll: 1m }")).await;

    assert_eq!(sidecar.call("/a").await.header("cache-status"), "nearside; hit");
    let error = sidecar.await_log("config rejected").await["error"].to_string();
    assert!(error.contains("nearside.yaml:9:") && error.contains("unknown key `tll`"), "{error}");
    assert_eq!(sidecar.metric("nearside_config_rejected", &[]).await, 1);
    assert_eq!(sidecar.metric("nearside_config_reloads_total", &["rejected"]).await, 1);

    sidecar.reload(&Sidecar::calling_config(&users, "cache: { ttl: 2m }")).await;
    assert_eq!(sidecar.metric("nearside_config_rejected", &[]).await, 0);
}

#[tokio::test]
async fn a_hundred_unrelated_reloads_close_no_stream_and_reset_no_bucket_entry_or_count() {
    let (frames, stream) = streamed(&[]);
    let stream = Mutex::new(Some(stream));
    let app = Origin::new(move |_| {
        std::future::ready(stream.lock().unwrap().take().unwrap_or_else(|| reply(200, &[], "")))
    });
    let (app, users) = (app.await, Origin::counting(&[]).await);
    let config = |round: u32| {
        format!(
            "{}  other-{round}: {{}}\ncache: {{ max_size: {}MiB }}\n\
             inbound: {{ ports: [{{ listen: '127.0.0.1:0', app: '{app}' }}], limits: [{{ name: a, rate: 1/d }}] }}",
            Sidecar::calling_config(&users, &format!("timeout: {round}1s, cache: {{ ttl: 1h }}")),
            round + 1,
        )
    };
    let sidecar = Sidecar::start(&config(0)).await;
    let open_stream = sidecar.get("/").open().await;
    sidecar.call("/a").await;

    for round in 1..=100 {
        sidecar.reload(&config(round)).await;
    }

    assert_eq!(sidecar.metric("nearside_config_reloads_total", &["applied"]).await, 100);
    assert_eq!(sidecar.get("/").status().await, 429);
    assert_eq!(sidecar.call("/a").text().await, "1");
    assert_eq!(sidecar.metric("nearside_requests_total", &["service=\"users\""]).await, 2);
    frames.send(Ok(Frame::data("still open".into()))).unwrap();
    drop(frames);
    assert_eq!(Answer::read(open_stream).await.unwrap().text(), "still open");
}

#[tokio::test]
async fn entries_made_under_another_policy_are_not_reused_even_when_it_returns() {
    let users = Origin::counting(&[]).await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1h }").await;
    sidecar.call("/a").await;

    for (ttl, number) in [("1m", "2"), ("1h", "3")] {
        sidecar.reload(&Sidecar::calling_config(&users, &format!("cache: {{ ttl: {ttl} }}"))).await;
        assert_eq!(sidecar.call("/a").text().await, number);
    }
}

#[tokio::test]
async fn a_removed_port_stops_accepting_and_finishes_its_requests() {
    let (app, gate) = Origin::gated(|_| reply(200, &[], "done")).await;
    let sidecar = Sidecar::start(&forwarding_to(&app)).await;
    let request = tokio::spawn(sidecar.get("/").text());
    app.await_calls(1).await;

    sidecar.reload("").await;
    eventually("closed port", async || TcpStream::connect(sidecar.inbound()).await.is_err()).await;
    gate.open();

    assert_eq!(request.await.unwrap(), "done");
}

#[tokio::test]
async fn a_taken_port_changes_nothing_until_it_is_free() {
    let (old, new) = (Origin::counting(&[("x-is", "old")]), Origin::counting(&[("x-is", "new")]));
    let (old, new) = (old.await, new.await);
    let sidecar = Sidecar::start(&forwarding_to(&old)).await;
    let holder = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let taken = holder.local_addr().unwrap();

    sidecar
        .reload(&format!(
            "{}\nadmin: {{ listen: '127.0.0.1:0', probes: '{taken}' }}",
            forwarding_to(&new)
        ))
        .await;
    assert!(
        sidecar.await_log("config rejected").await["error"].to_string().contains("admin.probes")
    );
    assert_eq!(sidecar.get("/").await.header("x-is"), "old");
    drop(holder);

    sidecar.await_log("config applied").await;
    assert_eq!(sidecar.get("/").await.header("x-is"), "new");
    assert_eq!(Call::to(taken, "/readyz").status().await, 200);
}

#[tokio::test]
async fn probes_are_answered_while_a_reload_is_stuck() {
    let sidecar = Sidecar::start("").await;
    // A reload that has opened a pipe waits for its writer.
    let (pipe, config) = (sidecar.path("pipe"), sidecar.path("nearside.yaml"));
    assert!(std::process::Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    std::fs::rename(&pipe, &config).unwrap();
    sidecar.signal(rustix::process::Signal::HUP);
    let open = tokio::task::spawn_blocking(|| std::fs::File::options().write(true).open(config));
    let _writer = crate::support::in_time("reload", open).await.unwrap().unwrap();

    assert_eq!(sidecar.admin("/healthz").status().await, 200);
}
