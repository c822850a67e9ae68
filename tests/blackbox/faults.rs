//! A system of twelve pods, with every protocol and feature on, while all around it breaks.
//!
//! `NEARSIDE_SEED` chooses the faults. `NEARSIDE_SOAK` makes it a soak of so many minutes.

mod apps;
mod callers;
mod disturb;
mod ledger;
mod server;
mod soak;
mod streams;
mod system;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use rand::SeedableRng;
use rand::rngs::StdRng;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use self::callers::Caller;
use self::ledger::Ledger;
use self::soak::Soak;
use self::system::System;
use crate::support::Redis;

/// How many, and how long each waits between its requests.
const CALLERS: (u64, Duration) = (6, Duration::from_millis(30));
/// For one round of the faults, and for all that it should show.
const LONGEST_RUN: Duration = Duration::from_mins(4);

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_fault_makes_an_answer_wrong_a_write_double_or_anything_hang_or_leak() {
    let seed = setting("NEARSIDE_SEED").unwrap_or(1);
    let random = |stream| StdRng::seed_from_u64(seed << 16 | stream);
    let mut soak = setting("NEARSIDE_SOAK").map(Soak::of_minutes);
    let (ledger, mut redis) = (Arc::new(Ledger::new()), Redis::cluster(3, true).await);
    let mut system = System::start(&ledger, &redis[0], soak.is_some()).await;
    let at_rest = system.holdings().await;

    let (load, mut callers) = (CancellationToken::new(), JoinSet::new());
    let caller = |at| Caller::new(&system.edge, &ledger, random(at));
    let (count, pause) = if soak.is_some() { soak::CALLERS } else { CALLERS };
    for at in 0..count {
        callers.spawn(caller(at).call_until(pause, load.clone()));
    }
    callers.spawn(caller(1000).misbehave_until(load.clone()));

    let (began, faults) = (Instant::now(), CancellationToken::new());
    let among_pods = async {
        let mut random = random(1001);
        for turn in 0.. {
            system.disturb(turn, &mut random).await;
            let is_done = match &mut soak {
                Some(soak) => soak.observe(began.elapsed(), &system, &ledger).await,
                None => ledger.unseen().is_empty() || began.elapsed() > LONGEST_RUN,
            };
            if is_done || ledger.has_violations() {
                return faults.cancel();
            }
        }
    };
    tokio::join!(among_pods, disturb::redis(&mut redis, &ledger, random(1002), &faults));
    // Nothing may have stayed broken: not even the leases, which come back last.
    let (calm, before) = (Instant::now(), ledger.count_of(ledger::LASTED));
    while ledger.count_of(ledger::LASTED) < before + 10 && !ledger.has_violations() {
        ledger.demand(calm.elapsed() < LONGEST_RUN, || "`until_changed` did not recover".into());
        sleep(Duration::from_millis(100)).await;
    }
    load.cancel();
    callers.join_all().await;

    println!("{}", ledger.summary());
    assert_eq!(ledger.violations(), [""; 0], "with seed {seed}");
    assert_eq!(ledger.unseen(), [""; 0]);
    system.await_holdings(&at_rest).await;
    soak.inspect(|soak| soak.assert_flat(&system));
}
