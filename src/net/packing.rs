//! Joins the small DATA frames of an HTTP/2 stream that is not being read, on their way to hyper.
//!
//! A frame that waits in hyper keeps the whole block of 8 KiB that it was read into. On a busy
//! connection, a window of 20-byte messages would so take 300 times its size.
//!
//! hyper does not say which stream a body is. But a reader that waits has had all that its stream was
//! given, so it is found by its count of bytes. A chance match only lets a frame through early.

#[cfg(any(test, fuzzing))]
pub mod properties;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes};
use foldhash::HashMap;
use tokio::io::ReadBuf;

use super::Stream;
use super::pause::ReadPause;

const SMALL_FRAME_BYTES: usize = 1 << 10;
/// So many always pass, which spares unary calls all of this.
const FREE_SMALL_FRAMES: usize = 16;
const PACKED_BYTES: usize = 8 << 10;
/// Streams that this end resets are not seen to end.
const MAX_STREAMS: usize = 2048;

const HEADER_BYTES: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RESET: u8 = 3;
const PUSH_PROMISE: u8 = 5;
const CONTINUATION: u8 = 9;
const END_STREAM: u8 = 1;
const END_HEADERS: u8 = 4;
const PADDED: u8 = 8;

pub struct FramePacker {
    streams: PackedStreams,
    /// Read, and not yet looked at.
    input: Bytes,
    /// How much of the input goes on as it is.
    passing: usize,
    /// No other frame may come in the middle of a block of headers.
    is_in_headers: bool,
    /// Those two for the next frame, which waits behind what its stream has released.
    next: Option<(usize, bool)>,
    /// How the input has ended, which is told after all that came before.
    end: Option<io::Result<()>>,
    pause: ReadPause,
}

/// What a connection's packer shares with the readers of its streams.
#[derive(Clone, Default)]
pub struct PackedStreams(Rc<RefCell<PackingTable>>);

#[derive(Default)]
struct PackingTable {
    /// A stream that is not here is never held back.
    by_id: HashMap<u32, PackedStream>,
    /// Frames that go before any further input.
    released: VecDeque<u8>,
    is_stopped: bool,
    readers_behind: usize,
    connection: Option<Waker>,
}

#[derive(Default)]
struct PackedStream {
    given: DataCount,
    held: Vec<u8>,
    is_awaited: bool,
}

#[derive(Default)]
struct DataCount {
    bytes: u64,
    small_frames: usize,
}

/// Every reader of a body on the connection must have one.
pub struct FrameDemand {
    streams: PackedStreams,
    taken: DataCount,
    /// It has not asked for more than there was, so the rest may be piling up.
    is_behind: bool,
}

impl DataCount {
    fn add(&mut self, bytes: usize) {
        self.bytes += bytes as u64;
        self.small_frames += usize::from((1..SMALL_FRAME_BYTES).contains(&bytes));
    }
}

impl PackedStream {
    fn release(&mut self, id: u32, into: &mut VecDeque<u8>) {
        if !self.held.is_empty() {
            let [.., high, middle, low] = self.held.len().to_be_bytes();
            into.extend([high, middle, low, DATA, 0].into_iter().chain(id.to_be_bytes()));
            self.given.add(self.held.len());
            self.is_awaited = false;
            into.extend(std::mem::take(&mut self.held));
        }
    }
}

impl PackingTable {
    fn forget_unless(&mut self, is_kept: impl Fn(&PackedStream) -> bool) {
        self.by_id.retain(|id, stream| {
            stream.release(*id, &mut self.released);
            is_kept(stream)
        });
    }

    /// Says whether the frame is held back. A small DATA frame must come whole.
    fn take(&mut self, (kind, flags, id): (u8, u8, u32), length: usize, payload: &[u8]) -> bool {
        let is_last = kind == RESET || (matches!(kind, DATA | HEADERS) && flags & END_STREAM != 0);
        if kind == HEADERS && !is_last && !self.is_stopped {
            if self.by_id.len() >= MAX_STREAMS {
                self.forget_unless(|stream| stream.given.small_frames >= FREE_SMALL_FRAMES);
            }
            if self.by_id.len() < MAX_STREAMS {
                self.by_id.entry(id).or_default();
            }
        }
        let stream = self.by_id.get_mut(&id).filter(|_| matches!(kind, DATA | HEADERS | RESET));
        let Some(stream) = stream else { return false };
        let is_held = (kind, flags) == (DATA, 0)
            && (1..SMALL_FRAME_BYTES).contains(&length)
            && stream.given.small_frames >= FREE_SMALL_FRAMES
            && !stream.is_awaited;
        if is_held {
            stream.held.extend_from_slice(&payload[..length]);
        }
        if !is_held || stream.held.len() >= PACKED_BYTES {
            stream.release(id, &mut self.released);
        }
        if is_last || (kind == DATA && flags & PADDED != 0) {
            self.by_id.remove(&id);
        } else if kind == DATA && !is_held && length > 0 {
            stream.given.add(length);
            stream.is_awaited = false;
        }
        is_held
    }
}

