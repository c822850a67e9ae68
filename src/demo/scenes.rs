//! Three short scenes: batching, a limit, and a drain.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use http::{Method, StatusCode};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::child::Sidecar;
use super::client::DemoClient;
use super::load::{fetch, in_parallel, request};
use super::system::System;
use super::{DemoError, data};
use crate::admin::{self, Drained};
use crate::route::Address;

pub const LIMIT: &str = "100/s";

#[derive(Debug, Serialize)]
pub struct Batching {
    pub lookups: usize,
    pub calls: u64,
}

#[derive(Debug, Serialize)]
pub struct Flood {
    pub flooding: Treatment,
    pub quiet: Treatment,
}

#[derive(Debug, Serialize)]
pub struct Treatment {
    pub served: usize,
    pub refused: usize,
}

#[derive(Debug, Serialize)]
pub struct DrainScene {
    pub sent: usize,
    pub received: u64,
    pub lost: usize,
}

fn client() -> Rc<DemoClient> {
    Rc::default()
}

/// Two traces to look at: the first request fills the caches, and the second finds them full.
pub async fn one_cold_and_one_warm(system: &System) -> Result<(), DemoError> {
    for _ in 0..2 {
        let dashboard = request("/dashboard", "1").header("x-user-id", "7");
        fetch(&client(), system.entrance, dashboard)
            .await?
            .check(&data::right_dashboard("1", "7"))?;
    }
    Ok(())
}

pub async fn batching(system: &System) -> Result<Batching, DemoError> {
    let before = system.inside_calls();
    let team: Vec<_> = data::TEAM.map(|id| data::user(&id.to_string())).collect();
    fetch(&client(), system.entrance, request("/team", "1")).await?.check(&data::list(&team))?;
    Ok(Batching { lookups: team.len(), calls: system.inside_calls() - before })
}

pub fn limited_sidecar(system: &System) -> Result<Sidecar, DemoError> {
    let limit = format!("limits: [{{ name: customer, per: [customer], rate: {LIMIT} }}]");
    Sidecar::start(system.directory.path(), "limited", system.customers(), &limit, "")
}

pub async fn flood(system: &System) -> Result<Flood, DemoError> {
    let (sidecar, client) = (limited_sidecar(system)?, client());
    let (address, end) = (sidecar.inbound, Instant::now() + Duration::from_millis(1500));
    let customer = async |name: &'static str, connections, pause: Option<Duration>| {
        let statuses = in_parallel(connections, |_| {
            let client = Rc::clone(&client);
            async move {
                let mut refusals = Vec::new();
                while Instant::now() < end {
                    let reply =
                        fetch(&client, address, request(&format!("/customers/{name}"), name))
                            .await?;
                    let is_refused = reply.status == StatusCode::TOO_MANY_REQUESTS;
                    if !is_refused {
                        reply.check(&data::customer(name, 0))?;
                    }
                    refusals.push(is_refused);
                    if let Some(pause) = pause {
                        sleep(pause).await;
                    }
                }
                Ok(refusals)
            }
        });
        let refusals = statuses.await?;
        let refused = refusals.iter().filter(|&&is_refused| is_refused).count();
        Ok::<_, DemoError>(Treatment { served: refusals.len() - refused, refused })
    };
    let quiet = customer("quiet", 1, Some(Duration::from_millis(20)));
    let (flooding, quiet) = tokio::try_join!(customer("flooding", 8, None), quiet)?;
    Ok(Flood { flooding, quiet })
}

/// Two sidecars take POSTs, which nothing retries, from callers who follow `/readyz`. One leaves.
pub async fn drain(system: &System) -> Result<DrainScene, DemoError> {
    const BEFORE_AND_AFTER: Duration = Duration::from_millis(300);
    let start = |name| Sidecar::start(system.directory.path(), name, system.customers(), "", "");
    let (staying, leaving) = (start("staying")?, start("leaving")?);
    let (entrances, admin) = ([staying.inbound, leaving.inbound], leaving.admin);
    let (client, ready, is_over) = (client(), Rc::new(Cell::new(2)), Rc::new(Cell::new(false)));
    let before = system.inside_calls();

    let callers = in_parallel(8, |number| {
        let (client, ready, is_over) = (Rc::clone(&client), Rc::clone(&ready), Rc::clone(&is_over));
        async move {
            let mut answered = Vec::new();
            while !is_over.get() {
                let visit = request("/visits", "1").method(Method::POST);
                let reply = fetch(&client, entrances[number % ready.get()], visit).await;
                answered.push(reply.and_then(|reply| reply.check("{}")).is_ok());
            }
            Ok(answered)
        }
    });
    let health_checks = async {
        while fetch(&client, admin, request("/readyz", "")).await?.status == StatusCode::OK {
            sleep(Duration::from_millis(100)).await;
        }
        ready.set(1);
        Ok(())
    };
    let rollout = async {
        sleep(BEFORE_AND_AFTER).await;
        let drained = admin::client::post::<Drained>(&Address::Ip(admin), "/drain").await;
        drop(leaving);
        sleep(BEFORE_AND_AFTER).await;
        is_over.set(true);
        drained.map_err(|error| DemoError::Failed(error.to_string()))
    };
    let (answered, (), _) = tokio::try_join!(callers, health_checks, rollout)?;
    let lost = answered.iter().filter(|&&is_answered| !is_answered).count();
    Ok(DrainScene { sent: answered.len(), received: system.inside_calls() - before, lost })
}
