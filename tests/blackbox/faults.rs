//! The eight-call system with every feature on, while all around it breaks.
//!
//! `NEARSIDE_SEED` chooses the faults, and `NEARSIDE_SECONDS` how long they last.

mod apps;
mod system;

use std::sync::Arc;
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use self::apps::{Ledger, Pool, Tag};
use self::system::System;

const CALLERS: u64 = 6;

fn setting(name: &str, otherwise: u64) -> u64 {
    std::env::var(name).map_or(otherwise, |text| text.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_fault_makes_an_answer_wrong_a_write_double_or_anything_hang_or_leak() {
    let (seed, seconds) = (setting("NEARSIDE_SEED", 1), setting("NEARSIDE_SECONDS", 25));
    let ledger = Arc::new(Ledger::new(seed));
    let mut system = System::start(&ledger).await;
    let at_rest = system.holdings().await;

    let until = Instant::now() + Duration::from_secs(seconds);
    let callers: Vec<_> = (0..CALLERS)
        .map(|at| {
            tokio::spawn(call_until(
                until,
                system.entrance(),
                Arc::clone(&ledger),
                seed * CALLERS + at,
            ))
        })
        .collect();
    let mut random = StdRng::seed_from_u64(seed);
    for turn in (0..).take_while(|_| Instant::now() < until) {
        sleep(Duration::from_millis(random.random_range(200..800))).await;
        system.disturb(turn, &mut random).await;
    }
    for caller in callers {
        caller.await.unwrap();
    }

    assert_eq!(ledger.violations(), [""; 0], "with seed {seed}");
    println!("{}", ledger.summary());
    assert!(ledger.has_seen_everything(), "{}", ledger.summary());
    system.await_holdings(&at_rest).await;
}

async fn call_until(until: Instant, api: std::net::SocketAddr, ledger: Arc<Ledger>, seed: u64) {
    let (mut random, pool) = (StdRng::seed_from_u64(seed), Pool::new(api));
    while Instant::now() < until {
        let tag = Tag {
            customer: random.random_range(0..4),
            user: random.random_range(0..4),
            request: random.random(),
        };
        let method = if random.random_ratio(1, 5) { "POST" } else { "GET" };
        if random.random_ratio(1, 8) {
            let _ = hang_up(api, &tag.request_text(method), &mut random).await;
        } else if pool.ask(&ledger, method, "api", tag, None).await.is_some() {
            ledger.count("answered");
        } else {
            sleep(Duration::from_millis(5)).await;
        }
    }
}

/// In the head, in the body, while waiting or in the answer; with a close or a reset.
async fn hang_up(
    api: std::net::SocketAddr,
    request: &str,
    random: &mut StdRng,
) -> std::io::Result<()> {
    let mut socket = TcpStream::connect(api).await?;
    let sent = if random.random() { request.len() } else { random.random_range(0..request.len()) };
    socket.write_all(&request.as_bytes()[..sent]).await?;
    let _ =
        timeout(Duration::from_millis(random.random_range(0..40)), socket.read(&mut [0; 16])).await;
    if random.random() { socket.set_zero_linger() } else { Ok(()) }
}
