//! Plays the mixed traffic against a system, from cold caches, and checks how old each answer is.

use std::cell::{Cell, RefCell};
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::future::try_join_all;
use http::Method;
use http::request::Builder;
use serde::Serialize;
use serde_json::Value as Json;
use tokio::time::{Instant, sleep_until};

use super::client::DemoClient;
use super::load::{CONNECTIONS, fetch, narrow, percentiles, request};
use super::system::{MeshSetup, System};
use super::visits::{self, Visit};
use super::{DemoError, cpu, data, shop};

/// What is asked of a system, and what its answers must be. A write answers with the new version.
pub struct Workload {
    /// Low enough for no row to be short of cores, so that all get the same load.
    pub requests_a_second: u32,
    pub read: &'static str,
    pub write: (Method, &'static str),
    /// Gives the oldest and newest version that a page shows, or `None` if it is wrong.
    pub versions: fn(&Visit, &str) -> Option<(u64, u64)>,
}

pub const DASHBOARDS: Workload = Workload {
    requests_a_second: 300,
    read: "/dashboard",
    write: (Method::PUT, "/customer"),
    versions: versions_in_dashboard,
};

pub const HOME_PAGES: Workload = Workload {
    requests_a_second: 100,
    read: "/",
    write: (Method::POST, "/cart"),
    versions: |visit, page| shop::items_in_cart(visit.customer, page).map(|items| (items, items)),
};

#[derive(Debug, Serialize)]
pub struct MixedScene {
    pub requests_a_second: u32,
    pub lookup_micros: u64,
    pub runs: Vec<MixedRun>,
}

#[derive(Debug, Serialize)]
pub struct MixedRun {
    pub mesh: MeshSetup,
    pub requests: u32,
    pub inside_calls_per_request: f64,
    pub lookups_per_request: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    /// Pages that lack a write which was confirmed before they were asked for.
    pub stale: u32,
    /// Of the services and the sidecars. Absent where the system does not tell.
    pub cpu_ms_per_request: Option<f64>,
    /// The CPU of a lookup at which this run would take as much as the first.
    pub break_even_micros: Option<f64>,
}

/// The writes to one customer.
#[derive(Clone, Copy, Default)]
struct WriteCount {
    sent: u64,
    confirmed: u64,
}

struct MixedLoad<'a> {
    system: &'a System,
    workload: &'a Workload,
    client: DemoClient,
    writes: RefCell<Vec<WriteCount>>,
    stale: Cell<u32>,
}

impl MixedScene {
    /// The first run is the one with no mesh.
    pub fn new(workload: &Workload, cost: Duration, mut runs: Vec<MixedRun>) -> Self {
        let micros = cost.as_secs_f64() * 1e6;
        // A request costs its lookups, and a rest that does not depend on their price.
        let parts = |run: &MixedRun| {
            let lookups = run.lookups_per_request;
            Some((lookups, run.cpu_ms_per_request? * 1e3 - lookups * micros))
        };
        let plain = runs.first().and_then(parts);
        for run in runs.iter_mut().skip(1) {
            let both = plain.zip(parts(run)).filter(|(plain, own)| own.0 < plain.0);
            run.break_even_micros =
                both.map(|(plain, own)| (own.1 - plain.1).max(0.0) / (plain.0 - own.0));
        }
        let lookup_micros = cost.as_micros().try_into().unwrap_or(u64::MAX);
        Self { requests_a_second: workload.requests_a_second, lookup_micros, runs }
    }
}