impl PackedStreams {
    pub fn demand(&self) -> FrameDemand {
        self.0.borrow_mut().readers_behind += 1;
        FrameDemand { streams: self.clone(), taken: DataCount::default(), is_behind: true }
    }

    /// For a connection with a stream whose reader has no `FrameDemand`.
    pub fn stop(&self) {
        let table = &mut *self.0.borrow_mut();
        table.is_stopped = true;
        table.forget_unless(|_| false);
        table.connection.take().into_iter().for_each(Waker::wake);
    }
}

impl FrameDemand {
    /// Call this with the outcome of each poll of hyper's body.
    pub fn note<E>(&mut self, polled: &Poll<Option<Result<http_body::Frame<Bytes>, E>>>) {
        self.set_behind(matches!(polled, Poll::Ready(Some(Ok(_)))));
        match polled {
            Poll::Ready(Some(Ok(frame))) => self.taken.add(frame.data_ref().map_or(0, Bytes::len)),
            Poll::Pending if self.taken.small_frames >= FREE_SMALL_FRAMES => {
                let table = &mut *self.streams.0.borrow_mut();
                let is_own =
                    |(_, own): &(_, &mut PackedStream)| own.given.bytes == self.taken.bytes;
                for (id, stream) in table.by_id.iter_mut().filter(is_own) {
                    stream.is_awaited = true;
                    stream.release(*id, &mut table.released);
                }
                if !table.released.is_empty() {
                    table.connection.take().into_iter().for_each(Waker::wake);
                }
            }
            _ => {}
        }
    }

    fn set_behind(&mut self, is_behind: bool) {
        let was_behind = std::mem::replace(&mut self.is_behind, is_behind);
        let count = &mut self.streams.0.borrow_mut().readers_behind;
        *count = *count + usize::from(is_behind) - usize::from(was_behind);
    }
}

impl Drop for FrameDemand {
    fn drop(&mut self) {
        self.set_behind(false);
    }
}

impl FramePacker {
    /// The input starts with so many bytes that are no frame.
    pub fn after_preface(passing: usize, pause: ReadPause) -> Self {
        let (streams, input) = (PackedStreams::default(), Bytes::new());
        Self { streams, input, passing, is_in_headers: false, next: None, end: None, pause }
    }

    pub fn is_paused(&self) -> bool {
        self.pause.is_paused()
    }

    pub fn streams(&self) -> &PackedStreams {
        &self.streams
    }

