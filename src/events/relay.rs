//! A shaped WebSocket. What the client sends passes untouched.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Buf;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::task::yield_now;
use tokio::time::Instant;

use super::flow::Flow;
use super::notice::NoticeFormat;
use super::policy::CloseReason;
use super::{frames, socketio};
use crate::http::server::LongLived;
use crate::net::tunnel::Pump;
use crate::net::{LazyTimer, Stream};

/// After this much of a flood, the worker's other connections get their turn.
pub const READ_AT_ONCE: usize = 16 << 10;
/// How long the app may take to hang up after a close.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

struct Relay {
    flow: Flow,
    client: Stream,
    app: Stream,
    upward: Pump,
    frames: frames::FrameReader,
    packets: socketio::PacketReader,
    app_end: Option<io::Result<()>>,
    give_up_at: Option<Instant>,
    timer: LazyTimer,
}

enum Pause {
    ForOthers,
    Finished,
}

pub async fn run(flow: Flow, client: Stream, app: Stream) {
    let mut departure = pin!(flow.departure());
    let mut relay = Relay::new(flow, client, app);
    let ended = loop {
        let step = poll_fn(|cx| {
            if !relay.flow.is_closed() && departure.as_mut().poll(cx).is_ready() {
                relay.flow.close_for(CloseReason::Drain, Instant::now());
            }
            relay.poll(cx)
        });
        match step.await {
            Ok(Pause::ForOthers) => yield_now().await,
            Ok(Pause::Finished) => break relay.app_end.take().unwrap_or(Ok(())),
            Err(error) => break Err(error),
        }
    };
    if ended.is_ok() {
        let Relay { mut client, mut app, .. } = { relay };
        client.reset_on_drop(false);
        app.reset_on_drop(false);
        drop(app);
        Box::pin(client.close_gently()).await;
    }
}

impl Relay {
    fn new(flow: Flow, mut client: Stream, mut app: Stream) -> Self {
        client.keep_little_unsent();
        client.reset_on_drop(true);
        app.reset_on_drop(true);
        Self {
            flow,
            client,
            app,
            upward: Pump::default(),
            frames: frames::FrameReader::default(),
            packets: socketio::PacketReader::default(),
            app_end: None,
            give_up_at: None,
            timer: LazyTimer::new(),
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Pause>> {
        let _ = self.upward.poll(cx, &mut self.client, &mut self.app)?;
        loop {
            let now = Instant::now();
            let has_read = self.app_end.is_none() && self.poll_app(cx, now).is_ready();
            self.write(cx, now)?;
            let is_stalled = !self.flow.output.is_empty();
            if is_stalled || self.flow.is_closed() {
                let max_wait = if is_stalled { LongLived::SEND_TIMEOUT } else { CLOSE_TIMEOUT };
                let is_late = now >= *self.give_up_at.get_or_insert(now + max_wait);
                if !is_stalled && (self.app_end.is_some() || is_late) {
                    return Poll::Ready(Ok(Pause::Finished));
                } else if is_late {
                    return Poll::Ready(Err(io::ErrorKind::TimedOut.into()));
                }
            }
            if has_read {
                return Poll::Ready(Ok(Pause::ForOthers));
            }
            ready!(
                self.timer
                    .poll(cx, self.give_up_at.into_iter().chain(self.flow.next_deadline()).min())
            );
        }
    }

    fn poll_app(&mut self, cx: &mut Context<'_>, now: Instant) -> Poll<()> {
        let mut space = [const { MaybeUninit::uninit() }; READ_AT_ONCE];
        let mut read = ReadBuf::uninit(&mut space);
        match ready!(Pin::new(&mut self.app).poll_read(cx, &mut read)) {
            Ok(()) if !read.filled().is_empty() => self.take(read.filled(), now),
            ended => {
                self.flow.close_with(b"", now);
                self.app_end = Some(ended);
            }
        }
        Poll::Ready(())
    }

    fn take(&mut self, bytes: &[u8], now: Instant) {
        let Self { flow, frames, packets, .. } = self;
        if flow.is_closed() {
            return;
        }
        let read = frames.read(bytes, flow.policy.config.max_message.bytes(), |message| {
            if message.is_close() {
                flow.close_with(&message.framed(), now);
            } else if message.is_control() {
                flow.push_protocol(message.framed(), now);
            } else if matches!(flow.notice_format, NoticeFormat::SocketIo(_)) {
                packets.take(&message, flow, now);
            } else {
                flow.push_event(
                    message.framed(),
                    flow.policy.labeller.of_json(message.payload),
                    now,
                );
            }
        });
        if let Err(reason) = read {
            flow.close_for(reason, now);
        }
        if flow.is_closed() {
            (*frames, *packets) = Default::default();
        }
        flow.hold_partial(frames.held() + packets.held(), now);
    }

    fn write(&mut self, cx: &mut Context<'_>, now: Instant) -> io::Result<()> {
        loop {
            self.flow.advance(now);
            if self.flow.output.is_empty() {
                return Ok(());
            }
            match Pin::new(&mut self.client).poll_write(cx, &self.flow.output)? {
                Poll::Pending => return Ok(()),
                Poll::Ready(0) => return Err(io::ErrorKind::WriteZero.into()),
                Poll::Ready(written) => self.flow.output.advance(written),
            }
            self.give_up_at = None;
        }
    }
}
