//! A failure means through the sidecar what it means directly, and the sidecar names its cause.

use std::time::Duration;

use h2::Reason;
use rustix::process::Signal;

use super::{GRPC, MESSAGE, head, rpc, start, status_at_end};
use crate::support::{Call, H2Client, H2Server, Origin, Raw, RawServer, Sidecar, Ways};
use crate::support::{in_time, reply};

#[tokio::test]
async fn a_server_that_dies_in_the_middle_of_a_stream_is_unavailable() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    let dying_sidecar = [(ways.far.outbound(), true)];
    for (way, is_the_sidecar) in ways.proxied().map(|way| (way, false)).chain(dying_sidecar) {
        let response = start(&H2Client::connect(way).await).await;
        let (_request, mut respond) = app.accept().await;
        let mut download = respond.send_response(head(), false).unwrap();
        download.send_data(MESSAGE, false).unwrap();
        let mut body = in_time("response", response).await.unwrap().into_body();
        in_time("message", body.data()).await.unwrap().unwrap();

        if is_the_sidecar {
            ways.near.signal(Signal::KILL);
        } else {
            app.quit();
        }

        assert_eq!(status_at_end(body).await.unwrap(), "14");
    }
}

#[tokio::test]
async fn a_reset_keeps_its_meaning_before_the_head_and_after_it() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let client = H2Client::connect(way).await;
        for (reason, status) in [
            (Reason::CANCEL, "1"),
            (Reason::ENHANCE_YOUR_CALM, "8"),
            (Reason::INADEQUATE_SECURITY, "7"),
            (Reason::INTERNAL_ERROR, "13"),
        ] {
            let response = start(&client).await;
            app.accept().await.1.send_reset(reason);
            let early = in_time("response", response).await.unwrap();
            assert_eq!(early.headers()["grpc-status"], status);
            assert!(early.headers()["grpc-message"].to_str().unwrap().contains("reset the stream"));

            let response = start(&client).await;
            let (_request, mut respond) = app.accept().await;
            let mut download = respond.send_response(head(), false).unwrap();
            let body = in_time("response", response).await.unwrap().into_body();
            download.send_reset(reason);
            assert_eq!(status_at_end(body).await.unwrap_err().reason(), Some(reason));
        }
    }
}

#[tokio::test]
async fn a_server_that_cannot_be_connected_to_in_time_is_unavailable() {
    // It never answers the TLS handshake.
    let users = RawServer::new().await;
    let config =
        Sidecar::calling_config(&users, "").replace("    routes", "    tls: {}\n    routes");
    let sidecar = Sidecar::start(&config).await;

    let answer = rpc(sidecar.call("/Shop/Get")).over_h2().await;

    assert_eq!(answer.header("proxy-status"), "nearside; error=connection_timeout");
    assert_eq!(answer.header("grpc-status"), "14");
}

#[tokio::test]
async fn a_retry_states_the_time_that_is_left() {
    let users = Origin::new(|seen| async move {
        tokio::time::sleep(Duration::from_millis(200)).await;
        reply(200, &[GRPC, ("grpc-status", if seen.number == 1 { "14" } else { "0" })], "")
    })
    .await;
    let config = Sidecar::calling_config(&users, "read_only: true");
    let sidecar = Sidecar::start(&config.replace("    routes", "    retry: {}\n    routes")).await;

    let answer = rpc(sidecar.call("/Shop/Get")).header("grpc-timeout", "60S").over_h2().await;

    let stated: Vec<_> =
        users.seen().iter().map(|seen| seen.header("grpc-timeout").to_owned()).collect();
    assert_eq!((&*answer.header("grpc-status"), &*stated[0]), ("0", "60S"));
    let left: u32 = stated[1].strip_suffix('m').unwrap().parse().unwrap();
    assert!((30_000..=59_800).contains(&left), "{left}");
}

#[tokio::test]
async fn an_authority_that_is_no_host_is_logged_with_its_remedy() {
    let app = Origin::counting(&[]).await;
    for authority in ["10.0.0.1:80,10.0.0.2:80", "shop/orders"] {
        let sidecar = Sidecar::in_front_of(&app, "").await;
        let length = u8::try_from(authority.len()).unwrap();
        // POST, http and `/` from HPACK's static table, and then the authority as a literal.
        let fields = [&[0x83, 0x86, 0x84, 0x01, length], authority.as_bytes()].concat();
        let settings = [0, 0, 0, 4, 0, 0, 0, 0, 0];
        let headers = [0, 0, length + 5, 1, 5, 0, 0, 0, 1];
        let frames =
            [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", &settings[..], &headers, &fields].concat();

        let _caller = Raw::open(sidecar.inbound(), frames).await;

        let line = sidecar.await_log("reset a malformed HTTP/2 request").await;
        assert_eq!(line["cause"], "malformed authority");
        assert!(line["help"].as_str().unwrap().contains("grpc.default_authority"));
        assert!(!line.to_string().contains(authority));
    }
}

#[tokio::test]
async fn a_bad_header_is_not_taken_for_another_version_of_http() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    for (response, cause) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: five\r\n\r\n", "invalid content-length"),
        ("HTTP/1.1 2000 OK\r\n\r\n", "invalid HTTP status"),
        ("SSH-2.0-OpenSSH\r\n", "version of HTTP"),
    ] {
        let (answer, _) =
            tokio::join!(Call::to(sidecar.inbound(), "/").into_future(), app.answer(response));

        assert!(answer.json()["detail"].as_str().unwrap().contains(cause), "{}", answer.text());
    }
}
