//! The task that reads and writes a link's socket.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::AsyncWrite;
use tokio::time::Instant;

use super::channel::{Channel, ChannelState};
use super::frame::{FrameHeader, FrameKind, HEADER_BYTES};
use super::{LinkState, LinkStatus, MAX_CHANNELS, SharedLink};
use crate::memory::Reservation;
use crate::net::pause::ReadPause;
use crate::net::{DrainPhase, Guard, LazyTimer, Stream};

/// Data stays well below this. Only a peer that asks for answers and reads none can reach it.
const MAX_OUTPUT_BYTES: usize = 8 << 20;
/// After this long without a write, the buffer is freed, and a client closes a link with no channel.
const QUIET: Duration = Duration::from_secs(2);
/// Longer, so that it is the client that closes.
const QUIET_AT_SERVER: Duration = Duration::from_mins(1);

pub enum Role<'a> {
    Client,
    Server { guard: &'a Guard, address: u32, accept: &'a mut dyn FnMut(Stream) },
}

pub struct LinkDriver {
    stream: Option<Stream>,
    link: SharedLink,
    /// The start of a header that a read has cut.
    header: Vec<u8>,
    /// The channel whose data is being read, and how much of it is to come.
    data: (u32, usize),
    /// How much of the output is written.
    written: usize,
    buffer: Reservation,
    last_write: Instant,
    timer: LazyTimer,
    pause: ReadPause,
}

impl LinkDriver {
    pub fn new(stream: Stream, link: &SharedLink, pause: ReadPause) -> Self {
        Self {
            stream: Some(stream),
            link: Arc::clone(link),
            header: Vec::new(),
            data: (0, 0),
            written: 0,
            buffer: Reservation::default(),
            last_write: Instant::now(),
            timer: LazyTimer::new(),
            pause,
        }
    }

    pub async fn run(mut self, mut role: Role<'_>) {
        let ended = poll_fn(|cx| self.poll(cx, &mut role)).await;
        self.link.lock().failure = ended.err().map(Arc::new);
        let stream = self.stream.take();
        drop(self);
        if let Some(stream) = stream {
            Box::pin(stream.close_gently()).await;
        }
    }

    fn poll(&mut self, cx: &mut Context<'_>, role: &mut Role<'_>) -> Poll<io::Result<()>> {
        let phase =
            if let Role::Server { guard, .. } = role { guard.phase() } else { DrainPhase::Serving };
        if phase >= DrainPhase::Leaving {
            self.link.lock().announce(LinkStatus::Leaving);
        }
        // Reading comes first: a write that fails could hide what the peer said before it closed.
        while let Poll::Ready(piece) = self.poll_read(cx)? {
            if piece.is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.take_in(&piece, role)?;
        }
        ready!(self.poll_write(cx))?;

        let mut link = self.link.lock();
        let is_unused = link.channels.is_empty();
        let quiet = match role {
            _ if is_unused && phase >= DrainPhase::Closing => return Poll::Ready(Ok(())),
            Role::Client if is_unused && link.status != LinkStatus::Open => {
                return Poll::Ready(Ok(()));
            }
            Role::Server { .. } if is_unused => QUIET_AT_SERVER,
            _ => QUIET,
        };
        ready!(self.timer.poll(cx, Some(self.last_write + quiet)));
        link.output = Vec::new();
        self.buffer.resize(0);
        if is_unused { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Bytes>> {
        let stream = self.stream.as_mut().ok_or(ErrorKind::NotConnected)?;
        let is_a_reader_behind = || self.link.lock().channels.values().any(ChannelState::has_input);
        self.pause.poll_read_piece(cx, stream, is_a_reader_behind)
    }

    fn poll_write(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let link = &mut *self.link.lock();
        link.driver = Some(cx.waker().clone());
        if link.output.is_empty() {
            return Poll::Ready(Ok(()));
        }
        self.buffer.resize(link.output.capacity());
        let stream = self.stream.as_mut().ok_or(ErrorKind::NotConnected)?;
        while let unsent @ [_, ..] = &link.output[self.written..] {
            match ready!(Pin::new(&mut *stream).poll_write(cx, unsent))? {
                0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                written => self.written += written,
            }
        }
        link.output.clear();
        link.round += 1;
        link.blocked.drain(..).for_each(Waker::wake);
        (self.written, self.last_write) = (0, Instant::now());
        Poll::Ready(Ok(()))
    }

    fn take_in(&mut self, mut input: &[u8], role: &mut Role<'_>) -> io::Result<()> {
        let broken =
            |what| io::Error::new(ErrorKind::InvalidData, format!("the link's peer {what}"));
        let mut opened = Vec::new();
        let mut link = self.link.lock();
        while !input.is_empty() {
            let (id, left) = &mut self.data;
            if *left > 0 {
                let data;
                (data, input) = input.split_at(input.len().min(*left));
                *left -= data.len();
                // Data may still be on its way to a channel that has closed.
                if link.channels.get_mut(id).is_some_and(|channel| !channel.receive(data)) {
                    return Err(broken("sent more than its credit"));
                }
                continue;
            }
            let part;
            (part, input) = input.split_at(input.len().min(HEADER_BYTES - self.header.len()));
            self.header.extend_from_slice(part);
            let Some(whole) = self.header.first_chunk() else { break };
            let header =
                FrameHeader::read(*whole).ok_or_else(|| broken("sent an unknown frame"))?;
            self.header.clear();
            match (header.kind, &*role) {
                (FrameKind::Data, _) => self.data = (header.id, header.value as usize),
                (FrameKind::Full, Role::Client) => link.advance(LinkStatus::Full),
                (FrameKind::Leaving, Role::Client) => link.advance(LinkStatus::Leaving),
                (FrameKind::Open, Role::Server { guard, address, .. })
                    if header.id > link.last_id =>
                {
                    if header.value != *address {
                        link.announce(LinkStatus::Full);
                    }
                    opened.extend(link.admit(header.id, guard.phase()));
                }
                (FrameKind::Open, _) => return Err(broken("opened a channel out of turn")),
                _ => {
                    link.channels.get_mut(&header.id).into_iter().for_each(|own| own.apply(header));
                }
            }
        }
        if link.output.len() > MAX_OUTPUT_BYTES {
            return Err(broken("reads nothing"));
        }
        drop(link);
        if let Role::Server { accept, .. } = role {
            for id in opened {
                accept(Stream::channel(Channel::new(&self.link, id)));
            }
        }
        Ok(())
    }
}

impl LinkState {
    fn announce(&mut self, status: LinkStatus) {
        if self.status < status {
            self.status = status;
            let kind =
                if status == LinkStatus::Full { FrameKind::Full } else { FrameKind::Leaving };
            self.send(FrameHeader::bare(kind, 0));
        }
    }

    /// There is room to spare, for channels that the client has closed and the server is finishing.
    fn admit(&mut self, id: u32, phase: DrainPhase) -> Option<u32> {
        self.last_id = id;
        if phase >= DrainPhase::Closing || self.channels.len() >= 2 * MAX_CHANNELS {
            self.send(FrameHeader::bare(FrameKind::Reset, id));
            return None;
        }
        self.channels.insert(id, ChannelState::opening());
        self.send(FrameHeader::bare(FrameKind::Accept, id));
        Some(id)
    }
}

/// Also when a drain runs out of time and drops the task.
impl Drop for LinkDriver {
    fn drop(&mut self) {
        let mut link = self.link.lock();
        link.advance(LinkStatus::Leaving);
        link.output = Vec::new();
        link.channels.values_mut().for_each(ChannelState::lose_link);
        link.blocked.drain(..).for_each(Waker::wake);
    }
}
