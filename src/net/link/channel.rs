//! One connection inside a link.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use parking_lot::{MappedMutexGuard, MutexGuard};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::frame::{FrameHeader, FrameKind};
use super::{LinkState, LinkStatus, SharedLink};
use crate::memory::{self, Promise, Reservation, SMALL_BYTES};
use crate::net::LazyTimer;

/// Each end starts with this much credit.
const FIRST_WINDOW: usize = 32 << 10;
/// With this much waiting, a channel writes only once a round, so that none can crowd out another.
const CROWDED_BYTES: usize = 128 << 10;

pub struct Channel {
    link: SharedLink,
    id: u32,
    pub resets_on_drop: bool,
    /// How long the other end may give no credit before a write fails.
    pub reader_limit: Option<Duration>,
    timer: LazyTimer,
}

#[derive(Default)]
pub struct ChannelState {
    is_accepted: bool,
    input: VecDeque<u8>,
    reservation: Reservation,
    /// The most that may be in `input` or on its way there.
    window: usize,
    promise: Promise,
    /// Read, and not yet given back as credit.
    consumed: usize,
    is_peer_starved: bool,
    peer: PeerState,
    credit: usize,
    starved_since: Option<Instant>,
    /// The last round in which it wrote.
    round: Option<u64>,
    has_ended: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PeerState {
    #[default]
    Open,
    Ended,
    Closed,
    /// It has closed, and been written to since.
    Refusing,
    Reset,
}

impl ChannelState {
    pub fn opening() -> Self {
        Self { window: FIRST_WINDOW, credit: FIRST_WINDOW, ..Self::default() }
    }

    /// Says whether the peer has kept within its credit.
    pub fn receive(&mut self, data: &[u8]) -> bool {
        self.input.extend(data);
        self.reservation.resize(self.input.capacity());
        self.reader.take().into_iter().for_each(Waker::wake);
        self.input.len() + self.consumed <= self.window
    }

    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    pub fn apply(&mut self, header: FrameHeader) {
        match header.kind {
            FrameKind::Accept => self.is_accepted = true,
            FrameKind::End => self.peer = self.peer.max(PeerState::Ended),
            FrameKind::Close => self.peer = self.peer.max(PeerState::Closed),
            FrameKind::Reset => self.peer = PeerState::Reset,
            FrameKind::Starved => self.is_peer_starved = true,
            FrameKind::Credit => {
                self.credit = self.credit.saturating_add(header.value as usize);
                self.starved_since = None;
                return self.writer.take().into_iter().for_each(Waker::wake);
            }
            FrameKind::Data | FrameKind::Open | FrameKind::Full | FrameKind::Leaving => {}
        }
        self.wake();
    }

    /// Input that had ended is whole, whatever happens to the link afterwards.
    pub fn lose_link(&mut self) {
        self.peer = match self.peer {
            PeerState::Open | PeerState::Reset => PeerState::Reset,
            _ => PeerState::Refusing,
        };
        self.wake();
    }

    fn wake(&mut self) {
        self.reader.take().into_iter().chain(self.writer.take()).for_each(Waker::wake);
    }

    /// The window doubles when it alone has held the peer back, as far as the budget allows.
    fn take_credit(&mut self) -> usize {
        let is_starved = self.is_peer_starved && self.consumed > 0;
        if !is_starved && self.consumed < self.window / 2 {
            return 0;
        }
        let wanted =
            if is_starved && self.input.is_empty() { 2 * self.window } else { self.window };
        let most = match memory::window_size() {
            size if size > 2 * FIRST_WINDOW => 4 * size,
            size => size.max(FIRST_WINDOW),
        };
        let promised = self.window - std::mem::take(&mut self.consumed);
        self.window = wanted.min(most).max(promised);
        self.promise.resize(self.window - FIRST_WINDOW);
        self.is_peer_starved &= !self.input.is_empty();
        self.window - promised
    }
}

impl Channel {
    pub(super) fn new(link: &SharedLink, id: u32) -> Self {
        let (link, timer) = (Arc::clone(link), LazyTimer::new());
        Self { link, id, resets_on_drop: false, reader_limit: None, timer }
    }

    pub(super) fn poll_accepted(&self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        let mut link = self.link.lock();
        match link.channel(self.id)? {
            own if own.is_accepted => Poll::Ready(Ok(())),
            own if own.peer == PeerState::Open && !own.has_ended => {
                remember(&mut own.reader, cx);
                Poll::Pending
            }
            _ => Poll::Ready(Err(link.error())),
        }
    }

