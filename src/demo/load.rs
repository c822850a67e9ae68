//! Sends requests, checks every answer, and times them.

use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use http::header::HOST;
use http::request::Builder;
use serde::Serialize;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::client::DemoClient;
use super::system::System;
use super::{DemoError, data};
use crate::route::Address;

pub const CONNECTIONS: usize = 32;

#[derive(Debug, Serialize)]
pub struct LoadFigures {
    pub requests: u32,
    pub inside_calls_per_request: f64,
    pub requests_per_second: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
}

pub struct LoadReply {
    pub status: StatusCode,
    body: String,
}

impl LoadReply {
    pub fn into_ok(self) -> Result<String, DemoError> {
        match self.status {
            StatusCode::OK => Ok(self.body),
            status => Err(DemoError::Failed(format!("a call got {status}: {}", self.body))),
        }
    }

    pub fn check(self, right: &str) -> Result<(), DemoError> {
        match self.into_ok()? {
            body if body == right => Ok(()),
            body => Err(DemoError::Failed(format!("a wrong answer: {body}, not {right}"))),
        }
    }
}

pub async fn fetch(
    client: &DemoClient,
    to: SocketAddr,
    request: Builder,
) -> Result<LoadReply, DemoError> {
    fetch_from(client, Address::Ip(to), request).await
}

pub async fn fetch_from(
    client: &DemoClient,
    to: Address,
    request: Builder,
) -> Result<LoadReply, DemoError> {
    let (head, body) = client.fetch(to, request).await?.into_parts();
    Ok(LoadReply { status: head.status, body: String::from_utf8_lossy(&body).into_owned() })
}

pub fn request(path: &str, customer: &str) -> Builder {
    http::Request::get(path).header(HOST, "localhost").header("x-customer-id", customer)
}

/// Runs `count` callers at once, each with its number, and joins what they return.
pub async fn in_parallel<T: 'static, F: Future<Output = Result<Vec<T>, DemoError>> + 'static>(
    count: usize,
    caller: impl Fn(usize) -> F,
) -> Result<Vec<T>, DemoError> {
    let mut callers = JoinSet::new();
    for number in 0..count {
        callers.spawn_local(caller(number));
    }
    let results: Result<Vec<_>, _> = callers.join_all().await.into_iter().collect();
    Ok(results?.into_iter().flatten().collect())
}

pub async fn measure(system: &System, duration: Duration) -> Result<LoadFigures, DemoError> {
    let client = Rc::new(DemoClient::default());
    // Warm: every user has been seen, and every connection is open.
    drive(&client, system.entrance, Instant::now(), data::USERS.div_ceil(CONNECTIONS)).await?;

    let (calls_before, began) = (system.inside_calls(), Instant::now());
    let latencies = drive(&client, system.entrance, began + duration, 1).await?;
    let seconds = began.elapsed().as_secs_f64();
    let (requests, calls) =
        (narrow(latencies.len() as u64), narrow(system.inside_calls() - calls_before));
    let [p50_ms, p99_ms] = percentiles(latencies);
    Ok(LoadFigures {
        requests,
        inside_calls_per_request: f64::from(calls) / f64::from(requests),
        requests_per_second: f64::from(requests) / seconds,
        p50_ms,
        p99_ms,
    })
}

pub fn narrow(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

/// The 50th and the 99th, in milliseconds.
pub fn percentiles(mut latencies: Vec<Duration>) -> [f64; 2] {
    latencies.sort_unstable();
    [50, 99].map(|of_100| latencies[(latencies.len() - 1) * of_100 / 100].as_secs_f64() * 1e3)
}

/// Each connection asks for dashboards, one after another, until `end` and `at_least` times.
async fn drive(
    client: &Rc<DemoClient>,
    api: SocketAddr,
    end: Instant,
    at_least: usize,
) -> Result<Vec<Duration>, DemoError> {
    in_parallel(CONNECTIONS, |number| {
        let client = Rc::clone(client);
        async move {
            let mut latencies = Vec::new();
            while latencies.len() < at_least || Instant::now() < end {
                let user = (number + latencies.len() * CONNECTIONS) % data::USERS;
                let (customer, user) = ((user % data::CUSTOMERS).to_string(), user.to_string());
                let began = Instant::now();
                let dashboard = request("/dashboard", &customer).header("x-user-id", &user);
                let reply = fetch(&client, api, dashboard).await?;
                latencies.push(began.elapsed());
                reply.check(&data::right_dashboard(&customer, &user))?;
            }
            Ok(latencies)
        }
    })
    .await
}
