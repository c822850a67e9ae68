use crate::support::{Origin, Sidecar, nearside, reply};

/// Two services with cached routes, whose origin tags each answer by its first path segment.
async fn start(write_route: &str) -> (Origin, Sidecar) {
    let origin = Origin::new(|seen| async move {
        let tag = format!("all, {}", seen.target[1..].split('/').next().unwrap());
        let header = if seen.target.contains('2') { "surrogate-key" } else { "cache-tag" };
        let status = seen.header("x-status").parse().unwrap_or(200);
        reply(status, &[(header, &tag), ("location", seen.header("x-location"))], "")
    });
    let origin = origin.await;
    let sidecar = Sidecar::start(&format!(
        "outbound: {{ listen: '127.0.0.1:0' }}
service_defaults:
  endpoints: ['{origin}']
  routes: [{write_route} {{ match: 'GET /**', cache: {{ ttl: 1h }} }}]
services: {{ users: {{ hosts: [users.prod] }}, deals: {{}} }}"
    ))
    .await;
    (origin, sidecar)
}

const URLS: [&str; 6] =
    ["users/a/1", "users/a/1?x", "users/a/12", "users/a/1/b", "users/b/2", "deals/a/1"];

/// The URLs that are fetched anew, by two callers each.
async fn fetched(sidecar: &Sidecar) -> Vec<&'static str> {
    let mut fetched = Vec::new();
    for url in URLS {
        let call = crate::support::Call::to(sidecar.outbound(), &format!("http://{url}"));
        let (ann, bob) = (call.clone().bearer("ann").await, call.bearer("bob").await);
        assert_eq!(ann.header("cache-status"), bob.header("cache-status"));
        fetched.extend((ann.header("cache-status") != "nearside; hit").then_some(url));
    }
    fetched
}

#[tokio::test]
async fn purge_removes_exactly_what_it_names_for_every_caller() {
    let (_origin, sidecar) = start("").await;
    fetched(&sidecar).await;

    for (what, purged) in [
        (&["http://users.prod:80/a/1"][..], &URLS[..1]),
        (&["users/a/1?x"], &URLS[1..2]),
        (&["--prefix", "http://users/a/1"], &URLS[..4]),
        (&["--service", "deals"], &URLS[5..]),
        (&["--tag", "b"], &URLS[4..5]),
        (&["--service", "users", "--tag", "a"], &URLS[..4]),
        (&["--tag", "al"], &[]),
        (&["--all"], &URLS),
    ] {
        let admin = sidecar.address("admin").to_string();
        let output = nearside().args(["purge", "--admin", &admin]).args(what).output().unwrap();

        assert_eq!(
            String::from_utf8(output.stdout).unwrap(),
            format!("purged {}\n", 2 * purged.len()),
            "{what:?}"
        );
        assert_eq!(fetched(&sidecar).await, purged, "{what:?}");
    }
}

#[tokio::test]
async fn a_purge_that_names_nothing_known_is_refused_with_the_cause() {
    let (_origin, sidecar) = start("").await;
    fetched(&sidecar).await;
    let admin = sidecar.address("admin").to_string();

    let output = nearside().args(["purge", "--admin", &admin, "/a/1"]).output().unwrap();

    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8(output.stderr).unwrap().contains("one of: deals, users"));
    for query in ["", "?everything", "?url=users/a&url=users/b", "?tag="] {
        let purge =
            sidecar.admin(&format!("/purge{query}")).method("POST").header("nearside-admin", "1");
        assert_eq!(purge.status().await, 400, "{query}");
    }
    assert_eq!(sidecar.admin("/purge?all").method("POST").status().await, 403);
    assert_eq!(fetched(&sidecar).await, [""; 0]);
}

#[tokio::test]
async fn a_write_outdates_its_path_and_its_location_unless_the_service_says_it_failed() {
    let (_origin, sidecar) = start("").await;
    fetched(&sidecar).await;

    for (status, outdated) in [
        ("201", &["users/a/1", "users/a/1?x", "users/b/2"][..]),
        ("409", &[]),
        ("500", &[]),
        ("504", &URLS[..2]),
    ] {
        sidecar
            .call("/a/1")
            .method("PATCH")
            .header("x-status", status)
            .header("x-location", "/b/2")
            .await;

        assert_eq!(fetched(&sidecar).await, outdated, "{status}");
    }
}

#[tokio::test]
async fn invalidates_names_more_with_the_writes_own_arguments() {
    for (patterns, outdated) in [
        ("'/a/{id}/b', /b/2", &URLS[3..5]),
        ("'/a/{id}/**'", &["users/a/1", "users/a/1?x", "users/a/1/b"][..]),
        ("'/b/{any}'", &URLS[4..5]),
        ("'/**'", &URLS[..5]),
    ] {
        let (_origin, sidecar) =
            start(&format!("{{ match: 'POST /rename/{{id}}', invalidates: [{patterns}] }},")).await;
        fetched(&sidecar).await;

        sidecar.call("/rename/1").method("POST").await;

        assert_eq!(fetched(&sidecar).await, outdated, "{patterns}");
    }
}

#[tokio::test]
async fn a_location_is_resolved_as_a_client_resolves_it() {
    let (_origin, sidecar) = start("").await;
    fetched(&sidecar).await;

    for (target, location) in [
        ("/x/y", "../b/2"),
        ("/b/", "./2#top"),
        ("/x", "//users/b/2"),
        ("/x", "HTTP://USERS/x/../b/2?new"),
        ("/x/../b/2", ""),
        ("/x", "http://users:99999/b/2"),
    ] {
        sidecar.call(target).method("POST").header("x-location", location).await;

        assert_eq!(fetched(&sidecar).await, ["users/b/2"], "{location} from {target}");
    }
}

#[tokio::test]
async fn a_location_also_outdates_its_path_as_it_is_spelled() {
    let (_origin, sidecar) = start("").await;
    for path in ["/b/{2}", "/b/a^b", "/b/\"3\""] {
        sidecar.call(path).await;
        assert_eq!(sidecar.call(path).await.header("cache-status"), "nearside; hit");

        sidecar.call("/x").method("POST").header("x-location", path).await;

        assert_ne!(sidecar.call(path).await.header("cache-status"), "nearside; hit", "{path}");
    }
}

#[tokio::test]
async fn a_write_that_sends_its_head_first_outdates_again_when_it_ends() {
    let (senders, mut started) = tokio::sync::mpsc::unbounded_channel();
    let users = Origin::new(move |seen| {
        let (sender, streaming) = crate::support::streamed(&[]);
        let is_write = seen.method == "PUT";
        if is_write {
            senders.send(sender).unwrap();
        }
        async move { if is_write { streaming } else { reply(200, &[], seen.number.to_string()) } }
    })
    .await;
    let sidecar = Sidecar::calling(&users, "cache: { ttl: 1h }").await;
    let write = sidecar.call("/a").method("PUT").open().await;
    assert_eq!(sidecar.call("/a").text().await, "2");

    drop(started.recv().await);
    crate::support::Answer::read(write).await.unwrap();

    assert_eq!(sidecar.call("/a").text().await, "3");
}
