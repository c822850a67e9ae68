//! Streams that share a connection do not wait for one another.

use bytes::Bytes;

use super::ok;
use crate::support::{H2Client, H2Server, Ways, in_time, read_to_end};

/// More than the windows and buffers of one hop hold for a stream.
static FLOOD: [u8; 1 << 20] = [0; 1 << 20];

async fn assert_served(caller: &H2Client, app: &mut H2Server) {
    let (response, mut upload) = caller.post("/other").await;
    upload.send_data(Bytes::from_static(&FLOOD), true).unwrap();
    let (mut request, mut respond) = app.accept().await;
    assert_eq!(read_to_end(request.body_mut()).await.unwrap().len(), FLOOD.len());
    let mut download = respond.send_response(ok(), false).unwrap();
    download.send_data(Bytes::from_static(&FLOOD), true).unwrap();
    let mut response = in_time("response", response).await.unwrap();
    assert_eq!(read_to_end(response.body_mut()).await.unwrap().len(), FLOOD.len());
}

/// A sidecar knows that an upload is stalled only once it holds more than the app's window. A
/// request that comes sooner shares that connection, and its fate.
async fn await_stall(caller: &H2Client, app: &mut H2Server, upload: &mut h2::RecvStream) {
    let mut window = 65_535;
    while window > 0 {
        window -= in_time("data", upload.data()).await.unwrap().unwrap().len();
    }
    // One round trip brings the sidecars' credit to the caller, and the next its data to them.
    for _ in 0..2 {
        let response = caller.get("/barrier").await;
        app.accept().await.1.send_response(ok(), true).unwrap();
        in_time("response", response).await.unwrap();
    }
}

#[tokio::test]
async fn a_hundred_stalled_downloads_do_not_block_another_request() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let caller = H2Client::connect(way).await;
        let mut stalled = Vec::new();
        for _ in 0..100 {
            let response = caller.get("/stalled").await;
            let mut download = app.accept().await.1.send_response(ok(), false).unwrap();
            download.send_data(Bytes::from_static(&FLOOD), false).unwrap();
            stalled.push((in_time("response", response).await.unwrap(), download));
        }
        assert_served(&caller, &mut app).await;
    }
}

#[tokio::test]
async fn a_hundred_stalled_uploads_do_not_block_another_request() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    for way in ways.proxied() {
        let caller = H2Client::connect(way).await;
        let mut stalled = Vec::new();
        for _ in 0..100 {
            let (response, mut upload) = caller.post("/stalled").await;
            upload.send_data(Bytes::from_static(&FLOOD), false).unwrap();
            let (mut request, respond) = app.accept().await;
            await_stall(&caller, &mut app, request.body_mut()).await;
            stalled.push((response, upload, request, respond));
        }
        assert_served(&caller, &mut app).await;
    }
}

#[tokio::test]
async fn small_messages_pass_one_by_one_and_none_is_lost_after_a_pause_in_reading() {
    let mut app = H2Server::new().await;
    let ways = Ways::to(&app).await;
    let messages = |range: std::ops::Range<u32>| range.map(|number| format!("{number},"));
    for way in ways.proxied() {
        let (response, mut up) = H2Client::connect(way).await.post("/").await;
        let (request, mut respond) = app.accept().await;
        let mut down = respond.send_response(http::Response::new(()), false).unwrap();
        let (mut heard, mut answered) = (request.into_body(), response.await.unwrap().into_body());
        for (from, to) in [(&mut up, &mut heard), (&mut down, &mut answered)] {
            for message in messages(0..50) {
                from.send_data(message.clone().into(), false).unwrap();
                assert_eq!(in_time("message", to.data()).await.unwrap().unwrap(), message);
                to.flow_control().release_capacity(message.len()).unwrap();
            }
            // More than all windows on the way.
            for message in messages(0..20_000) {
                from.send_data(message.repeat(8).into(), false).unwrap();
            }
            from.send_trailers(http::HeaderMap::new()).unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
            let expected: String = messages(0..20_000).map(|one| one.repeat(8)).collect();
            assert!(read_to_end(to).await.unwrap() == expected);
        }
    }
}
