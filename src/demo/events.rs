//! A scene: a bulk edit pushes a flood of events to one user's tabs.

use std::cell::Cell;
use std::time::Duration;

use futures_util::future::try_join_all;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, sleep};

use super::DemoError;
use super::child::Sidecar;
use super::system::System;
use crate::config::Listen;

pub const TABS: usize = 3;
pub const RATE: &str = "50/s";
/// A debug build would take a minute over a million.
const EVENTS: usize = if cfg!(debug_assertions) { 30_000 } else { 1_000_000 };
const ROUNDS: usize = 1000;
const UPDATE: &str = "event: deal.updated\ndata: {\"id\":1,\"stage\":\"won\"}\n\n";

#[derive(Debug, Serialize)]
pub struct EventsScene {
    pub pushed: usize,
    pub delivered: usize,
    pub seconds: f64,
    pub critical_ms: f64,
}

pub async fn flood(system: &System) -> Result<EventsScene, DemoError> {
    let app = TcpListener::bind(Listen::loopback(0).0).await?;
    let route = format!(
        "routes: [{{ match: /**, events: {{ rate: {RATE}, critical: [halfway, done] }} }}]"
    );
    let sidecar = Sidecar::start(system.directory.path(), "events", app.local_addr()?, &route, "")?;
    let (mut tabs, mut streams) = (Vec::new(), Vec::new());
    for _ in 0..TABS {
        let mut tab = TcpStream::connect(sidecar.inbound).await?;
        tab.write_all(b"GET / HTTP/1.1\r\nHost: app\r\nX-User-Id: 7\r\n\r\n").await?;
        let mut stream = BufReader::new(app.accept().await?.0);
        stream.fill_buf().await?;
        stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n").await?;
        tabs.push(tab);
        streams.push(stream);
    }

    let (began, halfway) = (Instant::now(), Cell::new(Instant::now()));
    let pushing = async {
        let updates = UPDATE.repeat(EVENTS / ROUNDS);
        for round in 0..ROUNDS {
            let stream = &mut streams[round % TABS];
            stream.write_all(updates.as_bytes()).await?;
            if round == ROUNDS / 2 {
                halfway.set(Instant::now());
                stream.write_all(b"event: halfway\ndata: {}\n\n").await?;
            }
            sleep(Duration::from_millis(1)).await;
        }
        for stream in &mut streams {
            stream.write_all(b"event: done\ndata: {}\n\n").await?;
        }
        Ok(())
    };
    let watching = try_join_all(tabs.into_iter().map(|tab| watch(tab, &halfway)));
    let ((), seen) = tokio::try_join!(pushing, watching)?;
    Ok(EventsScene {
        pushed: EVENTS,
        delivered: seen.iter().map(|(updates, _)| updates).sum(),
        seconds: began.elapsed().as_secs_f64(),
        critical_ms: seen.iter().map(|(_, took)| took.as_secs_f64() * 1e3).sum(),
    })
}

/// The updates that one tab got, and how long the critical event took if it came there.
async fn watch(tab: TcpStream, halfway: &Cell<Instant>) -> Result<(usize, Duration), DemoError> {
    let (mut lines, mut updates, mut took) = (BufReader::new(tab).lines(), 0, Duration::ZERO);
    while let Some(line) = lines.next_line().await? {
        match line.strip_prefix("event: ") {
            Some("done") => return Ok((updates, took)),
            Some("halfway") => took = halfway.get().elapsed(),
            Some(_) => updates += 1,
            None => {}
        }
    }
    Err(DemoError::Failed("an event stream ended early".to_owned()))
}