    pub fn is_broken(&self) -> bool {
        self.state().is_none_or(|own| own.peer >= PeerState::Refusing)
    }

    pub fn is_silent(&self) -> bool {
        self.state().is_some_and(|own| own.input.is_empty() && own.peer == PeerState::Open)
    }

    pub fn is_leaving(&self) -> bool {
        self.link.lock().status == LinkStatus::Leaving
    }

    fn state(&self) -> Option<MappedMutexGuard<'_, ChannelState>> {
        MutexGuard::try_map(self.link.lock(), |link| link.channels.get_mut(&self.id)).ok()
    }
}

impl LinkState {
    fn channel(&mut self, id: u32) -> io::Result<&mut ChannelState> {
        self.channels.get_mut(&id).ok_or_else(|| ErrorKind::NotConnected.into())
    }

    fn error(&self) -> io::Error {
        match &self.failure {
            Some(cause) => io::Error::new(ErrorKind::ConnectionReset, Arc::clone(cause)),
            None => ErrorKind::ConnectionReset.into(),
        }
    }
}

fn remember(waker: &mut Option<Waker>, cx: &Context<'_>) {
    match waker {
        Some(known) => known.clone_from(cx.waker()),
        None => *waker = Some(cx.waker().clone()),
    }
}

impl AsyncRead for Channel {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut link = self.link.lock();
        let own = link.channel(self.id)?;
        let (front, back) = own.input.as_slices();
        let mut count = 0;
        for part in [front, back] {
            let part = &part[..part.len().min(buffer.remaining())];
            buffer.put_slice(part);
            count += part.len();
        }
        own.input.drain(..count);
        own.consumed += count;
        if own.input.is_empty() {
            own.input = VecDeque::new();
            own.reservation.resize(0);
        }
        let polled = match own.peer {
            _ if count > 0 => Poll::Ready(Ok(())),
            PeerState::Open => {
                remember(&mut own.reader, cx);
                Poll::Pending
            }
            PeerState::Reset => return Poll::Ready(Err(link.error())),
            _ => return Poll::Ready(Ok(())),
        };
        if let Ok(value @ 1..) = u32::try_from(own.take_credit()) {
            link.send(FrameHeader { kind: FrameKind::Credit, id: self.id, value });
        }
        polled
    }
}

impl AsyncWrite for Channel {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { link, id, reader_limit, timer, .. } = self.get_mut();
        let mut link = link.lock();
        let (round, room) = (link.round, CROWDED_BYTES.saturating_sub(link.output.len()));
        let own = link.channel(*id)?;
        if own.has_ended || own.peer >= PeerState::Closed {
            own.peer = own.peer.max(PeerState::Refusing);
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        if own.credit == 0 {
            remember(&mut own.writer, cx);
            let is_news = own.starved_since.is_none();
            let since = *own.starved_since.get_or_insert_with(Instant::now);
            if is_news {
                link.send(FrameHeader::bare(FrameKind::Starved, *id));
            }
            ready!(timer.poll(cx, reader_limit.map(|limit| since + limit)));
            return Poll::Ready(Err(ErrorKind::TimedOut.into()));
        }
        if own.round.replace(round) == Some(round) && room == 0 {
            if !link.blocked.iter().any(|known| known.will_wake(cx.waker())) {
                link.blocked.push(cx.waker().clone());
            }
            return Poll::Pending;
        }
        let offered: usize = slices.iter().map(|slice| slice.len()).sum();
        let count = offered.min(own.credit).min(room.max(SMALL_BYTES));
        own.credit -= count;
        let value = u32::try_from(count).map_err(io::Error::other)?;
        link.send(FrameHeader { kind: FrameKind::Data, id: *id, value });
        let end = link.output.len() + count;
        for slice in slices {
            let taken = slice.len().min(end - link.output.len());
            link.output.extend_from_slice(&slice[..taken]);
        }
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut link = self.link.lock();
        if !std::mem::replace(&mut link.channel(self.id)?.has_ended, true) {
            link.send(FrameHeader::bare(FrameKind::End, self.id));
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        let mut link = self.link.lock();
        link.channels.remove(&self.id);
        let kind = if self.resets_on_drop { FrameKind::Reset } else { FrameKind::Close };
        link.send(FrameHeader::bare(kind, self.id));
    }
}
