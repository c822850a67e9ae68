//! The scene with Redis: composed answers that last until they change, and a checker that knows
//! every write.

use std::cell::RefCell;
use std::fmt;
use std::time::Duration;

use futures_util::future::try_join_all;
use http::Method;
use serde::Serialize;
use serde_json::Value as Json;
use tokio::time::{Instant, sleep, sleep_until};

use super::DemoError;
use super::client::DemoClient;
use super::load::{CONNECTIONS, fetch, narrow, request};
use super::mixed::versions_in_dashboard;
use super::report::PICTURE;
use super::system::{MeshSetup, System};
use super::visits::{self, Visit, WRITES_PERCENT};

const CUSTOMERS: usize = 1000;
pub const REQUESTS_A_SECOND: u32 = 500;
/// Long enough for the caches, which start empty, to have met most customers.
pub const RUN_FOR: Duration = Duration::from_secs(24);
/// The sidecars announce themselves in Redis meanwhile, as they do before a pod gets traffic.
const START_UP: Duration = Duration::from_millis(500);

#[derive(Debug, Serialize)]
pub struct LastingScene {
    pub runs: Vec<LastingRun>,
}

#[derive(Debug, Serialize)]
pub struct LastingRun {
    mesh: MeshSetup,
    requests: u32,
    inside_calls_per_request: f64,
    #[serde(flatten)]
    findings: Staleness,
}

#[derive(Debug, Default, Serialize)]
struct Staleness {
    /// Pages that lack a write which was confirmed before they were asked for.
    stale: u32,
    /// How long before, at the most.
    stalest_ms: f64,
    missed_own_writes: u32,
}

struct Checker<'a> {
    system: &'a System,
    client: DemoClient,
    /// By customer: each version that a write has made, and when that was confirmed.
    writes: RefCell<Vec<Vec<(u64, Instant)>>>,
    findings: RefCell<Staleness>,
}

pub async fn measure(system: &System, duration: Duration) -> Result<LastingRun, DemoError> {
    sleep(START_UP).await;
    let visits = visits::plan(CUSTOMERS, REQUESTS_A_SECOND, duration);
    let checker = Checker {
        system,
        client: DemoClient::default(),
        writes: vec![Vec::new(); CUSTOMERS].into(),
        findings: RefCell::default(),
    };
    let (queue, began) = (RefCell::new(visits.iter()), Instant::now());
    let next = || queue.borrow_mut().next();
    let caller = async |_| {
        while let Some(visit) = next() {
            sleep_until(began + visit.at).await;
            checker.send(visit).await?;
        }
        Ok::<_, DemoError>(())
    };
    try_join_all((0..CONNECTIONS).map(caller)).await?;
    let requests = narrow(visits.len() as u64);
    Ok(LastingRun {
        mesh: system.mesh,
        requests,
        inside_calls_per_request: f64::from(narrow(system.inside_calls())) / f64::from(requests),
        findings: checker.findings.take(),
    })
}

impl Checker<'_> {
    async fn send(&self, visit: &Visit) -> Result<(), DemoError> {
        let (id, asked) = (visit.customer.to_string(), Instant::now());
        let (method, path) =
            if visit.is_write { (Method::PUT, "/deals") } else { (Method::GET, "/dashboard") };
        let request = request(path, &id).method(method).header("x-user-id", visit.user);
        let page = fetch(&self.client, self.system.entrance, request).await?.into_ok()?;
        let wrong = || DemoError::Failed(format!("a wrong answer for customer {id}: {page}"));
        let writes = &mut self.writes.borrow_mut()[visit.customer];
        let mut findings = self.findings.borrow_mut();
        if visit.is_write {
            let json: Json = serde_json::from_str(&page).map_err(|_| wrong())?;
            let versions =
                json["version"].as_u64().zip(json["deals"]["customer"]["version"].as_u64());
            let (written, shown) = versions.ok_or_else(wrong)?;
            writes.push((written, Instant::now()));
            findings.missed_own_writes += u32::from(shown < written);
            return Ok(());
        }
        let (oldest, _) = versions_in_dashboard(visit, &page).ok_or_else(wrong)?;
        if let Some((_, at)) = writes.iter().find(|(version, at)| *version > oldest && *at < asked)
        {
            findings.stale += 1;
            findings.stalest_ms = findings.stalest_ms.max((asked - *at).as_secs_f64() * 1e3);
        }
        Ok(())
    }
}

impl LastingScene {
    pub fn read_own_writes(&self) -> bool {
        let mut lasting = self.runs.iter().filter(|run| run.mesh == MeshSetup::UntilChanged);
        lasting.all(|run| run.findings.missed_own_writes == 0)
    }
}

impl fmt::Display for LastingScene {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{PICTURE}\n\
             UNTIL CHANGED: {CUSTOMERS} customers, a few of them busy, {WRITES_PERCENT}% writes, and cold caches.\n\
             Every call is cached. A write changes its customer, and then reads `deals`.\n"
        )?;
        let [requests, calls, stale, stalest, own] =
            ["requests", "inside calls", "stale", "stalest ms", "missed own writes"];
        writeln!(f, "{:18}{requests:>9}{calls:>14}{stale:>8}{stalest:>12}{own:>19}", "")?;
        for LastingRun { mesh, requests, inside_calls_per_request: calls, findings } in &self.runs {
            let Staleness { stale, stalest_ms, missed_own_writes: own } = findings;
            let name = mesh.name();
            writeln!(
                f,
                "    {name:14}{requests:>9}{calls:>14.2}{stale:>8}{stalest_ms:>12.1}{own:>19}"
            )?;
        }
        write!(
            f,
            "\nA page is stale if it lacks a write that was confirmed before the page was asked for.\n\
             Calls are counted at the services, and include those of `verify`. With `--seconds 24`, all runs are alike."
        )
    }
}