pub async fn measure(
    system: &System,
    workload: &Workload,
    duration: Duration,
) -> Result<MixedRun, DemoError> {
    let visits = visits::plan(data::MANY_CUSTOMERS, workload.requests_a_second, duration);
    let load = MixedLoad {
        system,
        workload,
        client: DemoClient::default(),
        writes: vec![WriteCount::default(); data::MANY_CUSTOMERS].into(),
        stale: Cell::new(0),
    };
    let (cpu_before, began) = (cpu::of_system(&system.sidecars).await, Instant::now());
    let queue = RefCell::new(visits.iter().enumerate());
    let next = || queue.borrow_mut().next();
    let caller = async |_| {
        let mut latencies = Vec::new();
        while let Some((number, visit)) = next() {
            // A request that waits for a free caller is late, but one that waits for the timer is not.
            let mut due = began + visit.at;
            if Instant::now() < due {
                sleep_until(due).await;
                due = Instant::now();
            }
            load.send(number, visit).await?;
            latencies.push(due.elapsed());
        }
        Ok::<_, DemoError>(latencies)
    };
    let latencies = try_join_all((0..CONNECTIONS).map(caller)).await?.concat();
    let cpu =
        cpu::of_system(&system.sidecars).await.zip(cpu_before).map(|(now, before)| now - before);

    let (requests, [p50_ms, p99_ms]) = (narrow(visits.len() as u64), percentiles(latencies));
    let each = |total: f64| total / f64::from(requests);
    Ok(MixedRun {
        mesh: system.mesh,
        requests,
        inside_calls_per_request: each(narrow(system.inside_calls()).into()),
        lookups_per_request: each(narrow(system.counts.lookups.load(Ordering::Relaxed)).into()),
        p50_ms,
        p99_ms,
        stale: load.stale.get(),
        cpu_ms_per_request: cpu.map(|seconds| each(seconds * 1e3)),
        break_even_micros: None,
    })
}

impl MixedLoad<'_> {
    async fn send(&self, number: usize, visit: &Visit) -> Result<(), DemoError> {
        let Workload { read, write: (method, write), versions, .. } = self.workload;
        let to =
            self.system.second_entrance.filter(|_| number % 2 == 1).unwrap_or(self.system.entrance);
        let ask = async |request: Builder| {
            fetch(&self.client, to, request.header("x-user-id", visit.user)).await?.into_ok()
        };
        let (id, writes) = (visit.customer.to_string(), || self.writes.borrow()[visit.customer]);
        let wrong =
            |body: &str| DemoError::Failed(format!("a wrong answer for customer {id}: {body}"));
        if visit.is_write {
            self.writes.borrow_mut()[visit.customer].sent += 1;
            let answer = ask(request(write, &id).method(method)).await?;
            let confirmed = writes().confirmed.max(answer.parse().map_err(|_| wrong(&answer))?);
            self.writes.borrow_mut()[visit.customer].confirmed = confirmed;
            return Ok(());
        }
        let confirmed = writes().confirmed;
        let page = ask(request(read, &id)).await?;
        let shown = versions(visit, &page).filter(|(_, newest)| *newest <= writes().sent);
        let (oldest, _) = shown.ok_or_else(|| wrong(&page))?;
        self.stale.set(self.stale.get() + u32::from(oldest < confirmed));
        Ok(())
    }
}

pub fn versions_in_dashboard(visit: &Visit, page: &str) -> Option<(u64, u64)> {
    let json: Json = serde_json::from_str(page).ok()?;
    let parts = [&json, &json["sections"][0], &json["sections"][1], &json["sections"][2]];
    let versions = parts.map(|part| part["customer"]["version"].as_u64().unwrap_or_default());
    let right =
        data::dashboard_of_versions(&visit.customer.to_string(), &visit.user.to_string(), versions);
    versions.into_iter().min().zip(versions.into_iter().max()).filter(|_| page == right)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn at_the_break_even_both_runs_cost_the_same() {
        let run = |lookups_per_request, cpu_ms| MixedRun {
            mesh: MeshSetup::None,
            requests: 1,
            inside_calls_per_request: 0.0,
            lookups_per_request,
            p50_ms: 0.0,
            p99_ms: 0.0,
            stale: 0,
            cpu_ms_per_request: Some(cpu_ms),
            break_even_micros: None,
        };
        // Besides their lookups of 1 ms, they cost 0.25 and 1.25 ms. So 5 x + 250 = 1 x + 1250.
        let runs = vec![run(5.0, 5.25), run(1.0, 2.25), run(5.0, 6.0)];
        let scene = MixedScene::new(&DASHBOARDS, Duration::from_millis(1), runs);
        let found: Vec<_> = scene.runs.iter().map(|run| run.break_even_micros).collect();
        assert_eq!(found, [None, Some(250.0), None]);
    }
}
