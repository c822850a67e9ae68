//! Both ends of the streams that the sidecar shapes: SSE and WebSocket.

use std::net::SocketAddr;
use std::sync::Arc;

use futures_util::{SinkExt, StreamExt};
use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::Role;
use tokio_tungstenite::tungstenite::{ClientRequestBuilder, Message};
use tokio_tungstenite::{WebSocketStream, client_async};

use super::apps::App;
use super::server::Reply;
use super::wire::{Pool, Question, STREAM_LENGTH, describe};
use crate::support::Call;

pub fn send_events(items: Vec<Value>) -> Reply {
    let events: Vec<_> = items.into_iter().map(|item| format!("data: {item}\n\n")).collect();
    Reply::of(200, "text/event-stream", events.concat())
}

/// The events that a browser would dispatch: it drops one that has no blank line after it.
pub async fn read_events(pool: &Pool, call: Call, is_h2: bool) -> Result<Vec<Value>, String> {
    let (head, body, _) = pool.send(call, is_h2).await?;
    let text = String::from_utf8_lossy(&body);
    if head.status != 200 {
        return Err(format!("{head:?} {text}"));
    }
    let events = text.split_inclusive("\n\n").filter(|event| event.ends_with("\n\n"));
    let data = events.filter_map(|event| event.strip_prefix("data: "));
    Ok(data.map(|own| serde_json::from_str(own).unwrap_or_default()).collect())
}

/// The client's one message counts as a write, and is answered with a stream.
pub fn accept_socket(app: &Arc<App>, request: Request<Incoming>, question: Question) -> Reply {
    let accept = derive_accept_key(request.headers()["sec-websocket-key"].as_bytes());
    let app = Arc::clone(app);
    tokio::spawn(async move {
        let socket = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
        let mut socket = WebSocketStream::from_raw_socket(socket, Role::Server, None).await;
        while socket.next().await?.ok()?.is_text() {
            app.ledger.note_write(app.name, question.request);
            for item in app.items(question) {
                socket.send(Message::text(item.to_string())).await.ok()?;
            }
        }
        Some(())
    });
    let upgrade =
        [("connection", "upgrade"), ("upgrade", "websocket"), ("sec-websocket-accept", &accept)];
    let headers = upgrade.map(|(name, value)| (name, value.to_owned())).into();
    Reply { headers, ..Reply::of(101, "", "") }
}

pub async fn read_socket(to: SocketAddr, token: &str, request: u64) -> Result<Vec<Value>, String> {
    let handshake = ClientRequestBuilder::new(format!("ws://{to}/socket").parse().unwrap())
        .with_header("authorization", format!("Bearer {token}"))
        .with_header("x-request-id", request.to_string());
    let socket = TcpStream::connect(to).await.map_err(describe)?;
    let (mut socket, _) = client_async(handshake, socket).await.map_err(describe)?;
    socket.send(Message::text("go")).await.map_err(describe)?;
    let mut items = Vec::new();
    while items.len() < STREAM_LENGTH {
        match socket.next().await {
            Some(Ok(Message::Text(text))) => items.push(text.parse().unwrap_or_default()),
            other => return Err(describe(other)),
        }
    }
    // Half of the clients say goodbye.
    if request.is_multiple_of(2) {
        let _ = socket.close(None).await;
    }
    Ok(items)
}
