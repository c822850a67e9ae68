//! Resets, GOAWAY and upstreams that are not there.

use bytes::Bytes;
use h2::Reason;

use super::ok;
use crate::support::{Call, Connection, DeadPort, H2Client, H2Server, RawServer, Sidecar, Ways};
use crate::support::{all, in_time, read_to_end};

#[tokio::test]
async fn a_dead_app_gives_502_or_for_grpc_unavailable() {
    let app = DeadPort::new();
    let ways = Ways::to(app.address).await;
    for way in ways.proxied() {
        let call = Call::to(way, "/").header("host", "app");
        let plain = call.clone().over_h2().await;
        let grpc = call.method("POST").header("content-type", "application/grpc").over_h2().await;
        assert_eq!((plain.status, grpc.status, &*grpc.header("grpc-status")), (502, 200, "14"));
        for answer in [plain, grpc] {
            assert_eq!(answer.header("proxy-status"), "nearside; error=connection_refused");
        }
    }
}

#[tokio::test]
async fn a_slow_app_gives_504_or_for_grpc_deadline_exceeded() {
    let app = H2Server::new().await;
    let port = format!("{{ listen: '127.0.0.1:0', app: '{app}', timeout: 20ms }}");
    let sidecar = Sidecar::start(&format!("inbound: {{ ports: [{port}] }}")).await;
    assert_eq!(sidecar.get("/").over_h2().await.status, 504);
    let grpc = sidecar.get("/").header("content-type", "application/grpc+proto").over_h2().await;
    assert_eq!(grpc.header("grpc-status"), "4");
}

#[tokio::test]
async fn an_app_that_speaks_only_http_1_gives_502() {
    let mut app = RawServer::new().await;
    let sidecar = Sidecar::in_front_of(&app, "").await;
    let refuse = async {
        let mut served = app.accept().await;
        served.head().await;
        served.send("HTTP/1.1 505 No\r\nContent-Length: 0\r\n\r\n").await;
        served
    };
    let (answer, _served) = tokio::join!(sidecar.get("/").over_h2(), refuse);
    assert_eq!(answer.status, 502);
    assert_eq!(answer.header("proxy-status"), "nearside; error=http_protocol_error");
}

#[tokio::test]
async fn an_answer_cut_short_is_never_passed_off_as_whole() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for reason in [Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::NO_ERROR] {
            let response = H2Client::connect(way).await.get("/").await;
            let (_request, mut respond) = app.accept().await;
            let mut download = respond.send_response(ok(), false).unwrap();
            download.send_data(Bytes::from("half"), false).unwrap();
            let mut body = in_time("response", response).await.unwrap().into_body();
            in_time("data", body.data()).await.unwrap().unwrap();
            download.send_reset(reason);
            assert!(read_to_end(&mut body).await.is_err(), "after {reason:?}");
        }
    }
}

#[tokio::test]
async fn an_upload_cut_short_is_never_passed_off_as_whole() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for reason in [Reason::INTERNAL_ERROR, Reason::CANCEL, Reason::NO_ERROR] {
            let (_response, mut upload) = H2Client::connect(way).await.post("/").await;
            upload.send_data(Bytes::from("half"), false).unwrap();
            let (mut request, _respond) = app.accept().await;
            in_time("data", request.body_mut().data()).await.unwrap().unwrap();
            upload.send_reset(reason);
            assert!(read_to_end(request.body_mut()).await.is_err(), "after {reason:?}");
        }
    }
}

#[tokio::test]
async fn a_caller_that_cancels_is_noticed_by_the_app() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let caller = H2Client::connect(way).await;
        let response = caller.get("/").await;
        let (_request, mut respond) = app.accept().await;
        drop(response);
        let reset = in_time("reset", std::future::poll_fn(|cx| respond.poll_reset(cx))).await;
        assert_eq!(reset.unwrap(), Reason::CANCEL);
    }
}

#[tokio::test]
async fn an_early_answer_arrives_whole_though_the_app_stops_the_upload() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let (response, mut upload) = H2Client::connect(way).await.post("/").await;
        upload.send_data(vec![0; 30_000_000].into(), true).unwrap();
        let (request, mut respond) = app.accept().await;
        let refusal = http::Response::builder().status(413).body(()).unwrap();
        respond.send_response(refusal, false).unwrap().send_data("less".into(), true).unwrap();
        drop((request, respond));
        let mut response = in_time("response", response).await.unwrap();
        assert_eq!(response.status(), 413);
        assert_eq!(read_to_end(response.body_mut()).await.unwrap(), "less");
    }
}

#[tokio::test]
async fn after_the_apps_goaway_open_streams_finish_and_new_ones_succeed() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let caller = H2Client::connect(way).await;
        let earlier = caller.get("/earlier").await;
        let (_request, mut respond_earlier) = app.accept().await;
        app.go_away();
        for _ in 0..10 {
            let (response, mut upload) = caller.post("/later").await;
            upload.send_data(Bytes::from("pay"), true).unwrap();
            let (mut request, mut respond) = app.accept().await;
            assert_eq!(read_to_end(request.body_mut()).await.unwrap(), "pay");
            respond.send_response(ok(), true).unwrap();
            assert_eq!(in_time("response", response).await.unwrap().status(), 200);
        }
        respond_earlier.send_response(ok(), true).unwrap();
        assert_eq!(in_time("response", earlier).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn an_app_that_keeps_sending_goaway_under_load_loses_no_post() {
    const CALLERS: usize = 8;
    const EACH: usize = 40;

    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let callers = all((0..CALLERS).map(|_| async move {
            let mut connection = Connection::h2(way).await;
            for _ in 0..EACH {
                let call = Call::to(way, "/").header("host", "app").method("POST").body("pay");
                assert_eq!(connection.send(call).await.unwrap().text(), "");
            }
        }));
        let serve = async {
            for number in 0..CALLERS * EACH {
                let (mut request, mut respond) = app.accept().await;
                if number % 5 == 0 {
                    app.go_away();
                }
                assert_eq!(read_to_end(request.body_mut()).await.unwrap(), "pay");
                respond.send_response(ok(), true).unwrap();
            }
        };
        tokio::join!(callers, serve);
    }
}

