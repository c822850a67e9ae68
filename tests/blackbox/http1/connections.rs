//! How connections are kept, shared and ended.

use std::time::Duration;

use super::{CHUNKED_OK, CHUNKED_POST, GET, OK, POST};
use crate::support::{Call, Origin, Raw, RawServer, Ways, reply};

#[tokio::test]
async fn a_connection_that_has_given_up_its_buffers_serves_on_and_is_drained() {
    let app = crate::support::Origin::counting(&[]).await;
    let mut sidecar = crate::support::Sidecar::in_front_of(&app, "").await;
    let mut connection = crate::support::Connection::h1(sidecar.inbound()).await;

    for number in ["1", "2"] {
        assert_eq!(connection.send(sidecar.get("/")).await.unwrap().text(), number);
        // Nothing outside shows when that happens, so this is simply longer than it takes.
        tokio::time::sleep(std::time::Duration::from_millis(2500)).await;
    }
    assert_eq!(sidecar.metric("nearside_connections_accepted_total", &[]).await, 1);
    sidecar.signal(rustix::process::Signal::TERM);
    assert!(sidecar.exit().await.success() && sidecar.logged("drain timed out").is_empty());
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order() {
    let app = Origin::new(|seen| async move { reply(200, &[], seen.target) }).await;
    let ways = Ways::to(&app).await;
    let requests = [GET, POST, GET].into_iter().zip(1..);
    let requests: String =
        requests.map(|(one, n)| one.replacen('/', &format!("/{n}"), 1)).collect();
    for way in ways.proxied() {
        let mut caller = Raw::open(way, &requests).await;
        caller.half_close().await;
        for target in ["/1", "/2", "/3"] {
            assert_eq!(caller.message().await.body, target);
        }
        assert_eq!(caller.rest().await.unwrap(), "");
    }
}

#[tokio::test]
async fn an_http_1_0_caller_gets_no_chunks_and_no_103_and_then_a_close() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, "GET / HTTP/1.0\r\nHost: app\r\n\r\n").await;
        let response = format!("HTTP/1.1 103 Early Hints\r\n\r\n{CHUNKED_OK}2\r\nok\r\n0\r\n\r\n");
        assert_eq!(app.answer(&response).await.first_line(), "GET / HTTP/1.0");
        let head = caller.head().await;
        assert_eq!((head.status(), head.header("transfer-encoding")), (200, ""));
        assert_eq!(caller.rest().await.unwrap(), "ok");
    }
}

#[tokio::test]
async fn an_http_1_0_caller_needs_no_host_and_may_ask_for_keep_alive() {
    let app = Origin::counting(&[]).await;
    let ways = Ways::to(&app).await;
    for way in ways.own_ports() {
        let mut caller = Raw::connect(way).await;
        for _ in 0..2 {
            caller.send("GET / HTTP/1.0\r\nConnection: keep-alive\r\n\r\n").await;
            let answer = caller.message().await;
            assert_eq!((answer.status(), answer.header("connection")), (200, "keep-alive"));
        }
    }
}

#[tokio::test]
async fn an_answer_that_the_app_ends_by_closing_arrives_whole_on_a_connection_that_stays() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::connect(way).await;
        for head in [
            "HTTP/1.0 200 OK\r\n",
            "HTTP/1.1 200 OK\r\nConnection: close\r\n",
            "HTTP/1.1 200 OK\r\nTransfer-Encoding: identity\r\n",
        ] {
            caller.send(GET).await;
            let mut served = app.accept().await;
            served.head().await;
            served.send(format!("{head}\r\nall of it")).await;
            drop(served);
            let answer = caller.message().await;
            assert_eq!(
                (answer.header("transfer-encoding"), &*answer.body),
                ("chunked", "all of it")
            );
        }
    }
}

#[tokio::test]
async fn an_app_that_answered_in_http_1_0_still_gets_the_next_chunked_upload() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        app.answer("HTTP/1.0 200 OK\r\nConnection: keep-alive\r\nContent-Length: 0\r\n\r\n").await;
        caller.message().await;
        caller.send(format!("{CHUNKED_POST}3\r\npay\r\n0\r\n\r\n")).await;
        assert_eq!(app.answer(OK).await.body, "pay");
    }
}

#[tokio::test]
async fn a_caller_that_half_closes_after_its_request_gets_the_whole_answer() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let body = "x".repeat(2 << 20);
    let response = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len());
    for way in ways.proxied() {
        let mut caller = Raw::open(way, POST).await;
        caller.half_close().await;
        let (seen, answer) = tokio::join!(app.answer(&response), caller.message());
        assert_eq!((&*seen.body, answer.body.len()), ("pay", body.len()));
    }
}

#[tokio::test]
async fn a_caller_that_gives_up_on_a_long_poll_is_noticed_by_the_app() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let (mut callers, mut polls) = (Vec::new(), Vec::new());
    for way in ways.proxied() {
        callers.push(Raw::open(way, GET).await);
        let mut served = app.accept().await;
        served.head().await;
        polls.push(served);
    }
    // Within a second of the request, a close is taken for a half-close.
    tokio::time::sleep(Duration::from_millis(1100)).await;
    drop(callers);
    for mut served in polls {
        assert_eq!(served.rest().await.unwrap_or_default(), "");
    }
}

