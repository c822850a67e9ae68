//! A write or a purge outdates what it names, and nothing else.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::{Rig, SECOND, response, run};
use crate::cache::{Selection, Targets};
use crate::http::{Problem, ProxyError};

const AN_HOUR: &str = r#"{ "ttl": "1h" }"#;

/// Another service, in the same cache.
fn neighbour(rig: &Rig) -> Rig {
    Rig::of_service("orders", Arc::clone(&rig.cache), AN_HOUR, async |_, _| {
        Ok(response(200, &[], ""))
    })
}

fn purge(rig: &Rig, service: Option<&str>, targets: Targets, tag: Option<&str>) -> usize {
    let (service, tag) = (service.map(str::to_owned), tag.map(str::to_owned));
    rig.cache.purge(&Selection { service, targets, tag }, None)
}

#[test]
fn purges_of_other_things_let_a_slow_fetch_be_shared_and_stored() {
    run(async {
        let rig = Rig::answering(AN_HOUR, &[200], &["cache-tag: mine"]);
        for _ in 0..41 {
            rig.spawn_get();
            purge(&rig, Some("orders"), Targets::Exactly("/a".into()), None);
            purge(&rig, Some("users"), Targets::StartingWith("/b".into()), None);
            purge(&rig, Some("orders"), Targets::All, Some("mine"));
            purge(&rig, None, Targets::All, Some("other"));
            sleep(SECOND / 20).await;
        }
        assert_eq!(rig.calls(), 1);
    });
}

#[test]
fn a_purge_of_its_tag_during_a_fetch_keeps_the_answer_from_those_who_come_later() {
    for service in [None, Some("users")] {
        run(async {
            let rig = Rig::answering(AN_HOUR, &[200], &["cache-tag: a, mine"]);
            let early = [rig.spawn_get(), rig.spawn_get()];
            sleep(SECOND / 50).await;
            assert_eq!(purge(&rig, service, Targets::All, Some("mine")), 0);

            assert_eq!(rig.get().await.body, "2");
            for one in early {
                assert_eq!(one.await.unwrap().body, "1");
            }
            assert_eq!(rig.get().await.body, "2");
        });
    }
}

#[test]
fn many_writes_to_other_paths_and_services_outdate_nothing() {
    run(async {
        let rig = Rig::new(AN_HOUR, async |_, _| Ok(response(200, &[], "")));
        let (other, paths) = (neighbour(&rig), || (0..200).map(|id| format!("/users/{id}")));
        for path in paths() {
            rig.read(&path, &[]).await;
        }
        for id in 0..20_000 {
            other.write(&format!("/users/{id}")).await.unwrap();
            rig.write(&format!("/users/{id}/visits")).await.unwrap();
        }
        for path in paths() {
            assert_eq!(rig.read(&path, &[]).await.cache_status, "hit");
        }
    });
}

#[test]
fn a_write_that_commits_late_is_seen_though_there_was_no_room_to_remember_it() {
    run(async {
        let rig = Rig::new(AN_HOUR, async |number, request| {
            let answer =
                request.method().is_safe().then(|| response(200, &[], &number.to_string()));
            answer.ok_or_else(|| Problem::new(ProxyError::ResponseTimeout, ""))
        });
        let other = neighbour(&rig);
        other.get().await;
        for id in 0..10_000 {
            rig.write(&format!("/users/{id}")).await.err().unwrap();
        }
        assert!(rig.cache.room_for_repeats.available_permits() < 640);

        rig.write("/a").await.err().unwrap();
        sleep(Duration::from_millis(29_500)).await;
        let before_commit = rig.get().await.body;
        sleep(2 * SECOND).await;

        assert_ne!(rig.get().await.body, before_commit);
        sleep(10 * SECOND).await;
        assert_eq!([rig.get().await.cache_status, other.get().await.cache_status], ["hit"; 2]);
    });
}

#[test]
fn a_doubtful_answer_is_no_hit_but_covers_an_error() {
    run(async {
        let rig =
            Rig::answering(r#"{ "ttl": "1h", "stale_if_error": "1m" }"#, &[200, 503, 200], &[]);
        rig.get().await;
        rig.cache.index.doubt(Some("users"));

        let covered = rig.get().await;
        assert_eq!((covered.status, covered.body.as_str(), rig.calls()), (200, "1", 2));
        assert_eq!(rig.get().await.body, "3");
    });
}

#[test]
fn a_purge_of_an_answer_that_has_just_replaced_another_leaves_the_size_right() {
    run(async {
        let rig = Rig::new(r#"{ "ttl": "1m" }"#, async |number, _| {
            Ok(response(200, &[], &"x".repeat(if number == 1 { 1 } else { 10_000 })))
        });
        neighbour(&rig).get().await;
        let of_neighbour = rig.cache.store.tidy();
        rig.get().await;
        rig.cache.store.tidy();
        rig.write("/a").await.ok();
        assert_eq!(rig.get().await.body.len(), 10_000);

        purge(&rig, Some("users"), Targets::All, None);
        assert_eq!(rig.cache.store.tidy(), of_neighbour);
    });
}