#[tokio::test]
async fn a_get_that_the_app_refuses_unread_is_sent_again() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let response = H2Client::connect(way).await.get("/").await;
        app.accept().await.1.send_reset(Reason::REFUSED_STREAM);
        app.accept().await.1.send_response(ok(), true).unwrap();
        assert_eq!(in_time("response", response).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_post_that_the_app_refuses_unread_is_sent_again_from_its_start() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let (response, mut upload) = H2Client::connect(way).await.post("/").await;
        upload.send_data(Bytes::from("first "), false).unwrap();
        let (mut refused, mut respond) = app.accept().await;
        in_time("data", refused.body_mut().data()).await.unwrap().unwrap();
        respond.send_reset(Reason::REFUSED_STREAM);

        let (mut request, mut respond) = app.accept().await;
        upload.send_data(Bytes::from("second"), true).unwrap();
        assert_eq!(read_to_end(request.body_mut()).await.unwrap(), "first second");
        respond.send_response(ok(), true).unwrap();
        assert_eq!(in_time("response", response).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn a_refused_post_of_which_too_much_has_gone_by_gives_502() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let (response, mut upload) = H2Client::connect(way).await.post("/").await;
        upload.send_data(vec![b'x'; 100_000].into(), true).unwrap();
        let (mut request, mut respond) = app.accept().await;
        read_to_end(request.body_mut()).await.unwrap();
        respond.send_reset(Reason::REFUSED_STREAM);
        assert_eq!(in_time("response", response).await.unwrap().status(), 502);
    }
}

#[tokio::test]
async fn a_post_that_the_app_has_read_is_never_sent_again() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for reset in [Some(Reason::INTERNAL_ERROR), Some(Reason::NO_ERROR), None] {
            let caller = H2Client::connect(way).await;
            let (response, mut upload) = caller.post("/").await;
            upload.send_data(Bytes::from("pay"), true).unwrap();
            let (mut request, mut respond) = app.accept().await;
            read_to_end(request.body_mut()).await.unwrap();
            match reset {
                Some(reason) => respond.send_reset(reason),
                None => app.quit(),
            }
            assert_eq!(in_time("response", response).await.unwrap().status(), 502);

            let response = caller.get("/next").await;
            let (next, mut respond) = app.accept().await;
            assert_eq!(next.uri().path(), "/next");
            respond.send_response(ok(), true).unwrap();
            in_time("response", response).await.unwrap();
        }
    }
}

/// curl, among others, takes a reset with `NO_ERROR` for the end of a whole answer.
#[tokio::test]
async fn a_cut_answer_is_never_reset_with_no_error() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        for is_goaway in [false, true] {
            let response = H2Client::connect(way).await.get("/").await;
            let (_request, mut respond) = app.accept().await;
            let mut download = respond.send_response(ok(), false).unwrap();
            download.send_data(Bytes::from("Hel"), false).unwrap();
            let mut body = in_time("response", response).await.unwrap().into_body();
            in_time("data", body.data()).await.unwrap().unwrap();

            if is_goaway {
                app.quit();
            } else {
                download.send_reset(Reason::NO_ERROR);
            }

            let reason = read_to_end(&mut body).await.unwrap_err().reason();
            assert_eq!(reason, Some(Reason::INTERNAL_ERROR));
        }
    }
}

#[tokio::test]
async fn a_cut_upload_is_never_reset_with_no_error() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let (_response, mut upload) = H2Client::connect(way).await.post("/").await;
        upload.send_data(Bytes::from("Hel"), false).unwrap();
        let (mut request, _respond) = app.accept().await;
        in_time("data", request.body_mut().data()).await.unwrap().unwrap();

        upload.send_reset(Reason::NO_ERROR);

        let reason = read_to_end(request.body_mut()).await.unwrap_err().reason();
        assert_ne!(reason, Some(Reason::NO_ERROR));
    }
}

#[tokio::test]
async fn after_a_goaway_with_an_error_a_post_is_sent_again_only_if_it_was_not_processed() {
    use tokio::io::AsyncReadExt;
    const SETTINGS: &[u8] = b"\0\0\0\x04\0\0\0\0\0";
    for (last_stream, status) in [(0, 200), (1, 502)] {
        let mut app = crate::support::RawServer::new().await;
        let sidecar = Sidecar::in_front_of(&app, "").await;
        let answer = tokio::spawn(sidecar.get("/").method("POST").body("pay").over_h2());
        let calm_down =
            [b"\0\0\x08\x07\0\0\0\0\0".as_slice(), &[0, 0, 0, last_stream, 0, 0, 0, 11]].concat();
        let ok = b"\0\0\x01\x01\x05\0\0\0\x01\x88".to_vec();
        let serve = async {
            for reply in [calm_down, ok] {
                let (mut connection, mut seen) = (app.accept().await, Vec::new());
                connection.send(SETTINGS).await;
                while !seen.windows(3).any(|own| own == b"pay") {
                    seen.push(connection.socket().read_u8().await.unwrap());
                }
                connection.send(reply).await;
                connection.half_close().await;
                app.keep(connection);
            }
            std::future::pending::<()>().await;
        };
        tokio::select! {
            answer = answer => assert_eq!(answer.unwrap().status, status),
            () = serve => {}
        }
    }
}
