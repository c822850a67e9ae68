//! Redis hangs, dies or fails over under load. No request fails, and the promise holds.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use super::{Chain, LASTING, is_hit, reads};
use crate::support::{Redis, eventually};

/// The `ttl` and two seconds. A slow machine cannot break it, since it runs from a write's answer
/// to the start of a read.
const PROMISE: Duration = Duration::from_millis(2500);
const OUTAGE: Duration = Duration::from_secs(5);

/// Reads and writes for as long as `outage` takes, and until answers last again.
async fn keeps_its_promise(cluster: &str, outage: impl Future<Output = ()>) {
    let keys = format!("writes_affect: customer, {}", reads(&LASTING.replace("0s", "500ms")));
    let chain = Chain::start(cluster, &vec![keys; 3]).await;
    let await_lease = async || {
        let is_old = |age: &str| age.parse().is_ok_and(|age: u64| age > 0);
        eventually("an answer beyond its ttl", async || {
            let answer = chain.get("/", "quiet").await;
            is_hit(&answer) && is_old(&answer.header("age"))
        })
        .await;
    };
    await_lease().await;
    let (written, is_over) = (RefCell::new(Vec::new()), Cell::new(false));
    let writing = async {
        while !is_over.get() {
            assert_eq!(chain.last().write("/other", "a").status().await, 200);
            written.borrow_mut().push(Instant::now());
            sleep(Duration::from_millis(100)).await;
        }
    };
    let reading = async {
        while !is_over.get() {
            let (asked, answer) = (Instant::now(), chain.get("/", "a").await);
            assert_eq!(answer.status, 200);
            let version: usize = answer.text().strip_prefix("0 0 ").unwrap().parse().unwrap();
            let age = written.borrow().get(version).map(|at| asked.duration_since(*at));
            assert!(age < Some(PROMISE), "an answer was stale by {age:?}");
            sleep(Duration::from_millis(5)).await;
        }
    };
    let failing = async {
        outage.await;
        await_lease().await;
        is_over.set(true);
    };
    tokio::join!(writing, reading, failing);
    assert!(written.borrow().len() > 5);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_redis_hangs() {
    let redis = Redis::start().await;
    let outage = async {
        redis.signal(Signal::STOP);
        sleep(OUTAGE).await;
        redis.signal(Signal::CONT);
    };
    keeps_its_promise(&redis.config(), outage).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_redis_is_dead_and_when_it_comes_back_empty() {
    let mut redis = Redis::start().await;
    let config = redis.config();
    let outage = async {
        redis.kill();
        sleep(OUTAGE).await;
        redis.restart().await;
    };
    keeps_its_promise(&config, outage).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn when_the_primary_that_the_config_names_and_that_holds_the_feed_fails_over() {
    let mut nodes = Redis::cluster(3, true).await;
    let slot: usize = nodes[0].ask("CLUSTER KEYSLOT nearside:1:changes:s3");
    let holder = &mut nodes[slot * 3 / 16_384];
    let config = holder.config();
    let outage = async {
        holder.kill();
        sleep(OUTAGE).await;
    };
    keeps_its_promise(&config, outage).await;
}