    pub fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut Stream,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let room = buffer.remaining();
        loop {
            self.fill(buffer);
            if buffer.remaining() < room || room == 0 {
                return Poll::Ready(Ok(()));
            }
            if let Some(end) = &mut self.end {
                return Poll::Ready(std::mem::replace(end, Ok(())));
            }
            let is_a_reader_behind = || self.streams.0.borrow().readers_behind > 0;
            let read = self.pause.poll_read_piece(cx, from, is_a_reader_behind);
            if read.is_pending() {
                self.streams.0.borrow_mut().connection = Some(cx.waker().clone());
            }
            match ready!(read) {
                Ok(piece) if !piece.is_empty() && self.input.is_empty() => self.input = piece,
                Ok(piece) if !piece.is_empty() => {
                    self.input = [&self.input[..], &piece].concat().into();
                }
                ended => {
                    self.end = Some(ended.map(drop));
                    self.streams.stop();
                }
            }
        }
    }

    /// Until the buffer is full, or more input is needed.
    fn fill(&mut self, buffer: &mut ReadBuf<'_>) {
        let table = &mut *self.streams.0.borrow_mut();
        while buffer.remaining() > 0 {
            if self.passing > 0 {
                let count = self.passing.min(self.input.len()).min(buffer.remaining());
                if count == 0 {
                    break;
                }
                buffer.put_slice(&self.input[..count]);
                self.input.advance(count);
                self.passing -= count;
            } else if !table.released.is_empty() && !self.is_in_headers {
                let front = table.released.as_slices().0;
                let count = front.len().min(buffer.remaining());
                buffer.put_slice(&front[..count]);
                table.released.drain(..count);
                if table.released.is_empty() {
                    table.released = VecDeque::new();
                }
            } else if let Some(next) = self.next.take() {
                (self.passing, self.is_in_headers) = next;
            } else {
                let Some((&[high, middle, low, kind, flags, ref id @ ..], rest)) =
                    self.input.split_first_chunk::<HEADER_BYTES>()
                else {
                    break;
                };
                let length = usize::from(high) << 16 | usize::from(middle) << 8 | usize::from(low);
                let id = u32::from_be_bytes(*id) & (u32::MAX >> 1);
                if kind == DATA && length < SMALL_FRAME_BYTES && rest.len() < length {
                    break;
                }
                if table.take((kind, flags, id), length, rest) {
                    self.input.advance(HEADER_BYTES + length);
                    continue;
                }
                let has_headers = matches!(kind, HEADERS | PUSH_PROMISE | CONTINUATION);
                self.next = Some((HEADER_BYTES + length, has_headers && flags & END_HEADERS == 0));
            }
        }
        // A slice would keep all of its piece.
        if self.input.len() < HEADER_BYTES + SMALL_FRAME_BYTES && buffer.remaining() > 0 {
            self.input = Bytes::copy_from_slice(&self.input);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use futures_util::FutureExt;
    use http_body::Frame;
    use tokio::io::AsyncWriteExt;
    use tokio::net::UnixStream;

    use super::*;

    fn frame(kind: u8, flags: u8, id: u8, payload: &[u8]) -> Vec<u8> {
        let [.., high, middle, low] = payload.len().to_be_bytes();
        [&[high, middle, low, kind, flags, 0, 0, 0, id], payload].concat()
    }

    /// Stream 1 has had its free frames.
    struct Packing {
        packer: FramePacker,
        socket: Stream,
        peer: UnixStream,
        reader: FrameDemand,
    }

    impl Packing {
        async fn new() -> Self {
            let ((near, peer), packer) = (
                UnixStream::pair().unwrap(),
                FramePacker::after_preface(0, ReadPause::of_upstream()),
            );
            let reader = packer.streams().demand();
            let mut own = Self { packer, socket: Stream::unix(near), peer, reader };
            let start =
                [frame(HEADERS, END_HEADERS, 1, b"h"), frame(DATA, 0, 1, b"x").repeat(16)].concat();
            assert_eq!(own.pass(&start).await, start);
            (0..16).for_each(|_| own.take("x"));
            own
        }

        /// What hyper gets, in reads of a few bytes, when these come one byte at a time.
        async fn pass(&mut self, bytes: &[u8]) -> Vec<u8> {
            let mut given = self.drain();
            for byte in bytes.chunks(1) {
                self.peer.write_all(byte).await.unwrap();
                poll_fn(|cx| self.socket.poll_read_ahead(cx)).await.unwrap();
                given.extend(self.drain());
            }
            given
        }

        fn drain(&mut self) -> Vec<u8> {
            let mut given = Vec::new();
            loop {
                let mut space = [0; 7];
                let mut buffer = ReadBuf::new(&mut space);
                poll_fn(|cx| self.packer.poll_read(cx, &mut self.socket, &mut buffer))
                    .now_or_never();
                if buffer.filled().is_empty() {
                    return given;
                }
                given.extend(buffer.filled());
            }
        }

        fn take(&mut self, data: &'static str) {
            self.reader.note::<()>(&Poll::Ready(Some(Ok(Frame::data(data.into())))));
        }

        fn wait(&mut self) {
            self.reader.note::<()>(&Poll::Pending);
        }
    }

    #[tokio::test]
    async fn small_frames_wait_for_their_reader_and_for_nobody_else() {
        let mut own = Packing::new().await;
        let (small, other) = (frame(DATA, 0, 1, b"ab"), frame(DATA, 0, 3, b"other"));
        assert_eq!(own.pass(&[&*small, &other, &small].concat()).await, other);
        own.wait();
        assert_eq!(own.drain(), frame(DATA, 0, 1, b"abab"));
        own.take("abab");
        own.wait();
        assert_eq!(own.pass(&small.repeat(2)).await, small);
    }

    #[tokio::test]
    async fn what_is_held_goes_before_any_other_frame_of_its_stream() {
        let small = frame(DATA, 0, 1, b"ab");
        for next in [
            frame(HEADERS, END_HEADERS | END_STREAM, 1, b"trailers"),
            frame(DATA, END_STREAM, 1, b""),
            frame(DATA, PADDED, 1, b"\x01c\0"),
            frame(DATA, 0, 1, &[0; SMALL_FRAME_BYTES]),
            frame(RESET, 0, 1, &[0; 4]),
        ] {
            let sent = [&*small, &next].concat();
            assert_eq!(Packing::new().await.pass(&sent).await, sent);
        }
    }

    #[tokio::test]
    async fn it_goes_before_the_end_of_the_input_and_never_inside_a_block_of_headers() {
        let (mut own, small) = (Packing::new().await, frame(DATA, 0, 1, b"ab"));
        let (start, rest) = (frame(HEADERS, 0, 3, b"h"), frame(CONTINUATION, END_HEADERS, 3, b"h"));
        assert_eq!(own.pass(&[&*small, &start].concat()).await, start);
        own.wait();
        assert_eq!(own.pass(&[&*rest, &small].concat()).await, [&*rest, &small].concat());

        own.peer.shutdown().await.unwrap();
        poll_fn(|cx| own.socket.poll_read_ahead(cx)).await.unwrap();
        assert_eq!(own.drain(), small);
    }
}