#[tokio::test]
async fn a_caller_that_resets_is_noticed_by_the_app_before_and_during_a_quiet_stream() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for has_begun in [false, true] {
            let mut caller = Raw::open(way, GET).await;
            let mut served = app.accept().await;
            served.head().await;
            if has_begun {
                served.send(CHUNKED_OK).await;
                caller.head().await;
            }
            caller.reset();
            assert_eq!(served.rest().await.unwrap_or_default(), "");
        }
    }
}

#[tokio::test]
async fn a_get_that_meets_the_close_of_an_idle_connection_is_sent_again() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        let mut served = app.accept().await;
        served.head().await;
        served.send(OK).await;
        caller.message().await;

        caller.send(GET).await;
        assert_eq!(served.take(1).await, "G");
        served.reset();
        let mut served = app.accept().await;
        served.head().await;
        served.send(OK).await;
        assert_eq!(caller.message().await.status(), 200);
    }
}

#[tokio::test]
async fn a_post_is_not_risked_on_a_connection_that_the_app_may_be_closing_as_idle() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let mut pairs = Vec::new();
    for way in [ways.near.inbound(), ways.near.outbound()] {
        let mut caller = Raw::open(way, POST).await;
        let mut served = app.accept().await;
        served.message().await;
        served.send(OK).await;
        caller.message().await;
        pairs.push((caller, served));
    }
    // The shortest idle timeout that servers have.
    tokio::time::sleep(Duration::from_secs(1)).await;
    for (mut caller, mut idle) in pairs {
        caller.send(POST).await;
        assert_eq!(idle.rest().await.unwrap(), "");
        assert_eq!(app.answer(OK).await.body, "pay");
        assert_eq!(caller.message().await.status(), 200);
    }
}

#[tokio::test]
async fn a_post_that_the_app_has_read_is_never_sent_again() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for body in ["pay", ""] {
            let call = Call::to(way, "/").header("host", "app");
            tokio::join!(call.clone().status(), app.answer(OK));

            let read_and_close = async { app.accept().await.message().await };
            let (status, seen) =
                tokio::join!(call.clone().method("POST").body(body).status(), read_and_close);
            assert_eq!((status, &*seen.body), (502, body));

            let (_, next) = tokio::join!(call.status(), app.answer(OK));
            assert_eq!(next.first_line(), "GET / HTTP/1.1");
        }
    }
}

#[tokio::test]
async fn what_an_app_sends_past_the_end_of_its_answer_reaches_no_other_caller() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for response in [OK.to_owned() + &OK.replace("ok", "no"), OK.to_owned()] {
            let call = Call::to(way, "/").header("host", "app");
            assert_eq!(tokio::join!(call.text(), app.answer(&response)).0, "ok");
        }
    }
}

#[tokio::test]
async fn a_connection_whose_answer_arrived_whole_is_closed_without_a_reset() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    let chunked = |ending| format!("{CHUNKED_OK}2\r\nok\r\n0\r\n{ending}\r\n");
    for way in ways.proxied() {
        for response in [OK.to_owned(), chunked(""), chunked("X-Sum: 1\r\n")] {
            let mut caller = Raw::open(way, GET).await;
            let mut served = app.accept().await;
            served.head().await;
            served.send(response.replacen("\r\n", "\r\nConnection: close\r\n", 1)).await;
            assert_eq!(caller.message().await.body, "ok");
            assert_eq!(served.rest().await.unwrap(), "");
        }
    }
}

#[tokio::test]
async fn a_post_that_only_reads_takes_an_old_connection_and_is_sent_again_if_that_closes() {
    let mut app = RawServer::new().await;
    let config = crate::support::Sidecar::calling_config(&app, "read_only: true");
    let sidecar = crate::support::Sidecar::start(&config).await;
    let post = POST.replace("app", "users");
    let mut caller = Raw::open(sidecar.outbound(), &post).await;
    let mut served = app.accept().await;
    served.message().await;
    served.send(OK).await;
    caller.message().await;

    tokio::time::sleep(Duration::from_millis(900)).await;
    caller.send(&post).await;
    assert_eq!(served.message().await.body, "pay");
    drop(served);
    assert_eq!(app.answer(OK).await.body, "pay");
    assert_eq!(caller.message().await.status(), 200);
}

#[tokio::test]
async fn an_idle_connection_on_which_the_app_speaks_is_closed_at_once() {
    let mut app = RawServer::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let mut caller = Raw::open(way, GET).await;
        let mut served = app.accept().await;
        served.head().await;
        served.send(OK).await;
        caller.message().await;
        served.send("HTTP/1.1 408 Request Timeout\r\nContent-Length: 0\r\n\r\n").await;
        assert_eq!(served.rest().await.unwrap_or_default(), "");
        caller.send(GET).await;
        app.answer(OK).await;
        assert_eq!(caller.message().await.status(), 200);
    }
}
