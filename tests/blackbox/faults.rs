//! The eight-call system with every feature on, while all around it breaks.
//!
//! `NEARSIDE_SEED` chooses the faults. `NEARSIDE_SOAK=1` makes it the soak, which also watches memory.

mod apps;
mod soak;
mod system;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};

use self::apps::{Ledger, Pool, Tag};
use self::soak::Soak;
use self::system::System;

const CALLERS: u64 = 6;
const TIME: Duration = Duration::from_secs(25);

fn setting(name: &str, otherwise: u64) -> u64 {
    std::env::var(name).map_or(otherwise, |text| text.parse().unwrap())
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn no_fault_makes_an_answer_wrong_a_write_double_or_anything_hang_or_leak() {
    let seed = setting("NEARSIDE_SEED", 1);
    let mut soak = (setting("NEARSIDE_SOAK", 0) == 1).then(Soak::default);
    let ledger = Arc::new(Ledger::new(seed));
    let mut system = System::start(&ledger, soak.is_some()).await;
    let at_rest = system.holdings().await;

    let (began, is_over) = (Instant::now(), Arc::<AtomicBool>::default());
    let caller = |at| {
        let (ledger, is_over) = (Arc::clone(&ledger), Arc::clone(&is_over));
        tokio::spawn(call_until(is_over, system.entrance(), ledger, seed << 16 | at))
    };
    let callers: Vec<_> =
        (0..if soak.is_some() { soak::CALLERS } else { CALLERS }).map(caller).collect();
    let (mut random, mut turn) = (StdRng::seed_from_u64(seed), 0);
    while !is_over.load(Ordering::Relaxed) {
        sleep(Duration::from_millis(random.random_range(200..800))).await;
        system.disturb(turn, &mut random).await;
        turn += 1;
        let is_done = match &mut soak {
            Some(soak) => soak.observe(began.elapsed(), &system, &ledger).await,
            None => began.elapsed() > TIME,
        };
        is_over.store(is_done || !ledger.violations().is_empty(), Ordering::Relaxed);
    }
    for caller in callers {
        caller.await.unwrap();
    }

    assert_eq!(ledger.violations(), [""; 0], "with seed {seed}");
    println!("{}", ledger.summary());
    assert!(ledger.has_seen_everything(), "{}", ledger.summary());
    // The apps still fail now and then, but nothing may have stayed broken.
    let (pool, mut answered) = (Pool::new(system.entrance()), 0);
    for request in 0..60 {
        let tag = Tag { customer: 1, user: 1, request };
        answered += usize::from(pool.ask(&ledger, "GET", "api", tag, None).await.is_some());
    }
    assert!(answered > 40, "{answered} of 60 were answered afterwards");
    drop(pool);
    system.await_holdings(&at_rest).await;
    soak.inspect(Soak::assert_flat);
}

async fn call_until(
    is_over: Arc<AtomicBool>,
    api: std::net::SocketAddr,
    ledger: Arc<Ledger>,
    seed: u64,
) {
    let (mut random, pool) = (StdRng::seed_from_u64(seed), Pool::new(api));
    while !is_over.load(Ordering::Relaxed) {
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
            ledger.count("failed");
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
