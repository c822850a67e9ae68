//! What takes minutes, with the sidecar's clock moved on by libfaketime.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use tokio::io::AsyncWriteExt;

use crate::support::{Call, H2Client, H2Server, Program, Raw, RawServer, Sidecar, Ways};
use crate::support::{eventually, in_time, read_to_end};

const GET: &str = "GET / HTTP/1.1\r\nHost: app\r\n\r\n";

/// Sidecars whose clocks run at the real rate except in `pass`, so that no timeout trips early.
struct Timed {
    ways: Ways,
}

impl Timed {
    async fn to(app: impl std::fmt::Display) -> Self {
        // `faketime` itself would stay as the parent, and leave the sidecar behind when killed.
        let library = Program::output("faketime -m -f +0 printenv LD_PRELOAD").await;
        let ways = Ways::prepared(app, |command, directory| {
            std::fs::write(directory.join("clock"), "+0").unwrap();
            command.env("LD_PRELOAD", library.trim()).env("FAKETIME_NO_CACHE", "1");
            command.env("FAKETIME_TIMESTAMP_FILE", directory.join("clock"));
        });
        Self { ways: ways.await }
    }

    /// Moves the clocks on, a step at a time so that each timer gets its turn.
    async fn pass(&self, total: Duration) {
        for step in 1..=20 {
            let ahead = total * step / 20;
            for sidecar in [&self.ways.near, &self.ways.far] {
                std::fs::write(sidecar.path("next"), format!("+{}", ahead.as_secs())).unwrap();
                std::fs::rename(sidecar.path("next"), sidecar.path("clock")).unwrap();
                let then = SystemTime::now() + Duration::from_secs(ahead.as_secs());
                eventually("later date", async || date_at(sidecar).await >= then).await;
            }
        }
    }
}

/// Asking also wakes the worker, which then looks at its timers.
async fn date_at(sidecar: &Sidecar) -> SystemTime {
    let refusal = Call::to(sidecar.outbound(), "/").header("host", "unlisted").await;
    // A date is rounded down, and hyper keeps one for a second.
    httpdate::parse_http_date(&refusal.header("date")).unwrap() + Duration::from_secs(2)
}

const QUIET: Duration = Duration::from_mins(11);

#[tokio::test]
#[ignore = "needs faketime"]
async fn an_event_stream_and_a_long_poll_survive_ten_quiet_minutes() {
    let mut app = RawServer::new().await;
    let timed = Timed::to(&app).await;
    let head = "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\
                Transfer-Encoding: chunked\r\n\r\n";
    let mut waiting = Vec::new();
    for way in timed.ways.proxied() {
        for has_begun in [true, false] {
            let mut caller = Raw::open(way, GET).await;
            let mut served = app.accept().await;
            served.head().await;
            if has_begun {
                served.send(head).await;
                caller.head().await;
            }
            waiting.push((caller, served, has_begun));
        }
    }
    timed.pass(QUIET).await;
    for (mut caller, mut served, has_begun) in waiting {
        if !has_begun {
            served.send(head).await;
            assert_eq!(caller.head().await.status(), 200);
        }
        served.send("9\r\ndata: 1\n\n\r\n").await;
        assert_eq!(caller.chunk().await.unwrap(), "data: 1\n\n");
    }
}

#[tokio::test]
#[ignore = "needs faketime"]
async fn an_http_2_stream_survives_ten_quiet_minutes_and_two_quiet_hours() {
    for quiet in [QUIET, Duration::from_hours(2)] {
        let mut app = H2Server::new().await;
        let timed = Timed::to(&app).await;
        let mut waiting = Vec::new();
        for way in timed.ways.proxied() {
            let (response, upload) = H2Client::connect(way).await.post("/watch").await;
            let (request, mut respond) = app.accept().await;
            let download = respond.send_response(http::Response::new(()), false).unwrap();
            waiting.push((upload, request.into_body()));
            waiting.push((download, in_time("response", response).await.unwrap().into_body()));
        }
        timed.pass(quiet).await;
        for (from, to) in &mut waiting {
            from.send_data(Bytes::from("still here"), true).unwrap();
            assert_eq!(read_to_end(to).await.unwrap(), "still here");
        }
    }
}

#[tokio::test]
#[ignore = "needs faketime"]
async fn an_upload_that_was_answered_early_waits_whole_for_an_app_that_reads_it_late() {
    let mut app = RawServer::new().await;
    let timed = Timed::to(&app).await;
    let port = timed.ways.near.inbound();
    // Which size ends inside the sidecar's own buffer depends on those of the sockets.
    let mut uploads = Vec::new();
    for chunks in (32..80).map(|step| step * 64) {
        let head = "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n";
        let mut caller = Raw::open(port, head).await;
        let mut served = app.accept().await;
        served.head().await;
        served.send("HTTP/1.1 202 Accepted\r\nContent-Length: 0\r\n\r\n").await;
        assert_eq!(caller.message().await.status(), 202);
        uploads.push((served, chunks, caller));
    }
    let uploads = uploads.into_iter().map(|(served, chunks, mut caller)| {
        let body = format!("400\r\n{}\r\n", "a".repeat(1024)).repeat(chunks) + "0\r\n\r\n";
        // No deadline here: a sender waits until all those before it were read.
        let sending =
            async move { caller.socket().write_all(body.as_bytes()).await.map(|()| caller) };
        (served, chunks, tokio::spawn(sending))
    });
    let uploads: Vec<_> = uploads.collect();
    timed.pass(Duration::from_secs(20)).await;
    for (mut served, chunks, _sending) in uploads {
        let mut received = 0;
        while let Some(chunk) = served.chunk().await {
            received += chunk.len();
        }
        assert_eq!(received, chunks * 1024);
    }
}

#[tokio::test]
#[ignore = "needs faketime"]
async fn headers_that_take_30_seconds_get_408_while_an_idle_connection_stays() {
    let mut app = RawServer::new().await;
    let timed = Timed::to(&app).await;
    let port = timed.ways.near.inbound();
    let mut slow = Raw::open(port, "GET / HTTP/1.1\r\nHost: a").await;
    let mut idle = Raw::connect(port).await;
    timed.pass(Duration::from_secs(40)).await;
    assert_eq!(slow.message().await.status(), 408);
    assert_eq!(slow.rest().await.unwrap(), "");

    idle.send(GET).await;
    app.answer("HTTP/1.1 204 No Content\r\n\r\n").await;
    assert_eq!(idle.message().await.status(), 204);
}
