//! Every way that a shared fetch can end, as those who wait for it see it.

use std::time::Duration;

use tokio::time::sleep;

use super::{Got, Rig, SECOND, response, run, slow_body};
use crate::cache::Selection;
use crate::http::{Problem, ProxyError};

const MINUTE: &str = r#"{ "ttl": "1m" }"#;

/// What the first caller and one who waits get.
async fn both(rig: &Rig) -> (Got, Got) {
    let (first, second) = (rig.spawn_get(), rig.spawn_get());
    (first.await.unwrap(), second.await.unwrap())
}

#[test]
fn shared_gives_all_one_answer_even_when_nothing_is_stored() {
    run(async {
        for (config, status) in
            [(r#"{ "ttl": "0s" }"#, &[200]), (MINUTE, &[404]), (MINUTE, &[503]), ("{}", &[503])]
        {
            let rig = Rig::answering(config, status, &[]);
            let (first, second) = both(&rig).await;
            assert_eq!(
                (first.cache_status.as_str(), second.cache_status.as_str()),
                ("fwd=miss", "fwd=miss; collapsed")
            );
            assert_eq!((second.status, second.body.as_str()), (status[0], "1"));
            assert_eq!(
                (rig.get().await.body.as_str(), rig.cache.purge(&Selection::default(), None)),
                ("2", 0)
            );
        }
    });
}

#[test]
fn failed_gives_all_the_failure_and_is_not_remembered() {
    run(async {
        let rig = Rig::new(MINUTE, |number, _| async move {
            sleep(SECOND).await;
            match number {
                1 => Err(Problem::new(ProxyError::ResponseTimeout, "too slow")),
                2 => Ok(response(200, &[], "").map(|_| slow_body("half", Duration::ZERO, true))),
                _ => Ok(response(200, &[], "whole")),
            }
        });
        for status in [504, 502] {
            let (first, second) = both(&rig).await;
            assert_eq!((first.status, second.status), (status, status));
        }
        assert_eq!((rig.get().await.body.as_str(), rig.calls()), ("whole", 3));
    });
}

#[test]
fn unshareable_sends_each_on_its_own_and_the_next_burst_does_not_wait() {
    run(async {
        for (config, lines) in [
            (MINUTE, &["set-cookie: a=1"][..]),
            ("{}", &[]),
            ("{}", &["cache-control: no-cache", "etag: \"1\""]),
        ] {
            let rig = Rig::answering(config, &[200], lines);
            let (first, second) = both(&rig).await;
            assert_eq!(
                (first.body.as_str(), second.body.as_str(), second.waited),
                ("1", "2", 2 * first.waited)
            );
            let (third, fourth) = both(&rig).await;
            assert_eq!((third.waited, fourth.waited, rig.calls()), (first.waited, first.waited, 4));
        }
    });
}

#[test]
fn an_answer_over_max_entry_streams_whole_and_holds_no_waiter() {
    run(async {
        let rig = Rig::new(MINUTE, |_, _| async {
            Ok(response(200, &[], "").map(|_| slow_body(&"x".repeat(2 << 20), 100 * SECOND, false)))
        });
        let (first, second) = both(&rig).await;
        assert_eq!(
            (first.body.len(), second.body.len(), second.waited),
            (2 << 20, 2 << 20, Duration::ZERO)
        );
    });
}

#[test]
fn overdue_lets_a_waiter_go_and_a_hung_fetch_takes_no_new_ones() {
    run(async {
        let rig = Rig::new(r#"{ "ttl": "1s" }"#, |number, _| async move {
            if number == 1 {
                sleep(3600 * SECOND).await;
            }
            Ok(response(200, &[], &number.to_string()))
        });
        let (long_poll, waiter) = (rig.spawn_get(), rig.spawn_get());
        sleep(11 * SECOND).await;
        let newcomer = rig.get().await;

        assert_eq!((newcomer.body.as_str(), newcomer.waited), ("2", Duration::ZERO));
        assert_eq!(waiter.await.unwrap().waited, 30 * SECOND);
        assert_eq!(long_poll.await.unwrap().body, "1");
    });
}

#[test]
fn retry_follows_a_fetch_that_ended_without_a_word() {
    run(async {
        let rig = Rig::new(MINUTE, |number, _| async move {
            sleep(SECOND).await;
            assert!(number > 1, "the first fetch dies");
            Ok(response(200, &[], "second"))
        });
        let (first, second) = both(&rig).await;
        assert_eq!((first.status, second.body.as_str()), (502, "second"));
    });
}

#[test]
fn a_fetch_whose_caller_gave_up_still_warms_the_cache() {
    run(async {
        let rig = Rig::answering(MINUTE, &[200], &[]);
        assert!(tokio::time::timeout(SECOND / 100, rig.get()).await.is_err());
        sleep(SECOND).await;
        assert_eq!(rig.get().await.cache_status, "hit");
    });
}

#[test]
fn a_fetch_that_began_before_a_purge_is_neither_joined_nor_stored() {
    run(async {
        let rig = Rig::new(MINUTE, |number, _| async move {
            sleep(if number == 1 { 5 * SECOND } else { SECOND }).await;
            Ok(response(200, &[], &number.to_string()))
        });
        let early = rig.spawn_get();
        sleep(SECOND).await;
        rig.cache.purge(&Selection::default(), None);

        assert_eq!(rig.get().await.body, "2");
        assert_eq!(early.await.unwrap().body, "1");
        assert_eq!(rig.get().await.body, "2");
    });
}

#[test]
fn an_earlier_fetch_that_finishes_late_replaces_nothing_that_a_later_one_found() {
    run(async {
        for (later, then) in [(200, "2"), (404, "3"), (403, "3")] {
            let rig = Rig::new(MINUTE, move |number, _| async move {
                sleep(if number == 1 { 3 * SECOND } else { Duration::ZERO }).await;
                Ok(response(if number == 2 { later } else { 200 }, &[], &number.to_string()))
            });
            let early = rig.spawn_get();
            sleep(SECOND).await;
            rig.read("/a", &["cache-control: no-cache"]).await;
            early.await.unwrap();

            assert_eq!(rig.get().await.body, then, "{later}");
        }
    });
}
